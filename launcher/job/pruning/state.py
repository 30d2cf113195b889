"""The files through which trials compare themselves, and the two rules. All values are losses: less is better.

    mark-<k>.json         for `halving`, the settings' values at the kth mark
    curves.json           for `median`, the finished settings' values at all marks
    lengths.json          the steps at which trials have finished, each with a setting that did
    setting-<name>.json   the last mark that a setting has passed, where it was pruned, or that it has finished
    entrants/<setting>.<id>.<attempt>    empty: the attempt has taken part
    reopened/<attempt>                   empty: if the attempt was pruned, it is to be judged again

Each JSON file keeps only its latest entries, so a decision costs the same however many trials there are.
"""

import contextlib
import json
import statistics
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import UsageError
from launcher.runs.spec import Pruning
from launcher.storage.files.atomic import remove, write_bytes
from launcher.storage.files.locks import try_lock
from launcher.storage.files.paths import list_names
from launcher.storage.files.stale_handles import retrying_stale

FORMAT = 1
MOST_ENTRIES = 256
MARK_RATIOS = {"halving": 4.0, "median": 2**0.5}
_KEPT_ONE_IN = 4
_LEAST_FINISHED_FOR_MEDIAN = 5
_SHARE_BEFORE_HALVING = 0.01
_SECONDS_FOR_THE_LOCK = 30


class Entrant(NamedTuple):
    setting: str
    id: str
    attempt: str


class PruningFiles:
    """Those of one contest."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _read(self, name: str) -> dict[str, Any]:
        path = self._folder / f"{name}.json"
        try:
            content = json.loads(retrying_stale(path.read_bytes))
            if content["format"] <= FORMAT:
                return dict(content["entries"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        raise UsageError(f"{path} has format {content['format']}, from a newer launcher.")

    def _write(self, name: str, entries: Mapping[str, Any]) -> None:
        latest = dict(list(entries.items())[-MOST_ENTRIES:])
        write_bytes(self._folder / f"{name}.json", json.dumps({"format": FORMAT, "entries": latest}).encode())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Goes on without the lock if its holder is suspended, or has died on another host."""
        deadline, pause = time.monotonic() + _SECONDS_FOR_THE_LOCK, 0.001
        while (lock := try_lock(self._folder / ".lock")) is None and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.2))
        with lock or contextlib.nullcontext():
            yield

    def enter(self, entrant: Entrant) -> None:
        write_bytes(self._folder / "entrants" / ".".join(entrant), b"")

    def entrants(self) -> set[Entrant]:
        names = (name.split(".") for name in list_names(self._folder / "entrants"))
        return {Entrant(*parts) for parts in names if len(parts) == 3 and all(parts)}

    def reopen(self, attempts: Iterable[str]) -> None:
        for attempt in attempts:
            write_bytes(self._folder / "reopened" / attempt, b"")

    def reopened(self) -> set[str]:
        return set(list_names(self._folder / "reopened"))

    def forget(self, settings: Collection[str], entrants: Iterable[Entrant]) -> None:
        """Removes all that is known of `settings`, and then `entrants`. The caller holds the lock."""
        for name in (name.removesuffix(".json") for name in list_names(self._folder)):
            if name.startswith("mark-") or name == "curves":
                self._write(
                    name, {key: each for key, each in self._read(name).items() if key not in settings}
                )
            elif name == "lengths":
                self._write(
                    name, {key: each for key, each in self._read(name).items() if each not in settings}
                )
            elif name.removeprefix("setting-") in settings:
                remove(self._folder / f"{name}.json")
        for entrant in entrants:
            remove(self._folder / "entrants" / ".".join(entrant))


class PruningState(PruningFiles):
    """The part that the trials of one `setting` take in the contest."""

    def __init__(self, folder: Path, pruning: Pruning, setting: str) -> None:
        super().__init__(folder)
        self._pruning, self._setting, self._own = pruning, setting, f"setting-{setting}"

    def objection(self, trial: str, mark: int, step: float, loss: float, least: float) -> str | None:
        """Why `trial` must end at this mark, if it must. `least` is its best loss so far.

        The first of a setting's trials to reach a mark decides for all of them.
        """
        with self.locked():
            own = self._read(self._own)
            if "pruned" in own and mark >= own["pruned"]:
                return own["reason"] if own["by"] == trial else f"{own['reason']}, in run {own['by']}"
            if "finished" in own or mark <= own.get("passed", -1):
                return None
            lengths = [float(length) for length in self._read("lengths")]
            rivals, is_early = self._rivals(mark), False
            if self._pruning.rule == "median":
                loss = least
            else:
                self._write(f"mark-{mark}", {**rivals, self._setting: loss})
                is_early = self._pruning.after is None and (
                    not lengths or step < _SHARE_BEFORE_HALVING * max(lengths)
                )
            reason = None if is_early else self._why_behind(loss, rivals)
            if reason is None or step in lengths:  # At its last step, there is nothing left to save.
                self._write(self._own, {**own, "passed": mark})
                return None
            self._write(self._own, {**own, "pruned": mark, "reason": reason, "by": trial, "loss": loss})
            return reason

    def rests_on(self, settings: Collection[str]) -> bool:
        """Whether one of `settings` has beaten this one, which would not have been pruned without them."""
        if "loss" not in (own := self._read(self._own)):
            return False
        loss, rivals = own["loss"], self._rivals(own["pruned"])
        others = {name: value for name, value in rivals.items() if name not in settings}
        has_lost = any(rivals[name] is not None and rivals[name] < loss for name in rivals.keys() - others)
        return has_lost and not self._why_behind(loss, others)

    def overturn(self) -> None:
        """The setting is judged again where it was pruned. The caller holds the lock."""
        self._write(self._own, {"passed": self._read(self._own)["pruned"] - 1})

    def withdraw(self, trial: str, reason: str) -> None:
        """Ends the setting's other trials at their next mark, since it can no longer have all its seeds."""
        self._settle(pruned=0, reason=reason, by=trial)

    def _settle(self, **outcome: Any) -> None:
        """The first outcome of a setting holds."""
        with self.locked():
            if self._read(self._own).keys().isdisjoint(("pruned", "finished")):
                self._write(self._own, outcome)

    def _rivals(self, mark: int) -> dict[str, Any]:
        """The loss at `mark` of each setting that counts there. A finished setting that lacks the mark has None."""
        if self._pruning.rule == "median":
            return {setting: curve.get(str(mark)) for setting, curve in self._read("curves").items()}
        return self._read(f"mark-{mark}")

    def _why_behind(self, loss: float, rivals: Mapping[str, Any]) -> str | None:
        if self._pruning.rule == "median":
            losses = [value for value in rivals.values() if value is not None]
            if len(rivals) < _LEAST_FINISHED_FOR_MEDIAN or not losses or loss <= statistics.median(losses):
                return None
            return f"its best was worse than the median of {len(losses)} finished settings"
        losses = sorted({**rivals, self._setting: loss}.values())
        kept = max(len(losses) // _KEPT_ONE_IN, 1)
        if loss <= losses[kept - 1]:
            return None
        return f"it was number {losses.index(loss) + 1} of {len(losses)}, and only the best {kept} go on"

    def finish(self, last_step: float, curve: Mapping[int, float]) -> None:
        """Enters a trial that has run to its end. `curve` has its loss at each mark."""
        self._settle(finished=True)
        with self.locked():
            if (length := repr(float(last_step))) not in (lengths := self._read("lengths")):
                self._write("lengths", {**lengths, length: self._setting})
            if self._pruning.rule == "median" and self._setting not in (curves := self._read("curves")):
                self._write("curves", {**curves, self._setting: curve})

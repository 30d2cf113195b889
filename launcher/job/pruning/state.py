"""The files through which trials compare themselves, and the two rules. All values are losses: less is better.

    mark-<k>.json         for `halving`, the settings' values at the kth mark
    curves.json           for `median`, the finished settings' values at all marks
    lengths.json          the steps at which trials have finished
    setting-<name>.json   the last mark that a setting has passed, where it was pruned, or that it has finished

Each keeps only its latest entries, so a decision costs the same however many trials there are.
"""

import contextlib
import json
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.errors import UsageError
from launcher.runs.spec import Pruning
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.locks import try_lock
from launcher.storage.files.stale_handles import retrying_stale

FORMAT = 1
MOST_ENTRIES = 256
MARK_RATIOS = {"halving": 4.0, "median": 2**0.5}
_KEPT_ONE_IN = 4
_LEAST_FINISHED_FOR_MEDIAN = 5
_SHARE_BEFORE_HALVING = 0.01
_SECONDS_FOR_THE_LOCK = 30


class PruningState:
    """The part that the trials of one `setting` take in it."""

    def __init__(self, folder: Path, pruning: Pruning, setting: str) -> None:
        self._folder, self._pruning, self._setting = folder, pruning, setting
        self._own = f"setting-{setting}"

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
    def _locked(self) -> Iterator[None]:
        """Goes on without the lock if its holder is suspended, or has died on another host."""
        deadline, pause = time.monotonic() + _SECONDS_FOR_THE_LOCK, 0.001
        while (lock := try_lock(self._folder / ".lock")) is None and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.2))
        with lock or contextlib.nullcontext():
            yield

    def objection(self, trial: str, mark: int, step: float, loss: float, least: float) -> str | None:
        """Why `trial` must end at this mark, if it must. `least` is its best loss so far.

        The first of a setting's trials to reach a mark decides for all of them.
        """
        with self._locked():
            own = self._read(self._own)
            if "pruned" in own and mark >= own["pruned"]:
                return own["reason"] if own["by"] == trial else f"{own['reason']}, in run {own['by']}"
            if "finished" in own or mark <= own.get("passed", -1):
                return None
            lengths = [float(length) for length in self._read("lengths")]
            if self._pruning.rule == "median":
                reason = self._by_median(mark, least)
            else:
                reason = self._by_halving(mark, step, loss, lengths)
            if reason is None or step in lengths:  # At its last step, there is nothing left to save.
                self._write(self._own, {**own, "passed": mark})
                return None
            self._write(self._own, {**own, "pruned": mark, "reason": reason, "by": trial})
            return reason

    def withdraw(self, trial: str, reason: str) -> None:
        """Ends the setting's other trials at their next mark, since it can no longer have all its seeds."""
        self._settle(pruned=0, reason=reason, by=trial)

    def _settle(self, **outcome: Any) -> None:
        """The first outcome of a setting holds."""
        with self._locked():
            if self._read(self._own).keys().isdisjoint(("pruned", "finished")):
                self._write(self._own, outcome)

    def _by_halving(self, mark: int, step: float, loss: float, lengths: list[float]) -> str | None:
        entries = {**self._read(f"mark-{mark}"), self._setting: loss}
        self._write(f"mark-{mark}", entries)
        if self._pruning.after is None and (not lengths or step < _SHARE_BEFORE_HALVING * max(lengths)):
            return None
        losses = sorted(entries.values())
        kept = max(len(losses) // _KEPT_ONE_IN, 1)
        if loss <= losses[kept - 1]:
            return None
        return f"it was number {losses.index(loss) + 1} of {len(losses)}, and only the best {kept} go on"

    def _by_median(self, mark: int, least: float) -> str | None:
        curves = self._read("curves").values()
        losses = [curve[str(mark)] for curve in curves if str(mark) in curve]
        if len(curves) < _LEAST_FINISHED_FOR_MEDIAN or not losses or least <= statistics.median(losses):
            return None
        return f"its best was worse than the median of {len(losses)} finished settings"

    def finish(self, last_step: float, curve: Mapping[int, float]) -> None:
        """Enters a trial that has run to its end. `curve` has its loss at each mark."""
        self._settle(finished=True)
        with self._locked():
            if (length := repr(float(last_step))) not in (lengths := self._read("lengths")):
                self._write("lengths", {**lengths, length: None})
            if self._pruning.rule == "median" and self._setting not in (curves := self._read("curves")):
                self._write("curves", {**curves, self._setting: curve})

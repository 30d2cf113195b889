"""Which of a study's runs `--winners` has made for a setting that no longer wins, in `.launcher/winners.json`.

No record is touched, so this holds for a run that is queued or running too.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.errors import UsageError
from launcher.runs.folder import HIDDEN, LOCK
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.locks import wait_for_lock

FORMAT = 1


@dataclass(frozen=True)
class WinnerRuns:
    """The runs of one winner for one task, say, whatever their seeds."""

    values: Mapping[str, str]
    """A digest of each binding that the runs have from the tuning."""
    tuned: frozenset[str]
    ids: frozenset[str]
    is_former: bool = False

    def has_place_of(self, other: "WinnerRuns") -> bool:
        """Whether the two differ only in what was tuned."""
        keys = {*self.values, *other.values} - self.tuned - other.tuned
        return all(self.values.get(key) == other.values.get(key) for key in keys)


def _path(study: Path) -> Path:
    return study / HIDDEN / "winners.json"


def _read(study: Path) -> list[WinnerRuns]:
    try:
        stored = json.loads((path := _path(study)).read_bytes())
        if stored["format"] <= FORMAT:
            return [
                WinnerRuns(
                    dict(each["values"]), frozenset(each["tuned"]), frozenset(each["ids"]), each["is_former"]
                )
                for each in stored["winners"]
            ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} is damaged, so the runs of former winners are not known. Restore it, or give the command with "
            "--winners another --output_dir."
        ) from None
    raise UsageError(f"{path} has format {stored['format']}, from a newer launcher. Upgrade launcher.")


def _former(winners: Iterable[WinnerRuns]) -> frozenset[str]:
    present, former = set[str](), set[str]()
    for each in winners:
        (former if each.is_former else present).update(each.ids)
    return frozenset(former - present)


def former_winners(study: Path) -> frozenset[str]:
    """The ids of their runs."""
    return _former(_read(study))


def note_winners(study: Path, present: Iterable[WinnerRuns]) -> frozenset[str]:
    """Returns the ids that this supersedes."""
    with wait_for_lock(_path(study).with_name(f"{LOCK}-winners")):
        earlier = {frozenset(each.values.items()): each for each in _read(study)}
        now: dict[frozenset[tuple[str, str]], WinnerRuns] = {}
        for each in present:
            same = now.get(key := frozenset(each.values.items())) or earlier.get(key, each)
            now[key] = WinnerRuns(each.values, each.tuned | same.tuned, each.ids | same.ids)
        replaced = {
            key: replace(each, is_former=True) if any(map(each.has_place_of, now.values())) else each
            for key, each in earlier.items()
        }
        winners = {**replaced, **now}.values()
        text = json.dumps({"format": FORMAT, "winners": list(map(vars, winners))}, default=sorted)
        write_bytes(_path(study), f"{text}\n".encode())
        return _former(winners) - _former(earlier.values())

"""Changes runs' tags and notes."""

import re
from collections.abc import Iterable
from typing import Any

from launcher.errors import UsageError, warn
from launcher.runs.folder import study_of
from launcher.runs.labels import Labels, change_labels
from launcher.study.named_runs import choose


def _names(given: str | Iterable[str]) -> set[str]:
    names = {given} if isinstance(given, str) else set(given)
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w./+-]*", name):
            raise UsageError(
                f"{name!r} cannot be a tag. Use letters, digits and _ . / + -, or make it a note."
            )
    return names


def tag(
    runs: Any, add: str | Iterable[str] = (), remove: str | Iterable[str] = (), note: str | None = None
) -> int:
    """Adds and removes tags, and sets the note, which `''` deletes. Returns how many runs that changed.

    `runs` is a study's folder, a run's, a `Run` or several.
    """
    added, removed = _names(add), _names(remove)
    if not added and not removed and note is None:
        raise UsageError("there is nothing to change. Give --add NAME, --remove NAME or --note TEXT.")
    if both := added & removed:
        raise UsageError(f"{', '.join(sorted(both))} is both added and removed. Keep one.")

    def change(old: Labels) -> Labels:
        return Labels(tuple(sorted({*old.tags, *added} - removed)), old.note if note is None else str(note))

    return sum(change_labels(study_of(run.dir), run.id, change) for run in choose(runs, warn).runs)

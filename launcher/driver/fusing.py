"""Sorts a sweep's trials into those that may share a compiled program.

Only the points are known here. Which of their numbers the job needs as plain values shows in a worker's trace.
"""

from collections.abc import Sequence
from typing import Any

from launcher.config.values import untyped
from launcher.runs.events import Task
from launcher.runs.spec import Trial


def _outline(value: Any) -> Any:
    """`value` without its numbers. Whether `1` is an int or a float is for its parameter to say."""
    if type(value) in (list, tuple):
        return [_outline(item) for item in value]
    if type(value) is dict:
        return {key: _outline(item) for key, item in value.items()}
    return ... if type(value) in (int, float) else value


def fused_tasks(trials: Sequence[Trial], workers: int, *, check: bool) -> list[Task]:
    """One task for each set of trials that differ only in numbers, the largest first."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        outline = _outline(untyped(dict(sorted(trial.point.items()))))
        groups.setdefault(repr(outline), []).append(trial)
    return [
        Task(
            tuple(group),
            fuse=len(group) > 1,
            check=check,
            workers=max(round(workers * len(group) / len(trials)), 1),
        )
        for group in sorted(groups.values(), key=len, reverse=True)
    ]

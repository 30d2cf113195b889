"""The runs that a command is to act on."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from launcher.errors import UsageError
from launcher.runs.run import Run
from launcher.storage.files.paths import Location, as_path
from launcher.study.columns import Frame
from launcher.study.scan import Report, find_run, is_run, scan
from launcher.study.where import check_definite, parse_conditions, select


def is_study(given: Any) -> bool:
    """Whether `given` is a folder of runs, and not one run."""
    is_path = isinstance(given, str | os.PathLike)
    return is_path and as_path(given).is_dir() and not is_run(as_path(given))


def choose(
    given: Any,
    report: Report,
    where: Sequence[str] = (),
    output_dir: Location = "runs",
    *,
    to_change: bool = False,
) -> Frame:
    """`given` is a study's folder, a run's, the start of an id in `output_dir`, a `Run`, or several `Run`s.

    With `to_change`, an empty or ambiguous condition is refused.
    """
    if to_change and not all(parse_conditions(text, "--where") for text in where):
        raise UsageError("--where is empty. Give a condition, or leave --where out to mean every run.")
    conditions = [condition for text in where for condition in parse_conditions(text, "--where")]
    if is_study(given):
        runs = scan(given, report)
    elif isinstance(given, str | os.PathLike):
        runs = [find_run(os.fsdecode(given), output_dir)]
    else:
        runs = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(run, Run) for run in runs):
            raise UsageError(f"{given!r:.80}: give a folder, a Run, or runs such as load_runs returns.")
        # Their records may be older than their folders'.
        runs = [find_run(folder, output_dir) for folder in dict.fromkeys(str(run._folder) for run in runs)]
    frame = Frame(runs)
    if runs and to_change:
        check_definite(frame, conditions, "--where")
    return select(frame, conditions, "--where") if runs else frame

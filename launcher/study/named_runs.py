"""The runs that a command is to act on."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from launcher.errors import UsageError
from launcher.runs.record import RECORD
from launcher.runs.run import Run
from launcher.storage.files.paths import Location, as_path
from launcher.study.columns import Frame
from launcher.study.scan import Report, find_run, scan
from launcher.study.where import parse_conditions, select


def is_study(given: Any) -> bool:
    """Whether `given` is a folder of runs, and not one run."""
    is_path = isinstance(given, str | os.PathLike)
    return is_path and as_path(given).is_dir() and not (as_path(given) / RECORD).exists()


def choose(given: Any, report: Report, where: Sequence[str] = (), output_dir: Location = "runs") -> Frame:
    """`given` is a study's folder, a run's, the start of an id in `output_dir`, a `Run`, or several `Run`s."""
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
        runs = [find_run(folder, output_dir) for folder in dict.fromkeys(str(run.dir) for run in runs)]
    return select(Frame(runs), conditions, "--where") if runs else Frame([])

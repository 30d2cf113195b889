"""`accept --check`: chooses a few runs that stand for all, and runs them again."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.driver.recorded_job import recorded_request
from launcher.driver.rerun import NOTHING_COMPARED, rerun
from launcher.errors import UsageError, warn
from launcher.runs.run import Run, fields_in
from launcher.study.scan import scan
from launcher.study.values import ABSENT, counted, identity

Traits = frozenset[Hashable]
"""What may lead a run through other code than the rest. An edit must be tried on a run with each trait."""


def traits_of(changes: Mapping[Run, Collection[str]]) -> dict[Run, Traits]:
    """`changes` has what has changed since each run. Each version of each job has traits of its own."""
    values = {run: _values(run) for run in changes}
    keys = {key for each in values.values() for key in each}

    def traits(run: Run) -> Traits:
        record = run._record
        version = record.job.name, record.code.fingerprint
        own = [(key, values[run].get(key, ABSENT)) for key in keys]
        return frozenset((version, trait) for trait in (tuple(record.gin_files), *changes[run], *own))

    return {run: traits(run) for run in changes}


def _values(run: Run) -> dict[str, Hashable]:
    """The hparams and their fields. All numbers count as one value, and so do all dicts."""
    entries = [
        entry for key, value in run.hparams.items() for entry in ((key, value), *fields_in(key, value))
    ]
    kinds = {int: float, float: float, complex: float, dict: dict}
    return {key: kinds.get(type(value)) or identity(value) for key, value in entries}


def to_check(traits: Mapping[Run, Traits], least: int) -> list[Run]:
    """Few runs that have all the traits between them, and others from all over the list until there are `least`."""
    chosen: list[Run] = []
    covered: Traits = frozenset()
    # A run that was pruned, or gave NaN, can come out the same although the code is different.
    sound = [run for run in traits if run.status == "done" and not run._record.non_finite]
    for runs in (sound, traits):
        left = {traits[run] - covered: run for run in reversed(list(runs))}
        while most := max(reversed(left), key=len, default=None):
            chosen.append(left[most])
            covered |= most
            left = {each - most: run for each, run in left.items()}
    for runs in (sound, traits):
        others = [run for run in runs if run not in chosen][::-1]
        count = min(least - len(chosen), len(others))
        chosen += [others[index * len(others) // count] for index in range(count)]
    return chosen


@contextlib.contextmanager
def repeated(
    runs: Sequence[Run],
    ignore: Sequence[str],
    show: Callable[[str], None],
    function: Callable[..., Any] | None,
) -> Iterator[list[Run]]:
    """Yields a rerun of each run. Raises at the first that differs, and leaves its folder for `launcher diff`."""
    if runs:
        show(f"Running {counted(len(runs), 'run')} again.")
    with contextlib.ExitStack() as stack:
        reruns = []
        for run in runs:
            scratch = Path(tempfile.mkdtemp(prefix="launcher-rerun-"))
            with contextlib.ExitStack() as removal:
                removal.callback(shutil.rmtree, scratch, ignore_errors=True)
                identical, report = _rerun(run, ignore, scratch, function)
                kept = removal.pop_all()
            if not identical:
                raise UsageError(
                    f"run {run.id} does not give the same again, so nothing is accepted. Choose other runs with "
                    f"--where, or leave timings out with --ignore.\n\n{report}"
                )
            stack.enter_context(kept)
            if NOTHING_COMPARED in report:
                raise UsageError(
                    f"--check: run {run.id} has no results to compare. Accept it without --check."
                )
            show(f"Run {run.id} gives the same again.")
            reruns += scan(scratch, warn)
        yield reruns


def _rerun(
    run: Run, ignore: Sequence[str], scratch: Path, function: Callable[..., Any] | None
) -> tuple[bool, str]:
    """In a process of its own, unless only this one has the job."""
    if function:
        return rerun(run, warn, ignore, scratch, function)
    with recorded_request(run, scratch) as request:
        cwd = request.caller.cwd
    flags = [f"--keep={scratch}", "--ignore=" + ",".join(f'"{name}"' for name in ignore)]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "launcher", "rerun", str(run.dir), *flags],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        cwd=cwd,
    )
    if done.returncode not in (0, 1):
        raise UsageError(f"--check: run {run.id} could not be run again.\n\n{done.stderr[-6000:].strip()}")
    # A report begins with its verdict, and a traceback ends with its error.
    return not done.returncode, (done.stdout[:6000] or done.stderr[-6000:]).strip()

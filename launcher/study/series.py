"""Finds a result or logged metric by name, and reads it from many runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from launcher.errors import UsageError, did_you_mean
from launcher.runs.folder import METRICS
from launcher.runs.run import Run
from launcher.storage.metrics.run_log import read_history
from launcher.study.columns import Frame
from launcher.study.result_leaves import read_leaf, result_leaves
from launcher.study.scan import Report
from launcher.study.values import listing

_RUNS_TO_SEARCH = 200


@dataclass(frozen=True)
class SeriesInfo:
    """Describes a result or logged metric, without its values."""

    name: str
    logged: bool
    shape: tuple[int, ...]
    """The shape in the run where it was found. A logged metric's first axis is the step."""
    numeric: bool

    @property
    def full_names(self) -> list[str]:
        places = ["history"] if self.logged else ["results"] if self.shape else ["results", "metrics"]
        return [f"{place}.{self.name}" for place in places]

    @property
    def is_curve(self) -> bool:
        return self.numeric and len(self.shape) == 1


@dataclass(frozen=True)
class Series:
    values: np.ndarray
    steps: np.ndarray | None = None


def available_series(frame: Frame) -> Iterator[list[SeriesInfo]]:
    """Yields the results and logged metrics of each run in a sample, best `Quality` first."""
    rows = sorted(range(len(frame.runs)), key=frame.qualities.__getitem__)
    for row in rows[:: len(rows) // _RUNS_TO_SEARCH + 1]:
        run = frame.runs[row]
        try:
            with result_leaves(run) as leaves:
                found = [
                    SeriesInfo(name, False, leaf.shape, leaf.dtype.kind in "biuf")
                    for name, leaf in leaves.items()
                ]
            for name, log in read_history(run.dir / METRICS).items():
                found.append(SeriesInfo(name, True, log["value"].shape, log["value"].dtype.kind in "biuf"))
        except OSError:
            continue  # `collect` reports it.
        yield found


def locate(frame: Frame, name: str, flag: str) -> list[SeriesInfo]:
    """The result and the logged metric that `name` can mean. `results.NAME` and `history.NAME` choose."""
    known: dict[str, None] = {}
    for held in available_series(frame):
        found = [info for info in held if info.name == name] or [
            info for info in held if name in info.full_names
        ]
        if found:
            return found
        known.update(dict.fromkeys(info.name for info in held))
    if inside := [path for path in known if path.startswith(f"{name}/")]:
        raise UsageError(f"{flag}: '{name}' holds several arrays. Name one: {listing(inside)}.")
    offer = f"They have: {listing(known, 30)}." if known else "None of them has a readable result yet."
    raise UsageError(
        f"{flag}: no result or logged metric '{name}' in these runs.{did_you_mean(name, known)}\n{offer}"
    )


def jobs_with(frame: Frame, names: Sequence[str]) -> Frame:
    """Keeps the runs of jobs that produce any of `names`. Other jobs' hparams would add empty axes."""
    jobs = frame.fact("job")
    if len(jobs.distinct) < 2:
        return frame
    rows = []
    for job in jobs.distinct:
        its_rows = [row for row, value in enumerate(jobs.values) if value == job]
        if any(_gives(frame.subset(its_rows), name) for name in names):
            rows += its_rows
    return frame.subset(sorted(rows)) if rows else frame


def _gives(frame: Frame, name: str) -> bool:
    try:
        return any(name in run.metrics for run in frame.runs) or bool(locate(frame, name, ""))
    except UsageError:
        return False


def collect(frame: Frame, rows: Iterable[int], info: SeriesInfo, report: Report) -> dict[int, Series]:
    """The series of each of `rows` that has one. A run with a damaged file is reported and left out."""
    found = {}
    for row in rows:
        try:
            if series := _read(frame.runs[row], info):
                found[row] = series
        except OSError as error:
            report(f"Skipped a run: {error}")
    return found


def _read(run: Run, info: SeriesInfo) -> Series | None:
    if info.logged:
        log = read_history(run.dir / METRICS).get(info.name)
        return Series(log["value"], log["step"]) if log and len(log["step"]) else None
    if not info.shape and info.numeric and isinstance(value := run.metrics.get(info.name), int | float):
        return Series(np.asarray(value))
    with result_leaves(run, info.name) as leaves:
        return Series(read_leaf(leaves[info.name])) if leaves else None


def last_at_each_step(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """The steps in order, each once, and their values. A result's steps are its indices."""
    if series.steps is None:
        return np.arange(len(series.values)), series.values
    steps, from_end = np.unique(series.steps[::-1], return_index=True)
    return steps, series.values[::-1][from_end]

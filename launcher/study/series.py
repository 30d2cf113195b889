"""Finds a result or logged metric by name, and reads it from many runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from launcher.errors import UsageError, did_you_mean
from launcher.runs.folder import METRICS
from launcher.runs.metrics.reduction import is_curve, logged_names
from launcher.runs.run import Run
from launcher.storage.metrics.history import NO_CALL, Metric
from launcher.storage.metrics.pairing import positions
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


TIME = SeriesInfo("time", logged=True, shape=(), numeric=True)
"""As an axis: the time that the log keeps for each row."""


@dataclass(frozen=True)
class Series:
    values: np.ndarray
    steps: np.ndarray | None = None
    log: Metric | None = None
    """A logged metric's rows, with their stamps."""

    @property
    def is_curve(self) -> bool:
        return is_curve(self.values)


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
        return any(name in run.metrics for run in frame.runs) or bool(
            locate(frame, logged_names(name)[0], "")
        )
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
        log = read_history(run.dir / METRICS, stamps=True).get(info.name)
        return Series(log["value"], log["step"], log) if log and len(log["step"]) else None
    if not info.shape and info.numeric and isinstance(value := run.metrics.get(info.name), int | float):
        return Series(np.asarray(value))
    with result_leaves(run, info.name) as leaves:
        return Series(read_leaf(leaves[info.name])) if leaves else None


def places(y: Series, x: Series | None) -> np.ndarray:
    """Where each value of `y` lies on the axis `x`, or with None in time. NaN for a value beyond the axis."""
    if x is None:
        assert y.log is not None
        return _times(y.log)
    if y.log is None or x.log is None:
        if len(x.values) != len(y.values):
            raise UsageError(f"it has {len(x.values)} values and --y has {len(y.values)}. They must pair up.")
        return x.values
    found = positions(y.log, x.log)
    if len(old := found[y.log["call"] == NO_CALL]) and np.isnan(old).all() and not y.log["has_step"][0]:
        raise UsageError(
            "the log is from an older launcher and has no steps of the job's, so it cannot tell which values belong "
            "together. Plot against the step, or run it again."
        )
    return found


def _times(log: Metric) -> np.ndarray:
    if np.isnan(log["time"]).any():
        raise UsageError(
            "the rows have no time. Trials under --vmap are computed together, and an older launcher kept no times, "
            "also for a run that goes on from there. Plot against the step, or run it again without --vmap."
        )
    # Rows logged just after a checkpoint can outlast a resume, which starts the clock a moment before them.
    return np.maximum.accumulate(log["time"])


def last_at_each_step(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """The steps in order, each once, and their values. A result's steps are its indices."""
    if series.steps is None:
        return np.arange(len(series.values)), series.values
    steps, from_end = np.unique(series.steps[::-1], return_index=True)
    return steps, series.values[::-1][from_end]

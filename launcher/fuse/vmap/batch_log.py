"""Takes the rows that a batch logs, all trials at a time, and deals them out to the trials' own logs."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.fuse.vmap.result_template import refuse_tracer_text
from launcher.storage.metrics import history, recorder, traced
from launcher.storage.metrics.columns import Columns
from launcher.storage.metrics.rows import to_host
from launcher.storage.metrics.run_log import RunLog

NO_TRIAL = np.int32(-1)
_Block = tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]
"""Rows of one metric: the trial, the step, the value and the call of each."""


@dataclass(frozen=True)
class LogSite:
    """One call of `log` in the traced job."""

    layout: traced.Layout
    avals: Sequence[Any]


Rows = collections.deque[tuple[LogSite, np.ndarray, list[np.ndarray]]]
"""What a computation has logged and no trial has been given yet: the site, the trials, and their operands."""


def check_sites(sites: Sequence[LogSite]) -> None:
    """Raises now what an ordinary run would raise when it logs."""
    columns = Columns()
    for site in sites:
        zeros = [np.broadcast_to(np.zeros((), aval.dtype), aval.shape) for aval in site.avals]
        row = {name: value for name, value in traced.unpacked(site.layout, zeros) if name is not None}
        refuse_tracer_text(
            [*row, *(value.tolist() for value in row.values() if value.dtype.hasobject)], "logs"
        )
        history.declare(columns, row)


def _receive(operands: list[np.ndarray], can_end: bool, receiver: Callable[..., None]) -> None:
    trials, *values = operands
    if not trials.ndim:  # A program for one trial on each device has no `vmap`.
        trials, *values = (each[None] for each in operands)
    receiver(trials, values)


_TO_HOST = traced.host_call("launcher_to_host", _receive, broadcasts=True)


def send(
    receiver: Callable[[np.ndarray, list[np.ndarray]], None], trial: Any, operands: Sequence[Any]
) -> None:
    """For traced code. `receiver` gets each trial's position or `NO_TRIAL`, and each operand for all the trials."""
    _TO_HOST.bind(trial, *operands, receiver=receiver)


def _kind(block: _Block) -> Any:
    _, steps, values, _ = block
    return None if steps is None else steps.dtype.str, values.dtype.name, values.shape[1:]


def _with_one_step(block: _Block) -> _Block:
    """Under the job's own `vmap`, each element has its step. NaN stands for steps that differ."""
    trials, steps, values, calls = block
    if steps is None or steps.ndim == 1:
        return block
    steps = steps.reshape(len(steps), -1)
    agree = (steps == steps[:, :1]).all(axis=1)
    return trials, steps[:, 0] if agree.all() else np.where(agree, steps[:, 0], np.nan), values, calls


class BatchLog:
    """The computation only queues its rows. One thread deals them out and writes them, many steps at a time."""

    def __init__(self, waiting: Rows, logs: Sequence[RunLog | None]) -> None:
        self._waiting, self._logs = waiting, logs
        self._calls = itertools.count()
        self._ended = threading.Event()
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """After the block, every row that has arrived is in its log."""
        writer = threading.Thread(target=self._keep_writing, name="launcher-log", daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._ended.set()
            writer.join()
            self._deal()
        if self._failure:
            raise self._failure

    def _keep_writing(self) -> None:
        rest = recorder.FLUSH_SECONDS
        try:
            while not self._ended.wait(rest):
                began = time.monotonic()
                self._deal()
                for log in self._logs:
                    if log is not None and not self._ended.is_set():
                        log.flush()
                rest = recorder.rest_after(time.monotonic() - began)
        except Exception as error:
            self._failure = error

    def _deal(self) -> None:
        metrics: dict[str, list[_Block]] = {}
        for _ in range(len(self._waiting)):
            site, trials, operands = self._waiting.popleft()
            row = dict(traced.unpacked(site.layout, operands, trials.shape))
            steps = row.pop(None, None)
            calls = np.full(len(trials), next(self._calls))
            for name, values in row.items():
                metrics.setdefault(name, []).append(_with_one_step((trials, steps, values, calls)))
        for name, blocks in metrics.items():
            for _, alike in itertools.groupby(blocks, _kind):
                columns = (
                    None if parts[0] is None else np.concatenate(parts) for parts in zip(*alike, strict=True)
                )
                self._deal_metric(name, *columns)

    def _deal_metric(self, name: str, trials: Any, steps: Any, values: Any, calls: Any) -> None:
        rows = np.flatnonzero(trials != NO_TRIAL)
        if steps is not None:
            steps = to_host("step", steps)
            is_finite = np.isfinite(steps[rows])
            for log in filter(None, (self._logs[trial] for trial in np.unique(trials[rows[~is_finite]]))):
                log.drop(f"A logged {name!r} was dropped, because its step is not one finite number.")
            rows = rows[is_finite]
        rows = rows[np.argsort(trials[rows], kind="stable")]
        values = to_host(name, values)
        for own in np.split(rows, np.flatnonzero(np.diff(trials[rows])) + 1) if len(rows) else ():
            log = self._logs[trials[own[0]]]
            assert log is not None
            log.extend(name, None if steps is None else steps[own], values[own], calls[own])

"""Follows what a job logs, and ends the job when its trial is pruned."""

import collections
import contextlib
import logging
import math
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from launcher.errors import UsageError
from launcher.job.pruning.state import MARK_RATIOS, Entrant, PruningState
from launcher.runs import folder
from launcher.runs.record import Verdict
from launcher.runs.spec import Trial
from launcher.storage.files.primary_process import is_first_process
from launcher.storage.metrics.run_log import RunLog


class Pruned(BaseException):
    """Unwinds the job. No `Exception`, so that the job lets it pass."""


def asks_to_prune(error: BaseException) -> bool:
    kinds = type(error).__mro__
    return isinstance(error, Pruned) or any(
        kind.__name__ == "TrialPruned" and kind.__module__.startswith("optuna") for kind in kinds
    )


class Pruner:
    """Of one attempt, whose record it changes through `update`.

    Trials are compared at *marks*, which are steps that grow by a constant ratio. Only there does `log` wait for
    the device or touch a file.
    """

    def __init__(self, output_dir: Path, trial: Trial, log: RunLog, update: Callable[..., None]) -> None:
        self._trial, self._log, self._update = trial, log, update
        self._is_pruned = False
        self._pruning = pruning = trial.pruning if is_first_process() else None
        self._rows: collections.deque[tuple[float, float]] = collections.deque()
        self._lock = threading.RLock()
        self._step: float | None = None
        self._stride: float | None = None
        self._unheard = 0
        self._least = math.inf
        self._curve: dict[int, float] = {}
        self._mark, self._due = -1, math.inf
        self._contest: PruningState | None = None
        if pruning is None:
            return
        update(prunable=True)
        log.on_row = self._hear
        if pruning.contest:
            place = folder.contest_folder(output_dir, pruning.contest)
            self._contest = PruningState(place, pruning, setting := trial.setting or trial.id)
            with _sparing_the_job():
                if (record := folder.earlier_record(output_dir / trial.id)) and record.attempt:
                    self._contest.enter(Entrant(setting, trial.id, record.attempt))
        self._due = self._step_of(0)

    def _step_of(self, mark: int) -> float:
        assert self._pruning is not None
        return round((self._pruning.after or 1) * MARK_RATIOS[self._pruning.rule] ** mark, 6)

    def _mark_at(self, step: float, mark: int = -1) -> int:
        while self._step_of(mark + 1) <= step:
            mark += 1
        return mark

    def _loss(self, value: float) -> float:
        return -value if self._pruning and self._pruning.maximize else value

    def resume(self, history: dict[str, dict[str, Any]]) -> None:
        """Takes up what an earlier attempt has logged."""
        rows = history.get(self._pruning.metric) if self._pruning else None
        if rows is not None and rows["value"].ndim == 1 and rows["value"].dtype.kind in "biuf":
            mark = -1
            for step, value in zip(rows["step"].tolist(), rows["value"].tolist(), strict=True):
                self._step, mark = step, self._mark_at(step, mark)
                if math.isfinite(value):
                    self._least = min(self._least, self._loss(value))
                    self._curve.setdefault(mark, self._loss(value))

    def _hear(self, name: str, step: float, value: Any) -> None:
        """From any thread, as the value reaches the host."""
        if self._pruning and name == self._pruning.metric and not value.shape and value.dtype.kind in "biuf":
            self._rows.append((step, float(value)))

    def after_log(self, step: Any, names: Collection[str]) -> None:
        """Raises `Pruned` if the job must end."""
        with self._lock:
            if self._pruning and self._pruning.metric in names:
                self._unheard += 1
                if self._may_decide_at(step):
                    self._log.fetch()
            while self._rows and not self._is_pruned:
                self._judge(*self._rows.popleft())
            if self._is_pruned:
                raise Pruned

    def _may_decide_at(self, step: Any) -> bool:
        """A step that is left out, or still being computed, is guessed from the last two."""
        if step is None or (hasattr(step, "is_ready") and not step.is_ready()):
            if self._step is None or self._stride is None:
                return True
            step = self._step + self._unheard * self._stride
        ends_at = self._trial.ends_at
        return float(step) >= (self._due if ends_at is None else min(self._due, ends_at))

    def _judge(self, step: float, value: float) -> None:
        assert self._pruning is not None
        trial, rule, loss = self._trial, self._pruning.rule, self._loss(value)
        if self._step is not None and step > self._step:
            self._stride = step - self._step
        self._step, self._unheard = step, max(self._unheard - 1, 0)
        contest = self._contest if trial.ends_at is None and not trial.must_finish else None
        if not math.isfinite(value):
            cause = f"{self._pruning.metric} was {value}"
            if contest:
                with _sparing_the_job():
                    contest.withdraw(trial.id, cause)
            return self._decide("non-finite", step, value, cause)
        self._least = min(self._least, loss)
        if trial.ends_at is not None and step >= trial.ends_at:
            return self._decide(rule, step, value, "another run of its setting was pruned there")
        if step < self._due:
            return None
        self._mark = self._mark_at(step, self._mark)
        self._due, reason = self._step_of(self._mark + 1), None
        self._curve.setdefault(self._mark, loss)
        if contest:
            with _sparing_the_job():
                reason = contest.objection(trial.id, self._mark, step, loss, self._least)
        return self._decide(rule, step, value, reason) if reason else None

    def _decide(self, rule: str, step: float | None, value: float | None, reason: str) -> None:
        if not self._is_pruned and (rule == "job" or not self._trial.must_finish):
            metric = self._pruning.metric if self._pruning and value is not None else None
            self._update(pruned=Verdict(rule, step, metric, value, reason))
            self._is_pruned = True

    def prune(self, reason: str) -> None:
        """For a job that prunes itself."""
        if not self._trial.must_finish:
            self.note_pruned(reason)
            raise Pruned

    def note_pruned(self, reason: str) -> None:
        self._log.fetch()
        self._decide("job", self._log.last_step, None, reason or "the job asked for it")

    def finish(self) -> None:
        """For a job that has run to its end, once the log is closed."""
        if self._pruning is None:
            return
        self._update(last_step=(step := self._rows[-1][0] if self._rows else self._step))
        if self._contest and step is not None:
            with _sparing_the_job():
                self._contest.finish(step, self._curve)


@contextlib.contextmanager
def _sparing_the_job() -> Iterator[None]:
    try:
        yield
    except (OSError, UsageError) as error:
        logging.getLogger("launcher").warning("This trial cannot be compared with the others: %s", error)

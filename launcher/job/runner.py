"""Runs trials the ordinary way inside a worker, each with a new import of the job, and reports them as events."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil

from launcher.errors import UsageError
from launcher.job import cached
from launcher.job.attempt import AlreadyEnded, Attempt, Busy
from launcher.job.execute import execute
from launcher.job.group import joining
from launcher.job.loaded_job import Plan
from launcher.job.process import signals
from launcher.job.process.buffers import live_bytes
from launcher.job.reloader import NeedsNewProcess, Reloader
from launcher.runs.events import Event, Finished, Listening, Notice, Preparing, Returned, Started, Task
from launcher.runs.spec import Trial

_GROWTH_ALLOWED = 400 * 2**20
_LEAST_SECONDS_OF_SLOW_IMPORTS = 0.25
_LEAST_SHARE_OF_SLOW_IMPORTS = 0.25
_DEVICE_ERRORS = ("JaxRuntimeError", "XlaRuntimeError", "MemoryError")
"""After one of these the device may refuse all further work."""


class _Growth:
    """Tells when a worker has grown well past what its first trial needed, on the host or on its device."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._first: tuple[int, int] | None = None

    def is_excessive(self) -> bool:
        """Between trials. What `cached` keeps has a bound of its own."""
        now = self._process.memory_info().rss - cached.kept_bytes(), live_bytes() - cached.kept_bytes()
        first = self._first = self._first or now
        sizes = zip(now, first, strict=True)
        return any(size - start > max(_GROWTH_ALLOWED, start // 2) for size, start in sizes)


class TrialRunner:
    """`send` may be called from several threads."""

    def __init__(self, send: Callable[[Event | Preparing | Listening], None]) -> None:
        self.send = send
        self.job = Reloader(self.say)
        self._growth = _Growth()
        self._said: set[str] = set()
        self._trial_seconds = 0.0
        self._has_traced = False
        self.is_spent = False
        """Whether a trial has left this process unfit for another. Others only read it, and call `retire`."""

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.send(Notice(text))

    def retire(self) -> None:
        self.is_spent = True

    def note_trace(self) -> None:
        """Hears that the job was traced, after which a library may hold a dead tracer."""
        self._has_traced = True

    def plan(self, trial: Trial) -> Plan:
        try:
            plan = self.job.session.plan(trial.point)
            if plan.id != trial.id:
                raise UsageError(
                    "The job's parameters have changed since this sweep was planned. Start it again: finished "
                    "trials are kept."
                )
        except UsageError:
            self.job.refuse("a later import of the job has other parameters than the first")
            raise
        return plan

    def run_task(self, task: Task) -> None:
        [trial] = task.trials
        if not self.run(trial):
            self.send(Returned((task,)))

    def begin(self, trial: Trial, plan: Plan, *, in_batch: bool = False) -> Attempt | None:
        """Takes the trial's folder, or else reports what became of the trial."""
        setup = self.job.session.setup
        # The processes of a group might not agree.
        if setup.deadline and time.time() > setup.deadline and not trial.has_begun and not setup.distributed:
            self.send(Finished(trial, "unstarted", trial.replaces))
            return None
        try:
            attempt = joining.begin(self.job.session, plan, trial)
        except Busy:
            self.send(Returned.singly([trial], busy=True))
        except AlreadyEnded as ended:
            self.send(Finished.of(trial, ended.record, elsewhere=True))
        except (OSError, UsageError) as error:
            self.send(Finished(trial, "failed", trial.replaces, f"its folder cannot be used: {error}"))
        else:
            self.send(Started(trial.id, in_batch))
            return attempt
        return None

    def run(self, trial: Trial, on_result: Callable[[Any], None] = lambda result: None) -> bool:
        """Runs one trial the ordinary way. False if it needs a new process."""
        start = time.monotonic()
        try:
            self.job.fresh(trial.point)
            plan = self.plan(trial)
        except NeedsNewProcess:
            return False
        with signals.held():
            if (attempt := self.begin(trial, plan)) is None:
                return True
            self._execute(trial, attempt, on_result)
        del plan, attempt  # They hold values of the job's types.
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
        self.job.unload()
        if not self.job.obstacle and self._growth.is_excessive():
            self.retire()
            self.say(
                "A worker is replaced when its memory has grown. A library keeps something of each trial."
            )
        self._trial_seconds += time.monotonic() - start
        least = max(_LEAST_SECONDS_OF_SLOW_IMPORTS, _LEAST_SHARE_OF_SLOW_IMPORTS * self._trial_seconds)
        if self.job.import_seconds > least:
            self.say(
                "Each trial imports the job anew, and that takes much of its time. If the import loads or computes "
                "data, do so in a function with @launcher.cached."
            )
        return True

    def _execute(self, trial: Trial, attempt: Attempt, on_result: Callable[[Any], None]) -> None:
        try:
            record, error = execute(
                attempt,
                echo=False,
                guard=self.job.running,
                on_wait=self.say,
                on_result=on_result,
                on_listening=lambda: self.send(Listening()),
            )
        except OSError as failure:
            self.send(Finished(trial, "failed", trial.replaces, f"its record cannot be written: {failure}"))
            return
        kind = type(error).__name__
        # If some library has kept a tracer of ours, that is no fault of this trial either.
        if isinstance(error, NeedsNewProcess) or (self._has_traced and kind == "UnexpectedTracerError"):
            self.is_spent = True
            again = replace(trial, replaces=record["attempt"], resume=attempt.resumes, has_begun=True)
            self.send(Returned.singly([again]))
        else:
            self.send(Finished.of(trial, record, tuple(attempt.remarks())))
        self.is_spent |= attempt.has_abandoned or kind in _DEVICE_ERRORS

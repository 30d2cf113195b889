"""A worker's side: runs the trials that it is sent, each with a new import of the job."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import psutil

from launcher.backends.worker.messages import Check, Checked, Idle, Load, Loaded, Refused
from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.fuse.runner import FusedTask
from launcher.job import cached
from launcher.job.attempt import AlreadyEnded, Attempt, Busy
from launcher.job.code import tracebacks
from launcher.job.execute import execute
from launcher.job.process import signals
from launcher.job.process.buffers import live_bytes
from launcher.job.reloader import NeedsNewProcess, Reloader
from launcher.job.session import Plan
from launcher.runs.events import Finished, Notice, Returned, Started, Task
from launcher.runs.spec import Trial

_GROWTH_ALLOWED = 400 * 2**20
_LEAST_SECONDS_OF_SLOW_IMPORTS = 0.25
_LEAST_SHARE_OF_SLOW_IMPORTS = 0.25


def _die_with_owner(lifeline: int) -> None:
    """Kills this process group, the job's own children included, when the owner's end of the pipe closes."""
    if hasattr(fcntl, "F_SETSIG"):  # The kernel does it, even while a job's C code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


class _Growth:
    """Tells when a worker has grown well past what its first trial needed, on the host or on its device."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._first: tuple[int, int] | None = None

    def is_excessive(self) -> bool:
        """Between trials. What `cached` keeps has a bound of its own."""
        now = self._process.memory_info().rss - cached.kept_bytes(), live_bytes() - cached.kept_bytes()
        first = self._first = self._first or now
        return any(
            size - start > max(_GROWTH_ALLOWED, start // 2) for size, start in zip(now, first, strict=True)
        )


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._growth = _Growth()
        self._said: set[str] = set()
        self._trial_seconds = 0.0
        self.job = Reloader(self._say_once)
        self.spent = False
        self.has_traced = False

    def send(self, message: object) -> None:
        with self._sending:  # Fused trials are written, and reported, by several threads.
            self._connection.send(message)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.send(Notice(text))

    def handle(self, request: Load | Check | Task) -> None:
        try:
            if isinstance(request, Load):
                self.job.use(request.setup)
                self.send(Loaded())
            elif isinstance(request, Check):
                self._check(request)
            else:
                self._run_task(request)
                self._report_idle()
        except UsageError as error:
            self.send(
                Refused(
                    f"{error}\n{tracebacks.formatted(error.__cause__)}" if error.__cause__ else str(error)
                )
            )

    def _report_idle(self) -> None:
        if obstacle := self.job.obstacle:
            self._say_once(f"A worker is replaced after its trial when {obstacle}.")
        self.send(Idle(self.spent or bool(obstacle), self.job.is_hopeless))

    def _check(self, request: Check) -> None:
        try:
            session = self.job.fresh()
            ids = [self._checked(point).id for point in request.points]
        except NeedsNewProcess:
            return self._report_idle()
        setup = (
            replace(session.setup, hparams=(), sources=session.sources.texts())
            if request.wants_setup
            else None
        )
        self.send(Checked(ids, setup))

    def _checked(self, point: Any) -> Plan:
        try:
            return self.job.session.plan(point)
        except UsageError as error:
            raise UsageError(
                f"{error}\nIn the trial {untyped(dict(point))}." if point else str(error)
            ) from None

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

    def _run_task(self, task: Task) -> None:
        if task.fuse:
            try:
                self.job.fresh()
                fused = FusedTask(self, task)
            except NeedsNewProcess:
                return self.send(Returned(task.trials, tasks=(task,)))
            fused.run()
            return self.job.unload()
        for index, trial in enumerate(task.trials):
            if self.spent or not self.run(trial):
                self.send(Returned(task.trials[index:]))
                return

    def begin(self, trial: Trial, plan: Plan, **fields: Any) -> Attempt | None:
        """Takes the trial's folder, or else reports what became of the trial."""
        try:
            attempt = Attempt.begin(self.job.session, plan, trial, **fields)
        except Busy:
            self.send(Returned((trial,), busy=True))
        except AlreadyEnded as ended:
            self.send(Finished.of(trial, ended.record, elsewhere=True))
        except (OSError, UsageError) as error:
            self.send(Finished(trial, "failed", trial.replaces, f"its folder cannot be used: {error}"))
        else:
            self.send(Started(trial.id, attempt.record["fused"]))
            return attempt
        return None

    def run(self, trial: Trial, on_result: Callable[[Any], None] = lambda result: None) -> bool:
        """Runs one trial the ordinary way. False if it needs a new process."""
        start = time.monotonic()
        try:
            self.job.fresh()
            plan = self.plan(trial)
        except NeedsNewProcess:
            return False
        with signals.held():
            if not self._execute(trial, plan, on_result):
                return True
        del plan
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
        self.job.unload()
        self.spent |= self._growth.is_excessive()
        self._trial_seconds += time.monotonic() - start
        least = max(_LEAST_SECONDS_OF_SLOW_IMPORTS, _LEAST_SHARE_OF_SLOW_IMPORTS * self._trial_seconds)
        if self.job.import_seconds > least:
            self._say_once(
                "Each trial imports the job anew, and that takes much of its time. If the import loads or computes "
                "data, do so in a function with @launcher.cached."
            )
        return True

    def _execute(self, trial: Trial, plan: Plan, on_result: Callable[[Any], None]) -> bool:
        """Reports the trial, and returns whether it was begun."""
        if (attempt := self.begin(trial, plan)) is None:
            return False
        try:
            outcome = execute(attempt, echo=False, guard=self.job.running, on_result=on_result)
        except OSError as error:
            self.send(Finished(trial, "failed", trial.replaces, f"its record cannot be written: {error}"))
            return True
        kind = type(outcome.error).__name__
        # If some library has kept a tracer of ours, that is no fault of this trial either.
        if isinstance(outcome.error, NeedsNewProcess) or (
            self.has_traced and kind == "UnexpectedTracerError"
        ):
            self.spent = True
            again = replace(trial, replaces=outcome.record["attempt"], resume=attempt.resumes)
            self.send(Returned((again,)))
        else:
            self.send(Finished.of(trial, outcome.record, tuple(attempt.remarks())))
        # After one of these the device may refuse all further work.
        self.spent |= attempt.has_abandoned or kind in ("JaxRuntimeError", "XlaRuntimeError", "MemoryError")
        return True


def _requests(connection: Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError, OSError):
        while (request := connection.recv()) is not None:
            yield request


def main(descriptor: int, lifeline: int) -> None:
    _die_with_owner(lifeline)
    for inherited in (descriptor, lifeline):
        os.set_inheritable(inherited, False)
    faulthandler.enable()
    # Workers share the cache without a lock. One that meets a half-written entry compiles for itself.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    connection = Connection(os.dup(descriptor))  # The owner takes the closing of the last copy for the exit.
    server = Server(connection)
    with signals.interruptible(), server.job.installed():
        for request in _requests(connection):
            server.handle(request)

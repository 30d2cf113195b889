"""The inside of a worker process: it answers its owner's requests, and hands each task to a runner."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from launcher.backends.worker.messages import Check, Checked, Idle, JobFiles, Load, Loaded, Refused
from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.fuse.runner import run_task
from launcher.fuse.varying_numbers import group_of
from launcher.jax_compat import sharing
from launcher.job.code import tracebacks
from launcher.job.group import joining
from launcher.job.loaded_job import Session
from launcher.job.process import signals
from launcher.job.reloader import NeedsNewProcess
from launcher.job.runner import TrialRunner
from launcher.runs.events import Task
from launcher.runs.spec import Setup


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


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self.runner = TrialRunner(self._send)
        self.lifetime = contextlib.ExitStack()
        self._setup: Setup | None = None

    def _send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def handle(self, request: Load | Check | Task) -> None:
        try:
            if isinstance(request, Load):
                self._send(self._load(request.setup))
            elif isinstance(request, Check):
                self._send(self._check(request))
            else:
                run_task(self.runner, request)
                self._send(self._idle())
        except NeedsNewProcess:
            self._send(Idle(spent=True) if isinstance(request, Check) else self._idle())
        except UsageError as error:
            cause = f"\n{tracebacks.formatted(error.__cause__)}" if error.__cause__ else ""
            self._send(Refused(f"{error}{cause}"))

    def _idle(self) -> Idle:
        job = self.runner.job
        if job.obstacle and not (self._setup and self._setup.distributed):
            self.runner.say(f"A worker is replaced after its trial when {job.obstacle}.")
        return Idle(self.runner.is_spent or bool(job.obstacle), job.is_hopeless)

    def _load(self, setup: Setup) -> Loaded:
        if self._setup is None:
            self.lifetime.enter_context(joining.managed(setup))
        self._setup = setup
        if setup.fuse:
            sharing.start(self.runner.say)
        self.runner.job.use(setup)
        if setup.sources is not None:
            return Loaded(None)
        return Loaded(_files_of(self.runner.job.session))

    def _check(self, request: Check) -> Checked:
        session, checked = self.runner.job.fresh(request.points[0]), []
        for point in request.points:
            try:
                plan = session.plan(point)
            except UsageError as error:
                where = f"\nIn the trial {untyped(dict(point))}." if point else ""
                raise UsageError(f"{error}{where}") from None
            group = (
                f"{group_of(plan.configuration)}{session.gin_choice}{session.parent}"
                if request.groups
                else ""
            )
            checked.append((plan.id, group))
        return Checked(checked, _files_of(session) if session.gin_choice or session.parent else None)


def _files_of(session: Session) -> JobFiles:
    setup, job = session.setup, replace(session.job, shipped=None)
    return JobFiles(job, setup.gin_texts, setup.modules, setup.launch, session.sources.texts())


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
    connection = Connection(os.dup(descriptor))  # So that the socket closes only when the process exits.
    server = Server(connection)
    with signals.interruptible(), server.runner.job.installed(), server.lifetime:
        for request in _requests(connection):
            server.handle(request)

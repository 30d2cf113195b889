"""Controls one worker process from outside: sends it tasks, times its trials, and records them if it dies."""

import contextlib
import multiprocessing.connection
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.backends.machine import MachineShare
from launcher.backends.worker.messages import Check, Checked, Idle, JobFiles, Load, Loaded, Refused
from launcher.backends.worker.process import Process, describe_exit
from launcher.errors import UsageError, say
from launcher.job.process import signals
from launcher.runs.choice import with_choice
from launcher.runs.events import Event, Finished, Listening, Notice, Preparing, Returned, Started, Task
from launcher.runs.folder import LOCK, LOG, record_lost
from launcher.runs.record import RECORD
from launcher.runs.spec import Setup, Trial
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.locks import is_locked
from launcher.storage.files.paths import as_path, is_remote

_SECONDS_TO_STOP = 1.2
_SECONDS_TO_EXIT = 10
_SECONDS_TO_RECORD = 1
_MOST_DEATHS_BEFORE_A_TRIAL = 4


class Worker:
    """Runs one task at a time in a warm process, which is started when needed and replaced when lost.

    `path` and `cwd` are the process's `sys.path` and working directory, by default this one's.
    """

    def __init__(
        self,
        setup: Setup,
        share: MachineShare,
        *,
        timeout: float | None = None,
        isolate: bool = False,
        path: Sequence[str] | None = None,
        cwd: str | None = None,
    ) -> None:
        self.setup = setup
        self.shares: Sequence[MachineShare] = [share]
        self._timeout, self._isolate, self._cwd = timeout, isolate, cwd
        self._path = [os.path.abspath(entry) for entry in (sys.path if path is None else path)]
        self._process: Process | None = None
        self._unsent: Task | None = None
        self._loads = 0
        """How many `Load` requests are unanswered."""
        self._open: dict[str, Trial] = {}
        self._started: dict[str, float] = {}
        self._task = Task(())
        self._in_batch: set[str] = set()
        self._preparing: float | None = None
        """Since when the process works for the whole task."""
        self._notice_if_lost = ""
        self._deaths_before_a_trial = 0
        self._has_worked = False
        self._leaving: float | None = None
        """When a process that was told to exit is killed. Until it is gone it may hold the device."""
        self._is_listening = False
        self.busy = False
        self.death: str | None = None
        """How its last process ended, if that was not as planned."""
        self.members: list[Worker] = []
        """Other workers that are waited for and stopped with this one."""

    @property
    def working(self) -> bool:
        return self.busy and self._leaving is None and bool(self._open)

    def start(self) -> None:
        if self._process is None:
            self._process = Process(self.shares[0], self._path, self._cwd)
            self._loads = 1
            self._process.send(Load(self.setup))

    def use(self, setup: Setup) -> None:
        """Goes on with the setup that `LocalBackend.resolve` has made."""
        self.setup = setup
        if self._process:
            self._loads += 1
            self._process.send(Load(setup))

    def load(self, warn: Callable[[str], None]) -> JobFiles:
        """Waits for the first import of the job."""
        return self._await(Loaded, None, warn).found

    def check(self, request: Check, warn: Callable[[str], None]) -> Checked:
        self._choose(request.points[0])
        return self._await(Checked, request, warn)

    def _choose(self, point: Mapping[str, Any]) -> None:
        """A new process imports the job as `point` needs it, since some jobs can be imported only once."""
        self.setup = with_choice(self.setup, point)

    def _await(self, answer: type, request: Check | None, warn: Callable[[str], None]) -> Any:
        """Sends `request` once the job is loaded, again to a new process if this one ends, and waits."""
        while True:
            self.start()
            assert self._process is not None
            unsent = request
            try:
                while True:
                    if unsent and not self._loads:
                        self._process.send(unsent)
                        unsent = None
                    for event in self._handle(message := self._process.connection.recv()):
                        if isinstance(event, Notice):
                            warn(event.text)
                    if isinstance(message, answer):
                        return message
            except (EOFError, OSError):
                self._lost()

    def submit(self, task: Task) -> None:
        self._choose(task.trials[0].point)
        self.start()
        self.busy, self._unsent, self._task = True, task, task
        self._open = {trial.id: trial for trial in task.trials}
        self._send_task()

    def _send_task(self) -> None:
        # Not while the job is being imported, so that a failed import is refused only once.
        if self._process and self._unsent and not self._loads:
            self._process.send(self._unsent, is_idle=True)
            self._unsent = None

    def _handle(self, message: Any) -> list[Event]:
        if isinstance(message, Refused):
            if not self._has_worked or not self.working:
                raise UsageError(message.message)
            # Something that the import needs has gone in mid-sweep. That must not cost the other workers their trials.
            trials = self._open.values()
            self._open, self._unsent, self._leaving = {}, None, 0
            return [Finished(trial, "failed", trial.replaces, message.message) for trial in trials]
        if isinstance(message, Loaded):
            self._loads -= 1
            self._send_task()
            return []
        if isinstance(message, Listening):
            self._is_listening = True
            return []
        if isinstance(message, Preparing):
            self._preparing, self._notice_if_lost = time.monotonic(), message.notice
            return []
        if isinstance(message, Idle):
            self._isolate |= message.isolate
            self.busy, self._preparing = message.spent or self._isolate, None
            if self._process and self.busy:
                self._process.send(None)
                self._leaving = time.monotonic() + _SECONDS_TO_EXIT
            return []
        if isinstance(message, Started):
            self._deaths_before_a_trial, self._preparing, self._has_worked = 0, None, True
            self._started[message.id] = time.monotonic()
            if message.in_batch:
                self._in_batch.add(message.id)
        elif isinstance(message, Finished | Returned):
            self._is_listening = False
            for trial in [message.trial] if isinstance(message, Finished) else message.trials:
                del self._open[trial.id]
                self._started.pop(trial.id, None)
                self._in_batch.discard(trial.id)
        return [message]

    def events(self) -> list[Event]:
        """What has happened since the last call. Does not wait."""
        events: list[Event] = []
        try:
            while self._process:
                # A forked child of the job can keep the connection open after the worker has died.
                dead = self._process.popen.poll() is not None
                if self._process.connection.poll():
                    events += self._handle(self._process.connection.recv())
                elif dead:
                    raise EOFError
                else:
                    break
        except (EOFError, OSError):
            return events + self._lost()
        if self._leaving is not None and time.monotonic() > self._leaving:
            return events + self._lost("it did not exit")
        since = min(self._started.values(), default=self._preparing)
        if self._timeout and since is not None and time.monotonic() - since > self._timeout:
            events += self._lost(f"it ran past the --timeout of {self._timeout:g} s")
        return events

    def kill(self, cause: str) -> list[Event]:
        return self._lost(cause) if self._process else []

    def _may_be_saving(self) -> bool:
        """Reads what the process has said so far, and says whether its job is using the grace period."""
        with contextlib.suppress(EOFError, OSError):
            while self._process and self._process.connection.poll():
                if isinstance(message := self._process.connection.recv(), Listening | Finished):
                    self._is_listening = isinstance(message, Listening)
            return self._is_listening
        return False

    def _lost(self, cause: str | None = None) -> list[Event]:
        assert self._process is not None
        status, output = self._process.end(0 if cause else 1)
        self._process, self._unsent, self.busy = None, None, False
        if self._leaving is not None:
            self._leaving = None
            return []
        self.death, self._is_listening = cause or describe_exit(status), False
        self._deaths_before_a_trial += not self._started and self._preparing is None
        if self._deaths_before_a_trial >= _MOST_DEATHS_BEFORE_A_TRIAL:
            death, last = describe_exit(status), output[-4000:].decode(errors="replace")
            raise UsageError(f"The worker keeps dying before any trial: {death}.\n{last}".rstrip())
        return self._record_lost_trials("killed", self.death, output)

    def _record_lost_trials(self, status: str, cause: str | None, output: bytes) -> list[Event]:
        """Records or returns the trials that the process had when it ended."""
        events: list[Event] = []
        for id in self._started:
            trial = self._open.pop(id)
            # Each trial of a batch runs again by itself, so that only the guilty one fails.
            again = id in self._in_batch
            ending = ("interrupted", None) if again else (status, cause)
            try:
                folder = as_path(self.setup.output_dir) / id
                record = record_lost(folder, *ending)
                if record and is_remote(folder) and not (folder / LOG).exists():
                    write_bytes(folder / LOG, output)
                gone = record is None and not is_locked(folder / LOCK) and not (folder / RECORD).exists()
            except OSError:
                gone = True
            if gone:  # The store cannot be reached, or the job has emptied its own folder.
                events.append(Finished(trial, status, trial.replaces, cause))
            elif record is None or (again and record["status"] == "interrupted"):
                events.append(Returned.singly([trial], busy=record is None))
            else:
                events.append(Finished.of(trial, record))
        if (rest := tuple(self._open.values())) and self._preparing is None:
            events.append(Returned((replace(self._task, trials=rest),)))
        elif rest:
            events += [Returned.singly(rest), Notice(f"{self._notice_if_lost} {cause}.")]
        self._open, self._started, self._in_batch, self._preparing = {}, {}, set(), None
        return events


def _with_processes(workers: Iterable[Worker]) -> list[tuple[Worker, Process]]:
    return [
        (each, each._process) for worker in workers for each in (worker, *worker.members) if each._process
    ]


def wait(workers: Iterable[Worker], timeout: float) -> None:
    """Returns when one of `workers` has something to say, or after `timeout` seconds."""
    multiprocessing.connection.wait([process.connection for _, process in _with_processes(workers)], timeout)


def _await_exits(live: list[tuple[Worker, Process]], hurry: bool, is_urgent: Callable[[], bool]) -> None:
    start, grace = time.monotonic(), 0.0
    while alive := [worker for worker, process in live if process.popen.poll() is None]:
        saving = [worker for worker in alive if worker._may_be_saving()]
        if saving and not grace and (grace := saving[0].setup.grace):
            say(f"Running jobs have {grace:g} s to save and return. Ctrl-C again stops them at once.")
        if is_urgent():
            return
        seconds = _SECONDS_TO_STOP if hurry or signals.received() else _SECONDS_TO_EXIT
        if (waited := time.monotonic() - start) > seconds + grace:
            return
        if waited > seconds:
            if not saving:
                return
            for worker, process in live:
                if worker in alive and worker not in saving:
                    process.popen.kill()
        time.sleep(0.005)


def stop(
    workers: Iterable[Worker], *, hurry: bool, is_urgent: Callable[[], bool] = signals.is_urgent
) -> None:
    """Ends the workers' processes. A running trial gets a moment to record its interruption, or the grace period."""
    live = _with_processes(workers)
    for worker, process in live:
        if worker.working or worker._loads or hurry:
            process.popen.terminate()
        else:  # An orderly exit, since the job may have exit handlers with work to do.
            process.send(None)
    _await_exits(live, hurry, is_urgent)
    recorders = []
    for worker, process in live:
        output = process.end()[1]
        worker._process, worker._leaving, worker.busy, worker._loads = None, None, False, 0
        worker._started = dict.fromkeys(worker._open, 0)  # Their `Started` may still be unread.
        ending = "interrupted", None, output
        recorders.append(threading.Thread(target=worker._record_lost_trials, args=ending, daemon=True))
        recorders[-1].start()
    # A store that does not answer must not hold up Ctrl-C. A record that is left reads as `killed`.
    deadline = time.monotonic() + _SECONDS_TO_RECORD
    for recorder in recorders:
        recorder.join(max(deadline - time.monotonic(), 0) if signals.received() else None)

"""An attempt that several processes make together. Process 0 owns the folder, and the others follow it."""

import atexit
import contextlib
import os
import sys
import threading
import time
import uuid
from typing import Any

from launcher.errors import UsageError, say
from launcher.jax_compat import distributed
from launcher.job.attempt import AlreadyEnded, Attempt, Busy
from launcher.job.group.shared_stop import SharedStop
from launcher.job.loaded_job import LoadedJob, Plan
from launcher.job.process import signals
from launcher.job.used import recording
from launcher.job.used.recording import Used
from launcher.runs import folder
from launcher.runs.record import Record
from launcher.runs.spec import Trial
from launcher.storage.files.atomic import remove, write_bytes
from launcher.storage.group_channel import GroupChannel

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_UNWIND = 1.0
_SECONDS_TO_SEE_A_FILE = 10
_SECONDS_TO_LEAVE = 3
_SECONDS_TO_EXIT = 8


class ProcessFailed(Exception):
    """The job has raised in another process of the group."""


def _after(seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def _disagreement(channel: GroupChannel, loaded: LoadedJob, plan: Plan) -> str | None:
    """Why the processes cannot share one folder, if they cannot. Raises if they are not one run at all."""
    hidden, token = loaded.output_dir / folder.HIDDEN, f"group-{uuid.uuid4().hex}"
    if channel.index == 0:
        write_bytes(hidden / token, b"")
    ids, tokens = zip(*channel.exchange("plan", [plan.id, token]), strict=True)
    is_late = _after(_SECONDS_TO_SEE_A_FILE)
    while not (is_visible := (hidden / tokens[0]).exists()) and not is_late():
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    visible = channel.exchange("visible", is_visible)
    if channel.index == 0:
        remove(hidden / token)
    if len(set(ids)) > 1:
        # Each one's result would depend on the others' bindings, which its id and its record lack.
        raise UsageError("The processes have different configurations. Give all of them the same flags.")
    if not all(visible):
        return (
            f"Process {visible.index(False)} does not see the --output_dir of process 0. "
            "Give all of them one shared folder, or an s3:// or gs:// URL."
        )
    return None


def begin_together(loaded: LoadedJob, plan: Plan, trial: Trial | None = None) -> Attempt:
    """As `Attempt.begin`, with the same outcome in every process of the group."""
    channel = GroupChannel("make an attempt", is_jobs_call=False)
    if channel.size == 1:
        return Attempt.begin(loaded, plan, trial)
    if problem := _disagreement(channel, loaded, plan):
        if loaded.options.distributed:
            raise UsageError(problem)
        say(f"{problem} As it is, each has a run of its own, and only process 0 saves checkpoints.")
        return Attempt.begin(loaded, plan, trial)
    if loaded.options.fuse:
        raise UsageError("--fuse cannot share the programs of several processes. Leave it out.")
    if channel.index:
        [(outcome, detail)] = channel.wait("begun", [0])
        channel.post("heard")
        if outcome == "ended":
            raise AlreadyEnded(Record.from_json(detail.encode()))
        if outcome != "begun":
            raise Busy if outcome == "busy" else UsageError(detail)
        attempt = SharedAttempt(loaded, plan, contextlib.nullcontext())  # type: ignore[arg-type]
        attempt.resumes, attempt.trial = detail, trial or attempt.trial
    else:
        try:
            attempt = SharedAttempt.begin(loaded, plan, trial)  # type: ignore[assignment]
        except (Busy, AlreadyEnded, OSError, UsageError) as error:
            kind = {Busy: "busy", AlreadyEnded: "ended"}.get(type(error), "error")
            detail = (
                error.record.to_json().decode() if isinstance(error, AlreadyEnded) else f"process 0: {error}"
            )
            channel.post("begun", [kind, detail])
            channel.exchange("heard", None, _after(_SECONDS_TO_LEAVE))
            raise
        channel.post("begun", ["begun", attempt.resumes])
    attempt.watch(channel)
    return attempt


class SharedAttempt(Attempt):
    """A thread in each process ends the attempt, and the process, if the job waits for one that will never come."""

    def note_process(self, *, has_ended: bool = False) -> None:
        if distributed.membership()[1] == 0:  # Each process may execute other lines, so none are recorded.
            recording.receive(Used())
            super().note_process(has_ended=has_ended)
        self.update(processes=distributed.membership()[2])

    def note_progress(self) -> None:
        if distributed.membership()[1] == 0:
            super().note_progress()

    def watch(self, channel: GroupChannel) -> None:
        self._channel, self._stop, self._ending = channel, SharedStop(channel), threading.Lock()
        self._has_returned = self._has_gathered = self._is_ending = self._is_stuck = False
        self._ended = threading.Event()
        self.log_name, self.stopping = folder.log_of(channel.index), self._stop.read
        threading.Thread(target=self._watch, name="launcher-group", daemon=True).start()

    def _failure(self) -> ProcessFailed | None:
        """The first to fail says so, and the errors that it causes in the others follow."""
        failures = [(when, index, text) for index, (when, text) in self._channel.read("failed").items()]
        if not failures or (first := min(failures))[1] == self._channel.index:
            return None
        return ProcessFailed(f"in process {first[1]}, {first[2]}. See {folder.log_of(first[1])}")

    def _reason_to_end(self) -> BaseException | None:
        if self._is_ending or self._has_gathered:
            return None
        is_due = self._stop.is_due() and not self._has_returned
        return self._failure() or (KeyboardInterrupt() if is_due else None)

    def _watch(self) -> None:
        since = None
        while not self._ended.wait(_SECONDS_BETWEEN_LOOKS):
            self._stop.update(lambda: self._ended.is_set() or self._channel.read("failed"))
            reason = self._reason_to_end()
            since = (since or time.monotonic()) if reason else None
            if since and time.monotonic() - since > _SECONDS_TO_UNWIND:
                self._is_stuck = True
                try:
                    os.write(2, f"Stopped{': ' if str(reason) else ''}{reason}.\n".encode(errors="replace"))
                finally:
                    try:
                        self.end(reason)
                    finally:
                        leave(self.record)

    def save(self, result: Any) -> None:
        from launcher.storage.results.save_load import gather_result

        self._has_returned = True
        stops = self._channel.exchange(
            "returned", bool(signals.received()), lambda: self._channel.read("ended")
        )
        if len(stops) < self._channel.size:
            raise self._failure() or KeyboardInterrupt()
        result = gather_result(result)
        self._has_gathered = True
        if self._channel.index == 0:
            super().save(result)
        if any(stops):
            raise KeyboardInterrupt

    def note_background(self, abandoned: list[str], failures: list[str]) -> None:
        if self._has_gathered:  # The run is done only when the work of every process is.
            posts = self._channel.exchange(
                "settled",
                [abandoned, failures, self.loaded.sources.recording.used().to_json()],
                lambda: self._channel.read("ended"),
            )
            abandoned, failures = ([each for post in posts for each in post[part]] for part in (0, 1))
            for post in posts:
                recording.receive(Used.from_json(post[2]))
        super().note_background(abandoned, failures)

    def end(self, error: BaseException | None = None) -> Record:
        self._is_ending, channel = True, self._channel
        with self._ending:
            if self._ended.is_set():
                return self.record
            if self.record.pruned:  # The others may be waiting for this one.
                channel.post("failed", [len(channel.read("failed")), "the run was pruned"])
            elif isinstance(error, KeyboardInterrupt):
                channel.post("stop")
            elif error is not None and not isinstance(error, ProcessFailed):
                channel.post(
                    "failed", [len(channel.read("failed")), f"{type(error).__name__}: {error!s:.1000}"]
                )
                error = self._failure() or error
            channel.post("ended")
            try:
                if channel.index:
                    self.record = Record.from_json(channel.wait("record", [0])[0].encode())
                else:
                    super().end(error)
            finally:
                if channel.index == 0:
                    channel.post("record", self.record.to_json().decode())
                # The store lives in process 0.
                if any(channel.exchange("left", self._is_stuck, _after(_SECONDS_TO_LEAVE))):
                    atexit.register(leave, self.record)  # JAX's exit handler would wait for the stuck one.
                self._ended.set()
        return self.record


def leave(record: Record) -> None:
    """Ends a process of a group that has broken up. An orderly exit would wait for the others."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    try:
        channel, is_late = GroupChannel("exit"), _after(_SECONDS_TO_EXIT)
        if channel.index:
            channel.post("exiting")
        else:  # JAX aborts the others when their coordinator goes, so it goes last.
            while channel.awaits_others("exiting") and not is_late():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        os._exit({"interrupted": 130, "pruned": 0}.get(record.status, 1))

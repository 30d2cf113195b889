"""Runs a group's trials through its program, writing one chunk's folders while the next is computed."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from launcher.fuse.program import Program
from launcher.fuse.trace import Trace
from launcher.job.attempt import Attempt
from launcher.job.loaded_job import Plan
from launcher.job.process import signals
from launcher.job.runner import TrialRunner
from launcher.runs.events import Finished, Returned
from launcher.runs.folder import LOG
from launcher.runs.record import Record
from launcher.runs.spec import Trial
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import is_remote

_WRITERS = 3


@dataclass(frozen=True)
class Member:
    index: int
    """Its place in the trace."""
    trial: Trial
    plan: Plan


_Chunk = list[tuple[Member, Attempt]]


def _write_log(attempt: Attempt, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    if is_remote(attempt.folder):
        write_bytes(attempt.folder / LOG, data)
    else:  # An ordinary trial's log is not synced either.
        (attempt.folder / LOG).write_bytes(data)


def finish(attempt: Attempt, trace: Trace, program: Program, result: Any) -> Record:
    """Saves the result of a trial that `program` has computed, and ends its attempt."""
    error = None
    attempt.record.update(fused=True, fusion=program.description)
    try:
        attempt.note_usage(trace.usage, returned=True)
        attempt.save(result)
        with attempt.tolerating(LOG):
            _write_log(attempt, "".join(f"{line}\n" for line in attempt.remarks()))
    except Exception as failure:
        error = failure
    return attempt.end(error)


def run_batches(
    runner: TrialRunner, trace: Trace, program: Program, members: Sequence[Member]
) -> list[Member]:
    """Runs `members`, and returns those that were not begun because the program failed."""
    waiting = deque(members)

    def begin_chunk() -> _Chunk:
        chunk: _Chunk = []
        while waiting and len(chunk) < program.size and not signals.received():
            member = waiting.popleft()
            if attempt := runner.begin(member.trial, member.plan, in_batch=True):
                chunk.append((member, attempt))
        return chunk

    # JAX may compute inside the call. In a thread, that delays neither the writing nor a signal.
    computer = ThreadPoolExecutor(1)
    # Most of a write is a wait for the disk, and these waits can overlap.
    writes: deque[Future[None]] = deque()

    def write(member: Member, attempt: Attempt, result: Any) -> None:
        trial = member.trial
        try:
            event = Finished.of(trial, finish(attempt, trace, program, result), tuple(attempt.remarks()))
        except OSError as failure:
            event = Finished(trial, "failed", trial.replaces, f"its record cannot be written: {failure}")
        runner.send(event)

    with signals.held(), ThreadPoolExecutor(_WRITERS) as writers:
        computed: list[tuple[tuple[Member, Attempt], Any]] = []
        while (chunk := begin_chunk()) or computed:
            future = computer.submit(program.run, [member.index for member, _ in chunk])
            for (member, attempt), result in computed:
                if len(writes) == _WRITERS:
                    writes.popleft().result()
                writes.append(writers.submit(write, member, attempt, result))
            try:
                with signals.held(False):
                    computed = list(zip(chunk, future.result(), strict=True))
            except BaseException as error:
                for _, attempt in chunk:
                    attempt.end(KeyboardInterrupt())
                if not isinstance(error, Exception):
                    raise
                # An ordinary run shows which of them it was, and leaves its traceback in the right log.
                runner.send(Returned.singly(member.trial for member, _ in chunk))
                runner.retire()
                break
        for pending in writes:
            pending.result()
    computer.shutdown()
    return list(waiting)

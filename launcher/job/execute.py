"""Calls a job the ordinary way: seeded, configured, logged and cleaned up after."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TextIO

from launcher.config.active import Usage, activated
from launcher.job.attempt import Attempt
from launcher.job.code import tracebacks
from launcher.job.current import RunContext, running
from launcher.job.process import signals
from launcher.job.process.background import BackgroundWork
from launcher.job.process.buffers import job_buffers
from launcher.job.process.output import captured
from launcher.job.reloader import NeedsNewProcess
from launcher.runs import folder
from launcher.runs.record import Record
from launcher.seeds import seed_generators
from launcher.storage.journal import Journal

Guard = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Ending:
    record: Record
    error: BaseException | None


def _wait_for(result: Any) -> None:
    """JAX computes in the background: until it is done the job can still fail, or be interrupted."""
    if (jax := sys.modules.get("jax")) is None:
        return
    try:
        leaves = jax.tree.leaves(result)
    except (RecursionError, TypeError, ValueError):  # Not a pytree to JAX, but it can be saved all the same.
        return
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.is_deleted():
            leaf.block_until_ready()


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The log may be on the disk that is full.
        print(text, file=sys.stderr, flush=True)


def _call(attempt: Attempt, terminal: TextIO | None, guard: Guard) -> tuple[Any, BaseException | None]:
    """What the job returns, and what went wrong afterwards with the work that it left in the background."""
    configuration = attempt.plan.configuration

    def on_use(attribute: str) -> None:
        attempt.shared_folder |= attribute in ("dir", "checkpoints")

    journal, background = Journal(attempt.folder), BackgroundWork(attempt.session.sources.runs_in)
    context = RunContext(attempt.folder, configuration.seed, journal, terminal, on_use)
    usage, returned = Usage(), False
    try:
        with activated(configuration) as usage, running(context), background.watching(), guard():
            try:
                with signals.held(False):
                    seed_generators(configuration.seed)
                    result = attempt.session.function()
                    _wait_for(result)
            except (Exception, SystemExit):
                _finish(background)  # The next attempt can go on from a checkpoint that is still on its way.
                raise
            failure = _finish(background)
        returned = True
    finally:
        attempt.note_abandoned(background.abandoned)
        with attempt.tolerating(folder.METRICS):
            attempt.record["metrics"].update(journal.close())
        with attempt.tolerating(folder.OPERATIVE_CONFIG):
            attempt.note_usage(usage, returned=returned)
            attempt.note_process()
    return result, failure


def _finish(background: BackgroundWork) -> BaseException | None:
    try:
        with signals.held(False):
            return background.wait(_say)
    except KeyboardInterrupt as interrupt:
        return interrupt


def _call_and_save(
    attempt: Attempt, terminal: TextIO | None, guard: Guard, on_result: Callable[[Any], None]
) -> BaseException | None:
    try:
        result, failure = _call(attempt, terminal, guard)
        # A job may catch the interrupt and return what it has. That is kept, but it is not a finished run.
        cut_short = signals.received()
        attempt.save(result)
        if isinstance(failure, Exception):
            _say("The job's results are saved, but what it left running in the background has failed:")
            raise failure
        on_result(result)
    except NeedsNewProcess as reason:
        _say(f"This trial starts again in a new process, because {reason}.")
        return reason
    except BaseException as error:
        _say("Interrupted." if isinstance(error, KeyboardInterrupt) else tracebacks.formatted(error).rstrip())
        return tracebacks.original(error)
    for remark in attempt.remarks():
        _say(remark)
    return signals.Interrupted(cut_short) if cut_short else failure


def execute(
    attempt: Attempt,
    *,
    echo: bool,
    guard: Guard = contextlib.nullcontext,
    on_failure: Callable[[BaseException], None] = lambda error: None,
    on_result: Callable[[Any], None] = lambda result: None,
) -> Ending:
    """Runs the job of a begun attempt, and ends the attempt. The caller holds signals back meanwhile.

    `guard` goes around the call of the job.
    `on_failure` sees the job's exception while the arrays of its frames are still alive, for a debugger.
    `on_result` sees what the job returned, once it is saved.
    """
    error: BaseException | None = None
    record = None
    try:
        with job_buffers(lambda: attempt.session.sources.modules().values()) as buffers:
            with captured(attempt.folder / folder.LOG, echo=echo) as terminal:
                error = _call_and_save(attempt, terminal, guard, on_result)
            if error is None:
                attempt.record["held_bytes"] = buffers.spare_held()
            record = attempt.end(KeyboardInterrupt() if isinstance(error, NeedsNewProcess) else error)
            if isinstance(error, KeyboardInterrupt):
                raise error  # So that the cleanup does not wait for computations.
            if error is not None:
                on_failure(error)
    except BaseException as failure:
        error = error or failure
        if record is None and attempt.record["status"] != "running":
            raise  # It is the record itself that cannot be written.
        record = record or attempt.end(error)
    return Ending(record, error)

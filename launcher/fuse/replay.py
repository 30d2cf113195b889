"""Repeats one trial of a whole-job program, with the same inputs and in a chunk of the same shape."""

from launcher.fuse.batches import finish
from launcher.fuse.program import Program
from launcher.fuse.trace import trace_job
from launcher.fuse.varying_numbers import named_slots
from launcher.job.attempt import Attempt
from launcher.job.process import signals
from launcher.runs.record import Record


def replay(attempt: Attempt, fusion: Record) -> Record:
    """Ends a begun attempt, and returns its record. `fusion` is that field of the earlier record. Raises `Obstacle`."""
    configuration = attempt.plan.configuration
    try:
        with signals.held(False):
            trace = trace_job(attempt.session, configuration, named_slots(configuration, fusion["inputs"]))
            program = Program(trace, *fusion["chunk"])
            [result] = program.run([0])
    except BaseException as error:
        attempt.end(error)
        raise
    return finish(attempt, trace, program, result)

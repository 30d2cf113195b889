"""Decides whether a program may stand in for the job, given one trial's ordinary result."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from launcher.fuse.compare import NUDGES, Stored, difference, python_difference, stored
from launcher.fuse.program import Program
from launcher.fuse.trace import Trace
from launcher.seeds import generator_states


@dataclass(frozen=True)
class CheckResult:
    fault: str | None = None
    amplified: str | None = None
    """A difference beyond the tolerance that rounding accounts for."""


def check_program(
    trace: Trace,
    program: Program,
    member: int,
    ordinary: Stored,
    trace_again: Callable[[], AbstractContextManager[Trace]],
    on_step: Callable[[], None],
) -> CheckResult:
    """`on_step` is called before each step that may take as long as a trial."""

    def result_of(program: Program, nudge: float = 0) -> Stored:
        program.compile()
        on_step()
        # The last of a full chunk, where a generator that `vmap` treats differently would show.
        return stored(program.run([member] * program.size, nudge)[-1])

    def is_rounding() -> bool:
        nudged: list[Stored] = []
        for nudge in NUDGES if program.takes_floats else ():
            nudged.append(result_of(program, nudge))
            if not difference(ordinary, result, nudged):
                return is_repeatable()
        on_step()
        # This checks the trace, and says nothing of the program that `vmap` makes of it.
        return not program.is_vectorised and not difference(ordinary, stored(program.step_by_step(member)))

    def is_repeatable() -> bool:
        """Whether a second trace agrees. Without this, a chaotic job with a key from the clock would pass."""
        on_step()
        with trace_again() as other:
            if other.error or other.ledger.members != trace.ledger.members:
                return False
            return not difference(result, result_of(program.like(other)))

    states = generator_states()
    result = result_of(program)
    if generator_states() != states:
        return CheckResult("a callback draws from NumPy's or Python's global generator")
    if found := python_difference(ordinary, stored(trace.python_part_of(member))):
        return CheckResult(found)
    if found := difference(ordinary, result):
        return CheckResult(amplified=found) if is_rounding() else CheckResult(found)
    return CheckResult()

"""Finds the trials that can share a program with the first, by tracing the job until it goes through."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax

from launcher.config.configuration import Configuration
from launcher.fuse.obstacles import Obstacle, failing_line, is_jax
from launcher.fuse.swept_numbers import Ledger, needs_plain
from launcher.fuse.trace import NeedsExactText, Trace, definition_line, trace_job
from launcher.fuse.varying_numbers import Slot
from launcher.job.loaded_job import Session

_NEEDS_A_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_MOST_GUESSES = 4

NewImport = Callable[[], contextlib.AbstractContextManager[tuple[Session, Configuration]]]
"""Goes around one call of the job, and gives an unused import of it with the first trial's configuration."""


@dataclass(frozen=True)
class _Terms:
    """How the job is traced."""

    plain: dict[Slot, str] = field(default_factory=dict)
    """The slots that are not traced, each with the line that needs its value."""
    fold: bool = False
    exact_text: bool = False

    def with_plain(self, slots: frozenset[Slot], line: str) -> "_Terms":
        return replace(self, plain={**self.plain, **dict.fromkeys(slots, line)})


def _suspects(error: BaseException, ledger: Ledger) -> frozenset[Slot]:
    """The slots behind the swept number that JAX had in hand when it gave up."""
    if ledger.unhashable and "hashable" in str(error).lower():
        return ledger.unhashable
    if isinstance(error, ValueError):  # About a whole computation, with every swept number close by.
        return frozenset()
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_jax(frame):
            break
        for value in frame.f_locals.values():
            for item in value if type(value) in (list, tuple) else [value]:
                if column := ledger.columns.get(id(item)):
                    return column.slots
    return frozenset()


class TraceSearch:
    """For `count` trials of one group, which `slots` tell apart. A group has at least `least` trials."""

    def __init__(self, new_import: NewImport, count: int, slots: Sequence[Slot], least: int) -> None:
        self._new_import, self._count, self._slots, self._least = new_import, count, slots, least
        self._terms = _Terms()
        self._definition = ""

    def _try(self, terms: _Terms) -> Trace:
        self._terms = terms
        ledger = Ledger(range(self._count), self._least, exact_text=terms.exact_text)
        with contextlib.suppress(Obstacle):
            for slot, line in terms.plain.items():
                why = needs_plain(frozenset([slot]), line)
                ledger.keep_alike(lambda index: repr(slot.values[index]), lambda: why)  # noqa: B023
        if ledger.obstacle:
            return Trace(ledger, ledger.obstacle)
        slots = [slot for slot in self._slots if slot not in terms.plain]
        with self._new_import() as (session, configuration):
            self._definition = definition_line(session)
            return trace_job(session, configuration, slots, ledger, fold=terms.fold)

    def _follow_errors(self, terms: _Terms) -> tuple[Trace, _Terms]:
        """Traces again for as long as the error shows what to change."""
        while True:
            trace = self._try(terms)
            error = trace.error
            if error is None:
                return trace, terms
            if isinstance(error, Obstacle) and not isinstance(error, NeedsExactText):
                return trace, terms
            if slots := _suspects(error, trace.ledger):
                terms = terms.with_plain(slots, failing_line(error))
            elif isinstance(error, _NEEDS_A_VALUE) and not terms.fold:
                terms = replace(terms, fold=True)
            elif trace.ledger.texts and not terms.exact_text and not isinstance(error, _NEEDS_A_VALUE):
                terms = replace(terms, exact_text=True)
            else:
                return trace, terms

    def _guesses(self, ledger: Ledger) -> list[frozenset[Slot]]:
        """For an error about some array made from swept numbers: which of them to try plain, ints first."""
        traced = {slot for column in ledger.columns.values() for slot in column.slots}
        slots = [slot for slot in self._slots if slot in traced]
        names = dict.fromkeys(slot.name for slot in sorted(slots, key=_likeliest_first))
        single = [frozenset(slot for slot in slots if slot.name == name) for name in names]
        ints = frozenset(slot for slot in slots if type(slot.values[0]) is int and slot.name != "seed")
        # With nothing left to trace, the try would simply be a whole run of the job.
        guesses = dict.fromkeys([*single[:_MOST_GUESSES], ints])
        return [guess for guess in guesses if guess and guess != traced]

    def again(self) -> Trace:
        """Repeats the try that went through."""
        return self._try(self._terms)

    def run(self) -> Trace:
        """The trace that went through, or else one whose error is an `Obstacle`."""
        trace, terms = self._follow_errors(_Terms())
        error = trace.error
        if error is None or isinstance(error, Obstacle):
            return trace
        line = failing_line(error) or self._definition
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        may_be_tracing = isinstance(error, TypeError) or any(map(is_jax, frames[-1:]))
        for guess in self._guesses(trace.ledger) if may_be_tracing else ():
            if (other := self._follow_errors(terms.with_plain(guess, line))[0]).error is None:
                return other
        if isinstance(error, _NEEDS_A_VALUE):
            what = f"the job needs the value of a traced array ({type(error).__name__})"
            remedy = (
                "Return arrays as they are, without float(), .item() or NumPy, and branch with jnp.where."
            )
        else:
            what = f"the job raised {type(error).__name__} while it was traced"
            remedy = "If its trials succeed, that line needs plain values: write it with jax.numpy."
        return replace(trace, error=Obstacle(what, remedy, line))


def _likeliest_first(slot: Slot) -> tuple[bool, bool]:
    return slot.name == "seed", type(slot.values[0]) is not int

"""A swept number during the trace: a tracer to JAX, and to Python the number of every trial at once.

Python's arithmetic on it is done in Python, for each trial, and the outcome is a further input of the program.
So `1 - beta` keeps its 64 bits, and a number that the job returns is the one that was typed. When Python needs
one answer, for an `if` or a `range`, it gets the first trial's, and the trials that disagree leave the group.
"""

import contextlib
import math
import operator
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

import numpy as np
from jax.dtypes import canonicalize_dtype

from launcher.fuse.obstacles import Obstacle, gin_is_writing, job_is_asking, present_line
from launcher.fuse.varying_numbers import Slot, partition
from launcher.jax_compat.tracing import DynamicJaxprTracer

SPARE = (*[0.0] * 400, *[0] * 200, *[False] * 50, *[np.float64(0)] * 50)
"""The trace's arguments. JAX wants them all beforehand; those that no number took are left out of the program."""

_KINDS = (float, int, bool, np.float64)
PLAIN_REMEDY = "Compute with jax.numpy, and branch with jnp.where or lax.cond."
LOOP_REMEDY = "Write the loop with jax.lax.scan or jax.lax.fori_loop."


@dataclass(frozen=True)
class SweptValues:
    """What one traced number is in each trial."""

    values: Mapping[int, Any]
    slots: frozenset[Slot]
    """Those it was computed from."""
    argument: int


def needs_plain(slots: frozenset[Slot], line: str) -> Obstacle:
    names = " and ".join(sorted({slot.name for slot in slots}))
    what = f"the job needs {names} as a plain number, and too few trials agree on it"
    return Obstacle(what, PLAIN_REMEDY, line)


class Ledger:
    """Which trials one trace still stands for, and what its numbers are in each of them."""

    def __init__(self, members: Sequence[int], least: int, *, exact_text: bool) -> None:
        self.members = list(members)
        self.others: list[list[int]] = []
        """The trials that have left, in sets that may make groups of their own."""
        self.least = least
        self.stragglers: Obstacle | None = None
        """Why some of those sets are too small to."""
        self.obstacle: Obstacle | None = None
        self.exact_text = exact_text
        self.texts: dict[str, Mapping[int, str]] = {}
        """For a number that was made into text: the stand-in that the job got, and each trial's own text."""
        self.columns: dict[int, SweptValues] = {}
        """By the id of the tracer."""
        self.unhashable: frozenset[Slot] = frozenset()
        self._spare: dict[type, list[tuple[int, Any]]] = {}
        self._tracers: Sequence[Any] = ()

    def open(self, tracers: Sequence[Any]) -> None:
        self._tracers = tracers  # Kept alive, so that their ids stay theirs.
        for argument, tracer in enumerate(tracers):
            self._spare.setdefault(type(SPARE[argument]), []).append((argument, tracer))
        Swept.ledger = self

    def close(self) -> None:
        """Whatever the job has kept is from now on a leaked tracer like any other."""
        for tracer in self._tracers:
            object.__dict__["__class__"].__set__(tracer, DynamicJaxprTracer)

    def stop(self, obstacle: Obstacle) -> Obstacle:
        """Notes the obstacle, in case the job catches it."""
        self.obstacle = self.obstacle or obstacle
        return obstacle

    def keep_alike(self, label: Callable[[int], Hashable], why: Callable[[], Obstacle]) -> None:
        """Keeps the trials that have the first one's label."""
        self.members, *others = partition(self.members, label)
        self.others += others
        if len(self.members) < self.least:
            raise self.stop(why())
        if any(len(other) < self.least for other in others):
            self.stragglers = why()

    def number(self, values: Mapping[int, Any], slots: frozenset[Slot]) -> Any:
        """What the job gets for a number that has these values."""
        first = values[self.members[0]]
        if type(first) not in _KINDS or len({repr(values[index]) for index in self.members}) == 1:
            return self.plain(values, slots)
        if not self._spare[type(first)]:
            what = "the job computes hundreds of numbers from the swept ones in Python"
            raise self.stop(Obstacle(what, LOOP_REMEDY, present_line()))
        argument, tracer = self._spare[type(first)].pop()
        tracer.__class__ = Swept
        self.columns[id(tracer)] = SweptValues(values, slots, argument)
        return tracer

    def plain(self, values: Mapping[int, Any], slots: frozenset[Slot]) -> Any:
        self.keep_alike(lambda index: repr(values[index]), lambda: needs_plain(slots, present_line()))
        return values[self.members[0]]

    def apply(self, function: Callable[..., Any], *operands: Any) -> tuple[dict[int, Any], frozenset[Slot]]:
        """Calls `function` for each trial. Drops trials whose result or exception type differs from the first's."""
        columns = [self.columns.get(id(operand)) for operand in operands]
        slots = frozenset(slot for column in columns if column for slot in column.slots)
        values: dict[int, Any] = {}
        for index in self.members:
            pairs = zip(columns, operands, strict=True)
            try:
                values[index] = function(*(column.values[index] if column else own for column, own in pairs))
            except Exception as error:
                values[index] = error
        self.keep_alike(lambda index: id(type(values[index])), lambda: needs_plain(slots, present_line()))
        if isinstance(first := values[self.members[0]], Exception):
            raise first
        return values, slots

    def text(self, function: Callable[..., str], *operands: Any) -> str:
        """A stand-in, in the hope that it is only printed: then each trial's log can get its own text."""
        values, slots = self.apply(function, *operands)
        if self.exact_text or len(set(values.values())) == 1:
            return self.plain(values, slots)
        stand_in = f"<swept {uuid.uuid4().hex}>"
        self.texts[stand_in] = values
        return stand_in


class Swept(DynamicJaxprTracer):
    __slots__ = ()
    ledger: Ledger

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(lr, float)` asks for this."""
        if not job_is_asking():
            return Swept
        return type(self.ledger.columns[id(self)].values[self.ledger.members[0]])

    def as_array(self) -> Any:
        """A plain tracer of the same variable."""
        twin = object.__new__(DynamicJaxprTracer)
        for kind in DynamicJaxprTracer.__mro__:
            for field in vars(kind).values():
                if type(field) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        field.__set__(twin, field.__get__(self))
        return twin

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __deepcopy__(self, memo: Any) -> "Swept":
        return self

    def __copy__(self) -> "Swept":
        return self

    def __hash__(self) -> int:
        # A cache would keep the tracer itself as its key, so the job is traced again with the plain number.
        self.ledger.unhashable = self.ledger.columns[id(self)].slots
        raise TypeError("unhashable type: a traced number")

    def __array__(self, dtype: Any = None, context: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.ledger.plain(*self.ledger.apply(lambda value: value, self)), dtype)


def _is_numpys_own(name: str, number: Swept, other: Any) -> bool:
    """Whether NumPy's 64 bits would change more than the rounding, as in a comparison or with ints that wrap."""
    if not isinstance(other, np.ndarray | np.generic):
        return False
    dtype = np.result_type(other, number.ledger.columns[id(number)].values[number.ledger.members[0]])
    is_smooth = name.strip("_").removeprefix("r") in ("add", "sub", "mul", "truediv", "pow")
    return dtype.kind != "b" and not (is_smooth and dtype.kind in "fc") and dtype != canonicalize_dtype(dtype)


def _arithmetic(name: str, function: Callable[..., Any]) -> None:
    def method(self: Swept, *others: Any) -> Any:
        if all(type(other) in (*_KINDS, Swept, complex, np.int64) for other in others):
            return self.ledger.number(*self.ledger.apply(function, self, *others))
        if any(type(other) in (str, list, tuple, dict, type(None)) for other in others):
            return NotImplemented
        if _is_numpys_own(name, self, others[0]):
            return function(self.ledger.plain(*self.ledger.apply(lambda value: value, self)), *others)
        return getattr(DynamicJaxprTracer, name)(self, *others)

    setattr(Swept, name, method)


def _conversion(name: str, function: Callable[..., Any]) -> None:
    setattr(Swept, name, lambda self: self.ledger.plain(*self.ledger.apply(function, self)))


def _text(name: str, function: Callable[..., str]) -> None:
    def method(self: Swept, *spec: str) -> str:
        if gin_is_writing():
            return self.ledger.plain(*self.ledger.apply(function, self, *spec))
        return self.ledger.text(function, self, *spec) if job_is_asking() else f"Tracer({self.aval})"

    setattr(Swept, name, method)


def _act_as_a_python_number() -> None:
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
        binary = getattr(operator, f"__{name}__")
        _arithmetic(f"__{name}__", binary)
        _arithmetic(f"__r{name}__", lambda self, other, binary=binary: binary(other, self))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
        _arithmetic(f"__{name}__", getattr(operator, name))
    for rounding in (round, math.floor, math.ceil, math.trunc):
        _arithmetic(f"__{rounding.__name__}__", rounding)
    for conversion in (bool, int, float, complex, operator.index):
        _conversion(f"__{conversion.__name__}__", conversion)
    for spelling in (repr, str, format):
        _text(f"__{spelling.__name__}__", spelling)


_act_as_a_python_number()

"""The values along one axis of a grid.

Generated values become part of run ids, so they must never change. They are computed with integers and
`decimal`, whose results are the same on every platform, and rounded to a float once.
"""

import decimal
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from launcher.config.text.parse import Call
from launcher.config.values import Typed
from launcher.errors import UsageError
from launcher.sweeps.spaces.calls import Unfit, function_name, list_items, numbers, whole

MAX_POINTS = 1_000_000


def _context(digits: int) -> decimal.Context:
    # Every field is given, since the rest would come from a default that any program can change.
    return decimal.Context(digits, decimal.ROUND_HALF_EVEN, -999_999, 999_999, 1, 0, [], [])


_WORKING, _KEPT = _context(38), _context(30)


@dataclass(frozen=True)
class Axis:
    """Values that can be iterated again and again, and their number, which may be too large for `len`."""

    values: Iterable[Any]
    size: int


@dataclass(frozen=True)
class _Spaced:
    first: float
    last: float
    count: int
    is_geometric: bool

    def __iter__(self) -> Iterator[float]:
        # Through repr, 0.1 is the tenth that was typed and not the float nearest to it.
        first, last = Fraction(repr(self.first)), Fraction(repr(self.last))
        for index in range(self.count):
            part = Fraction(index, max(1, self.count - 1))
            yield (
                geometric(self.first, self.last, part)
                if self.is_geometric
                else float(first + (last - first) * part)
            )


def geometric(first: float, last: float, part: Fraction) -> float:
    """The number that is `part` of the way from `first` to `last` on a logarithmic scale."""
    start, end = _log(abs(first)), _log(abs(last))
    way = _WORKING.divide(_WORKING.multiply(_WORKING.subtract(end, start), part.numerator), part.denominator)
    # Dropping the last digits makes a round result exact, whichever ends it was reached from.
    magnitude = float(_KEPT.plus(_WORKING.exp(_WORKING.add(start, way))))
    return magnitude if first > 0 else -magnitude


@functools.lru_cache(maxsize=256, typed=True)
def _log(number: float) -> Decimal:
    return _WORKING.ln(Decimal(repr(number)))


def too_many(what: str, size: int | None = None) -> UsageError:
    """The error for a space over the limit, whose size is unknown if it may be endless."""
    counted = f"{size:,} points, " if size and size < 10**30 else ""
    return UsageError(
        f"{what} has {counted}more than the {MAX_POINTS:,} trials that one sweep can run. "
        "Use fewer values, or draw from the space with --random."
    )


def as_axis(value: Any) -> Axis:
    """The axis that a call, a list, any other iterable or a single value stands for."""
    raw = value.value if isinstance(value, Typed) else value
    if isinstance(raw, Call):
        axis = _generated(raw)
    elif isinstance(raw, range):
        axis = _range(raw)
    elif isinstance(raw, Mapping):
        raise Unfit("expected a list of values, but got a dict. Write 'train.lr: [...]', or a list of dicts.")
    elif isinstance(value, Typed) and isinstance(raw, tuple):
        raise Unfit(f"write the values to try in square brackets; [{value.text}] is this one tuple.")
    else:
        values = _listed(value, raw)
        axis = Axis(values, len(values))
    if not axis.size:
        raise Unfit("there are no values, so the space would be empty.")
    return axis


def _listed(value: Any, raw: Any) -> list[Any]:
    if hasattr(raw, "tolist"):  # NumPy, JAX and pandas.
        value = raw = raw.tolist()
    if isinstance(raw, str | bytes) or not isinstance(raw, Iterable):
        return [value]
    values = list(itertools.islice(raw, MAX_POINTS + 1))
    if len(values) > MAX_POINTS:
        raise Unfit(too_many("the axis"))
    if isinstance(raw, Set) and not isinstance(raw, type({}.keys())):
        # A set's order differs between processes, which must agree on the points.
        values.sort(key=lambda item: (0, item) if isinstance(item, int | float) else (1, repr(item)))
    return list_items(values)


def _range(values: range) -> Axis:
    return Axis(values, (values[-1] - values[0]) // values.step + 1 if values else 0)


def _generated(call: Call) -> Axis:
    name = function_name(call, is_random=False)
    if name == "range":
        usage = "range(stop) or range(start, stop, step), or linspace(first, last, count) for fractions"
        bounds = [whole(number, usage) for number in numbers(call, usage, 1, 2, 3)]
        if bounds[2:] == [0]:
            raise Unfit("the step of a range cannot be 0.")
        return _range(range(*bounds))
    usage = f"{name}(first, last, count)"
    first, last, count = numbers(call, usage, 3)
    count = max(0, whole(count, usage))
    if name == "geomspace" and not (min(first, last) > 0 or max(first, last) < 0):
        raise Unfit("the ends of a geomspace must have the same sign, and neither can be 0.")
    return Axis(_Spaced(first, last, count, name == "geomspace"), count)

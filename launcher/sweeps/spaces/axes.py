"""The values along one axis of a grid.

Generated values become part of run ids, so they must never change. They are computed with integers and
`decimal`, whose results are the same on every platform, and rounded to a float once.
"""

import decimal
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from launcher.config.text.parse import Call
from launcher.config.values import Typed
from launcher.errors import UsageError
from launcher.sweeps.spaces.parse import BadEntry, function_name, list_items, numbers, whole

MAX_POINTS = 1_000_000


def _context(digits: int) -> decimal.Context:
    # Give every field, since omitted ones come from decimal.DefaultContext, which any program can change.
    return decimal.Context(digits, decimal.ROUND_HALF_EVEN, -999_999, 999_999, 1, 0, [], [])


_WORKING, _KEPT = _context(38), _context(30)


@dataclass(frozen=True)
class Axis:
    """A lazy sequence of values. `size` is a field because it may be too large for `len`."""

    at: Callable[[int], Any]
    size: int

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, range(self.size))


def _spaced(between: Callable[[Fraction], float], count: int, index: int) -> float:
    return between(Fraction(index, max(1, count - 1)))


def linear(first: Fraction, last: Fraction, fraction: Fraction) -> float:
    return float(first + (last - first) * fraction)


def geometric(first: float, last: float, fraction: Fraction) -> float:
    """The number that is `fraction` of the way from `first` to `last` on a logarithmic scale."""
    start, end = _log(abs(first)), _log(abs(last))
    scaled = _WORKING.multiply(_WORKING.subtract(end, start), fraction.numerator)
    offset = _WORKING.divide(scaled, fraction.denominator)
    # Drop the last digits, so that a round value such as 0.01 comes out exact whatever the ends are.
    magnitude = float(_KEPT.plus(_WORKING.exp(_WORKING.add(start, offset))))
    return magnitude if first > 0 else -magnitude


@lru_cache(maxsize=256, typed=True)
def _log(number: float) -> Decimal:
    return _WORKING.ln(Decimal(repr(number)))


def too_many(what: str, size: int | None = None) -> UsageError:
    """The error for a space with too many points. `size` is None for an iterator that may be endless."""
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
        raise BadEntry(
            "expected a list of values, but got a dict. Write 'train.lr: [...]', or a list of dicts."
        )
    elif isinstance(value, Typed) and isinstance(raw, tuple):
        raise BadEntry(f"write the values to try in square brackets; [{value.text}] is this one tuple.")
    else:
        values = _listed(value, raw)
        axis = Axis(values.__getitem__, len(values))
    if not axis.size:
        raise BadEntry("there are no values, so the space would be empty.")
    return axis


def _listed(value: Any, raw: Any) -> list[Any]:
    if hasattr(raw, "tolist"):  # NumPy, JAX and pandas.
        value = raw = raw.tolist()
    if isinstance(raw, str | bytes) or not isinstance(raw, Iterable):
        return [value]
    values = list(itertools.islice(raw, MAX_POINTS + 1))
    if len(values) > MAX_POINTS:
        raise BadEntry(too_many("the axis"))
    if isinstance(raw, Set) and not isinstance(raw, type({}.keys())):
        # A set's order differs between processes, which must agree on the points.
        values.sort(key=lambda item: (0, item) if isinstance(item, int | float) else (1, repr(item)))
    return list_items(values)


def _range(values: range) -> Axis:
    return Axis(values.__getitem__, (values[-1] - values[0]) // values.step + 1 if values else 0)


def _generated(call: Call) -> Axis:
    name = function_name(call, is_random=False)
    if name == "range":
        usage = "range(stop) or range(start, stop, step), or linspace(first, last, count) for fractions"
        bounds = [whole(number, usage) for number in numbers(call, usage, 1, 2, 3)]
        if bounds[2:] == [0]:
            raise BadEntry("the step of a range cannot be 0.")
        return _range(range(*bounds))
    usage = f"{name}(first, last, count)"
    first, last, count = numbers(call, usage, 3)
    count = max(0, whole(count, usage))
    if name == "linspace":
        # Going through repr makes 0.1 exactly a tenth, and not the float nearest to it.
        between = partial(linear, Fraction(repr(first)), Fraction(repr(last)))
    elif min(first, last) > 0 or max(first, last) < 0:
        between = partial(geometric, first, last)
    else:
        raise BadEntry("the ends of a geomspace must have the same sign, and neither can be 0.")
    return Axis(partial(_spaced, between, count), count)

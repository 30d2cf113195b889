"""What `--random` draws from.

Each distribution maps a fraction in [0, 1) to a value. Draws become part of run ids, so that mapping and
the hash behind the fraction must never change.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from launcher.config.text.parse import Call
from launcher.config.values import Typed
from launcher.sweeps.spaces.axes import MAX_POINTS, Axis, as_axis, geometric, linear
from launcher.sweeps.spaces.parse import (
    AXES,
    BadEntry,
    function_name,
    list_items,
    numbers,
    read_entries,
    whole,
)


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float

    def at(self, fraction: Fraction) -> float:
        return linear(Fraction(self.low), Fraction(self.high), fraction)


@dataclass(frozen=True)
class LogUniform:
    low: float
    high: float

    def at(self, fraction: Fraction) -> float:
        return geometric(self.low, self.high, fraction)


@dataclass(frozen=True)
class RandInt:
    """The integers from `low` up to, but not including, `high`, as in `range` and `jax.random.randint`."""

    low: int
    high: int

    def at(self, fraction: Fraction) -> int:
        return self.low + math.floor((self.high - self.low) * fraction)


@dataclass(frozen=True)
class LogRandInt:
    """As `RandInt`, but uniform in the logarithm."""

    low: int
    high: int

    def at(self, fraction: Fraction) -> int:
        return min(max(math.floor(geometric(self.low, self.high, fraction)), self.low), self.high - 1)


@dataclass(frozen=True)
class Steps:
    """One of the values of `range`, `linspace` or `geomspace`. Unlike a choice's options, they have an order."""

    axis: Axis

    def at(self, fraction: Fraction) -> Any:
        return self.axis.at(math.floor(self.axis.size * fraction))


@dataclass(frozen=True)
class Choice:
    """One of `options`, which are `Typed` if they came from text."""

    options: tuple[Any, ...]

    def at(self, fraction: Fraction) -> Any:
        return self.options[math.floor(len(self.options) * fraction)]


Distribution = Uniform | LogUniform | RandInt | LogRandInt | Steps | Choice


def draw(distribution: Distribution, key: str, index: int, seed: int = 0) -> Any:
    """The value of `key` in sample `index`. It depends on no other key and no other sample."""
    text = f"{key}\0{index}\0{seed}" if seed else f"{key}\0{index}"
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).digest()
    return distribution.at(Fraction(int.from_bytes(digest[:16], "big"), 2**128))


def parse_distributions(given: str | Mapping[str, Any], flag: str = "--random") -> dict[str, Distribution]:
    """Reads `'lr: loguniform(1e-4, 1e-1), act: [relu, tanh]'`, or a mapping with such text or lists."""
    return read_entries(given, flag, _distribution)


def parse_case(given: str | Mapping[str, Any]) -> tuple[dict[str, Distribution], bool]:
    """A `--case` as a search takes it, and whether it has a distribution, which a grid cannot."""
    calls = []

    def build(value: Any) -> Distribution:
        raw = value.value if isinstance(value, Typed) else value
        if isinstance(raw, Call):
            calls.append(function_name(raw, is_random=True))
            return _called(raw)
        return Choice(tuple(axis)) if (axis := as_axis(value)).size <= MAX_POINTS else Steps(axis)

    return read_entries(given, "--case", build), not set(calls) <= set(AXES)


def _distribution(value: Any) -> Distribution:
    raw = value.value if isinstance(value, Typed) else value
    if isinstance(raw, Distribution):
        return raw
    if isinstance(raw, Call):
        return _called(raw)
    if isinstance(raw, range) and raw and raw.step == 1:
        return RandInt(raw.start, raw.stop)
    # A tuple is refused, since (a, b) could mean either two choices or an interval.
    if isinstance(raw, list | set | frozenset | range) or getattr(raw, "ndim", 0) > 0:
        axis = as_axis(value)
        if axis.size > MAX_POINTS:
            raise BadEntry(f"there are over {MAX_POINTS:,} values to choose from. Use randint(low, high).")
        return Choice(tuple(axis))
    raise BadEntry(
        "expected uniform(low, high), loguniform(low, high), randint(low, high), choice(x, y, ...) or a list "
        "in square brackets. A fixed value belongs in --hparams."
    )


def _called(call: Call) -> Distribution:
    name = function_name(call, is_random=True)
    if name in AXES:
        return Steps(as_axis(call))
    if name == "choice":
        options: Any = call.arguments
        if len(options) == 1 and isinstance(options[0].value, list):  # choice([x, y]), as in NumPy.
            options = options[0].value
        if not options:
            raise BadEntry("there is nothing to choose from. Write choice(x, y, ...).")
        return Choice(tuple(list_items(options)))
    usage = f"{name}(low, high)"
    if len(call.arguments) == 3:
        raise BadEntry(
            f"{usage} takes no step. Write range(start, stop, step) or linspace(first, last, count)."
        )
    low, high = numbers(call, usage, 2)
    if low >= high:
        raise BadEntry(
            f"in {usage}, low must be less than high{', which is excluded' * name.endswith('randint')}."
        )
    if name == "randint":
        return RandInt(whole(low, usage), whole(high, usage))
    if name == "uniform":
        return Uniform(float(low), float(high))
    if low <= 0:
        raise BadEntry(f"{name} takes the ends, not their exponents, and they must be above 0.")
    if name == "lograndint":
        return LogRandInt(whole(low, usage), whole(high, usage))
    return LogUniform(float(low), float(high))

"""Values that change with the training step."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import gin

from launcher.errors import UsageError
from launcher.toolkit.checks import concrete_bool, count, is_traced, number

_EXAMPLE = "Write [(100, 0.1), (200, 0.01)] or {100: 0.1, 200: 0.01}."


@gin.configurable(module="launcher.toolkit")
class StepSchedule:
    """A piecewise constant schedule.

    Args:
        spec: `(step, value)` pairs in any order, or a mapping. Each value holds from its step on.
        default: The value before the first step in `spec`.
    """

    def __init__(self, spec: Any, default: Any) -> None:
        self._pairs = _read_pairs(spec)
        self._default = number("StepSchedule.default", default)

    def at(self, step: Any) -> Any:
        """The value at `step`: a Python number for a Python number, an array for an array or a tracer."""
        # The pairs' steps may be tracers, which cannot be sorted, so track the latest one reached so far.
        value, since = self._default, -1
        for start, candidate in self._pairs or [(0, value)]:
            applies = (start <= step) & (start > since)
            value, since = _where(step, applies, candidate, value), _where(step, applies, start, since)
        return value

    __call__ = at

    def __repr__(self) -> str:
        return f"StepSchedule({self._pairs}, default={self._default})"


@gin.configurable(module="launcher.toolkit")
class CyclicTemperatureSchedule:
    """A temperature that, in each cycle, rises linearly from 0 to 1 and then stays at 1.

    Args:
        total_epochs: The length of training, in the unit that is passed to `at`.
        cycles: A cycle lasts `total_epochs // cycles` steps. With 0 the temperature is always 1.
        annealing_fraction: The part of a cycle that the rise takes, from 0 to 1.
    """

    def __init__(self, total_epochs: int, cycles: int, annealing_fraction: float) -> None:
        name = "CyclicTemperatureSchedule"
        self._total = count(f"{name}.total_epochs", total_epochs)
        self._cycles = count(f"{name}.cycles", cycles)
        self._fraction = number(f"{name}.annealing_fraction", annealing_fraction)
        if concrete_bool((self._fraction < 0) | (self._fraction > 1)):
            raise UsageError(f"{name}.annealing_fraction must be from 0 to 1, not {self._fraction}.")
        if concrete_bool(self._cycles > self._total):
            raise UsageError(f"{name}: {cycles} cycles do not fit into {total_epochs} epochs. Use fewer.")

    def at(self, step: Any) -> Any:
        """The value at `step`: a Python number for a Python number, an array for an array or a tracer."""
        total, cycles, fraction = self._total, self._cycles, self._fraction
        period = _nonzero(total // _nonzero(cycles))
        position, rise = step % period, period * fraction
        value = _where(step, (cycles > 0) & (position < rise), position / _nonzero(rise), 1.0)
        # The constructor cannot check parameters traced by jit or vmap, so invalid ones give NaN here.
        valid = (fraction >= 0) & (fraction <= 1) & (cycles >= 0) & (cycles <= total)
        return _where(step, valid, value, math.nan)

    __call__ = at

    def __repr__(self) -> str:
        return f"CyclicTemperatureSchedule({self._total}, {self._cycles}, {self._fraction})"


def _where(step: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """`jnp.where`, except that a Python `step` gives a Python number, with no rounding or JAX dispatch."""
    if isinstance(step, numbers.Real) and (holds := concrete_bool(condition)) is not None:
        return if_true if holds else if_false
    import jax.numpy as jnp

    return jnp.where(condition, if_true, if_false)


def _nonzero(divisor: Any) -> Any:
    return divisor + (divisor == 0)


def _read_pairs(spec: Any) -> list[tuple[Any, Any]]:
    if isinstance(spec, Mapping):
        # JSON can spell a key only as text.
        spec = [(int(key) if isinstance(key, str) and key.isdecimal() else key, spec[key]) for key in spec]
    if isinstance(spec, str | bytes) or not isinstance(spec, Iterable) or getattr(spec, "shape", None) == ():
        raise UsageError(f"StepSchedule.spec must be pairs or a mapping, not {spec!r}. {_EXAMPLE}")
    pairs = []
    plain: set[int] = set()
    traced: list[Any] = []
    for pair in spec:
        if not (len(pair) == 2 if isinstance(pair, list | tuple) else getattr(pair, "shape", None) == (2,)):
            raise UsageError(f"StepSchedule.spec: {pair!r} is not a (step, value) pair. {_EXAMPLE}")
        start = count(f"StepSchedule.spec: the step in {pair!r}", pair[0])
        if is_traced(start):
            repeated = any(concrete_bool(start == other) for other in [*plain, *traced])
            traced.append(start)
        else:
            repeated = start in plain or any(concrete_bool(start == other) for other in traced)
            plain.add(start)
        if repeated:
            raise UsageError(f"StepSchedule.spec has two values for step {start}. Remove one.")
        pairs.append((start, number(f"StepSchedule.spec: the value in {pair!r}", pair[1])))
    return pairs

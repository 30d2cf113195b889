"""The mean of a setting's runs, and what follows the ± in a table or makes the band in a plot."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from launcher.errors import UsageError
from launcher.study.values import ABSENT, is_finite

SPREADS = {"std": "standard deviation", "sem": "standard error", "ci95": "95% confidence interval"}
"""The values of `--spread`, and their names in a caption."""


class Spread(NamedTuple):
    mean: Any
    std: Any
    """The sample standard deviation; ABSENT for a single value."""
    size: int

    @property
    def is_identical(self) -> bool:
        """Whether several runs gave the very same value, as they do if the seed does not reach the job's randomness."""
        return self.size > 1 and self.std == 0

    def half_width(self, kind: str) -> Any:
        return ABSENT if self.std is ABSENT else float(half_width(kind, self.std, self.size))


def averaged(values: Sequence[Any]) -> list[Any]:
    """The values that make a mean: the finite ones, or if there are none the other numbers."""
    return list(filter(is_finite, values)) or [value for value in values if isinstance(value, float)]


def spread(values: Sequence[Any]) -> Spread:
    numbers = averaged(values)
    size = len(numbers)
    if not size:
        return Spread(ABSENT, ABSENT, 0)
    if not is_finite(numbers[0]):
        return Spread(sum(numbers) / size, ABSENT, size)
    try:
        mean = math.fsum(numbers) / size
    except OverflowError:
        mean = math.fsum(number / size for number in numbers)
    if size == 1:
        return Spread(mean, ABSENT, 1)
    if min(numbers) == max(numbers):  # Rounding would leave a spread of 1e-17.
        return Spread(float(numbers[0]), 0.0, size)
    return Spread(mean, math.hypot(*(number - mean for number in numbers)) / math.sqrt(size - 1), size)


def spread_name(kind: str) -> str:
    """Refuses an unknown `kind`."""
    if kind not in SPREADS:
        raise UsageError(f"--spread: {kind!r} is not one of {', '.join(SPREADS)}.")
    return SPREADS[kind]


def half_width(kind: str, std: Any, size: Any) -> Any:
    """From the sample standard deviation of `size` values. Both may be arrays. `ci95` is Student's t interval."""
    if kind == "std":
        return std
    if kind == "sem":
        return std / size**0.5
    from scipy.special import stdtrit

    return stdtrit(size - 1, 0.975) * std / size**0.5

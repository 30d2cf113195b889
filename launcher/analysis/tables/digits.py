"""Rounds a column of results for print, so that its decimal points line up."""

import math
import statistics
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import NamedTuple

from launcher.study.ranking.spreads import Spread
from launcher.study.values import ABSENT, result_digits

_SMALLEST, _LARGEST = 1e-4, 1e6
"""Outside this range, a number is written with a power of ten."""


class Rounded(NamedTuple):
    mean: str
    std: str = ""
    power: int = 0
    """The power of ten that multiplies all of the numbers."""
    interval: tuple[str, ...] = ()


def rounded(column: Sequence[Spread], beside: Sequence[Sequence[Spread]] = ()) -> list[Rounded]:
    """The means must be finite. The columns of one metric, `beside`, share their decimals if they nearly agree."""
    if all(
        abs(each.mean) < 1e15 and each.mean % 1 == 0 and not _std(each) for each in chain(column, *beside)
    ):
        return [_fixed(each, 0) for each in column]
    own, *others = ([each for each in one if _size(each) and _is_plain(each)] for one in (column, *beside))
    shared = [_decimals(one) for one in others if one]
    agree = shared and max(shared) - min(shared) <= 1
    decimals = _decimals(own) if own and not agree else max(shared, default=0)
    return [_fixed(each, decimals) if _is_plain(each) else _scientific(each) for each in column]


def with_interval(number: Rounded, ends: Sequence[float]) -> Rounded:
    """In place of the deviation, and with the same digits."""
    decimals = len(number.mean.partition(".")[2])
    texts = (_fixed(Spread(end, ABSENT, 1), decimals, number.power).mean for end in ends)
    return number._replace(std="", interval=tuple(texts))


def _decimals(column: Sequence[Spread]) -> int:
    """Enough for two digits of the usual deviation, and of the smallest value."""
    sizes = list(map(_size, column))
    digits = result_digits([float(each.mean) for each in column], 3)
    decimals = digits - 1 - _power(statistics.median_low(sizes))
    if stds := list(filter(None, map(_std, column))):
        decimals = min(1 - _power(statistics.median_low(stds)), decimals + 2)
    return max(decimals, 1 - _power(min(sizes)), 0)


def _fixed(value: Spread, decimals: int, power: int = 0) -> Rounded:
    mean, std = (
        "" if number is ABSENT else f"{Decimal(number).scaleb(-power):z.{decimals}f}" for number in value[:2]
    )
    return Rounded(mean, std, power)


def _scientific(value: Spread) -> Rounded:
    return _fixed(value, 2, _power(_size(value)))


def _is_plain(value: Spread) -> bool:
    return not _size(value) or _SMALLEST <= _size(value) < _LARGEST


def _std(value: Spread) -> float:
    return 0 if value.std is ABSENT or not math.isfinite(value.std) else value.std


def _size(value: Spread) -> float:
    return max(abs(value.mean), _std(value))


def _power(number: float) -> int:
    return int(f"{Decimal(number):.2e}".partition("e")[2])

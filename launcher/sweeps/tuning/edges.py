"""Finds the best values that lie at the edge of their range, so that a better one may lie beyond."""

import math
from collections.abc import Sequence
from typing import Any

from launcher.config.values import untyped
from launcher.sweeps.spaces.distributions import Choice, LogRandInt, LogUniform, RandInt, Steps
from launcher.sweeps.tuning.candidates import Candidate

_LEAST_VALUES = 3
"""Of two values, each lies at an edge."""
_EDGE = 0.05
_EDGE_IF_OUTERMOST = 0.2
"""The share of an interval that is its edge, if no value beyond the best has been tried."""


def edges(best: Candidate, tried: Sequence[Candidate]) -> dict[str, str]:
    """For each such key, `lower` or `upper`. An edge at 0 is left out, since there is seldom anything beyond it."""
    return {key: side for key in best.values if (side := _side(key, best, tried))}


def _is_number(value: Any) -> bool:
    return type(value) is not bool and isinstance(value, int | float)


def _side(key: str, best: Candidate, tried: Sequence[Candidate]) -> str | None:
    value, range_ = untyped(best.values[key]), best.ranges.get(key)
    if not _is_number(value):
        return None
    peers = [each.values for each in tried if _is_peer(key, best, each)]
    others = [number for each in peers if _is_number(number := untyped(each[key]))]
    if range_ is None or isinstance(range_, Choice | Steps):
        if isinstance(range_, Steps):
            others = [range_.axis.at(index) for index in (0, range_.axis.size // 2, range_.axis.size - 1)]
        elif range_:
            others = list(filter(_is_number, untyped(list(range_.options))))
        if len(set(others)) < _LEAST_VALUES or value == 0:
            return None
        return "lower" if value == min(others) else "upper" if value == max(others) else None
    is_whole = isinstance(range_, RandInt | LogRandInt)
    low, high = range_.low, range_.high - is_whole
    if is_whole and high - low + 1 < _LEAST_VALUES:
        return None
    scale = math.log if isinstance(range_, LogUniform | LogRandInt) else float
    share = (scale(value) - scale(low)) / (scale(high) - scale(low))
    if low != 0 and share <= (_EDGE_IF_OUTERMOST if value == min(others) else _EDGE):
        return "lower"
    is_upper = high != 0 and 1 - share <= (_EDGE_IF_OUTERMOST if value == max(others) else _EDGE)
    return "upper" if is_upper else None


def _is_peer(key: str, best: Candidate, other: Candidate) -> bool:
    """In a grid, each case may have a range of its own, so only the settings along the key's axis count."""
    if key not in other.values:
        return False
    if key in best.ranges:
        return other.ranges.get(key) == best.ranges[key]
    words = (name for name, value in best.values.items() if not _is_number(untyped(value)))
    return all(repr(untyped(other.values.get(name))) == repr(untyped(best.values[name])) for name in words)

"""Finds the best values that lie at the edge of those tried, so that a better one may lie beyond."""

import math
from collections.abc import Sequence

from launcher.config.convert.converters import plain_data
from launcher.job.pruning.points import labels
from launcher.study.values import is_number
from launcher.sweeps.spaces.distributions import Choice, LogRandInt, LogUniform, RandInt, Steps
from launcher.sweeps.tuning.candidates import Candidate

_LEAST_VALUES = 3
"""Of two values, each lies at an edge."""
_EDGE = 0.05
"""The share of an interval that is its edge, even if a value beyond the best has been tried."""


def edges(best: Candidate, tried: Sequence[Candidate]) -> dict[str, str]:
    """For each such key, `lower` or `upper`. An edge at 0 is left out, since there is seldom anything beyond it."""
    return {key: side for key in best.values if (side := _side(key, best, tried))}


def _side(key: str, best: Candidate, tried: Sequence[Candidate]) -> str | None:
    value, range_ = plain_data(best.values[key]), best.ranges.get(key)
    if not is_number(value) or value == 0:
        return None
    peers = (plain_data(each.values[key]) for each in tried if _is_peer(key, best, each))
    if len(numbers := set(filter(is_number, peers))) < _LEAST_VALUES:
        return None
    if range_ is not None and not isinstance(range_, Choice | Steps):
        low, high = range_.low, range_.high - isinstance(range_, RandInt | LogRandInt)
        scale = math.log if isinstance(range_, LogUniform | LogRandInt) else float
        for side, end in (("lower", low), ("upper", high)):
            if abs(scale(value) - scale(end)) <= _EDGE * (scale(high) - scale(low)):
                return side if end != 0 else None
    return "lower" if value == min(numbers) else "upper" if value == max(numbers) else None


def _is_peer(key: str, best: Candidate, other: Candidate) -> bool:
    """In a grid, each case may have a range of its own, so only the settings along the key's axis count."""
    if key not in other.values:
        return False
    if key in best.ranges:
        return other.ranges.get(key) == best.ranges[key]
    return repr(labels(other.values)) == repr(labels(best.values))

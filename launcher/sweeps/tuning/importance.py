"""How much of the ranking of a sweep's settings each hparam explains by itself.

Ranks serve for pruned and failed settings too, which have no final value.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from launcher.config.values import untyped

_LEAST_SETTINGS = 8
_MOST_BINS = 5


def _ranks(values: Sequence[Any]) -> list[float]:
    ordered = sorted(values)
    return [(bisect.bisect_left(ordered, each) + bisect.bisect_right(ordered, each)) / 2 for each in values]


def _bins(values: Sequence[Any]) -> list[Any]:
    """Each value is its own bin, but many different numbers are put in a few bins of equal size."""
    count = min(_MOST_BINS, max(len(values) // 4, 2))
    if all(type(value) in (int, float) for value in values) and len(set(values)) > max(
        count, len(values) // 4
    ):
        return [int(rank * count / len(values)) for rank in _ranks(values)]
    return list(map(repr, values))


def _explained(values: Sequence[Any], ranks: Sequence[float]) -> float:
    """The sum of squares between the bins, less what chance would give."""
    bins: dict[Any, list[float]] = defaultdict(list)
    for label, rank in zip(_bins(values), ranks, strict=True):
        bins[label].append(rank)
    if len(bins) == len(ranks):
        return 0
    mean, means = fmean(ranks), {label: fmean(members) for label, members in bins.items()}
    between = sum(len(bins[label]) * (means[label] - mean) ** 2 for label in bins)
    within = sum((rank - means[label]) ** 2 for label in bins for rank in bins[label])
    return max(between - (len(bins) - 1) * within / (len(ranks) - len(bins)), 0)


def importances(points: Sequence[Mapping[str, Any]], scores: Sequence[Any]) -> dict[str, float]:
    """Shares from 0 to 1, the largest first. Empty if there are few settings, or nothing to choose between."""
    keys = {key: {repr(untyped(each.get(key))) for each in points} for key in set().union(*points)}
    keys = {key: values for key, values in keys.items() if len(values) > 1}
    if len(points) < _LEAST_SETTINGS or len(keys) < 2:
        return {}
    ranks = _ranks(scores)
    mean = fmean(ranks)
    total = sum((rank - mean) ** 2 for rank in ranks) or 1
    shares = {}
    for key in sorted(keys):
        rows = [row for row, point in enumerate(points) if key in point]
        shares[key] = (
            _explained([untyped(points[row][key]) for row in rows], [ranks[row] for row in rows]) / total
        )
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))

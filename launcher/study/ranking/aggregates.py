"""One score over several tasks, with its interval.

The definitions are those of Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.study.values import ABSENT

if TYPE_CHECKING:
    import numpy as np

AGGREGATES = {"mean": "Mean", "median": "Median", "iqm": "IQM"}
"""The values of `--aggregate`, and their headings."""

_RESAMPLES, _AT_ONCE = 50_000, 1000


class Estimate(NamedTuple):
    value: Any = ABSENT
    low: Any = ABSENT
    high: Any = ABSENT


def aggregate(kind: str, tasks: Sequence[Sequence[float]]) -> Estimate:
    """`tasks` has the finite scores of each task's runs. The order of the tasks and of the runs makes no difference.

    The interval holds the middle 95% of the aggregates that come of drawing each task's runs again, with replacement.
    There is none if a task has only one run, since nothing tells how much that task varies.
    """
    import numpy as np

    strata = [np.array(scores, float) for scores in sorted(map(sorted, tasks))]
    value = float(_statistic(kind, [scores[None] for scores in strata])[0])
    if min(map(len, strata)) < 2:
        return Estimate(value)
    random = np.random.RandomState(
        0
    )  # Unlike a Generator's, its numbers are the same in every release of NumPy.
    resampled = [
        _statistic(kind, [random.choice(scores, (_AT_ONCE, len(scores))) for scores in strata])
        for _ in range(_RESAMPLES // _AT_ONCE)
    ]
    return Estimate(value, *np.percentile(resampled, [2.5, 97.5]).tolist())


def _statistic(kind: str, strata: "Sequence[np.ndarray]") -> "np.ndarray":
    """Each task's array has a row for each sample. Every task weighs the same, however many runs it has."""
    import numpy as np

    if kind != "iqm":
        means = [scores.mean(axis=1) for scores in strata]
        return np.mean(means, axis=0) if kind == "mean" else np.median(means, axis=0)
    # With equal numbers of runs every weight is 1, and this is `scipy.stats.trim_mean(scores, 0.25)`.
    sizes = [scores.shape[1] for scores in strata]
    common = math.lcm(*sizes)
    total = common * len(sizes)
    weights, cut = np.repeat([float(common // size) for size in sizes], sizes), float(total // 4)
    pooled = np.concatenate(strata, axis=1)
    order = pooled.argsort(axis=1)
    kept = np.diff(weights[order].cumsum(axis=1).clip(cut, total - cut), axis=1, prepend=cut)
    return (np.take_along_axis(pooled, order, axis=1) * kept).sum(axis=1) / (total - 2 * cut)

"""The mean of several runs' curves and its band, for `plot`, the page and the report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from launcher.study.ranking.spreads import half_width


class RunCurve(NamedTuple):
    """One run's points, in the order in which they were logged."""

    steps: np.ndarray
    y: np.ndarray
    x: np.ndarray | None = None
    """Where the points lie, if not at their steps."""


@dataclass(frozen=True)
class MeanCurve:
    """Every point is a mean of the same runs. A NaN is a gap, and there is one wherever the steps restart."""

    x: np.ndarray
    mean: np.ndarray
    band: np.ndarray
    """The half-width. NaN for a single run."""
    used: Sequence[int]
    """The indices of the curves that were averaged."""
    is_cut: bool = False
    """Whether some run goes on beyond the end."""
    by_step: bool = False
    """Whether x is a mean too, at equal steps, since the runs share little of x, or x goes back and forth."""


def has_diverged(curve: RunCurve) -> bool:
    return not np.isfinite(curve.y[-1:]).all()


def mean_curve(curves: Sequence[RunCurve], spread: str = "std", *, by_step: bool = False) -> MeanCurve:
    """Averages at equal x, over the range that all the curves span. Each has at least one point.

    A run that did not log at some x is interpolated there. A curve that ends in NaN or inf is left out, as its run is
    from a table's mean, unless all do.
    """
    used = [index for index, curve in enumerate(curves) if not has_diverged(curve)] or list(
        range(len(curves))
    )
    curves = [curves[index] for index in used]
    places = [curve.steps if curve.x is None else curve.x for curve in curves]
    values = [curve.y.astype(float) for curve in curves]
    if curves[0].x is None or (not by_step and _share_x(places)):
        mean = _mean_by_pass(places, values)
    else:
        steps = [curve.steps for curve in curves]
        x = _mean_by_pass(steps, [each.astype(float) for each in places]).mean
        mean = replace(_mean_by_pass(steps, values), x=x, by_step=len(curves) > 1)
    band = half_width(spread, mean.band, len(used)) if len(used) > 1 else mean.band
    return replace(mean, band=band, used=used)


def _share_x(xs: Sequence[np.ndarray]) -> bool:
    """Whether each x only rises, and at least half of the shortest lies within all the others."""
    shared = min(x[-1] for x in xs) - max(x[0] for x in xs)
    return all((x[1:] >= x[:-1]).all() for x in xs) and bool(2 * shared >= min(x[-1] - x[0] for x in xs))


def _mean_by_pass(xs: Sequence[np.ndarray], ys: Sequence[np.ndarray]) -> MeanCurve:
    """A pass ends where x falls, as when steps restart in each phase. The band is the standard deviation."""
    passes = []
    for x, y in zip(xs, ys, strict=True):
        starts = np.flatnonzero(x[1:] < x[:-1]) + 1
        passes.append(list(zip(np.split(x, starts), np.split(y, starts), strict=True)))
    parts: list[tuple[np.ndarray, ...]] = []
    is_cut = len(set(map(len, passes))) > 1
    for same in zip(*passes, strict=False):
        x, mean, std = _mean_of_pass(same)
        is_cut |= len({each[-1] for each, _ in same}) > 1
        if len(x) and parts:
            parts.append((x[:1], np.full(1, np.nan), np.full(1, np.nan)))
        parts.append((x, mean, std))
    x, mean, std = map(np.concatenate, zip(*parts, strict=True))
    return MeanCurve(x, mean, std, (), is_cut)


def _mean_of_pass(
    curves: Sequence[tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    grid = min((x for x, _ in curves), key=len)
    if all(np.array_equal(x[: len(grid)], grid) for x, _ in curves):
        rows = (y[: len(grid)] for _, y in curves)
    else:
        grid = np.unique(np.concatenate([x for x, _ in curves]))
        grid = grid[(grid >= max(x[0] for x, _ in curves)) & (grid <= min(x[-1] for x, _ in curves))]
        rows = (np.interp(grid, *_one_at_each_x(x, y)) for x, y in curves)
    # Welford's method, which holds one row at a time, and gives identical runs a deviation of exactly 0.
    mean, squares = next(rows).copy(), np.zeros(len(grid))
    with np.errstate(all="ignore"):
        for count, row in enumerate(rows, 2):
            change = row - mean
            mean += change / count
            squares += change * (row - mean)
        return grid, mean, np.sqrt(squares / (len(curves) - 1))


def _one_at_each_x(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, starts, counts = np.unique(x, return_index=True, return_counts=True)
    return distinct, np.add.reduceat(y, starts) / counts

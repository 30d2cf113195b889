"""A run's curves, thinned for drawing."""

import itertools
import math
from typing import Any

import numpy as np

from launcher.analysis.load.result_leaves import read_leaf, result_leaves
from launcher.analysis.load.series import Series, last_at_each_step
from launcher.runs.folder import METRICS
from launcher.runs.run import Run
from launcher.storage.metrics.run_log import read_history

BUCKETS = 300
_MOST_CURVES = 64


def read_curves(run: Run) -> dict[str, Series]:
    """The logged numbers, and then the vectors at the top of the results. Deeper ones are more likely weights."""
    found = {
        name: Series(log["value"], log["step"])
        for name, log in read_history(run.dir / METRICS).items()
        if log["value"].ndim == 1 and log["value"].dtype.kind in "biuf" and len(log["step"])
    }
    with result_leaves(run) as leaves:
        for name, leaf in leaves.items():
            if (
                "/" not in name
                and name not in found
                and leaf.ndim == 1
                and len(leaf) > 1
                and leaf.dtype.kind in "biuf"
            ):
                found[name] = Series(read_leaf(leaf))
    return dict(itertools.islice(found.items(), _MOST_CURVES))


def _listed(values: np.ndarray) -> list[float | None]:
    """JSON has no NaN, and a gap is drawn for null."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values.tolist()]


def thinned(
    series: Series, buckets: int = BUCKETS, span: tuple[float, float] | None = None
) -> dict[str, Any]:
    """Keeps the least and the greatest value of each bucket, so no spike is lost. `mean` is for smoothing."""
    steps, values = last_at_each_step(series)
    if span:  # With a point on either side, so that the line reaches the frame.
        first, last = np.searchsorted(steps, span)
        steps, values = (each[max(first - 1, 0) : last + 1] for each in (steps, values))
    values = values.astype(float)
    if len(steps) <= 2 * buckets:
        return {"x": steps.tolist(), "y": _listed(values)}
    size = -(-len(steps) // buckets)
    starts = np.arange(0, len(steps), size)
    rows = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    is_finite = np.isfinite(rows)
    ends = np.where(is_finite, rows, np.inf).argmin(1), np.where(is_finite, rows, -np.inf).argmax(1)
    gaps = (starts + is_finite.argmin(1))[~is_finite.all(1)]
    kept = np.unique([0, len(steps) - 1, *gaps, *(starts + ends[0]), *(starts + ends[1])])
    counts = np.diff([*starts, len(steps)])
    with np.errstate(all="ignore"):
        mean = {
            "x": (np.add.reduceat(steps, starts) / counts).tolist(),
            "y": _listed(np.add.reduceat(values, starts) / counts),
        }
    return {"x": steps[kept].tolist(), "y": _listed(values[kept]), "mean": mean}

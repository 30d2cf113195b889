"""A run's curves, thinned for drawing."""

import itertools
import math
from typing import Any

import numpy as np

from launcher.runs.folder import METRICS
from launcher.runs.run import Run
from launcher.storage.metrics.run_log import read_history
from launcher.study.result_leaves import read_leaf, result_leaves
from launcher.study.series import Series, last_at_each_step

BUCKETS = 300
_MOST_CURVES = 64


def _logged(run: Run) -> dict[str, Series]:
    return {
        name: Series(log["value"], log["step"])
        for name, log in read_history(run.dir / METRICS).items()
        if log["value"].ndim == 1 and log["value"].dtype.kind in "biuf" and len(log["step"])
    }


def _returned(run: Run) -> dict[str, Series]:
    """The vectors at the top of the results. Deeper ones are more likely weights."""
    with result_leaves(run) as leaves:
        return {
            name: Series(read_leaf(leaf))
            for name, leaf in leaves.items()
            if "/" not in name and leaf.ndim == 1 and len(leaf) > 1 and leaf.dtype.kind in "biuf"
        }


def read_curves(run: Run) -> tuple[dict[str, Series], list[str]]:
    """Also what cannot be read. One damaged file does not hide the other's curves."""
    found: dict[str, Series] = {}
    problems = []
    for read in (_logged, _returned):
        try:
            found |= {name: series for name, series in read(run).items() if name not in found}
        except OSError as error:
            problems.append(f"Run {run.id}: {error}")
    return dict(itertools.islice(found.items(), _MOST_CURVES)), problems


def _listed(values: np.ndarray) -> list[float | None]:
    """With more digits if the values share their first ones. JSON has no NaN, and a gap is drawn for null."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
    digits = 6 + (int(math.log10(max(-low, high) / (high - low))) if 0 < high - low < math.inf else 0)
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values.tolist()]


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

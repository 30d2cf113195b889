"""The curves of a run, or the means of a setting's runs, thinned for drawing."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from launcher.analysis.mean_curve import MeanCurve, RunCurve, mean_curve
from launcher.runs.folder import METRICS
from launcher.runs.run import Run
from launcher.storage.metrics.run_log import read_history
from launcher.study.result_leaves import read_leaf, result_leaves

BUCKETS = 300
_MOST_CURVES = 64


def _logged(run: Run) -> dict[str, RunCurve]:
    return {
        name: RunCurve(log["step"], log["value"])
        for name, log in read_history(run.dir / METRICS).items()
        if log["value"].ndim == 1 and log["value"].dtype.kind in "biuf" and len(log["step"])
    }


def _returned(run: Run) -> dict[str, RunCurve]:
    """The vectors at the top of the results. Deeper ones are more likely weights."""
    with result_leaves(run) as leaves:
        return {
            name: RunCurve(np.arange(len(leaf)), read_leaf(leaf))
            for name, leaf in leaves.items()
            if "/" not in name and leaf.ndim == 1 and len(leaf) > 1 and leaf.dtype.kind in "biuf"
        }


def read_curves(run: Run) -> tuple[dict[str, RunCurve], list[str]]:
    """Also what cannot be read. One damaged file does not hide the other's curves."""
    found: dict[str, RunCurve] = {}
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


def line_key(ids: Iterable[str]) -> str:
    """What the page calls the line of these runs."""
    return ".".join(sorted(ids))


def names_in(runs: Sequence[Mapping[str, RunCurve]]) -> list[str]:
    return list(dict.fromkeys(name for curves in runs for name in curves))


def lines(
    runs: Sequence[Mapping[str, RunCurve]],
    wanted: Collection[str] | None = None,
    buckets: int = BUCKETS,
    span: tuple[float, float] | None = None,
) -> dict[str, Any]:
    """By name, the mean of the runs' curves as the page draws it, or None if it is not `wanted`."""
    found: dict[str, Any] = dict.fromkeys(names_in(runs))
    for name in found:
        if wanted is None or name in wanted:
            mean = mean_curve([curves[name] for curves in runs if name in curves])
            found[name] = thinned(mean, buckets, span)
            if len(runs) > 1:
                found[name] |= {"runs": len(mean.used), "is_cut": mean.is_cut}
    return found


def thinned(
    curve: MeanCurve, buckets: int = BUCKETS, span: tuple[float, float] | None = None
) -> dict[str, Any]:
    """Keeps the least and the greatest value of each bucket, so no spike is lost. `mean` is for smoothing."""
    steps, parts = curve.x, {"y": curve.mean} | ({"band": curve.band} if len(curve.used) > 1 else {})
    if span:
        inside = _in_span(curve, span)
        steps, parts = steps[inside], {name: values[inside] for name, values in parts.items()}
    if len(steps) <= 2 * buckets:
        return {"x": steps.tolist()} | {name: _listed(values) for name, values in parts.items()}
    size = -(-len(steps) // buckets)
    starts = np.arange(0, len(steps), size)
    rows = np.pad(parts["y"], (0, -len(steps) % size), "edge").reshape(-1, size)
    is_finite = np.isfinite(rows)
    ends = np.where(is_finite, rows, np.inf).argmin(1), np.where(is_finite, rows, -np.inf).argmax(1)
    gaps = (starts + is_finite.argmin(1))[~is_finite.all(1)]
    kept = np.unique([0, len(steps) - 1, *gaps, *(starts + ends[0]), *(starts + ends[1])])
    # A line that restarts between two kept points needs the gap of that restart, or it would run backwards.
    restarts = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    kept = np.union1d(kept, restarts[np.unique(np.searchsorted(kept, restarts), return_index=True)[1]])
    counts = np.diff([*starts, len(steps)])
    with np.errstate(all="ignore"):
        mean: dict[str, Any] = {"x": (np.add.reduceat(steps, starts) / counts).tolist()}
        mean |= {name: _listed(np.add.reduceat(values, starts) / counts) for name, values in parts.items()}
    return {"x": steps[kept].tolist(), "mean": mean} | {
        name: _listed(values[kept]) for name, values in parts.items()
    }


def _in_span(curve: MeanCurve, span: tuple[float, float]) -> np.ndarray:
    """Which points to keep: with one on either side, so that the line reaches the frame, and each restart's gap."""
    before, after = curve.x[:-1], curve.x[1:]
    crosses = (before < span[1]) & (after > span[0]) | (before > after)
    inside = (curve.x >= span[0]) & (curve.x <= span[1])
    inside[1:] |= crosses
    inside[:-1] |= crosses | (after == span[0])
    return inside

"""Collects one result from many runs into an xarray, with an axis for each varying hparam."""

import math
from typing import Any

import numpy as np
import xarray

from launcher.config.values import Text
from launcher.errors import UsageError
from launcher.runs.metrics.reduction import logged_names, parse_reduction
from launcher.storage.results.leaves import EXACT_IN_FLOAT64
from launcher.study.columns import Column, Frame
from launcher.study.hparams.seeds import is_seed_name
from launcher.study.ranking.pools import counted_runs
from launcher.study.scan import Report
from launcher.study.series import Series, SeriesInfo, collect, jobs_with, last_at_each_step, locate
from launcher.study.values import ABSENT, counted, is_number

_MAX_PADDING = 2**28
"""The most cells that may stay empty. More than this means that the runs are far from a grid."""


def labelled_array(frame: Frame, name: str, report: Report) -> xarray.DataArray:
    if not frame.in_force.runs and frame.runs:
        raise UsageError(
            "to_xarray: all of these runs are superseded. Read one with run.results or run.history."
        )
    frame = jobs_with(frame.in_force, logged_names(name))
    used = counted_runs(frame)
    finished = [row for row, quality in enumerate(frame.qualities) if not quality.unfinished]
    rows = [row for row in finished if frame.runs[row] in used]
    if parse_reduction(name):
        numbers = frame.column(name, "to_xarray", "metrics").values
        info = SeriesInfo(name, False, (), True)
        found = {row: Series(np.asarray(numbers[row])) for row in rows if numbers[row] is not ABSENT}
    else:
        info = locate(frame, name, "to_xarray")[0]
        found = collect(frame, rows, info, report)
    if not found:
        raise UsageError(f"to_xarray: no finished run has '{name}'.")
    if stale := [row for row in found if frame.qualities[row].stale]:
        report(
            f"The array includes {counted(len(stale), 'stale run')}, which its coordinate 'stale' marks. "
            "Leave them out with where(stale=False)."
        )
    if older := sum(frame.qualities[row].stale and frame.runs[row] not in used for row in finished):
        report(f"The array leaves out {counted(older, 'stale run')}, since newer runs have the same setting.")
    if len(ranks := {series.values.ndim for series in found.values()}) > 1:
        raise UsageError(
            f"to_xarray: '{name}' has {min(ranks)} axes in some runs and {max(ranks)} in others. "
            "Choose runs of one kind with where()."
        )

    following = [each for each in frame.tuned if each in frame.varied and each not in frame.telling_apart()]
    axes = _axes([each for each in frame.varied if each not in following])
    dims = [axis[0].label for axis in axes]
    coords: dict[str, Any] = {}
    for first, *others in axes:
        coords[first.label] = _labels(first)
        for other in others:
            places = dict(zip(first.codes, other.codes, strict=True))
            coords[other.label] = (first.label, _labels(other)[[places[code] for code in sorted(places)]])

    for column in following:
        labels = _labels(column)
        tuned = np.full(
            [len(axis[0].distinct) for axis in axes],
            np.nan,
            np.result_type(float, labels) if labels.dtype.kind in "iuf" else object,
        )
        for row, code in enumerate(column.codes):
            tuned[tuple(axis[0].codes[row] for axis in axes)] = labels[code]
        coords[column.label] = dims, tuned

    if stale:
        marks = np.zeros([len(axis[0].distinct) for axis in axes], bool)
        for row in stale:
            marks[tuple(axis[0].codes[row] for axis in axes)] = True
        coords["stale"] = dims, marks

    rank = ranks.pop()
    has_steps = info.logged or rank == 1
    names = ["step"] if has_steps else []
    names += [f"dim_{axis}" for axis in range(rank - len(names))]
    inner = [_unused(dim, coords) for dim in names]
    steps = None
    if has_steps:
        pairs = {row: last_at_each_step(series) for row, series in found.items()}
        found = {row: Series(values, its_steps) for row, (its_steps, values) in pairs.items()}
        coords[inner[0]] = steps = np.unique(np.concatenate([its_steps for its_steps, _ in pairs.values()]))

    data = _empty(name, [len(axis[0].distinct) for axis in axes], list(found.values()), steps)
    for row, series in found.items():
        place: list[Any] = [slice(size) for size in series.values.shape]
        if steps is not None and series.steps is not None:
            place[0] = np.searchsorted(steps, series.steps)
        cell: Any = (*(axis[0].codes[row] for axis in axes), ...)
        data[cell][tuple(place) or ...] = series.values
    array = xarray.DataArray(data, coords, [*dims, *inner], info.name)
    for axis in axes:
        for other in axis[1:]:
            array = array.set_xindex(other.label)
    return array


def _axes(varied: list[Column]) -> list[list[Column]]:
    """Groups hparams into axes. Zipped or randomly drawn ones share an axis; the seed has its own."""
    axes: list[list[Column]] = []
    for column in varied:
        for axis in axes:
            pairs = set(zip(axis[0].codes, column.codes, strict=True))
            if is_seed_name(column.key) == is_seed_name(axis[0].key) and len(pairs) == len(
                column.distinct
            ) == len(axis[0].distinct):
                axis.append(column)
                break
        else:
            axes.append([column])
    return axes


def _labels(column: Column) -> np.ndarray:
    values = column.distinct
    if all(map(is_number, values)) or all(type(value) is bool for value in values):
        return np.array(values)
    labels = np.empty(len(values), object)
    for index, (value, text) in enumerate(zip(values, column.texts, strict=True)):
        if isinstance(value, Text):
            labels[index] = text if value.text in values else value.text
            continue
        # Use text where pandas cannot: it rejects lists and dicts, reads tuples as levels and None as missing.
        is_unfit = value is ABSENT or value is None or isinstance(value, list | tuple | dict)
        labels[index] = text if is_unfit else value
    return labels


def _unused(name: str, taken: dict[str, Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _empty(name: str, outer: list[int], found: list[Series], steps: np.ndarray | None) -> np.ndarray:
    """Allocates the output array. If some cells will stay empty, it is filled with NaN."""
    inner = [max(sizes) for sizes in zip(*(series.values.shape for series in found), strict=True)]
    if steps is not None:
        inner[0] = len(steps)
    padding = math.prod(outer + inner) - sum(series.values.size for series in found)
    if padding > _MAX_PADDING:
        raise UsageError(
            f"to_xarray: '{name}' would have the shape {tuple(outer + inner)}, nearly all of it empty. "
            "Choose the runs of one grid with where(), or use to_dataframe()."
        )
    dtypes = {series.values.dtype for series in found}
    dtype = np.result_type(*dtypes) if all(each.kind in "biufc" for each in dtypes) else np.dtype(object)
    if not padding:
        return np.empty(outer + inner, dtype)
    if dtype.kind in "biu":
        exact = all(
            abs(int(end)) <= EXACT_IN_FLOAT64
            for each in found
            for end in (each.values.min(initial=0), each.values.max(initial=0))
        )
        dtype = np.dtype(float if exact else object)
    return np.full(outer + inner, np.nan, dtype)

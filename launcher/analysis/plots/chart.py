"""Decides a plot's panels, axes and lines from the runs and the flags. `draw` renders the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from launcher.analysis.load.columns import Column, Frame, NoSuchColumn
from launcher.analysis.load.ranking import distinct_runs, groups, warn_of_mixed_code
from launcher.analysis.load.scan import Report
from launcher.analysis.load.series import SeriesInfo, available_series, jobs_with, locate
from launcher.analysis.load.values import counted, listing
from launcher.analysis.plots.lines import Line, LineMaker
from launcher.errors import UsageError

_MAX_PANELS = 16
_MAX_LINES_OF_POINTS = 12


@dataclass(frozen=True)
class Panel:
    title: str
    y: str
    x: str | list[Column]
    """For curves, the name of the x axis. For a scalar, the one or two columns to plot it against."""
    lines: list[Line]
    joined: bool = True
    """Whether the points form lines or a grid. Those of a random search are scattered instead."""
    pruned: np.ndarray | None = None
    """As `Line.x`: where there are pruned runs."""


@dataclass(frozen=True)
class Chart:
    panels: list[Panel]
    by: list[Column]
    over: list[Column]
    runs_pooled: int
    """The largest number of runs averaged into one point."""


def chart(
    frame: Frame, y: Sequence[str], x: Sequence[str], by: Sequence[str], over: Sequence[str], report: Report
) -> Chart:
    """Averages over `over`. Other varying hparams get separate lines, or panels if `by` picks the lines."""
    if not frame.runs:
        raise UsageError("there are no runs to plot.")
    if len(x) > 2:
        raise UsageError(f"--x: a plot has room for one name, or two for a heat map, but got {len(x)}.")
    y = y or [_default_y(frame, bool(_scalar_axes(frame, x)))]
    if len((given := jobs_with(frame, y)).runs) < len(frame.runs):
        report(f"The plot leaves out {counted(len(frame.runs) - len(given.runs), 'run')} of other jobs.")
        frame = given
    split = [frame.setting(name, "--by") for name in by]
    against = _scalar_axes(frame, x)
    pooled = [frame.setting(name, "--over") for name in over]
    varied = frame.telling_apart([*split, *against, *pooled])
    pooled = [column for column in pooled if column in varied and column not in split + against]
    free = [column for column in varied if column not in pooled + split + against]
    ys = [_quantity(frame, name, scalar=bool(against)) for name in y]
    if len({isinstance(each, SeriesInfo) for each in ys}) > 1:
        raise UsageError(
            "--y: some of these are curves and some are scalars. Plot them apart, or give --x HPARAM."
        )
    if isinstance(ys[0], Column) and not against:
        if x:
            raise UsageError(f"--x: '{y[0]}' is a scalar, so name an hparam: {_varied_text(frame)}.")
        against, free, pooled = _default_axes(frame, free, pooled, bool(split))

    rows = distinct_runs(frame)
    joined = not against or _form_lines(frame, rows, against, split + free)
    if not joined:
        panelled: list[Column] = []
    elif split or len(against) == 2:
        panelled = free
    else:
        split, panelled = free, []
    if len(against) == 2:
        split, panelled = [], split + panelled
    facets = groups(frame, panelled, rows)
    if len(facets) * len(ys) > _MAX_PANELS:
        raise UsageError(
            f"this would take {len(facets) * len(ys)} panels, since "
            f"{listing(c.label for c in panelled) or '--y'} must be told apart too. "
            "Fix each with --where, or add it to --by or to --over."
        )

    maker = LineMaker(frame, split, [column for column in varied if column not in pooled], report)
    panels = []
    for quantity in ys:
        for facet in facets:
            title = ", ".join(f"{c.label} = {c.texts[c.codes[facet.rows[0]]]}" for c in panelled)
            if isinstance(quantity, SeriesInfo):
                axis = _curve_axis(frame, x, quantity)
                lines = maker.curves(facet.rows, quantity, axis)
                panels.append(Panel(title, quantity.name, axis.name if axis else "step", lines))
            else:
                lines = maker.points(facet.rows, quantity, against)
                pruned = maker.pruned_places(facet.rows, quantity, against)
                panels.append(Panel(title, quantity.label, against, lines, joined, pruned))
    if not any(np.isfinite(line.mean).any() for panel in panels for line in panel.lines):
        raise UsageError(f"no run has a finite value of {listing(panel.y for panel in panels[:1])} to plot.")
    maker.report_flaws()
    warn_of_mixed_code(frame, report)
    return Chart(panels, split, pooled, maker.max_pooled)


def _scalar_axes(frame: Frame, names: Sequence[str]) -> list[Column]:
    """The columns that `--x` names; none if it names a curve's axis."""
    if len(names) == 2:
        columns = [frame.setting(name, "--x") for name in names]
        if columns[0] is columns[1]:
            raise UsageError(f"--x: a heat map needs two different hparams: {_varied_text(frame)}.")
        return columns
    if not names:
        return []
    try:
        column = frame.column(names[0], "--x", "hparams")
    except NoSuchColumn as error:
        if not _curve(frame, names[0]):
            raise error from None
        return []
    if column.is_setting:
        return [frame.setting(names[0], "--x")]
    is_step = (column.kind, column.key) == ("run", "step")
    return [] if is_step or _curve(frame, names[0]) else [_numeric(column, "--x")]


def _curve(frame: Frame, name: str) -> SeriesInfo | None:
    try:
        return next((info for info in locate(frame, name, "") if info.is_curve), None)
    except UsageError:
        return None


def _quantity(frame: Frame, name: str, *, scalar: bool) -> SeriesInfo | Column:
    if not scalar and (curve := _curve(frame, name)):
        return curve
    try:
        return _numeric(frame.column(name, "--y", "metrics"), "--y")
    except NoSuchColumn:
        info = locate(frame, name, "--y")[0]
    if not info.shape or (scalar and info.logged):
        return _numeric(frame.column(info.name, "--y", "metrics"), "--y")
    if info.is_curve:
        raise UsageError(
            f"--y: '{name}' is a curve, which cannot be set against --x. For a line each, use --by."
        )
    raise UsageError(
        f"--y: '{name}' has the shape {info.shape}, and a plot takes one number or one curve per run. "
        f"Draw it yourself from load_runs(DIR).to_xarray({name!r})."
    )


def _numeric(column: Column, flag: str) -> Column:
    if not any(isinstance(value, int | float) for value in column.distinct):
        raise UsageError(f"{flag}: '{column.label}' is not a number in any of these runs.")
    return column


def _default_y(frame: Frame, scalar: bool) -> str:
    held = [] if scalar else next((held for held in available_series(frame) if held), [])
    # A vector deep in the results is more likely a layer's bias than a curve.
    curves = [each for each in held if each.is_curve and (each.logged or "/" not in each.name)]
    names = [each.name for each in sorted(curves, key=lambda each: not each.logged) if each.shape[0] > 1]
    names = names or [
        each.label for each in frame.metrics if any(type(v) in (int, float) for v in each.values)
    ]
    if not names:
        raise UsageError(
            "these runs have no scalar result or curve yet. If they have an array, name it with --y."
        )
    return next((name for name in names if "loss" in name or "curve" in name), names[0])


def _default_axes(
    frame: Frame, free: list[Column], pooled: list[Column], is_split: bool
) -> tuple[list[Column], list[Column], list[Column]]:
    """Picks the x axes for a scalar when --x is not given. Also returns the rest of `free` and `pooled`."""
    if not free and len(pooled) == 1:
        return pooled, [], []
    if not free:
        raise UsageError(
            f"--y is one number per run. Name what to plot it against with --x: {_varied_text(frame)}."
        )
    widest = sorted(free, key=lambda column: -len(column.distinct))[: 1 if is_split else 2]
    return widest, [column for column in free if column not in widest], pooled


def _varied_text(frame: Frame) -> str:
    return f"{listing(column.label for column in frame.varied) or 'nothing'} varies here"


def _form_lines(frame: Frame, rows: list[int], against: list[Column], others: list[Column]) -> bool:
    if not against[0].is_setting:
        return False
    cells = frame.settings(against)
    sizes = [len({cells[row] for row in group.rows}) for group in groups(frame, others, rows)]
    if len(sizes) == 1:
        return len(against) == 1 or 4 * sizes[0] >= len(against[0].distinct) * len(against[1].distinct)
    return max(sizes) > 1 and (len(sizes) <= _MAX_LINES_OF_POINTS or 2 * sizes.count(1) < len(sizes))


def _curve_axis(frame: Frame, x: Sequence[str], y: SeriesInfo) -> SeriesInfo | None:
    if not x or (x[0] == "step" and (y.logged or not _curve(frame, "step"))):
        return None
    for info in locate(frame, x[0], "--x"):
        if info.is_curve and info.logged == y.logged:
            return info
    raise UsageError(f"--x: '{x[0]}' and '{y.name}' must both be returned, or both be logged.")

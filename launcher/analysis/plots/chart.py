"""Decides a plot's panels, axes and lines from the runs and the flags. `draw` renders the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from launcher.analysis.plots.lines import Line, LineMaker
from launcher.analysis.plots.names import Naming, name_rows
from launcher.errors import UsageError
from launcher.study.columns import Column, Frame, NoSuchColumn
from launcher.study.ranking.pools import distinct_runs, groups, pooled_columns
from launcher.study.scan import Report
from launcher.study.series import SeriesInfo, available_series, jobs_with, locate
from launcher.study.values import ABSENT, counted, listing

_MAX_PANELS = 16
_MAX_LINES_OF_POINTS = 12
_MAX_NAMED_SETTINGS = 24
_MAX_MARKERS = 4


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
    names: Naming
    """Of the lines."""
    over: list[Column]
    runs_pooled: int
    """The largest number of runs averaged into one point."""
    base: str
    """What the panels' titles leave out."""
    notes: list[str]
    """What a reader of the picture must know of its runs."""


def chart(
    frame: Frame, y: Sequence[str], x: Sequence[str], by: Sequence[str], over: Sequence[str], report: Report
) -> Chart:
    """Averages over `over`. Other varying hparams get separate lines, or panels if `by` picks the lines."""
    if not frame.runs:
        raise UsageError("there are no runs to plot.")
    if len(x) > 2:
        raise UsageError(f"--x: a plot has room for one name, or two for a heat map, but got {len(x)}.")
    if superseded := len(frame.runs) - len(frame.in_force.runs):
        if frame.in_force.runs:
            report(f"The plot leaves out {counted(superseded, 'superseded run')}.")
            frame = frame.in_force
        else:
            over = ()
    y = y or [_default_y(frame, bool(_scalar_axes(frame, x)))]
    if len((given := jobs_with(frame, y)).runs) < len(frame.runs):
        report(f"The plot leaves out {counted(len(frame.runs) - len(given.runs), 'run')} of other jobs.")
        frame = given
    frame = _where_applicable(frame, x, report)
    split = [frame.setting(name, "--by") for name in by]
    against = _scalar_axes(frame, x)
    pooled = pooled_columns(frame, over)
    varied = frame.telling_apart([*split, *against, *pooled])
    pooled = [column for column in pooled if column in varied and column not in split + against]
    free = [column for column in varied if column not in pooled + split + against]
    ys = [_quantity(frame, name, scalar=bool(against)) for name in y]
    if len({isinstance(each, SeriesInfo) for each in ys}) > 1:
        raise UsageError(
            "--y: some of these are curves and some are scalars. Plot them apart, or give --x HPARAM."
        )
    rows = distinct_runs(frame)
    if isinstance(ys[0], Column) and not against:
        if x:
            raise UsageError(f"--x: '{y[0]}' is a scalar, so name an hparam: {_varied_text(frame)}.")
        if named := _named_axis(frame, free):
            against, free = [named], []
        else:
            against, free, pooled = _default_axes(frame, free, pooled, bool(split))

    joined = not against or _form_lines(frame, rows, against, split + free)
    panelled: list[Column] = []
    if not joined:
        free = _few_valued(frame, rows, free)
    elif len(against) == 2:
        panelled, split, free = split + free, [], []
    elif split:
        panelled = _crossed(frame, rows, split, free)
        free = [column for column in free if column not in panelled]
    names, titles = name_rows(rows, split, free), name_rows(rows, [], panelled, keys=True)
    facets = groups(frame, panelled, rows)
    if len(facets) * len(ys) > _MAX_PANELS:
        raise UsageError(
            f"this would take {len(facets) * len(ys)} panels, since "
            f"{listing(c.label for c in panelled) or '--y'} must be told apart too. "
            "Fix each with --where, or add it to --by or to --over."
        )

    maker = LineMaker(frame, names, [column for column in varied if column not in pooled], report)
    panels = []
    for quantity in ys:
        for facet in facets:
            title = titles.texts[facet.rows[0]]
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
    return Chart(panels, names, pooled, maker.max_pooled, titles.heading, maker.notes())


def _where_applicable(frame: Frame, x: Sequence[str], report: Report) -> Frame:
    """Leaves out the runs that have no place on an axis, since its hparam does not apply to them."""
    axes = [column for column in _scalar_axes(frame, x) if column.kind == "hparams"]
    rows = [row for row in range(len(frame.runs)) if all(c.values[row] is not ABSENT for c in axes)]
    if len(rows) == len(frame.runs):
        return frame
    lacked = " or ".join(column.label for column in axes if ABSENT in column.distinct)
    if not rows:
        raise UsageError(f"--x: each run lacks {lacked}. Name what applies to them: {_varied_text(frame)}.")
    report(f"The plot leaves out {counted(len(frame.runs) - len(rows), 'run')} without {lacked}.")
    return frame.subset(rows)


def _named_axis(frame: Frame, free: list[Column]) -> Column | None:
    """For an ablation, whose settings lie on no axis, a column that holds each one's name."""
    names = name_rows(range(len(frame.runs)), [], free, keys=True)
    count = len(set(names.texts.values()))
    drawn = [column for column in free if len(column.distinct) > max(3, 0.75 * count)]  # As by a search.
    if not names.is_ablation or count > _MAX_NAMED_SETTINGS or len(drawn) > 1:
        return None
    return Column("hparams", "", names.heading, lambda *_: list(names.texts.values()))


def _crossed(frame: Frame, rows: list[int], split: list[Column], free: list[Column]) -> list[Column]:
    """Those of `free` that can have panels, most of which would still compare several values of `split`."""
    lines = frame.settings(split)
    least = min(2, len({lines[row] for row in rows}))
    crossed: list[Column] = []
    for column in sorted(free, key=lambda column: ABSENT in column.distinct):
        sizes = [len({lines[row] for row in each.rows}) for each in groups(frame, [*crossed, column], rows)]
        if 2 * sum(size >= least for size in sizes) > len(sizes):
            crossed.append(column)
    return [column for column in free if column in crossed]


def _few_valued(frame: Frame, rows: list[int], free: list[Column]) -> list[Column]:
    """The keys that a scatter plot's legend has room for, such as the steps of one longer run."""
    if len(groups(frame, free, rows)) <= _MAX_LINES_OF_POINTS and name_rows(rows, [], free).is_ablation:
        return free
    few: list[Column] = []
    for column in sorted(free, key=lambda column: len(column.distinct)):
        if len(groups(frame, [*few, column], rows)) <= min(_MAX_MARKERS, len(rows) - 1):
            few.append(column)
    return few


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
    if len(against) == 2 and 4 * len(set(cells)) < len(against[0].distinct) * len(against[1].distinct):
        return False
    return (
        len(sizes) == 1
        or max(sizes) > 1
        and (len(sizes) <= _MAX_LINES_OF_POINTS or 2 * sizes.count(1) < len(sizes))
    )


def _curve_axis(frame: Frame, x: Sequence[str], y: SeriesInfo) -> SeriesInfo | None:
    if not x or (x[0] == "step" and (y.logged or not _curve(frame, "step"))):
        return None
    for info in locate(frame, x[0], "--x"):
        if info.is_curve and info.logged == y.logged:
            return info
    raise UsageError(f"--x: '{x[0]}' and '{y.name}' must both be returned, or both be logged.")

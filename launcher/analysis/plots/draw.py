"""Draws a chart with matplotlib. Avoids pyplot, so it needs no display and leaves notebooks' figures alone."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from launcher.analysis.plots.axes import (
    MAX_TICKS,
    is_log,
    is_numeric,
    literal,
    name_ticks,
    plain_log_ticks,
    refuse_scale,
    set_up_axis,
    setting_scale,
    wants_log,
    wrapped,
)
from launcher.analysis.plots.chart import Chart, Panel
from launcher.analysis.plots.lines import Line
from launcher.analysis.plots.options import AxisOptions, Limits, PlotOptions
from launcher.study.values import as_text, result_digits

_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.usetex": False,
    "text.parse_math": True,
    "svg.fonttype": "none",
    "agg.path.chunksize": 10_000,
}
_ORDERED = colors.ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0, 0.9, 256)))
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv<>pP*hX"
_UNNAMED = {"color": "0.55"}
_BLOWN_UP = 1000
_MAX_LEGEND = 24
_MAX_NAMED_SHADES = 12
_MAX_WRITTEN_CELLS = 64


class _Page(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        return picture(self, "png")


def picture(page: Figure, file_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE), np.errstate(all="ignore"):
        page.savefig(buffer := io.BytesIO(), format=file_format, dpi=130)
    return buffer.getvalue()


def figure(chart: Chart, options: PlotOptions | None = None) -> Figure:
    with matplotlib.rc_context(_STYLE), np.errstate(all="ignore"):
        return _figure(chart, options or PlotOptions())


def _figure(chart: Chart, options: PlotOptions) -> Figure:
    count = len(chart.panels)
    across = count if count <= 3 else math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    size = (5.8, 4.2) if count == 1 else (4.2 * across, 3.3 * down + 0.4)
    page = _Page(figsize=size, layout="constrained")
    styles, shades = _line_styles(chart)
    legend: dict[str, Any] = {}
    first: dict[str, Axes] = {}
    for index, panel in enumerate(chart.panels):
        same_y = [line for other in chart.panels if other.y == panel.y for line in other.lines]
        in_view = _without_blowups(same_y) if isinstance(panel.x, str) else same_y
        means = np.concatenate([line.mean for line in in_view] or [np.zeros(0)])
        is_map = isinstance(panel.x, list) and len(panel.x) == 2
        axes = page.add_subplot(down, across, index + 1, sharey=None if is_map else first.get(panel.y))
        first.setdefault(panel.y, axes)
        axes.set_title(wrapped(panel.title, 36), fontsize="medium")
        if is_map:
            legend |= _draw_map(axes, panel, means, options)
        else:
            legend |= _draw_lines(
                axes, panel, means, [styles[_setting(chart, line)] for line in panel.lines], options
            )
        if len(in_view) < len(same_y):
            _limit_y_to(axes, in_view)
        if options.x.label is not None:
            axes.set_xlabel(wrapped(options.x.label, 44))
        if options.x.limits != (None, None):
            axes.set_xlim(*options.x.limits)
    for axes in first.values():
        if not is_map and options.y.limits != (None, None):
            axes.set_ylim(*options.y.limits)
        plain_log_ticks(axes)

    notes = [chart.base] if chart.base else []
    if shades and not is_map:
        page.colorbar(shades, ax=page.axes, label=literal(chart.names.heading))
    elif len(legend) > _MAX_LEGEND:
        notes.append(f"{len(legend)} settings of {', '.join(each.label for each in chart.names.columns)}")
    elif legend:
        _add_legend(page, legend, chart.names.heading)
    if any(panel.pruned is not None and len(panel.pruned) for panel in chart.panels):
        notes.append("× pruned")
    if any(line.stale for panel in chart.panels for line in panel.lines):
        notes.append("red ring: stale")
    if chart.runs_pooled > 1:
        what = "mean" if is_map else "mean ± standard deviation"
        over = ", ".join(column.label for column in chart.over)
        notes.append(f"{what} over {over} (up to {chart.runs_pooled} runs)")
    if notes := notes + chart.notes:
        page.supxlabel(wrapped("; ".join(notes), int(13 * size[0])), fontsize="small", color="0.4")
    if options.title:
        page.suptitle(wrapped(options.title, int(9 * size[0])))
    _make_room_below(page)
    return page


def _add_legend(page: Figure, entries: dict[str, Any], heading: str) -> None:
    """The page grows by the legend's size, so that long names squeeze no panel."""
    legend = page.legend(
        entries.values(),
        [wrapped(name, 44) for name in entries],
        title=wrapped(heading, 36),
        loc="outside right center",
        fontsize="small" if len(entries) > 8 else None,
        alignment="left",
    )
    box = legend.get_window_extent()
    width, height = page.get_size_inches()
    page.set_size_inches(width + box.width / page.dpi, max(height, box.height / page.dpi + 1.6))


def _make_room_below(page: Figure) -> None:
    """Likewise for slanted names under an axis."""
    labels = [label for axes in page.axes for label in axes.get_xticklabels() if label.get_rotation()]
    page.set_figheight(
        page.get_figheight()
        + max((label.get_window_extent().height for label in labels), default=0) / page.dpi
    )


def _without_blowups(curves: list[Line]) -> list[Line]:
    """The curves that set the y limits. One that diverged would flatten the others, so it is left out."""
    peaks = [np.abs(line.mean).max(where=np.isfinite(line.mean), initial=0) for line in curves]
    usual = np.quantile(peaks, 0.5, method="lower") if curves else 0
    return [line for line, peak in zip(curves, peaks, strict=True) if not usual or peak <= _BLOWN_UP * usual]


def _limit_y_to(axes: Axes, lines: list[Line]) -> None:
    log = axes.get_yscale() == "log"
    ends = np.concatenate([end for line in lines for end in (line.mean, *_band(line, log))])
    scale = axes.yaxis.get_transform()
    placed = scale.transform(ends[np.isfinite(ends)])
    margin = 0.05 * (np.ptp(placed) or 1)
    axes.set_ylim(*scale.inverted().transform(np.array([placed.min() - margin, placed.max() + margin])))


def _band(line: Line, log: bool) -> tuple[np.ndarray, np.ndarray]:
    """The mean ± std band. On a log axis its lower edge is clipped, since it could be negative."""
    low = line.mean - line.std
    return np.maximum(low, line.mean / 10) if log else low, line.mean + line.std


def _setting(chart: Chart, line: Line) -> tuple[int, ...]:
    return tuple(column.codes[line.row] for column in chart.names.columns)


def _line_styles(chart: Chart) -> tuple[dict[tuple[int, ...], dict[str, Any]], ScalarMappable | None]:
    """A style for each setting, the same in every panel, and a colour bar if a legend would be too long."""
    lines = [line for panel in chart.panels for line in panel.lines]
    settings = sorted({_setting(chart, line) for line in lines})
    if not chart.names.columns:
        return {(): {"color": "C0"}}, None
    first, *rest = chart.names.columns
    if not rest and is_numeric(first) and len(settings) > _MAX_NAMED_SHADES:
        norm = _norm(np.array(first.distinct, float), setting_scale(first.distinct)[0] == "log")
        styles = {each: {"color": _ORDERED(norm(first.distinct[each[0]]))} for each in settings}
        return styles, ScalarMappable(norm, _ORDERED)
    # In a grid, the first keys choose the colour and the others the dashes.
    for cut in range(0 if chart.names.is_ablation else len(rest) + 1):
        hues, dashes = sorted({s[: cut + 1] for s in settings}), sorted({s[cut + 1 :] for s in settings})
        if len(dashes) <= len(_DASHES) and (
            2 * len(settings) > len(hues) * len(dashes) > len(hues) or not rest
        ):
            ordered = not cut and is_numeric(first) and len(hues) > 3
            return {
                each: {
                    "color": _colour(hues.index(each[: cut + 1]), len(hues), ordered),
                    "linestyle": _DASHES[dashes.index(each[cut + 1 :])],
                }
                for each in settings
            }, None
    # Among many lines, the colours and the legend are kept for those that were not pruned.
    named = sorted({_setting(chart, line) for line in lines if not line.is_pruned or len(settings) <= 10})
    return dict.fromkeys(settings, _UNNAMED) | {
        each: {"color": _colour(place, len(named))} for place, each in enumerate(named)
    }, None


def _colour(place: int, count: int, ordered: bool = False) -> Any:
    return _ORDERED(place / (count - 1)) if ordered or count > 10 else f"C{place}"


def _norm(values: np.ndarray, log: bool, limits: Limits = (None, None)) -> colors.Normalize:
    finite = values[np.isfinite(values) & ((values > 0) | (not log))]
    if not finite.size:
        return colors.Normalize(0, 1)
    low, high = limits
    low, high = sorted([finite.min() if low is None else low, finite.max() if high is None else high])
    return (colors.LogNorm if log else colors.Normalize)(low, high)


def _draw_lines(
    axes: Axes, panel: Panel, means: np.ndarray, styles: list[dict[str, Any]], options: PlotOptions
) -> dict[str, Any]:
    """Draws a panel's curves or points, and returns their legend entries."""
    log = is_log(options.y, means, "--logy", wants_log(means))
    axes.set(ylabel=_y_label(panel, options), yscale="log" if log else "linear")
    axes.grid(True)
    column = None if isinstance(panel.x, str) else panel.x[0]
    axes.set_xlabel(wrapped(column.label if column else str(panel.x), 44))
    if column and column.is_setting:
        places = set_up_axis(axes, "x", column, options.x)
    elif panel.lines:
        xs = np.concatenate([line.x.ravel() for line in panel.lines])
        if is_log(options.x, xs, "--logx", wants_log(xs)):
            axes.set_xscale("log", nonpositive="mask")
    entries = {}
    for index, (line, style) in enumerate(zip(panel.lines, styles, strict=True)):
        x = places[line.x[:, 0]] if column and column.is_setting else line.x.ravel()
        if column and column.is_setting and not is_numeric(column):  # Side by side, as bars would stand.
            x = x + 0.5 * ((index + 0.5) / len(styles) - 0.5)
        low, high = _band(line, log)
        if column:
            style = style | {"marker": "o", "markersize": 4}
            if not panel.joined or not is_numeric(column):
                style["linestyle"] = "none"
            reach = np.abs([line.mean - low, high - line.mean])
            axes.errorbar(x, line.mean, reach, fmt="none", color=style["color"], capsize=3, alpha=0.6)
        else:
            style = style | {"marker": "." if len(x) < 3 else ""}
            style |= {"alpha": 0.4, "linewidth": 0.8} if line.is_pruned else {}
            axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
        (handle,) = axes.plot(x, line.mean, **style)
        _mark_stale(axes, x, line.mean, line)
        if line.label:
            entries["pruned" if styles[index] is _UNNAMED else line.label] = handle
    if panel.pruned is not None and len(panel.pruned):
        axes.margins(y=0.1)
        along_top = axes.get_xaxis_transform()
        _mark_pruned(axes, places[panel.pruned[:, 0]], np.full(len(panel.pruned), 0.98), transform=along_top)
    return dict(sorted(entries.items(), key=lambda entry: (entry[0] != "base", entry[0] == "pruned")))


def _y_label(panel: Panel, options: PlotOptions) -> str:
    return wrapped(panel.y if options.y.label is None else options.y.label, 36)


def _mark_pruned(axes: Axes, x: np.ndarray, y: np.ndarray, **keywords: Any) -> None:
    axes.plot(x, y, "x", color="0.5", markersize=4, **keywords)


def _mark_stale(axes: Axes, x: np.ndarray, y: np.ndarray, line: Line) -> None:
    if stale := list(line.stale):
        axes.plot(x[stale], y[stale], "o", color="tab:red", fillstyle="none", markersize=10)


def _draw_map(axes: Axes, panel: Panel, means: np.ndarray, options: PlotOptions) -> dict[str, Any]:
    """Draws a heat map or a coloured scatter plot, and returns its legend entries."""
    assert isinstance(panel.x, list)
    across, up = panel.x
    axes.set(xlabel=literal(across.label), ylabel=literal(up.label))
    norm = _norm(means, is_log(options.y, means, "--logy", wants_log(means)), options.y.limits)
    entries = {}
    cells = np.concatenate([line.x for line in panel.lines] or [np.zeros((0, 2), int)])
    values = np.concatenate([line.mean for line in panel.lines] or [np.zeros(0)])
    if panel.joined:
        refuse_scale(options.x, across)
        grid = np.full((len(up.distinct), len(across.distinct)), np.nan)
        grid[cells[:, 1], cells[:, 0]] = values
        colours = matplotlib.colormaps["viridis"].with_extremes(bad="0.88")
        drawn: Any = axes.imshow(grid, colours, norm, aspect="auto", origin="lower", interpolation="none")
        name_ticks(axes, "x", across)
        name_ticks(axes, "y", up)
        if grid.size <= _MAX_WRITTEN_CELLS and grid.shape[1] <= MAX_TICKS:
            digits = result_digits(values.tolist(), 3)
            for (x, y), value in zip(cells, values.tolist(), strict=True):
                ink = "white" if math.isfinite(value) and norm(value) < 0.6 else "black"
                text = as_text(value, digits)
                axes.text(x, y, text, ha="center", va="center", color=ink, fontsize="x-small")
        along_x, along_y = np.arange(len(across.distinct)), np.arange(len(up.distinct))
        for line in panel.lines:
            _mark_stale(axes, line.x[:, 0] + 0.35, line.x[:, 1] + 0.3, line)
    else:
        along_x, along_y = (
            set_up_axis(axes, "x", across, options.x),
            set_up_axis(axes, "y", up, AxisOptions()),
        )
        drawn = ScalarMappable(norm)
        for index, line in enumerate(panel.lines):
            # A later marker is larger and lies behind, so that two runs at one place both show.
            marker, size, depth = (
                _MARKERS[index % len(_MARKERS)],
                36 * (1 + 2.5 * min(index, 3)),
                2 - index / 100,
            )
            xs, ys = along_x[line.x[:, 0]], along_y[line.x[:, 1]]
            edge: dict[str, Any] = {"edgecolors": "0.3", "linewidths": 0.4, "plotnonfinite": True}
            axes.scatter(xs, ys, size, line.mean, marker=marker, norm=norm, zorder=depth, **edge)
            _mark_stale(axes, xs, ys, line)
            if line.label:
                entries[line.label] = Line2D(
                    [], [], color="0.3", marker=marker, linestyle="none", fillstyle="none"
                )
    if panel.pruned is not None and len(panel.pruned):
        _mark_pruned(axes, along_x[panel.pruned[:, 0]], along_y[panel.pruned[:, 1]])
    axes.figure.colorbar(drawn, ax=axes, label=_y_label(panel, options))
    return entries

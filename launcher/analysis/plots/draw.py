"""Draws a chart with matplotlib. Avoids pyplot, so it needs no display and leaves notebooks' figures alone."""

import io
import math
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from launcher.analysis.load.values import as_text, result_digits
from launcher.analysis.plots.axes import (
    MAX_TICKS,
    is_numeric,
    literal,
    name_ticks,
    plain_log_ticks,
    set_up_axis,
    setting_scale,
    wants_log,
)
from launcher.analysis.plots.chart import Chart, Panel
from launcher.analysis.plots.lines import Line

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
_BLOWN_UP = 1000
_MAX_LEGEND = 24
_MAX_NAMED_SHADES = 12
_MAX_WRITTEN_CELLS = 64


def picture(chart: Chart, file_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE), np.errstate(all="ignore"):
        figure(chart).savefig(buffer := io.BytesIO(), format=file_format, dpi=130)
    return buffer.getvalue()


def figure(chart: Chart) -> Figure:
    count = len(chart.panels)
    across = count if count <= 3 else math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    size = (6.8, 4.2) if count == 1 else (4.2 * across + 1, 3.3 * down + 0.4)
    page = Figure(figsize=size, layout="constrained")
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
        axes.set_title(
            "\n".join(map(literal, textwrap.wrap(panel.title, 40, max_lines=4))), fontsize="medium"
        )
        if is_map:
            _draw_map(axes, panel, means)
        else:
            legend |= _draw_lines(axes, panel, means, [styles[_setting(chart, line)] for line in panel.lines])
        if len(in_view) < len(same_y):
            _limit_y_to(axes, in_view)
    for axes in first.values():
        plain_log_ticks(axes)
    title = literal(", ".join(column.label for column in chart.by))
    if shades:
        page.colorbar(shades, ax=page.axes, label=title)
    elif len(legend) > _MAX_LEGEND:
        page.suptitle(f"{len(legend)} settings of {title}", fontsize="medium")
    elif legend:
        fontsize = "x-small" if len(legend) > 14 else None
        page.legend(legend.values(), legend, title=title, loc="outside right center", fontsize=fontsize)
    if chart.runs_pooled > 1:
        what = "mean" if is_map else "mean ± standard deviation"
        over = literal(", ".join(column.label for column in chart.over))
        page.supxlabel(f"{what} over {over} (up to {chart.runs_pooled} runs)", fontsize="small", color="0.4")
    return page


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
    return tuple(column.codes[line.row] for column in chart.by)


def _line_styles(chart: Chart) -> tuple[dict[tuple[int, ...], dict[str, Any]], ScalarMappable | None]:
    """A style for each setting, the same in every panel, and a colour bar if a legend would be too long."""
    settings = sorted({_setting(chart, line) for panel in chart.panels for line in panel.lines})
    if not chart.by:
        return {(): {"color": "C0"}}, None
    first, *rest = chart.by
    if not rest and is_numeric(first) and len(settings) > _MAX_NAMED_SHADES:
        norm = _norm(np.array(first.distinct, float), setting_scale(first.distinct)[0] == "log")
        styles = {each: {"color": _ORDERED(norm(first.distinct[each[0]]))} for each in settings}
        return styles, ScalarMappable(norm, _ORDERED)
    hues, dashes = sorted({each[0] for each in settings}), sorted({each[1:] for each in settings})
    if len(dashes) > len(_DASHES):
        return {each: {"color": _colour(place, len(settings))} for place, each in enumerate(settings)}, None
    return {
        each: {
            "color": _colour(hues.index(each[0]), len(hues), is_numeric(first) and len(hues) > 3),
            "linestyle": _DASHES[dashes.index(each[1:])],
        }
        for each in settings
    }, None


def _colour(place: int, count: int, ordered: bool = False) -> Any:
    return _ORDERED(place / (count - 1)) if ordered or count > 10 else f"C{place}"


def _norm(values: np.ndarray, log: bool) -> colors.Normalize:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return colors.Normalize(0, 1)
    return (colors.LogNorm if log else colors.Normalize)(finite.min(), finite.max())


def _draw_lines(axes: Axes, panel: Panel, means: np.ndarray, styles: list[dict[str, Any]]) -> dict[str, Any]:
    """Draws a panel's curves or points, and returns their legend entries."""
    log = wants_log(means)
    axes.set(ylabel=literal(panel.y), yscale="log" if log else "linear")
    axes.grid(True)
    column = None if isinstance(panel.x, str) else panel.x[0]
    axes.set_xlabel(literal(column.label if column else str(panel.x)))
    if column and column.is_setting:
        places = set_up_axis(axes, "x", column)
    elif wants_log(np.concatenate([line.x.ravel() for line in panel.lines] or [np.zeros(0)])):
        axes.set_xscale("log")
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
        if line.label:
            entries[literal(line.label)] = handle
    if panel.pruned is not None and len(panel.pruned):
        along_top = axes.get_xaxis_transform()
        _mark_pruned(axes, places[panel.pruned[:, 0]], np.full(len(panel.pruned), 0.98), transform=along_top)
    return entries


def _mark_pruned(axes: Axes, x: np.ndarray, y: np.ndarray, **options: Any) -> None:
    axes.plot(x, y, "x", color="0.5", markersize=4, **options)
    axes.set_title("× pruned", loc="right", fontsize="small", color="0.4")


def _draw_map(axes: Axes, panel: Panel, means: np.ndarray) -> None:
    assert isinstance(panel.x, list)
    across, up = panel.x
    axes.set(xlabel=literal(across.label), ylabel=literal(up.label))
    norm = _norm(means, wants_log(means))
    cells = np.concatenate([line.x for line in panel.lines] or [np.zeros((0, 2), int)])
    values = np.concatenate([line.mean for line in panel.lines] or [np.zeros(0)])
    if panel.joined:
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
    else:
        along_x, along_y = set_up_axis(axes, "x", across), set_up_axis(axes, "y", up)
        xs, ys = along_x[cells[:, 0]], along_y[cells[:, 1]]
        drawn = axes.scatter(
            xs, ys, c=values, norm=norm, edgecolors="0.3", linewidths=0.4, plotnonfinite=True
        )
    if panel.pruned is not None and len(panel.pruned):
        _mark_pruned(axes, along_x[panel.pruned[:, 0]], along_y[panel.pruned[:, 1]])
    axes.figure.colorbar(drawn, ax=axes, label=literal(panel.y))

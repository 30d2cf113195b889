"""Chooses an axis's scale, ticks and labels from the values on it."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from launcher.analysis.plots.names import short_texts
from launcher.analysis.plots.options import AxisOptions
from launcher.analysis.plots.shown import is_reordered
from launcher.errors import UsageError
from launcher.study.columns import Column
from launcher.study.values import is_finite, is_number, printable

MAX_TICKS = 9
_MAX_NAMED_TICKS = 24


def wants_log(values: Sequence[float] | np.ndarray, least_ratio: float = 20) -> bool:
    """Whether the values are positive, span a wide range, and would crowd the low end of a linear axis."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    if finite.size < 2 or finite.min() <= 0:
        return False
    low, high = float(finite.min()), float(finite.max())
    if high / low < least_ratio:
        return False
    geometric, arithmetic = math.sqrt(low) * math.sqrt(high), low / 2 + high / 2
    return finite.size == 2 or bool(np.quantile(finite, 0.5, method="lower") < (geometric + arithmetic) / 2)


def setting_scale(values: Sequence[float] | np.ndarray) -> tuple[str, dict[str, Any]]:
    """The arguments of `set_xscale` for an hparam. A geometric series plus zero gets symlog."""
    distinct = np.unique(np.asarray(values, float))
    positive = distinct[distinct > 0]
    if len(positive) < len(distinct):
        if distinct[0] == 0 and len(positive) > 1 and wants_log(positive, 10):
            return "symlog", {"linthresh": float(positive[0])}
        return "linear", {}
    if len(distinct) > MAX_TICKS:  # Enough values to tell a log-uniform sample from a uniform one.
        is_even = (
            distinct[-1] >= 4 * distinct[0] and _unevenness(np.log(distinct)) < _unevenness(distinct) / 2
        )
        return ("log" if is_even else "linear"), {}
    ratios = positive[1:] / positive[:-1]
    is_geometric = (
        len(ratios) > 1 and np.allclose(ratios, ratios[0], rtol=1e-3) and ratios[0] ** len(ratios) >= 4
    )
    return ("log" if is_geometric or wants_log(distinct, 10) else "linear"), {}


def _unevenness(ordered: np.ndarray) -> float:
    return float(np.abs((ordered - ordered[0]) / np.ptp(ordered) - np.linspace(0, 1, len(ordered))).mean())


def literal(text: str) -> str:
    """Shortens a user's text, and escapes it so that matplotlib does not parse it as mathtext."""
    text = printable(text)
    return (text if len(text) <= 60 else f"{text[:29]}…{text[-30:]}").replace("$", r"\$")


def wrapped(text: str, width: int) -> str:
    """As `literal`, but in several lines instead of shortened. `key = value` stays on one line."""
    text = printable(text).replace(" = ", "\0=\0")
    lines = textwrap.wrap(text, width, max_lines=6, placeholder=" …", break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ").replace("$", r"\$")


def is_log(options: AxisOptions, values: np.ndarray, flag: str, by_default: bool) -> bool:
    if options.log and not (values > 0).any():
        raise UsageError(
            f"{flag}: no value is positive, so a logarithmic scale would be empty. Drop the flag."
        )
    return options.allows_log and bool(options.log or by_default)


def refuse_scale(options: AxisOptions, column: Column) -> None:
    if options.log or options.limits != (None, None):
        what = column.label if column.key else "setting"
        raise UsageError(
            f"--logx and --xlim need a scale, but this axis has a place for each {what}. "
            "Choose its values with --where."
        )


def is_numeric(column: Column) -> bool:
    return not is_reordered(column) and all(
        is_number(value) and is_finite(value) for value in column.distinct
    )


def set_up_axis(axes: Axes, name: str, column: Column, options: AxisOptions) -> np.ndarray:
    """Sets up the 'x' or 'y' axis for an hparam, and returns the position of each distinct value."""
    if not is_numeric(column):
        refuse_scale(options, column)
        name_ticks(axes, name, column)
        getattr(axes, f"set_{name}lim")(-0.5, len(column.distinct) - 0.5)
        return np.arange(len(column.distinct))
    places = np.array(column.distinct, float)
    scale, keywords = setting_scale(places)
    if not is_log(options, places, "--logx", scale != "linear"):
        scale, keywords = "linear", {}
    elif scale == "linear":
        scale, keywords = ("log", {}) if places[0] > 0 else ("symlog", {"linthresh": places[places > 0][0]})
    getattr(axes, f"set_{name}scale")(scale, **keywords)
    axis = getattr(axes, f"{name}axis")
    longest = max(map(len, _tick_texts(column))) if name == "x" else 0
    if len(places) <= MAX_TICKS and _are_spread_out(axis.get_transform().transform(places), longest):
        axis.set_ticks(places, _tick_texts(column))
        axis.set_minor_locator(ticker.NullLocator())
    return places


def _are_spread_out(places: np.ndarray, characters: int) -> bool:
    return len(places) < 2 or bool(np.diff(places).min() >= np.ptp(places) * max(3, characters) / 42)


def _tick_texts(column: Column) -> list[str]:
    return list(map(literal, short_texts(column)))


def name_ticks(axes: Axes, name: str, column: Column) -> None:
    texts = _tick_texts(column)
    every = math.ceil(len(texts) / (MAX_TICKS if is_numeric(column) else _MAX_NAMED_TICKS))
    crowded = name == "x" and sum(len(text) + 2 for text in texts[::every]) > 44
    slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    getattr(axes, f"{name}axis").set_ticks(range(0, len(texts), every), texts[::every], **slant)


def plain_log_ticks(axes: Axes) -> None:
    """Over a few decades, 0.02 and 0.05 read better than powers of ten."""
    low, high = axes.get_ylim()
    if axes.get_yscale() == "log" and 10 <= high / low < 1000:
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())

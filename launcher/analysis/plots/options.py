"""The user's choices of a plot's title, labels, limits and scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

from launcher.errors import UsageError

Limits = tuple[float | None, float | None]


@dataclass(frozen=True)
class AxisOptions:
    """None leaves the choice to the plot."""

    label: str | None = None
    limits: Limits = (None, None)
    log: bool | None = None

    @property
    def allows_log(self) -> bool:
        return self.log is not False and all(end is None or end > 0 for end in self.limits)


@dataclass(frozen=True)
class PlotOptions:
    title: str | None = None
    x: AxisOptions = AxisOptions()
    y: AxisOptions = AxisOptions()
    """For the plotted quantity, which on a map is the colour."""


def axis_options(name: str, label: str | None, limits: Sequence[Any] | None, log: bool | None) -> AxisOptions:
    """Checks the choices for the axis 'x' or 'y'. A limit is a number, its text, or None or '' for an open end."""
    try:
        low, high = (None if end in (None, "") else float(end) for end in limits or (None, None))
        is_valid = all(end is None or isfinite(end) for end in (low, high)) and (low is None or low != high)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise UsageError(
            f"--{name}lim: expected two different numbers, but got {limits!r}. "
            f"Write --{name}lim 0,1, or leave an end open with --{name}lim 0,"
        )
    options = AxisOptions(label, (low, high), log)
    if log and not options.allows_log:
        raise UsageError(
            f"--{name}lim: a logarithmic axis has only positive values. Raise the limit, or drop --log{name}."
        )
    return options

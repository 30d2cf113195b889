"""A metric that is one number of a curve: `max(acc)`, `min(loss)`, `mean(reward)` or `test@max(val)`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

Curve = Mapping[str, "np.ndarray"]
"""The rows of a logged metric, as `read_history` gives them."""

_REDUCTION = re.compile(r"(?:(?P<reported>.+?)\s*@\s*)?(?P<function>max|min|mean)\(\s*(?P<curve>.+?)\s*\)")


@dataclass(frozen=True)
class Reduction:
    function: str
    curve: str
    reported: str | None = None
    """The curve whose value is taken where `curve` is best."""

    @property
    def curves(self) -> tuple[str, ...]:
        return (self.reported, self.curve) if self.reported else (self.curve,)

    def of(self, curves: Mapping[str, Curve]) -> float | None:
        """None if a curve is missing or not numeric, or if `reported` has no value at the best step.

        `max` and `min` pass over NaN, and take the first of equal values, as early stopping does. A mean with a NaN
        is NaN, since the other values would flatter the run.
        """
        import numpy as np

        if not all(name in curves and is_curve(curves[name]["value"]) for name in self.curves):
            return None
        values = curves[self.curve]["value"]
        if self.function == "mean":
            with np.errstate(invalid="ignore", over="ignore"):
                return float(values.mean(dtype=float))
        if not len(rows := np.flatnonzero(values == values)):
            return math.nan
        best = int(rows[values[rows].argmax() if self.function == "max" else values[rows].argmin()])
        if not self.reported:
            return values[best].item()
        row = _row_beside(curves[self.curve], best, curves[self.reported])
        return None if row is None else curves[self.reported]["value"][row].item()


def parse_reduction(name: str) -> Reduction | None:
    """None for the name of a plain metric."""
    if not (match := _REDUCTION.fullmatch(name.strip())):
        return None
    if match["reported"] and match["function"] == "mean":
        raise UsageError(f"'{name}': a mean lies at no step. After @, write max(...) or min(...).")
    return Reduction(**match.groupdict())


def logged_names(name: str) -> tuple[str, ...]:
    """The logged metrics behind a metric's name. The first is the one whose value is reported."""
    return reduction.curves if (reduction := parse_reduction(name)) else (name,)


def is_curve(values: "np.ndarray") -> bool:
    return values.ndim == 1 and values.size > 0 and values.dtype.kind in "biuf"


def _row_beside(curve: Curve, row: int, other: Curve) -> int | None:
    """The row of `other` that belongs with `row` of `curve`. Without the log's stamps, only the steps tell."""
    import numpy as np

    from launcher.storage.metrics.pairing import NO_ROW, partners

    if "call" in curve and "call" in other:
        return None if (found := int(partners(dict(curve), dict(other))[row])) == NO_ROW else found
    if np.array_equal(curve["step"], other["step"]):
        return row
    own, others = (np.flatnonzero(each["step"] == curve["step"][row]) for each in (curve, other))
    return int(others[0]) if len(own) == len(others) == 1 else None

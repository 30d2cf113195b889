"""Finds the values of one logged metric that belong with the rows of another.

Both metrics are as `read_history(path, stamps=True)` gives them. Values of one call of `log` belong together. So do
values at one `step=`. Steps that the log counted itself say little, since each metric has its own count.
"""

import numpy as np

from launcher.storage.metrics.history import NO_CALL, Metric

NO_ROW = -1


def partners(metric: Metric, other: Metric) -> np.ndarray:
    """For each row of `metric`, the index of the row of `other` that belongs with it, or `NO_ROW`."""
    found = np.full(len(metric["step"]), NO_ROW)
    if not len(found) or not len(other["step"]):
        return found
    steps, calls, other_steps, other_calls = metric["step"], metric["call"], other["step"], other["call"]
    before, after = _neighbours(calls, other_calls)

    order = np.argsort(other_steps, kind="stable")
    last = order[np.searchsorted(other_steps[order], steps, "right") - 1]
    # If steps restart, the last row at a step may be from another pass.
    is_told = _go_by_step(metric, other) & ((calls == NO_CALL) | (_repeats(other_steps[order], steps) == 1))
    np.copyto(found, last, where=is_told & (other_steps[last] == steps))

    # Two calls in a row, as in `log(val=...)` and then `log(test=...)`.
    own_before, own_after = _neighbours(other_calls, calls)
    rows, is_known = np.arange(len(steps)), calls != NO_CALL
    for near, back in ((after, own_before), (before, own_after)):
        is_next = (near != NO_ROW) & ((back[near] == rows) | metric["has_step"])
        np.copyto(found, near, where=is_known & is_next & (other_steps[near] == steps))
    np.copyto(found, before, where=is_known & (before != NO_ROW) & (other_calls[before] == calls))
    return found


def positions(metric: Metric, axis: Metric) -> np.ndarray:
    """Where each row of `metric` lies on a scalar metric `axis`, or NaN if the log cannot tell.

    A row with no partner lies between the axis's values at the steps around it. Without steps to go by, it lies at
    the value that the axis had when the row was logged.
    """
    values, found = axis["value"].astype(float), partners(metric, axis)
    if not len(values):
        return np.full(len(found), np.nan)
    before, _ = _neighbours(metric["call"], axis["call"])
    places = np.where((before != NO_ROW) & (axis["call"][before] != NO_CALL), values[before], np.nan)
    if (axis["step"][1:] >= axis["step"][:-1]).all():
        between = np.interp(metric["step"], axis["step"], values, np.nan, np.nan)
        places = np.where(_go_by_step(metric, axis), between, places)
    return np.where(found == NO_ROW, places, values[found])


def _go_by_step(metric: Metric, other: Metric) -> np.ndarray:
    """For each row of `metric`, whether its step means the same in `other`."""
    # An old log does not say. There, steps that are no plain count were given, and counts of one length go in step.
    is_alike = abs(len(metric["step"]) - len(other["step"])) <= 1
    in_old_log = metric["has_step"] | other["has_step"][0] | is_alike
    in_new_log = metric["has_step"] & (other["has_step"] | (other["call"] == NO_CALL)).all()
    return np.where(metric["call"] == NO_CALL, in_old_log, in_new_log)


def _neighbours(calls: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each call, the row of `others` that is the last up to it, and the row that is the first after it."""
    after = np.searchsorted(others, calls, "right")
    return after - 1, np.where(after < len(others), after, NO_ROW)


def _repeats(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")

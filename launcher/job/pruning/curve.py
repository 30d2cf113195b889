"""A trial's value of the metric at each step, and the comparison of two trials that log at different steps."""

import bisect
import math
from array import array
from typing import NamedTuple

from launcher.job.pruning.marks import Span
from launcher.runs.metrics.reduction import logged_names, parse_reduction


class Reading(NamedTuple):
    """A trial's first loss at or past a mark, and the loss that it logged before the mark."""

    step: float
    loss: float
    before: float | None = None

    def behind(self, rival: "Reading") -> float | None:
        """By how much this trial is behind at the earlier of the two steps. None if that cannot be told.

        A trial that has not logged at that step has a loss on either side of it. The one that favours this trial
        is taken, so that no trial is pruned because of where it logs.
        """
        if self.step == rival.step:
            return self.loss - rival.loss
        if self.step > rival.step:
            return None if self.before is None else min(self.before, self.loss) - rival.loss
        return None if rival.before is None else self.loss - max(rival.before, rival.loss)


class LossCurve:
    """All of a trial's losses, since it may learn where its marks are only after it has passed them."""

    def __init__(self) -> None:
        self._steps, self._losses = array("d"), array("d")

    def add(self, step: float, loss: float) -> None:
        """Of a step that is logged again, the first loss counts."""
        if not self._steps or step > self._steps[-1]:
            self._steps.append(step)
            self._losses.append(loss)

    @property
    def span(self) -> Span | None:
        """A trial starts one interval before its first row. That is not at 0 if it goes on from another run."""
        if not (steps := self._steps):
            return None
        return Span(max(round(2 * steps[0] - steps[1], 6), 0.0) if len(steps) > 1 else 0.0, steps[-1])

    def reading(self, step: float, *, of_best: bool = False) -> Reading | None:
        """At a mark that has been reached, if the loss is finite there. `of_best` takes the best loss so far."""
        row = bisect.bisect_left(self._steps, step)
        if not math.isfinite(loss := self._losses[row]):
            return None
        earlier = self._losses[0 if of_best else max(row - 1, 0) : row]
        before = min(filter(math.isfinite, earlier), default=None)
        return Reading(
            self._steps[row], min(loss, before) if of_best and before is not None else loss, before
        )


class RunningMetric:
    """The value that a metric would have if the trial ended now: `Reduction.of`, one row at a time."""

    def __init__(self, metric: str) -> None:
        self._metric, self._reduction = metric, parse_reduction(metric)
        self.names = {metric, *logged_names(metric)}
        self._best, self._sum, self._count = math.nan, 0.0, 0

    def after(self, name: str, value: float) -> float | None:
        """The metric's value once `name` has been logged with `value`. None if that row has no part in it."""
        if name == self._metric:  # Also if the job itself calls a metric `max(x)`.
            self._reduction = None
            return value
        if not (reduction := self._reduction):
            return None
        self._sum, self._count = self._sum + value, self._count + 1
        if math.isnan(self._best) or (
            value > self._best if reduction.function == "max" else value < self._best
        ):
            self._best = value
        return self._sum / self._count if reduction.function == "mean" else self._best

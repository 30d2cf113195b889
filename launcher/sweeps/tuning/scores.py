"""How good each setting of a sweep was, by the mean of its trials."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.errors import UsageError, did_you_mean
from launcher.runs.folder import earlier_record
from launcher.runs.metrics.reduction import logged_names
from launcher.runs.metrics.value import metric_value
from launcher.runs.record import SETTLED
from launcher.runs.run import Run
from launcher.study.ranking.spreads import spread
from launcher.study.values import is_finite
from launcher.sweeps.earlier_work import EarlierWork
from launcher.sweeps.planner import Planner
from launcher.sweeps.unreceived import unreceived_keys


@dataclass(frozen=True)
class Aim:
    metric: str
    maximize: bool

    def loss(self, value: float) -> float:
        """Also gives the value of a loss."""
        return -value if self.maximize else value

    def __str__(self) -> str:
        return f"--{'maximize' if self.maximize else 'minimize'} {self.metric}"


@dataclass(frozen=True)
class Score:
    """With no `loss`, the setting has failed or diverged."""

    loss: float | None = None
    """The mean of the metric, negated if more is better."""
    pruned_at: float | None = None

    @property
    def rank(self) -> tuple[float, float]:
        """Finished settings sort first, and then those that got furthest."""
        if self.loss is None:
            return math.inf, 0
        return -math.inf if self.pruned_at is None else -self.pruned_at, self.loss


Outcome = tuple[Any, float | None]
"""A run's value, and the step at which it was pruned."""


def outcome(aim: Aim, work: EarlierWork) -> Outcome:
    if (record := work.record) is None or record.status not in SETTLED:
        return None, None
    verdict = record.pruned if record.status == "pruned" else None
    if verdict and verdict.metric == aim.metric:
        return verdict.value, verdict.step or 0
    return metric_value(work.place, record, aim.metric), (verdict.step or 0) if verdict else None


def mean_score(aim: Aim, outcomes: Sequence[Outcome]) -> Score:
    """Every trial must have a finite value: a mean of the seeds that survived would flatter a setting."""
    if not all(is_finite(value) for value, _ in outcomes):
        return Score()
    step = min((step for _, step in outcomes if step is not None), default=None)
    values = [value for value, its_step in outcomes if its_step == step]
    return Score(aim.loss(spread(values).mean), step)


def no_such_metric(aim: Aim, done: Sequence[EarlierWork]) -> UsageError:
    metrics = (pair for work in done if work.record for pair in work.record.metrics.items())
    known = {name for name, value in metrics if isinstance(value, int | float)}
    names = logged_names(aim.metric)
    name = next((each for each in names if each not in known), names[0])
    what = (
        "a number of that name" if name == aim.metric else "a value for it. A reduction needs logged curves"
    )
    return UsageError(
        f"{aim}: no finished trial has {what}.{did_you_mean(name, known - {name})} They have: "
        f"{', '.join(sorted(known)) or 'none'}. The trials so far are kept, and will count."
    )


class Scores:
    """Scores settings while a sweep runs, and notices early that its metric is mistyped."""

    def __init__(self, aim: Aim, planner: Planner) -> None:
        self._aim, self._planner, self._output_dir = aim, planner, planner.output_dir
        self._lacking: list[EarlierWork] = []
        """A finished trial of each setting that has no such metric."""
        self._has_metric = self._has_logged = False

    def score(self, ids: Sequence[str], earlier: Mapping[str, EarlierWork] | None = None) -> Score | None:
        """What a search may learn of a setting, if anything. `earlier` has its runs, if they have just been read."""
        found = earlier or self._planner.look(ids)
        works = [found[id] for id in ids]
        if any(
            work.changes or (work.record and unreceived_keys(work.record, self._planner)) for work in works
        ):
            return None
        outcomes = [outcome(self._aim, work) for work in works]
        self._has_metric |= any(isinstance(value, int | float) for value, _ in outcomes)
        if not self._has_metric:
            self._lacking += [work for work in works if work.state == "done"][:1]
        return mean_score(self._aim, outcomes)

    def check_logged(self, id: str) -> None:
        """For `--prune`. Raises if the first trial to finish has not logged the metric."""
        record = None if self._has_logged else earlier_record(self._output_dir / id)
        if record is None or record.status not in SETTLED or not record.prunable:
            return
        if record.status == "done" and record.last_step is None:
            history = Run(self._output_dir / id, record).history
            names = [name for name, rows in history.items() if rows["value"].ndim == 1]
            raise UsageError(
                f"{self._aim}: the job logs no number of that name, so --prune has nothing to go by."
                f"{did_you_mean(logged_names(self._aim.metric)[0], names)} It logs: {', '.join(names) or 'nothing'}. "
                "Log it with launcher.current_run().log. The finished trials are kept."
            )
        self._has_logged = record.last_step is not None or bool(record.pruned and record.pruned.metric)

    def check_metric(self, patience: int) -> None:
        """A job may leave its metric out when it diverges, but not every time."""
        if not self._has_metric and len(self._lacking) >= patience:
            raise no_such_metric(self._aim, self._lacking)

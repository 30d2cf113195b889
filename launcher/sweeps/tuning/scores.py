"""How good each setting of a sweep was, by the mean of its trials, and the summary that ends such a sweep."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from launcher.config.values import Typed
from launcher.errors import UsageError, did_you_mean
from launcher.runs.folder import earlier_record, result_of
from launcher.runs.record import SETTLED, Record
from launcher.runs.run import Run
from launcher.sweeps.tuning.importance import importances

_LEAST_SHARE_TO_NAME = 0.05


@dataclass(frozen=True)
class Aim:
    metric: str
    maximize: bool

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


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _text(value: Any) -> str:
    return value.text if isinstance(value, Typed) else repr(value)


class Scores:
    def __init__(self, aim: Aim, output_dir: Path) -> None:
        self._aim, self._output_dir = aim, output_dir
        self.ids: dict[Hashable, Sequence[str]] = {}
        self._points: dict[Hashable, Mapping[str, Any]] = {}
        self._scores: dict[Hashable, Score] = {}
        self._steps: dict[str, tuple[bool, float]] = {}
        """By id: whether it was pruned, and how far it got."""
        self._metrics: set[str] = set()
        self._lacking: set[Hashable] = set()
        self._has_logged = False

    def add(self, setting: Hashable, point: Mapping[str, Any], ids: Sequence[str]) -> None:
        self.ids[setting], self._points[setting] = ids, point

    def score(self, setting: Hashable) -> Score:
        """Every trial must have a finite value: a mean of the seeds that survived would flatter a setting."""
        records = [record for id in self.ids[setting] if (record := self._record(id))]
        outcomes = [self._outcome(setting, record) for record in records]
        if len(records) < len(self.ids[setting]):
            return Score()
        if all(_is_finite(value) for value, _ in outcomes):
            step = min((step for _, step in outcomes if step is not None), default=None)
            values = [value for value, its_step in outcomes if its_step == step]
            mean = math.fsum(value / len(values) for value in values)
            self._scores[setting] = Score(-mean if self._aim.maximize else mean, step)
        return self._scores.setdefault(setting, Score())

    def _record(self, id: str) -> Record | None:
        """A verdict counts before an earlier attempt's result, which may be that of other code."""
        latest = earlier_record(place := self._output_dir / id)
        result = None if latest and latest.status in SETTLED else result_of(place)
        return result[1] if result else latest

    def _outcome(self, setting: Hashable, record: Record) -> tuple[Any, float | None]:
        """The run's value, and the step at which it was pruned."""
        metric, metrics = self._aim.metric, record.metrics
        if record.status == "pruned" and (verdict := record.pruned):
            step = verdict.step or 0
            self._steps[record.id] = True, step
            return verdict.value if verdict.metric == metric else metrics.get(metric), step
        if record.status != "done":
            return None, None
        if record.last_step is not None:
            self._steps[record.id] = False, record.last_step
        numbers = {name for name, value in metrics.items() if isinstance(value, int | float)}
        self._metrics.update(numbers)
        if metric not in numbers:
            self._lacking.add(setting)
        return metrics.get(metric), None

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
                f"{did_you_mean(self._aim.metric, names)} It logs: {', '.join(names) or 'nothing'}. "
                "Log it with launcher.current_run().log. The finished trials are kept."
            )
        self._has_logged = record.last_step is not None or bool(record.pruned and record.pruned.metric)

    def check_metric(self, patience: int) -> None:
        """A job may leave its metric out when it diverges, but not every time."""
        metric = self._aim.metric
        if metric not in self._metrics and len(self._lacking) >= patience:
            raise UsageError(
                f"{self._aim}: no finished trial has a number of that name."
                f"{did_you_mean(metric, self._metrics)} They have: "
                f"{', '.join(sorted(self._metrics)) or 'none'}. The trials so far are kept, and will count."
            )

    def conclusion(self) -> str:
        return "\n".join(filter(None, [self._savings(), self._what_mattered(), self._best()]))

    def _savings(self) -> str:
        pruned = [step for is_pruned, step in self._steps.values() if is_pruned]
        whole = [step for is_pruned, step in self._steps.values() if not is_pruned]
        if not pruned or not whole or (length := fmean(whole)) <= 0:
            return ""
        saved, total = sum(max(length - step, 0) for step in pruned), length * len(self._steps)
        return (
            f"Pruning ended {len(pruned)} of {len(self._steps)} trials, and saved about {saved:,.0f} of "
            f"{total:,.0f} steps ({saved / total:.0%})."
        )

    def _what_mattered(self) -> str:
        shares = importances(
            [self._points[each] for each in self._scores], [s.rank for s in self._scores.values()]
        )
        named = [f"{key} ({share:.0%})" for key, share in shares.items() if share >= _LEAST_SHARE_TO_NAME]
        return (
            f"Mattered most, by the share of the ranking that each explains: {', '.join(named[:5])}."
            if named
            else ""
        )

    def _best(self) -> str:
        losses = {
            setting: score.loss
            for setting, score in self._scores.items()
            if score.loss is not None and score.pruned_at is None
        }
        if not losses and any(score.loss is not None for score in self._scores.values()):
            return (
                "No setting has run to its end. Trials are also compared with those of earlier sweeps in this "
                "folder. --rerun pruned finishes them."
            )
        if not losses:
            return f"No setting has given a finite {self._aim.metric}."
        best = min(losses, key=losses.__getitem__)
        ids, mean = self.ids[best], -losses[best] if self._aim.maximize else losses[best]
        source = f"run {ids[0]}" if len(ids) == 1 else f"the mean of {len(ids)} runs"
        text = ", ".join(f"{key}: {_text(value)}" for key, value in self._points[best].items())
        return (
            f"Best of {len(self._scores)} settings: {self._aim.metric} = {mean:.6g} ({source}) at\n    {text}"
        )

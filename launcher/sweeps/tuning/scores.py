"""How good each setting of a sweep was, by the mean of its trials, and the summary that ends such a sweep."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from launcher.config.values import Typed
from launcher.errors import UsageError, did_you_mean
from launcher.runs.folder import earlier_record
from launcher.runs.record import SETTLED, Record
from launcher.runs.run import Run
from launcher.study.ranking.winner import Contender, why_no_winner
from launcher.sweeps.earlier_work import EarlierWork
from launcher.sweeps.planner import Planner
from launcher.sweeps.tuning.importance import importances
from launcher.sweeps.unreceived import unreceived_keys

_LEAST_SHARE_TO_NAME = 0.05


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


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _text(value: Any) -> str:
    return value.text if isinstance(value, Typed) else repr(value)


class Scores:
    def __init__(self, aim: Aim, planner: Planner) -> None:
        self._aim, self._planner, self._output_dir = aim, planner, planner.output_dir
        self.ids: dict[Hashable, Sequence[str]] = {}
        self._points: dict[Hashable, Mapping[str, Any]] = {}
        self._metrics: set[str] = set()
        self._lacking: set[Hashable] = set()
        self._has_logged = False

    def add(self, setting: Hashable, point: Mapping[str, Any], ids: Sequence[str]) -> None:
        self.ids[setting], self._points[setting] = ids, point

    def score(self, setting: Hashable, earlier: Mapping[str, EarlierWork] | None = None) -> Score | None:
        """What a search may learn of `setting`, if anything. `earlier` has its runs, if they have just been read."""
        found = earlier or self._planner.look(self.ids[setting])
        works = [found[id] for id in self.ids[setting]]
        records = [work.record for work in works if work.record]
        if any(work.changes for work in works) or any(
            unreceived_keys(each, self._planner) for each in records
        ):
            return None
        for record in (record for record in records if record.status == "done"):
            numbers = {name for name, value in record.metrics.items() if isinstance(value, int | float)}
            self._metrics.update(numbers)
            if self._aim.metric not in numbers:
                self._lacking.add(setting)
        return self._mean(records) if len(records) == len(works) else Score()

    def _mean(self, records: Sequence[Record]) -> Score:
        """Every trial must have a finite value: a mean of the seeds that survived would flatter a setting."""
        outcomes = list(map(self._outcome, records))
        if not all(_is_finite(value) for value, _ in outcomes):
            return Score()
        step = min((step for _, step in outcomes if step is not None), default=None)
        values = [value for value, its_step in outcomes if its_step == step]
        return Score(self._aim.loss(math.fsum(value / len(values) for value in values)), step)

    def _outcome(self, record: Record) -> tuple[Any, float | None]:
        """The run's value, and the step at which it was pruned."""
        value = record.metrics.get(self._aim.metric)
        if record.status == "pruned" and (verdict := record.pruned):
            return verdict.value if verdict.metric == self._aim.metric else value, verdict.step or 0
        return value if record.status == "done" else None, None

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
        """Reads the runs again, since they may have been redone, or their data changed, while the sweep ran."""
        staleness = self._planner.staleness()
        works = self._planner.look([id for ids in self.ids.values() for id in ids], staleness)
        records, versions, changes = {}, {}, set[str]()
        for id, work in works.items():
            if (record := work.record) and not (
                staleness.is_superseded(work.place, record) or unreceived_keys(record, self._planner)
            ):
                records[id], versions[id] = record, staleness.version(work.place, record)
                changes.update(staleness.changes(work.place, record) if versions[id] else ())
        whole = {setting: ids for setting, ids in self.ids.items() if all(id in records for id in ids)}
        scores = {setting: self._mean([records[id] for id in ids]) for setting, ids in whole.items()}
        version_of = {setting: max(versions[id] for id in ids) for setting, ids in whole.items()}
        finalists = {
            setting: Contender(score.loss, version_of[setting])
            for setting, score in scores.items()
            if score.loss is not None and score.pruned_at is None
        }
        runs = [
            Contender(self._aim.loss(value) if _is_finite(value) else math.inf, versions[id])
            for id, record in records.items()
            if record.status == "done"
            and isinstance(value := record.metrics.get(self._aim.metric), int | float)
        ]
        if refusal := why_no_winner(self._aim.metric, runs, list(finalists.values()), sorted(changes)):
            return refusal
        if len(set(versions.values())) > 1:
            scores = {setting: score for setting, score in scores.items() if not version_of[setting]}
        parts = _savings(list(records.values())), self._what_mattered(scores), self._best(scores, finalists)
        return "\n".join(filter(None, parts))

    def _what_mattered(self, scores: Mapping[Hashable, Score]) -> str:
        shares = importances([self._points[each] for each in scores], [each.rank for each in scores.values()])
        named = [f"{key} ({share:.0%})" for key, share in shares.items() if share >= _LEAST_SHARE_TO_NAME]
        return (
            f"Mattered most, by the share of the ranking that each explains: {', '.join(named[:5])}."
            if named
            else ""
        )

    def _best(self, scores: Mapping[Hashable, Score], finalists: Mapping[Hashable, Contender]) -> str:
        if not finalists and any(score.loss is not None for score in scores.values()):
            return (
                "No setting has run to its end. Trials are also compared with those of earlier sweeps in this "
                "folder. --rerun pruned finishes them."
            )
        if not finalists:
            return f"No setting has given a finite {self._aim.metric}."
        best = min(finalists, key=finalists.__getitem__)
        ids, (loss, version) = self.ids[best], finalists[best]
        source = f"run {ids[0]}" if len(ids) == 1 else f"the mean of {len(ids)} runs"
        text = ", ".join(f"{key}: {_text(value)}" for key, value in self._points[best].items())
        return (
            f"Best of {len(scores.keys() | {best})} settings: {self._aim.metric} = {self._aim.loss(loss):.6g} "
            f"({source}{', stale' * bool(version)}) at\n    {text}"
        )


def _savings(records: Sequence[Record]) -> str:
    pruned = [record.pruned.step or 0 for record in records if record.status == "pruned" and record.pruned]
    whole = [each.last_step for each in records if each.status == "done" and each.last_step is not None]
    if not pruned or not whole or (length := fmean(whole)) <= 0:
        return ""
    count = len(pruned) + len(whole)
    saved, total = sum(max(length - step, 0) for step in pruned), length * count
    return (
        f"Pruning ended {len(pruned)} of {count} trials, and saved about {saved:,.0f} of "
        f"{total:,.0f} steps ({saved / total:.0%})."
    )

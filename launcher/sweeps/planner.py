"""Makes trials of points: gives each its id, compares it with the output folder, and groups the trials in tasks."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.config.values import untyped
from launcher.runs.choice import PARENT_KEY
from launcher.runs.code import digest
from launcher.runs.events import Task
from launcher.runs.folder import earlier_record, standing_result, true_record
from launcher.runs.record import SETTLED
from launcher.runs.spec import Pruning, ResolvedJob, Trial
from launcher.runs.stale.staleness import Staleness
from launcher.storage.files.paths import as_path, list_names
from launcher.sweeps.backend import Backend
from launcher.sweeps.options import MOST_IN_A_BATCH, SweepOptions, parse_shard

Points = Sequence[Mapping[str, Any]]
Check = Callable[[Points], list[tuple[str, str]]]
"""Has a worker check points, since that needs the job imported. Gives each one's id and its `Trial.batch`."""


@dataclass
class SweepPlan:
    points: dict[str, Mapping[str, Any]]
    """By id, in the order given."""
    states: dict[str, str] = field(default_factory=dict)
    """By id: `new`, `stale`, `queued`, or the status of the run that is there."""
    trials: list[Trial] = field(default_factory=list)
    """What is to be run, or is queued and to be waited for."""
    changed: set[str] = field(default_factory=set)
    """The files that make runs stale."""
    settings: dict[str, str] = field(default_factory=dict)
    """With `--prune`, by id: a name that is equal for the trials that are judged together."""


def without_seeds(point: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in point.items() if re.split(r"[./%]", key)[-1] != "seed"}


def setting_name(point: Mapping[str, Any]) -> str:
    return digest(repr(sorted(untyped(without_seeds(point)).items())).encode(errors="backslashreplace"))[:16]


class Planner:
    def __init__(
        self,
        resolved: ResolvedJob,
        options: SweepOptions,
        check: Check,
        backend: Backend,
        pruning: Pruning | None = None,
        deadline: float | None = None,
    ) -> None:
        self.job, self.output_dir = resolved.job, as_path(resolved.request.output_dir)
        self.options, self.backend, self.pruning, self.deadline = options, backend, pruning, deadline
        self._check = check
        self._batches: dict[str, str] = {}

    def identify(self, points: Points) -> list[str]:
        """The ids of `points`. A point that the job cannot take raises `UsageError`."""
        return self.note(self._check(points))

    def note(self, checked: Sequence[tuple[str, str]]) -> list[str]:
        """The ids of points that have been checked already."""
        self._batches.update(checked)
        return [id for id, _ in checked]

    def plan(self, points: Points, ids: Sequence[str], settings: Points = ()) -> SweepPlan:
        """`settings` has the part of each point that `--prune` judges, if that is not all but the seed."""
        index, count = parse_shard(self.options.shard)
        own = set(sorted(set(ids))[index::count])  # By id, so that the order of the points does not matter.
        plan = SweepPlan({})
        for id, point, setting in zip(ids, points, settings or points, strict=True):
            if id in own and id not in plan.points:
                plan.points[id] = point
                if self.options.prune:
                    plan.settings[id] = setting_name(setting)
        self._compare_with_folder(plan)
        adopted = self.backend.adopt(plan.trials) if plan.trials else {}
        plan.states.update(adopted)
        plan.trials = [trial for trial in plan.trials if adopted.get(trial.id) != "done"]
        return plan

    def _compare_with_folder(self, plan: SweepPlan) -> None:
        present, rerun = set(list_names(self.output_dir)), self.options.rerun
        staleness = Staleness(self.job)
        ends: dict[str, float | None] = {}
        for id, point in plan.points.items():
            folder, parent = self.output_dir / id, point.get(PARENT_KEY)
            record = earlier_record(folder) if id in present else None
            state, replaces, changed = "new", None, []
            if record:
                replaces = None if record.status == "running" else record.attempt
                state = true_record(folder, record).status
                changed = staleness.changes(folder, record, parent)
            resume = rerun != "all" and not (rerun == "stale" and changed)
            # A later attempt that was cut short goes on. Otherwise the finished result says what is left to do.
            goes_on = state != "failed" and not changed
            if not goes_on and (result := standing_result(folder, record)):
                state, record = "done", result[1]
                changed = staleness.changes(folder, record, parent)
            is_pruned = state == "pruned"
            if state in SETTLED and changed and not (is_pruned and rerun == "pruned"):
                state = "stale"
                plan.changed.update(changed)
            plan.states[id] = state
            redo = rerun == "all" or (rerun == "stale" and bool(changed))
            setting, must_finish = plan.settings.get(id, ""), rerun == "pruned" and state != "new"
            if redo or state not in (*SETTLED, "stale") or (is_pruned and must_finish):
                trial = Trial(
                    id, point, replaces, resume, self.deadline, self._batches.get(id, ""), self.pruning
                )
                plan.trials.append(replace(trial, setting=setting, must_finish=must_finish))
                if setting and must_finish:
                    ends[setting] = math.inf
            elif setting and record and not is_pruned:
                ends[setting] = math.inf
            elif setting and record and record.pruned and record.pruned.rule != "job":
                ends.setdefault(setting, record.pruned.step)
        if ends:
            plan.trials = [replace(trial, ends_at=ends.get(trial.setting)) for trial in plan.trials]

    def tasks(self, trials: list[Trial], workers: int) -> list[Task]:
        """A task for each trial, or with `--vmap` for each batch, the largest first."""
        if not self.options.vmap or not trials:
            in_order = workers <= 1 or (self.options.prune and self.options.budget)  # To end whole settings.
            return [Task((trial,)) for trial in (trials if in_order else _seed_by_seed(trials))]
        size = self.options.vmap_size or min(math.ceil(len(trials) / workers), MOST_IN_A_BATCH)
        alike = sorted(by_batch(trials), key=len, reverse=True)
        neighbours = self.backend.size if self.options.backend == "local" else 1
        share = None if self.options.vmap_size else 1 / neighbours
        batches = (Task(tuple(each), vmap=True, memory_share=share) for each in alike)
        return [task for batch in batches for task in batch.split(size)]


def by_batch(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Lists of the trials that differ only in floats and the seed."""
    batches: dict[str, list[Trial]] = {}
    for trial in trials:
        batches.setdefault(trial.batch or trial.id, []).append(trial)
    return list(batches.values())


def _seed_by_seed(trials: list[Trial]) -> list[Trial]:
    """Trials that differ only in their seed compile the same programs, so they should not run side by side."""
    order: dict[str, int] = {}
    return sorted(
        trials, key=lambda trial: order.setdefault(repr(untyped(trial.point.get("seed"))), len(order))
    )

"""The sampler of `--prune` for points that are known ahead."""

from launcher.job.pruning.groups import without_seeds
from launcher.sweeps.planner import Planner, SweepPlan
from launcher.sweeps.sampler import FixedSampler
from launcher.sweeps.tuning.scores import Aim, Scores


class PrunedSampler(FixedSampler):
    def __init__(self, planner: Planner, plan: SweepPlan, aim: Aim) -> None:
        # A trial is compared with those before it, so along an axis that keeps improving none would be pruned.
        first = planner.settings.get(next(iter(plan.points), ""))
        trials = sorted(plan.trials, key=lambda trial: (trial.setting != first, trial.setting))
        super().__init__(planner, trials, list(plan.points))
        self._scores, self._is_shard = Scores(aim, planner), bool(plan.of_other_shards)
        by_setting: dict[str, list[str]] = {}
        for id in plan.points:
            by_setting.setdefault(planner.settings[id], []).append(id)
        for setting, ids in by_setting.items():
            self._scores.add(setting, without_seeds(plan.points[ids[0]]), ids)

    def tell(self, id: str) -> None:
        self._scores.check_logged(id)

    def conclusion(self) -> str:
        if self._is_shard:  # It has only some of the settings, and only some of their seeds.
            return "When all shards have ended, the same command without --shard names the best setting."
        return self._scores.conclusion()

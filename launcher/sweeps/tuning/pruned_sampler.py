"""The sampler of `--prune` for points that are known ahead."""

from launcher.sweeps.planner import Planner, SweepPlan
from launcher.sweeps.sampler import FixedSampler
from launcher.sweeps.tuning.scores import Aim, Scores


class PrunedSampler(FixedSampler):
    def __init__(self, planner: Planner, plan: SweepPlan, aim: Aim) -> None:
        # A trial is compared with those before it, so along an axis that keeps improving none would be pruned.
        first = planner.settings.get(next(iter(plan.points), ""))
        trials = sorted(plan.trials, key=lambda trial: (trial.setting != first, trial.setting))
        super().__init__(planner, trials, list(plan.points))
        self._scores = Scores(aim, planner)

    def tell(self, id: str) -> None:
        self._scores.check_logged(id)

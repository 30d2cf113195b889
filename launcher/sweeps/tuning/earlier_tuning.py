"""What an earlier command of the same tuning means for this one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from launcher.errors import UsageError
from launcher.runs.record import SETTLED
from launcher.runs.spec import ResolvedJob
from launcher.storage.files.paths import list_names
from launcher.sweeps.earlier_work import earlier_work
from launcher.sweeps.groups import group_name, name_of
from launcher.sweeps.planner import Planner, Points
from launcher.sweeps.spaces.distributions import Distribution
from launcher.sweeps.tuning.candidates import Candidate, TunedGroup, fixed_groups
from launcher.sweeps.tuning.scores import Aim
from launcher.sweeps.tuning.stored_tuning import Tuning, earlier_groups, text_digest


class EarlierTuning:
    def __init__(self, resolved: ResolvedJob, planner: Planner) -> None:
        self._planner = planner
        files = {path: text_digest(text) for path, text in resolved.gin_texts.values()}
        self._earlier = {
            name: group
            for name, group in earlier_groups(Tuning.of(resolved, planner.per), planner.output_dir).items()
            if all(files.get(path, digest) == digest for _, path, digest in group.gin_files)
        }
        """Without those that an edit of a Gin file has made other configurations."""

    def check_seed(self, seed: int, points: Points) -> None:
        """A search goes on from the runs that it finds, so it would not be independent of an earlier one."""
        present = set(list_names(self._planner.output_dir))
        for name in {group_name(point, self._planner.per) or name_of({}) for point in points}:
            group = self._earlier.get(name)
            if group and group.search_seed not in (None, seed) and present.intersection(group.ids):
                raise UsageError(
                    f"{self._planner.output_dir} has a search with --search_seed {group.search_seed}, from which this "
                    "one would learn. Give an independent search an --output_dir of its own."
                )

    def grid(self, aim: Aim, ranges: Mapping[str, Distribution]) -> list[TunedGroup]:
        """The groups of the planner's points, with the settings of earlier commands that this one extends."""
        return [
            replace(group, candidates=[*self._extended(group), *group.candidates])
            for group in fixed_groups(self._planner, aim, ranges)
        ]

    def _extended(self, group: TunedGroup) -> Sequence[Candidate]:
        """They must have had the same keys and seeds, and be current."""
        planner, earlier = self._planner, self._earlier.get(name_of(group.values))
        kinds = {(frozenset(each.values), each.conditions) for each in group.candidates}
        staleness = planner.staleness()
        return [
            each
            for each in (earlier.candidates if earlier else ())
            if planner.points.keys().isdisjoint(each.trials)
            and (frozenset(each.values), each.conditions) in kinds
            and all(earlier_work(planner.output_dir / id, staleness).state in SETTLED for id in each.trials)
        ]

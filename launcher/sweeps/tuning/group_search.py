"""The search of one group of `--per`: its own settings, proposer and count of samples."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.errors import UsageError
from launcher.runs.choice import GIN_FILE, PARENT_KEY, merged
from launcher.runs.record import Record
from launcher.sweeps.groups import Point, find_key, group_name, group_values, is_spelling_of
from launcher.sweeps.planner import Points
from launcher.sweeps.spaces.distributions import Choice, Distribution, Steps
from launcher.sweeps.tuning.candidates import Candidate, TunedGroup
from launcher.sweeps.tuning.optuna_proposer import OptunaProposer
from launcher.sweeps.tuning.search import Search, Setting, is_recorded_as

Part = tuple[Search, Points]
"""A group's search, and the points at which each of its settings is tried."""


def _options(key: str, distribution: Distribution) -> Sequence[Any]:
    if isinstance(distribution, Choice | Steps):
        return distribution.options if isinstance(distribution, Choice) else list(distribution.axis)
    raise UsageError(f"--per {key}: a --case draws it at random. List its values, as in '{key}: [1, 2]'.")


def split_search(search: Search, points: Points, per: Sequence[str]) -> list[Part]:
    """The keys of `per` that a case has move from the search to the points."""
    if searched := [key for key in per if find_key(key, search.distributions)]:
        raise UsageError(f"--per {searched[0]}: --search chooses that key. Move it to a --grid.")
    cases: dict[str, dict[int, Mapping[str, Distribution]]] = {}
    members: dict[str, dict[int, Point]] = {}
    for number, case in enumerate(search.cases):
        own = [name for key in per if (name := find_key(key, case))]
        rest = {key: each for key, each in case.items() if key not in own}
        for values in itertools.product(*(_options(key, case[key]) for key in own)):
            for index, point in enumerate(points):
                name = group_name(point := merged(dict(zip(own, values, strict=True)), point), per)
                cases.setdefault(name, {})[number] = rest
                members.setdefault(name, {}).setdefault(index, point)
    return [
        (replace(search, cases=list(cases[name].values())), list(members[name].values())) for name in cases
    ]


class GroupSearch:
    def __init__(self, search: Search, points: Points, per: Sequence[str]) -> None:
        self.search, self.points, self.values = search, points, group_values(points[0], per)
        self.proposer = OptunaProposer(search)
        self.settings: dict[Setting, Candidate] = {}
        self.open: dict[Setting, set[str]] = {}
        """The ids of the trials that have not ended."""
        self._exhausted = False
        self._own = {name: points[0][name] for key in per if (name := find_key(key, points[0]))}
        self._parents = {point[PARENT_KEY].id for point in points if PARENT_KEY in point}

    def points_of(self, setting: Setting) -> Points:
        return [merged(self.search.point(setting), point) for point in self.points]

    def add(self, setting: Setting, ids: Sequence[str]) -> None:
        trials = dict(zip(ids, self.points_of(setting), strict=True))
        self.settings[setting] = Candidate(self.search.point(setting), trials, self.search.space(setting[0]))

    def may_own(self, record: Record, hparams: Point) -> bool:
        """By the look of the run. Only its id can tell for sure."""
        if self._parents and not (record.parent and record.parent.id in self._parents):
            return False
        return all(
            key in (GIN_FILE, PARENT_KEY)
            or any(is_spelling_of(key, name) and is_recorded_as(value, hparams[name]) for name in hparams)
            for key, value in self._own.items()
        )

    @property
    def wanted(self) -> float:
        """How many more settings."""
        count = min(self.search.samples, self.search.size)
        return 0 if self._exhausted else max(count - len(self.settings), 0)

    def propose(self, count: int) -> list[Setting]:
        settings: list[Setting] = []
        while len(settings) < count and not self._exhausted:
            if (setting := self.proposer.ask()) is None:
                self._exhausted = True
            else:
                settings.append(setting)
        return settings

    def as_tuned(self, *, ended: bool) -> TunedGroup:
        """A search that only `--budget` ends lacks nothing once it has ended."""
        lacking = int(not ended) if self.wanted == math.inf else int(self.wanted)
        candidates = list(self.settings.values())
        return TunedGroup(self.values, self.search.aim, candidates, self.search.seed, lacking)

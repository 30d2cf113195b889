"""The settings that a tuning has tried, group by group, and the best of each group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.config.values import Typed, untyped
from launcher.runs.choice import PARENT_KEY
from launcher.study.values import order
from launcher.sweeps.groups import Point, find_key, group_values, is_seed, name_of
from launcher.sweeps.planner import Planner, setting_name
from launcher.sweeps.spaces.distributions import Distribution
from launcher.sweeps.tuning.scores import Aim, Score


@dataclass(frozen=True, eq=False)
class Candidate:
    """One setting."""

    values: Point
    trials: Mapping[str, Point]
    """The whole point of each trial, by its id."""
    ranges: Mapping[str, Distribution] = field(default_factory=dict)
    """What the values were drawn from. This is not stored."""

    @property
    def conditions(self) -> frozenset[str]:
        """Equal for the settings that were tried with the same seeds, tasks and so on."""
        return frozenset(
            name_of({key: value for key, value in point.items() if key not in (*self.values, PARENT_KEY)})
            for point in self.trials.values()
        )


@dataclass(frozen=True)
class TunedGroup:
    values: Point
    """Those of the keys of `--per`."""
    aim: Aim
    candidates: Sequence[Candidate]
    search_seed: int | None = None
    """None for points that are known ahead."""
    lacking: int = 0
    """How many settings a search has still to choose."""
    ended: bool = False
    """Whether its command has come to its end."""
    gin_files: Sequence[Sequence[str]] = ()
    """The name, the path and the digest of each."""

    @property
    def ids(self) -> list[str]:
        return [id for candidate in self.candidates for id in candidate.trials]

    @property
    def chosen(self) -> set[str]:
        """The keys for which the tuning has chosen a value."""
        values = [candidate.values for candidate in self.candidates]
        return varying(values) if self.search_seed is None else set[str]().union(*values)


def varying(points: Sequence[Point]) -> set[str]:
    """The keys that have several values, or that only some of `points` have."""
    return {
        key
        for key in set[str]().union(*points)
        if len({repr(untyped(point.get(key, ...))) for point in points}) > 1
    }


def values_text(values: Point) -> str:
    """As `--hparams` takes them."""
    return ", ".join(
        f"{key}: {value.text if isinstance(value, Typed) else repr(value)}" for key, value in values.items()
    )


def fixed_groups(planner: Planner, aim: Aim, ranges: Mapping[str, Distribution]) -> list[TunedGroup]:
    """For points that are known ahead. A setting is all but the seeds and the keys of `--per`."""
    by_group: dict[str, dict[str, dict[str, Point]]] = {}
    for id, point in planner.points.items():
        by_group.setdefault(planner.group(id), {}).setdefault(setting_name(point), {})[id] = point
    groups = []
    for settings in by_group.values():
        firsts = [next(iter(trials.values())) for trials in settings.values()]
        chooses_parent = len({setting_name({PARENT_KEY: each.get(PARENT_KEY)}) for each in firsts}) > 1
        candidates = []
        for point, trials in zip(firsts, settings.values(), strict=True):
            shared = {find_key(key, point) for key in planner.per} | {None if chooses_parent else PARENT_KEY}
            values = {key: value for key, value in point.items() if key not in shared and not is_seed(key)}
            candidates.append(Candidate(values, trials, ranges))
        groups.append(TunedGroup(group_values(firsts[0], planner.per), aim, candidates))
    return groups


def tie_break(candidate: Candidate) -> list[Any]:
    """Of equally good settings, the first in a table wins, whichever ran first."""
    return [(key, order(untyped(candidate.values[key]))) for key in sorted(candidate.values)]


def finalists(scores: Mapping[Candidate, Score]) -> dict[Candidate, float]:
    """The loss of each setting whose trials have all run to their end with a finite value, the best first."""
    losses = {each: score.loss for each, score in scores.items() if score.loss is not None}
    finished = (each for each in losses if scores[each].pruned_at is None)
    return {each: losses[each] for each in sorted(finished, key=lambda each: (losses[each], tie_break(each)))}

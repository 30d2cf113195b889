"""The settings that a tuning has tried, group by group, and the best of each group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.config.values import Typed, untyped
from launcher.job.pruning.points import labels, without_seeds
from launcher.runs.choice import PARENT_KEY
from launcher.study.values import order
from launcher.sweeps.groups import PARENT, Point, find_key, group_values, name_of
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
    apart: Sequence[str] = ()
    """The keys of a grid in which the settings differ by more than a number, so that they cannot be compared."""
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
        candidates = []
        for point, trials in zip(firsts, settings.values(), strict=True):
            shared = {PARENT_KEY, *(find_key(key, point) for key in planner.per)}
            values = {key: value for key, value in without_seeds(point).items() if key not in shared}
            candidates.append(Candidate(values, trials, ranges))
        apart = sorted(varying(list(map(_labels, candidates))))
        groups.append(TunedGroup(group_values(firsts[0], planner.per), aim, candidates, apart=apart))
    return groups


def _labels(candidate: Candidate) -> Point:
    """What `--random` has drawn is meant to be tuned. Parents that differ only in their seed are alike."""
    own = labels({key: value for key, value in candidate.values.items() if key not in candidate.ranges})
    parent = next(iter(candidate.trials.values())).get(PARENT_KEY)
    return {**own, PARENT: setting_name({PARENT_KEY: parent})} if parent else own


def comparable_parts(group: TunedGroup) -> list[TunedGroup]:
    """The group, split by its keys `apart`."""
    if not group.apart:
        return [group]
    parts: dict[str, list[Candidate]] = {}
    for candidate in group.candidates:
        parts.setdefault(name_of(_labels(candidate)), []).append(candidate)
    split = []
    for candidates in parts.values():
        own, point = _labels(candidates[0]), next(iter(candidates[0].trials.values()))
        shown = {**own, **point, **group_values(point, [PARENT] if PARENT_KEY in point else [])}
        values = {key: shown[key] for key in group.apart if key in own}
        split.append(replace(group, values={**group.values, **values}, candidates=candidates))
    return split


def why_apart(groups: Sequence[TunedGroup]) -> str:
    """Empty if each group can have one winner."""
    if not (keys := list(dict.fromkeys(key for group in groups for key in group.apart))):
        return ""
    text = (
        f"Settings that differ in {', '.join(keys)} are not compared, since a value that is not a number may be a "
        f"task. For a winner of each, add {','.join(keys)} to the tuning's --per."
    )
    if key := next((key for key in keys if key != PARENT), None):
        text += f" To choose among the values, move them to --search '{key}: choice(...)'."
    return text + " For one winner over all of them, move the numbers to --search."


def tie_break(candidate: Candidate) -> list[Any]:
    """Of equally good settings, the first in a table wins, whichever ran first."""
    return [(key, order(untyped(candidate.values[key]))) for key in sorted(candidate.values)]


def finalists(scores: Mapping[Candidate, Score]) -> dict[Candidate, float]:
    """The loss of each setting whose trials have all run to their end with a finite value, the best first."""
    losses = {each: score.loss for each, score in scores.items() if score.loss is not None}
    finished = (each for each in losses if scores[each].pruned_at is None)
    return {each: losses[each] for each in sorted(finished, key=lambda each: (losses[each], tie_break(each)))}

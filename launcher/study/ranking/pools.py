"""Decides which runs may be averaged. A setting is the runs that share their hparam values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.runs.run import Run
from launcher.study.columns import Column, Frame
from launcher.study.hparams.seeds import is_seed_name
from launcher.study.values import ABSENT


@dataclass(frozen=True)
class Group:
    """The runs of one setting."""

    rows: list[int]
    pooled: list[int]
    """The rows to average: those in the group's first `Quality.pool`."""


def seed_columns(frame: Frame) -> list[Column]:
    """The run's seed, and the other keys that hold it: any `seed` that was not swept against the run's."""
    seed = frame.setting("seed", "--over")

    def holds_seed(column: Column) -> bool:
        codes = zip(column.codes, seed.codes, strict=True)
        pairs = {(own, other) for own, other in codes if column.distinct[own] is not ABSENT}
        return any(frame.follows_seed(column)) or len(pairs) == len({own for own, _ in pairs})

    others = (column for column in frame.hparams if column is not seed and is_seed_name(column.key))
    return [seed, *filter(holds_seed, others)]


def pooled_columns(frame: Frame, over: Sequence[str]) -> list[Column]:
    """The columns that `--over` names."""
    columns: list[Column] = []
    for column in (frame.setting(name, "--over") for name in over):
        columns += (
            seed_columns(frame) if column.key == "seed" or any(frame.follows_seed(column)) else [column]
        )
    return list(dict.fromkeys(columns))


def own_seeds(frame: Frame, columns: Sequence[Column]) -> list[Any]:
    """Each run's seed, or 0 where one of `columns` tells it. `args.seed: 1` is then the same run as `seed: 1`."""
    seeds = [run._record.hparams.get("seed") for run in frame.runs]
    for column in columns:
        for row, follows in enumerate(frame.follows_seed(column)):
            if follows and not frame.runs[row]._record.parent:
                seeds[row] = 0
    return seeds


def distinct_runs(frame: Frame) -> list[int]:
    """One row for each combination of the varying hparams, sorted. Prefers the first pool, then the latest.

    Two runs with different ids must not count as two seeds if one passes a default that the other omits, or if they
    differ only in values that did not apply.
    """
    chosen: dict[tuple[Any, ...], int] = {}
    qualities, started = frame.qualities, [run._record.started or "" for run in frame.runs]
    columns = [column for column in frame.varied if column.key != "seed"]
    for row, key in enumerate(zip(frame.settings(columns), own_seeds(frame, columns), strict=True)):
        other = chosen.setdefault(key, row)
        if other != row and (qualities[row].pool, started[other]) < (qualities[other].pool, started[row]):
            chosen[key] = row
    return sorted(chosen.values(), key=frame.settings(frame.varied).__getitem__)


def groups(frame: Frame, by: Sequence[Column], rows: Sequence[int]) -> list[Group]:
    """Groups `rows` by their values in the columns `by`, sorted by those values."""
    members: dict[tuple[int, ...], list[int]] = {}
    settings, pool_of = frame.settings(by), {row: frame.qualities[row].pool for row in rows}
    for row in rows:
        members.setdefault(settings[row], []).append(row)
    found = []
    for setting in sorted(members):
        first = min(pool_of[row] for row in members[setting])
        found.append(Group(members[setting], [row for row in members[setting] if pool_of[row] == first]))
    return found


def outdated(frame: Frame, group: Group) -> list[int]:
    """The stale runs of a setting that has results of a newer version."""
    used = frame.qualities[group.pooled[0]]
    return [row for row in group.rows if frame.qualities[row].stale and frame.qualities[row].age > used.age]


def usable_rows(frame: Frame, by: Sequence[Column]) -> list[int]:
    """The rows of `distinct_runs` that are not `outdated`, setting by setting."""
    found = groups(frame, by, distinct_runs(frame))
    left_out = {row for group in found for row in outdated(frame, group)}
    return [row for group in found for row in group.rows if row not in left_out]


def counted_runs(frame: Frame) -> set[Run]:
    """The runs whose values may be handed to a program that will average over the seeds."""
    if not (frame := frame.in_force).runs:
        return set()
    seeds = seed_columns(frame)
    rows = usable_rows(frame, [each for each in frame.varied if each not in seeds])
    return {frame.runs[row] for row in rows if frame.qualities[row].has_result}

"""Ordering runs by a result, and pooling the runs of one setting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from launcher.analysis.load.frame import Column, Frame
from launcher.analysis.load.values import ABSENT, factorize, is_finite


@dataclass(frozen=True)
class SortKey:
    column: Column
    descending: bool


class Spread(NamedTuple):
    mean: Any
    std: Any
    """The sample standard deviation, which one value does not have."""
    size: int


@dataclass(frozen=True)
class Group:
    """The runs of one setting."""

    rows: list[int]
    pooled: list[int]
    """The most trusted of `rows`. Only runs of one standing are ever averaged."""


def sort_keys(frame: Frame, names: Sequence[str]) -> list[SortKey]:
    return [
        SortKey(
            frame.stand_in(frame.column(name.removeprefix("-"), "--sort", "metrics")), name.startswith("-")
        )
        for name in names
    ]


def ranked(
    rows: Sequence[int],
    keys: Sequence[SortKey],
    values_of: Callable[[Column], Sequence[Any]],
    trust: Callable[[int, Column], Any],
) -> list[int]:
    """`rows` by each key. A result counts only after `trust`; absent values and NaN are always last."""
    rows = list(rows)
    for key in reversed(keys):
        values = values_of(key.column)
        codes = factorize(values)[1]
        sign = -1 if key.descending else 1
        places = [
            math.inf if value is ABSENT or value != value else sign * code
            for value, code in zip(values, codes, strict=True)
        ]
        rows.sort(key=places.__getitem__)
        if key.column.is_result:
            rows.sort(key=lambda row: trust(row, key.column))
    return rows


def ranked_runs(frame: Frame, keys: Sequence[SortKey]) -> list[int]:
    return ranked(frame.in_order(), keys, lambda column: column.values, lambda row, _: frame.standings[row])


def representatives(frame: Frame) -> list[int]:
    """One run for each combination of what varies, in order: the most trusted, and of those the latest.

    A default left alone and the same value typed out give two runs, which must not count as two seeds.
    """
    chosen: dict[tuple[int, ...], int] = {}
    standings, started = frame.standings, frame.fact("started").values
    for row, setting in enumerate(frame.settings(frame.varied)):
        other = chosen.setdefault(setting, row)
        if other != row and (standings[row], str(started[other])) < (standings[other], str(started[row])):
            chosen[setting] = row
    return [chosen[setting] for setting in sorted(chosen)]


def groups(frame: Frame, by: Sequence[Column], rows: Sequence[int]) -> list[Group]:
    """`rows` gathered by their values of `by`, in the order of those."""
    members: dict[tuple[int, ...], list[int]] = {}
    settings, standings = frame.settings(by), frame.standings
    for row in rows:
        members.setdefault(settings[row], []).append(row)
    found = []
    for setting in sorted(members):
        best = min(standings[row] for row in members[setting])
        found.append(Group(members[setting], [row for row in members[setting] if standings[row] == best]))
    return found


def spread(values: Sequence[Any]) -> Spread:
    numbers = [value for value in values if isinstance(value, int | float)]
    size = len(numbers)
    if not size:
        return Spread(ABSENT, ABSENT, 0)
    if not all(map(is_finite, numbers)):
        return Spread(sum(numbers) / size, ABSENT, size)
    try:
        mean = math.fsum(numbers) / size
    except OverflowError:
        mean = math.fsum(number / size for number in numbers)
    if size == 1:
        return Spread(mean, ABSENT, 1)
    if min(numbers) == max(numbers):  # Rounding would leave a spread of 1e-17.
        return Spread(float(numbers[0]), 0.0, size)
    return Spread(mean, math.hypot(*(number - mean for number in numbers)) / math.sqrt(size - 1), size)

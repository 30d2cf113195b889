"""Sorts runs, and groups and averages those that share a setting (the same hparam values)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from launcher.study.columns import Column, Frame
from launcher.study.values import ABSENT, factorize, is_finite, listing


@dataclass(frozen=True)
class SortKey:
    column: Column
    descending: bool


class Spread(NamedTuple):
    mean: Any
    std: Any
    """The sample standard deviation; ABSENT for a single value."""
    size: int


@dataclass(frozen=True)
class Group:
    """The runs of one setting."""

    rows: list[int]
    pooled: list[int]
    """The rows to average: those with the group's best tier."""


def sort_keys(frame: Frame, names: Sequence[str]) -> list[SortKey]:
    keys = []
    for name in names:
        column = frame.column(name.removeprefix("-"), "--sort", "metrics")
        keys.append(SortKey(frame.listed_column(column), descending=name.startswith("-")))
    return keys


def ranked(
    rows: Sequence[int],
    keys: Sequence[SortKey],
    values_of: Callable[[Column], Sequence[Any]],
    trust: Callable[[int, Column], Any],
) -> list[int]:
    """Sorts `rows` by `keys`, with absent values and NaN last. A result key sorts by `trust` first."""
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


def best_first(frame: Frame, names: Sequence[str]) -> list[int]:
    qualities, keys = frame.qualities, sort_keys(frame, names)
    return ranked(frame.in_order(), keys, lambda column: column.values, lambda row, _: qualities[row].tier)


def warn_of_mixed_code(frame: Frame, report: Callable[[str], None]) -> None:
    """For runs that are ranked or averaged together."""
    finished = ((run.dir, run._record) for run in frame.runs if run.status == "done")
    if names := frame.staleness.differences(finished):
        report(
            f"These runs were made with different versions of {listing(names, 5)}. If the edit was harmless, "
            "use launcher accept. If not, sweep with --rerun stale, or choose runs with 'stale: false'."
        )


def distinct_runs(frame: Frame) -> list[int]:
    """One row for each combination of the varying hparams, sorted. Prefers the best quality, then the latest.

    Omitting a parameter and passing its default give two run ids, which must not count as two seeds.
    """
    chosen: dict[tuple[int, ...], int] = {}
    qualities, started = frame.qualities, frame.fact("started").values
    for row, setting in enumerate(frame.settings(frame.varied)):
        other = chosen.setdefault(setting, row)
        if other != row and (qualities[row], str(started[other])) < (qualities[other], str(started[row])):
            chosen[setting] = row
    return [chosen[setting] for setting in sorted(chosen)]


def groups(frame: Frame, by: Sequence[Column], rows: Sequence[int]) -> list[Group]:
    """Groups `rows` by their values in the columns `by`, sorted by those values."""
    members: dict[tuple[int, ...], list[int]] = {}
    settings, qualities = frame.settings(by), frame.qualities
    for row in rows:
        members.setdefault(settings[row], []).append(row)
    found = []
    for setting in sorted(members):
        best = min(qualities[row].tier for row in members[setting])
        found.append(
            Group(members[setting], [row for row in members[setting] if qualities[row].tier == best])
        )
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

"""Ranks runs, and settings by their means. Tables, `Runs.best` and `--parent` all ask here.

A value ranks by itself: a NaN in another of the run's results changes nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.study.columns import Column, Frame
from launcher.study.hparams.seeds import is_seed_name
from launcher.study.quality import Quality
from launcher.study.ranking.pools import Group, distinct_runs, groups, outdated, pooled_columns
from launcher.study.ranking.spreads import Spread, spread
from launcher.study.ranking.winner import Contender, why_no_winner
from launcher.study.values import ABSENT, factorize, is_finite

LOST_RANK_LAST = "Settings with a lost or non-finite run rank after the others, whatever their mean"
_SOUND = False, False, False, "done", False


@dataclass(frozen=True)
class SortKey:
    column: Column
    descending: bool


def sort_keys(frame: Frame, names: Sequence[str], flag: str = "--sort") -> list[SortKey]:
    keys = []
    for name in names:
        column = frame.column(name.removeprefix("-"), flag, "metrics")
        keys.append(SortKey(frame.listed_column(column), descending=name.startswith("-")))
    return keys


def _first_result(keys: Sequence[SortKey]) -> Column | None:
    return next((key.column for key in keys if key.column.is_result), None)


def _diverged(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


class Ranking:
    """Its rows are the runs of `frame`."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.qualities: Sequence[Quality] = frame.qualities

    def _rows(self) -> list[int]:
        return self.frame.in_order()

    def values(self, column: Column) -> Sequence[Any]:
        return column.values

    def runs_of(self, row: int) -> list[int]:
        """The runs whose values make the row's."""
        return [row] if self.qualities[row].has_result else []

    def _is_short(self, row: int, column: Column) -> bool:
        """Whether the row's value may flatter it."""
        return False

    def _trust(self, column: Column) -> list[tuple[Any, ...]]:
        """Rows are compared by their values only if they are trusted alike."""
        return [
            (each.superseded, each.unfinished, _diverged(value), each.status, self._is_short(row, column))
            for row, (each, value) in enumerate(zip(self.qualities, self.values(column), strict=True))
        ]

    def order(self, keys: Sequence[SortKey], *, by_trust: bool = True) -> list[int]:
        """The rows, with absent values and NaN last. A result sorts by trust first, and a tie by age."""
        rows = self._rows()
        if _first_result(keys):
            rows.sort(key=lambda row: self.qualities[row].age)
        for key in reversed(keys):
            values = self.values(key.column)
            codes = factorize(values)[1]
            sign = -1 if key.descending else 1
            places = [
                math.inf if value is ABSENT or value != value else sign * code
                for value, code in zip(values, codes, strict=True)
            ]
            rows.sort(key=places.__getitem__)
            if key.column.is_result and by_trust:
                rows.sort(key=self._trust(key.column).__getitem__)
        return rows

    def top(self, keys: Sequence[SortKey], count: int) -> list[int]:
        """The first runs to choose: no repeat of another, and none that diverged or lacks the first result."""
        rows = set(distinct_runs(self.frame))
        if result := _first_result(keys):
            rows = {row for row in rows if is_finite(value := result.values[row]) or isinstance(value, str)}
        return [row for row in self.order(keys) if row in rows][:count]

    def best_run(self, key: SortKey) -> tuple[int, int] | None:
        """The first row that has a finished run with a finite value, and the best such run of that row.

        Ask `why_no_winner` first.
        """
        values = key.column.values
        places = {run: place for place, run in enumerate(Ranking(self.frame).order([key]))}
        for row in self.order([key]):
            if runs := [run for run in self.runs_of(row) if is_finite(values[run])]:
                return row, min(runs, key=places.__getitem__)
        return None

    def _contenders(self, keys: Sequence[SortKey], result: Column, among: Collection[int]) -> list[Contender]:
        values, qualities = self.values(result), self.qualities
        rows = (row for row in self.order(keys) if row in among and self.runs_of(row))
        return [
            Contender(place, str(qualities[row].age or ""))
            for place, row in enumerate(row for row in rows if values[row] is not ABSENT)
        ]

    def _members(self, rows: Collection[int]) -> Collection[int]:
        return rows

    def why_no_winner(self, keys: Sequence[SortKey], among: Collection[int] | None = None) -> str:
        """Why the first of the rows `among` must not be called the best, with the remedies. Empty if it may."""
        frame, result = self.frame, _first_result(keys)
        among = range(len(self.qualities)) if among is None else set(among)
        members, qualities = self._members(among), frame.qualities
        stale = {
            qualities[run].age: run for run in members if qualities[run].age and qualities[run].has_result
        }
        if not result or not stale:
            return ""
        changes = (name for run in stale.values() for name in frame.changes(run))
        runs = Ranking(frame)._contenders(keys, result, members)
        return why_no_winner(result.label, runs, self._contenders(keys, result, among), changes)

    def sound(self, column: Column) -> set[int]:
        """The rows with a finite value that lacks nothing. They may be stale."""
        pairs = enumerate(zip(self.values(column), self._trust(column), strict=True))
        return {row for row, (value, trust) in pairs if is_finite(value) and trust == _SOUND}

    def competing(self, key: SortKey, among: Collection[int]) -> dict[int, Any]:
        """The values of those of the rows `among` that may be marked as the best."""
        if self.why_no_winner([key], among):
            return {}
        values, sound = self.values(key.column), self.sound(key.column).intersection(among)
        newest = min((self.qualities[row].age for row in sound), default=0)
        return {row: values[row] for row in sound if self.qualities[row].age == newest}


class SettingRanking(Ranking):
    """Its rows are the settings, each averaged over the hparams `over`. Its `frame` has no superseded run."""

    def __init__(self, frame: Frame, over: Sequence[str], peers: str = "run.job") -> None:
        """A setting should have as many runs as the fullest one with the same value of the hparam `peers`."""
        self.frame = frame = frame.in_force
        self.over = pooled_columns(frame, over)
        self.by = [column for column in frame.telling_apart(self.over, self.over) if column not in self.over]
        self.groups = groups(frame, self.by, distinct_runs(frame))
        self.qualities = [frame.qualities[group.pooled[0]] for group in self.groups]
        self.averaged = [
            [] if quality.unfinished else group.pooled
            for group, quality in zip(self.groups, self.qualities, strict=True)
        ]
        self._peers = frame.setting(peers, "--across")
        self._spreads: dict[tuple[str, str], list[Spread]] = {}

    def _rows(self) -> list[int]:
        return list(range(len(self.groups)))

    def runs_of(self, row: int) -> list[int]:
        return self.averaged[row]

    def _members(self, rows: Collection[int]) -> Collection[int]:
        return {run for row in rows for run in self.groups[row].rows}

    def spreads(self, column: Column) -> list[Spread]:
        if (name := (column.kind, column.key)) not in self._spreads:
            values = column.values
            self._spreads[name] = [spread([values[row] for row in rows]) for rows in self.averaged]
        return self._spreads[name]

    def values(self, column: Column) -> Sequence[Any]:
        if column.is_setting:
            return [column.values[group.rows[0]] for group in self.groups]
        return [each.mean for each in self.spreads(column)]

    def own_runs(self, row: int) -> list[int]:
        """A setting's runs, however they ended, without those left out as stale."""
        left_out = set(outdated(self.frame, self.groups[row]))
        return [run for run in self.groups[row].rows if run not in left_out]

    def _peer_code(self, group: Group) -> int:
        return self._peers.codes[group.rows[0]]

    @cached_property
    def expected(self) -> list[int]:
        """How many runs each setting should have."""
        most = Counter[int]()
        for row, code in enumerate(map(self._peer_code, self.groups)):
            most[code] = max(most[code], len(self.own_runs(row)))
        return [most[self._peer_code(group)] for group in self.groups]

    @cached_property
    def uncovered(self) -> list[list[str]]:
        """For each setting, the values averaged over that only its peers have, such as `task = hard`. Not seeds."""
        columns = [each for each in self.over if not is_seed_name(each.key) and each not in self.frame.tuned]
        own = [
            {
                f"{each.label} = {each.texts[each.codes[run]]}"
                for each in columns
                for run in self.own_runs(row)
            }
            for row in self._rows()
        ]
        codes, everywhere = list(map(self._peer_code, self.groups)), defaultdict[int, set[str]](set)
        for code, values in zip(codes, own, strict=True):
            everywhere[code] |= values
        return [sorted(everywhere[code] - values) for code, values in zip(codes, own, strict=True)]

    def _is_short(self, row: int, column: Column) -> bool:
        """A setting ranks lower if a run crashed, diverged or gave no value, or if it lacks a task, say."""
        statuses = {self.frame.qualities[run].status for run in self.own_runs(row)}
        finite = all(is_finite(column.values[run]) for run in self.averaged[row])
        return bool(statuses - {"done", "running"} or not finite or self.uncovered[row])

    def sound(self, column: Column) -> set[int]:
        """A mean of fewer seeds keeps its place in the order, but is more likely to lead by luck."""
        return {row for row in super().sound(column) if len(self.averaged[row]) >= self.expected[row]}

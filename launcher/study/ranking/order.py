"""Ranks runs, and settings by their means. Tables, `Runs.best` and `--parent` all ask here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.study.columns import Column, Frame
from launcher.study.quality import Quality, quality_of
from launcher.study.ranking.pools import Spread, distinct_runs, groups, outdated, pooled_columns, spread
from launcher.study.ranking.winner import Contender, why_no_winner
from launcher.study.values import ABSENT, factorize, is_finite

LOST_RANK_LAST = "Settings with a lost or non-finite run rank after the others, whatever their mean"
_SOUND = quality_of("done", False, 0, False, "").tier, False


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


class Ranking:
    """Its rows are the runs of `frame`."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.qualities: Sequence[Quality] = frame.qualities

    def _rows(self) -> list[int]:
        return self.frame.in_order()

    def values(self, column: Column) -> Sequence[Any]:
        return column.values

    def _is_short(self, row: int, column: Column) -> bool:
        """Whether the row's value may flatter it."""
        return False

    def _trust(self, row: int, column: Column) -> tuple[Any, ...]:
        return self.qualities[row].tier, self._is_short(row, column)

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
                rows.sort(key=lambda row: self._trust(row, key.column))
        return rows

    def top(self, keys: Sequence[SortKey], count: int) -> list[int]:
        """The first runs to choose: no repeat of another, and none that diverged or lacks the first result."""
        rows = set(distinct_runs(self.frame))
        if result := _first_result(keys):
            rows = {row for row in rows if is_finite(value := result.values[row]) or isinstance(value, str)}
        return [row for row in self.order(keys) if row in rows][:count]

    def _contenders(self, keys: Sequence[SortKey], result: Column) -> list[Contender]:
        values, qualities = self.values(result), self.qualities
        rows = (row for row in self.order(keys) if qualities[row].has_result and values[row] is not ABSENT)
        return [Contender(place, str(qualities[row].age or "")) for place, row in enumerate(rows)]

    def why_no_winner(self, keys: Sequence[SortKey]) -> str:
        """Why the first row of `order(keys)` must not be called the best, with the remedies. Empty if it may."""
        frame, result = self.frame, _first_result(keys)
        stale = {each.age: row for row, each in enumerate(frame.qualities) if each.age and each.has_result}
        if not result or not stale:
            return ""
        changes = (name for row in stale.values() for name in frame.changes(row))
        runs = Ranking(frame)._contenders(keys, result)
        return why_no_winner(result.label, runs, self._contenders(keys, result), changes)

    def competing(self, key: SortKey) -> dict[int, Any]:
        """The values of the rows that may be marked as the best."""
        if self.why_no_winner([key]):
            return {}
        values = enumerate(self.values(key.column))
        sound = {
            row: value for row, value in values if is_finite(value) and self._trust(row, key.column) == _SOUND
        }
        newest = min((self.qualities[row].age for row in sound), default=0)
        return {row: value for row, value in sound.items() if self.qualities[row].age == newest}


class SettingRanking(Ranking):
    """Its rows are the settings, each averaged over the hparams `over`. Its `frame` has no superseded run."""

    def __init__(self, frame: Frame, over: Sequence[str]) -> None:
        self.frame = frame = frame.in_force
        self.over = pooled_columns(frame, over)
        self.by = [column for column in frame.telling_apart(self.over) if column not in self.over]
        self.groups = groups(frame, self.by, distinct_runs(frame))
        self.qualities = [frame.qualities[group.pooled[0]] for group in self.groups]
        self.averaged = [
            [] if quality.unfinished else group.pooled
            for group, quality in zip(self.groups, self.qualities, strict=True)
        ]
        self._spreads: dict[tuple[str, str], list[Spread]] = {}

    def _rows(self) -> list[int]:
        return list(range(len(self.groups)))

    def spreads(self, column: Column) -> list[Spread]:
        if (name := (column.kind, column.key)) not in self._spreads:
            values = column.values
            self._spreads[name] = [spread([values[row] for row in rows]) for rows in self.averaged]
        return self._spreads[name]

    def values(self, column: Column) -> Sequence[Any]:
        if column.is_setting:
            return [column.values[group.rows[0]] for group in self.groups]
        return [each.mean for each in self.spreads(column)]

    def lacking(self, row: int, column: Column) -> int:
        """How many runs a mean lacks, because they have no value for `column`."""
        return len(self.averaged[row]) - size if (size := self.spreads(column)[row].size) else 0

    def _is_short(self, row: int, column: Column) -> bool:
        """A setting ranks lower if any seed crashed, diverged or gave no value, whatever the others' mean."""
        group = self.groups[row]
        own = (self.frame.qualities[run] for run in set(group.rows).difference(outdated(self.frame, group)))
        lost = any(each.non_finite or each.status not in ("done", "running") for each in own)
        return lost or self.lacking(row, column) > 0

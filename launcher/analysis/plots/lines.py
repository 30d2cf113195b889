"""Computes a plot's curves and points, by averaging the runs of each setting."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from launcher.analysis.plots.names import Naming
from launcher.errors import UsageError
from launcher.study.columns import Column, Frame
from launcher.study.ranking.pools import Group, groups, spread, usable_rows
from launcher.study.scan import Report
from launcher.study.series import Series, SeriesInfo, collect, last_at_each_step
from launcher.study.values import ABSENT, counted


@dataclass(frozen=True)
class Line:
    """The mean and standard deviation over runs at each point. The deviation of a single run is NaN."""

    row: int
    """The frame row of one of the line's runs, from which its hparams can be read."""
    label: str
    x: np.ndarray
    """Against hparams, the shape is (points, hparams), and each entry indexes `Column.distinct`."""
    mean: np.ndarray
    std: np.ndarray
    is_pruned: bool = False
    stale: Sequence[int] = ()
    """The indices of a scalar's stale points. A curve has the word in its label."""


class LineMaker:
    """Makes lines, and tracks which runs were left out, stale or non-finite, for `report_flaws`."""

    def __init__(self, frame: Frame, names: Naming, setting: list[Column], report: Report) -> None:
        self._frame, self._names, self._setting, self._report = frame, names, setting, report
        self._offered: set[tuple[str, int]] = set()
        self._drawn: set[tuple[str, int]] = set()
        self._usable = set(usable_rows(frame, setting))
        self._identical = Counter[bool]()
        self.max_pooled = 0

    def curves(self, rows: list[int], y: SeriesInfo, x: SeriesInfo | None) -> list[Line]:
        self._offered.update((y.name, row) for row in rows)
        ys = collect(self._frame, [row for row in rows if row in self._usable], y, self._report)
        xs = collect(self._frame, ys, x, self._report) if x else {}
        curves = {}
        for row, series in ys.items():
            needed = (series, xs.get(row)) if x else (series,)
            if all(each and each.values.ndim == 1 and each.values.size for each in needed):
                curves[row] = _paired(series, xs.get(row))
        lines = []
        for group in self._groups(y.name, list(curves)):
            steps = functools.reduce(np.union1d, (curves[row][0] for row in group.pooled))
            x_mean, _ = _moments(steps, [(curves[row][0], curves[row][1]) for row in group.pooled])
            mean, std = _moments(steps, [(curves[row][0], curves[row][2]) for row in group.pooled])
            if len(group.pooled) > 1:
                first = curves[group.pooled[0]][2]
                self._identical[all(np.array_equal(curves[row][2], first) for row in group.pooled)] += 1
            flaws = max(self._frame.qualities[row] for row in group.pooled).flaws
            label = self._names.texts[group.rows[0]] + (f" ({', '.join(flaws)})" if flaws else "")
            lines.append(Line(group.rows[0], label.strip(), x_mean, mean, std, "pruned" in flaws))
        return sorted(lines, key=lambda line: [column.codes[line.row] for column in self._names.columns])

    def points(self, rows: list[int], y: Column, against: list[Column]) -> list[Line]:
        self._offered.update((y.key, row) for row in rows)
        needed = [y, *(column for column in against if not column.is_setting)]
        qualities = self._frame.qualities
        rows = [
            row
            for row in rows
            if row in self._usable
            and not qualities[row].unfinished
            and all(isinstance(c.values[row], int | float) for c in needed)
        ]
        place: Callable[[list[int]], list[float]] = (
            (lambda pool: [column.codes[pool[0]] for column in against])
            if against[0].is_setting
            else (lambda pool: [spread([against[0].values[row] for row in pool]).mean])
        )
        lines = []
        for line in groups(self._frame, self._names.columns, rows):
            pools = sorted((group.pooled for group in self._groups(y.key, line.rows)), key=place)
            spreads = [spread([y.values[row] for row in pool]) for pool in pools]
            mean = np.array([each.mean for each in spreads], float)
            std = np.array([np.nan if each.std is ABSENT else each.std for each in spreads])
            self._identical.update(each.is_identical for each in spreads if each.size > 1)
            stale = [index for index, pool in enumerate(pools) if qualities[pool[0]].stale]
            x = np.array([place(pool) for pool in pools])
            lines.append(Line(line.rows[0], self._names.texts[line.rows[0]], x, mean, std, stale=stale))
        return lines

    def pruned_places(self, rows: list[int], y: Column, against: list[Column]) -> np.ndarray:
        """As `Line.x`, for the pruned runs. They have no final value, so a plot can only mark where they are."""
        if not against[0].is_setting:
            return np.zeros((0, 1), int)
        rows = [row for row in rows if row in self._usable and self._frame.qualities[row].status == "pruned"]
        self._offered.difference_update((y.key, row) for row in rows)
        places = sorted({tuple(column.codes[row] for column in against) for row in rows})
        return np.array(places, int).reshape(-1, len(against))

    def notes(self) -> list[str]:
        notes = (
            ["superseded runs"]
            if any(self._frame.qualities[row].superseded for _, row in self._drawn)
            else []
        )
        left_out = {row for _, row in self._offered - self._drawn}
        flaws = Counter(" and ".join(self._frame.qualities[row].flaws) for row in left_out)
        if parts := [counted(count, f"{flaw} run") for flaw, count in sorted(flaws.items()) if flaw]:
            notes.append(f"without {', '.join(parts)}")
        if count := self._identical[True]:
            notes.append(f"the runs are identical in {count} of {counted(self._identical.total(), 'mean')}")
        return notes

    def report_flaws(self) -> None:
        qualities = self._frame.qualities
        for verb, uses in (("leaves out", self._offered - self._drawn), ("includes", self._drawn)):
            flaws = Counter(" and ".join(qualities[row].flaws) for row in {row for _, row in uses})
            parts = [counted(count, f"{flaw} run") for flaw, count in sorted(flaws.items()) if flaw]
            if flaws[""] and uses is not self._drawn:
                parts.append(f"{counted(flaws[''], 'run')} without the value")
            if parts:
                self._report(f"The plot {verb} {', '.join(parts)}.")

    def _groups(self, y: str, rows: list[int]) -> list[Group]:
        found = groups(self._frame, self._setting, rows)
        for group in found:
            self._drawn.update((y, row) for row in group.pooled)
            self.max_pooled = max(self.max_pooled, len(group.pooled))
        return found


def _paired(y: Series, x: Series | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns (steps, x, y) at those steps of y that x spans. x is interpolated between its own steps."""
    steps, values = last_at_each_step(y)
    if x is None:
        return steps, steps, values
    if y.steps is None and len(x.values) != len(values):
        raise UsageError(
            f"--x has {len(x.values)} values in a run where --y has {len(values)}. They must pair up."
        )
    x_steps, x_values = last_at_each_step(x)
    within = (x_steps[0] <= steps) & (steps <= x_steps[-1])
    return steps[within], np.interp(steps[within], x_steps, x_values.astype(float)), values[within]


def _moments(steps: np.ndarray, curves: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation at each step, over the runs that span it. A NaN in one of them shows as a gap.

    Runs that log at different steps are interpolated, or the mean would jump from one run to the next.
    """
    values, present = np.zeros((len(curves), len(steps))), np.zeros((len(curves), len(steps)), bool)
    with np.errstate(all="ignore"):
        for index, (its_steps, its_values) in enumerate(curves):
            if len(its_steps):
                present[index] = (its_steps[0] <= steps) & (steps <= its_steps[-1])
                values[index] = np.interp(steps, its_steps, its_values.astype(float))
        count = present.sum(0)
        mean = values.sum(0, where=present) / count
        std = np.sqrt(((values - mean) ** 2).sum(0, where=present) / (count - 1))
    return mean, np.where(count > 1, std, np.nan)

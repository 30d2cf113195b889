"""Computes a plot's curves and points, by averaging the runs of each setting."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from launcher.analysis.mean_curve import RunCurve, has_diverged, mean_curve
from launcher.analysis.plots.names import Naming
from launcher.errors import UsageError
from launcher.study.columns import Column, Frame
from launcher.study.ranking.pools import groups, usable_rows
from launcher.study.ranking.spreads import spread
from launcher.study.scan import Report
from launcher.study.series import TIME, Series, SeriesInfo, collect, places
from launcher.study.values import ABSENT, counted, is_finite


@dataclass(frozen=True)
class Line:
    """The mean over runs at each point, and the half-width of its band, which for a single run is NaN."""

    row: int
    """The frame row of one of the line's runs, from which its hparams can be read."""
    label: str
    x: np.ndarray
    """Against hparams, the shape is (points, hparams), and each entry indexes `Column.distinct`."""
    mean: np.ndarray
    band: np.ndarray
    flaws: Sequence[str] = ()
    """What a reader must know of a curve, such as 'stale' or '4 of 5 runs'."""
    stale: Sequence[int] = ()
    """The indices of a scalar's stale points."""

    @property
    def is_pruned(self) -> bool:
        return "pruned" in self.flaws


class LineMaker:
    """Makes lines, and tracks which runs were left out, stale or non-finite, for `report_flaws`."""

    def __init__(
        self, frame: Frame, names: Naming, setting: list[Column], spread: str, report: Report, by_step: bool
    ) -> None:
        self._frame, self._names, self._setting, self._report = frame, names, setting, report
        self._spread, self._by_step = spread, by_step
        self.needs_steps = False
        """Whether some line could not be averaged at equal x."""
        self._offered: set[tuple[str, int]] = set()
        self._drawn: set[tuple[str, int]] = set()
        self._diverged: set[int] = set()
        self._usable = set(usable_rows(frame, setting))
        self._identical = Counter[bool]()
        self._remarks: dict[str, None] = {}
        self.sizes: set[int] = set()
        """How many runs the means have."""

    def curves(self, rows: list[int], y: SeriesInfo, x: SeriesInfo | None) -> list[Line]:
        self._offered.update((y.name, row) for row in rows)
        ys = collect(self._frame, [row for row in rows if row in self._usable], y, self._report)
        ys = {row: series for row, series in ys.items() if series.is_curve}
        xs = {} if x in (None, TIME) else collect(self._frame, ys, x, self._report)
        if x not in (None, TIME):
            ys = {row: series for row, series in ys.items() if row in xs and xs[row].is_curve}
        lines = []
        for group in groups(self._frame, self._setting, list(ys)):
            curves = {row: self._curve(row, ys[row], x, xs.get(row)) for row in group.pooled}
            if line := self._mean(y.name, {row: each for row, each in curves.items() if len(each.y)}):
                lines.append(line)
        return sorted(lines, key=lambda line: [column.codes[line.row] for column in self._names.columns])

    def _curve(self, row: int, y: Series, axis: SeriesInfo | None, x: Series | None) -> RunCurve:
        steps = np.arange(len(y.values)) if y.steps is None else y.steps
        if axis is None:
            return RunCurve(steps, y.values)
        try:
            at = places(y, x)
        except UsageError as error:
            raise UsageError(f"--x {axis.name}: in run {self._frame.runs[row].id[:8]}, {error}") from None
        known = np.isfinite(at)
        return RunCurve(steps[known], y.values[known], at[known])

    def _mean(self, y: str, curves: dict[int, RunCurve]) -> Line | None:
        if not curves:
            return None
        mean, rows = mean_curve(list(curves.values()), self._spread, by_step=self._by_step), list(curves)
        used, label = [rows[index] for index in mean.used], self._names.texts[rows[0]]
        self._diverged.update(row for row in rows if has_diverged(curves[row]))
        if not len(mean.x):
            self._report(
                f"The runs of {label or y} have no step in common, so they have no mean. Try --over ''."
            )
            return None
        self._note_drawn(y, used)
        if len(used) > 1:
            self._identical[all(np.array_equal(curves[row].y, curves[used[0]].y) for row in used)] += 1
        if mean.is_cut:
            self._remarks["a mean ends with its shortest run"] = None
        if mean.by_step:
            self.needs_steps = True
            self._remarks["x is a mean too, at equal steps"] = None
        worst = max(self._frame.qualities[row] for row in used)
        flaws = [*worst._replace(non_finite=has_diverged(curves[used[0]])).flaws]
        flaws += [f"{len(used)} of {len(rows)} runs"] * (len(used) < len(rows))
        return Line(rows[0], label, mean.x, mean.mean, mean.band, flaws)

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
            pools = sorted(
                (group.pooled for group in groups(self._frame, self._setting, line.rows)), key=place
            )
            for pool in pools:
                finite = [row for row in pool if is_finite(y.values[row])]
                self._diverged.update(set(pool).difference(finite))
                self._note_drawn(y.key, finite or pool)
            spreads = [spread([y.values[row] for row in pool]) for pool in pools]
            mean = np.array([each.mean for each in spreads], float)
            band = np.array(
                [np.nan if each.std is ABSENT else each.half_width(self._spread) for each in spreads]
            )
            self._identical.update(each.is_identical for each in spreads if each.size > 1)
            stale = [index for index, pool in enumerate(pools) if qualities[pool[0]].stale]
            x = np.array([place(pool) for pool in pools])
            lines.append(Line(line.rows[0], self._names.texts[line.rows[0]], x, mean, band, stale=stale))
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
        flaws = Counter(map(self._flaws, left_out))
        if parts := [counted(count, f"{flaw} run") for flaw, count in sorted(flaws.items()) if flaw]:
            notes.append(f"without {', '.join(parts)}")
        if count := self._identical[True]:
            notes.append(f"the runs are identical in {count} of {counted(self._identical.total(), 'mean')}")
        return [*notes, *self._remarks]

    def report_flaws(self) -> None:
        for verb, uses in (("leaves out", self._offered - self._drawn), ("includes", self._drawn)):
            flaws = Counter(map(self._flaws, {row for _, row in uses}))
            parts = [counted(count, f"{flaw} run") for flaw, count in sorted(flaws.items()) if flaw]
            if flaws[""] and uses is not self._drawn:
                parts.append(f"{counted(flaws[''], 'run')} without the value")
            if parts:
                self._report(f"The plot {verb} {', '.join(parts)}.")

    def _flaws(self, row: int) -> str:
        """A NaN counts only in what is drawn."""
        return " and ".join(self._frame.qualities[row]._replace(non_finite=row in self._diverged).flaws)

    def _note_drawn(self, y: str, rows: list[int]) -> None:
        self._drawn.update((y, row) for row in rows)
        self.sizes.add(len(rows))

"""`load_runs`, and the sequence of runs that it and `sweep` return."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from launcher.analysis.tables.export import flat_columns
from launcher.analysis.tables.listing import Listing, Query, list_runs, list_settings
from launcher.analysis.tables.render import table_html, table_text
from launcher.errors import UsageError
from launcher.extras import require
from launcher.runs.run import Run
from launcher.runs.spec import Job
from launcher.storage.files.paths import Location
from launcher.study.children import with_children
from launcher.study.columns import Frame
from launcher.study.quality import tally
from launcher.study.ranking.order import warn_of_mixed_code
from launcher.study.scan import scan
from launcher.study.values import counted, is_finite, listing
from launcher.study.where import Condition, parse_conditions, select

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas
    import xarray

_DISPLAYED_ROWS = 30


def load_runs(output_dir: Location = "runs", *, children: Location | Iterable[Location] = ()) -> "Runs":
    """The runs in `output_dir`, sorted by the hparams that vary. A damaged one is skipped with a warning.

    `children` are folders of runs that build on these. Their metrics are added to their parents'.
    """
    problems: list[str] = []
    runs = scan(output_dir, problems.append)
    if children:
        runs = with_children(
            runs, [children] if isinstance(children, str | os.PathLike) else children, problems.append
        )
    frame = Frame(runs)
    _warn(problems)
    return Runs(frame.runs[row] for row in frame.in_order())


class Runs(Sequence[Run]):
    """A sequence of runs, which does not change if their folders do.

    Wherever a method takes a name, it can be an hparam, bare or in full, or a metric. If both have one name,
    they are `train.NAME` and `metrics.NAME`.
    """

    def __init__(self, runs: Iterable[Run], _job: Job | None = None) -> None:
        self._runs, self._job = tuple(runs), _job
        self._asked_for: frozenset[str] = frozenset()

    @cached_property
    def _frame(self) -> Frame:
        return Frame(self._runs, job=self._job)

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs)

    @overload
    def __getitem__(self, index: int) -> Run: ...

    @overload
    def __getitem__(self, index: slice) -> "Runs": ...

    def __getitem__(self, index: int | slice) -> "Run | Runs":
        if isinstance(index, slice):
            return self._narrowed(self._frame.subset(range(len(self))[index]))
        return self._runs[index]

    def where(self, conditions: str | Mapping[str, Any] = "", /, **equal: Any) -> "Runs":
        """The matching runs: `where(lr=1e-3)`, `where({'opt.b1': 0.9})`, `where('lr < 0.1')`.

        A run must meet every condition, and a list matches any of its items. `status`, `stale`,
        `non_finite`, `job` and `id` can be tested too.
        """
        if isinstance(conditions, str):
            tests = parse_conditions(conditions, "where") if conditions else []
        elif isinstance(conditions, Mapping):
            tests = [Condition(name, ":", wanted) for name, wanted in conditions.items()]
        else:
            raise UsageError(f"where: expected text such as 'lr < 0.01' or a dict, but got {conditions!r}.")
        tests += [Condition(name, ":", wanted) for name, wanted in equal.items()]
        if not self:
            return self
        return self._narrowed(select(self._frame, tests, "where"), [test.name for test in tests])

    def best(self, metric: str, mode: str = "min", *, over: str | Sequence[str] = ()) -> Run:
        """The finished run with the lowest `metric`, or with `mode='max'` the highest.

        With `over='seed'` it is the best run of the setting whose mean is best. A non-finite run is passed over,
        unless `where(non_finite=True)` has asked for it. It warns if that, or an edit of the code, bears on the choice.
        """
        if mode not in ("min", "max"):
            raise UsageError(f"best: mode is {mode!r}. Write 'min' or 'max'.")
        qualities = self._frame.qualities
        if all(quality.unfinished for quality in qualities):
            raise UsageError(f"best: no run has finished{f' ({tally(qualities)})' if self else ''}.")
        values = self._frame.column(metric, "best", "metrics").values
        rows = [row for row, value in enumerate(values) if is_finite(value) and not qualities[row].unfinished]
        if not rows:
            raise UsageError(
                f"best: no finished run has a finite number for '{metric}' ({tally(qualities)})."
            )
        sign, problems = 1 if mode == "min" else -1, list[str]()
        trusted = [row for row in rows if "non_finite" in self._asked_for or not qualities[row].non_finite]
        if not trusted:
            raise UsageError(self._none_finite(metric, rows))
        if over:
            trusted = self._best_setting(
                metric, mode, [over] if isinstance(over, str) else over, trusted, problems
            )
        winner = min(trusted, key=lambda row: sign * values[row])
        if not over and any(sign * values[row] < sign * values[winner] for row in rows):
            problems.append(
                f"best: a run with a better '{metric}' is passed over, since it has NaN or inf elsewhere."
            )
        warn_of_mixed_code(self._frame.subset(rows), problems.append)
        if qualities[winner].stale and not problems and "stale" not in self._asked_for:
            problems.append(
                f"best: run {self[winner].id} is stale: {listing(self._frame.changes(winner))} changed since."
            )
        _warn(problems)
        return self._runs[winner]

    def _best_setting(
        self, metric: str, mode: str, over: Sequence[str], rows: list[int], problems: list[str]
    ) -> list[int]:
        """Those of `rows` that belong to the setting which `ls --over` ranks first."""
        name = self._frame.column(metric, "best", "metrics").label
        table = list_settings(self._frame, over, Query([name if mode == "min" else f"-{name}"], 1, [name]))
        problems += [f"best: {table.reordered}."] if table.reordered else []
        return next(filter(None, ([row for row in group if row in rows] for group in table.groups)))

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each run: id, status, stale, non_finite, job, hparams, metrics, seconds and error."""
        table = list_runs(self._frame, Query(complete=True), range(len(self)))
        return require("pandas", "analysis").DataFrame(flat_columns(table))

    def to_xarray(self, name: str) -> "xarray.DataArray":
        """A result or logged metric, with an axis per varying hparam and NaN for missing and failed runs."""
        require("xarray", "analysis")
        from launcher.analysis.to_xarray import labelled_array

        problems: list[str] = []
        try:
            return labelled_array(self._frame, name, problems.append)
        finally:
            _warn(problems)

    def plot(
        self,
        y: str | Sequence[str] = (),
        x: str | Sequence[str] = (),
        *,
        by: str | Sequence[str] = (),
        over: str | Sequence[str] = "seed",
        title: str | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        xlim: tuple[float | None, float | None] | None = None,
        ylim: tuple[float | None, float | None] | None = None,
        logx: bool | None = None,
        logy: bool | None = None,
    ) -> "matplotlib.figure.Figure":
        """The figure that `launcher plot` draws with these flags. Several names are a list."""
        require("matplotlib", "analysis")
        from launcher.analysis.plots.chart import chart
        from launcher.analysis.plots.draw import figure
        from launcher.analysis.plots.options import PlotOptions, axis_options

        options = PlotOptions(
            title, axis_options("x", xlabel, xlim, logx), axis_options("y", ylabel, ylim, logy)
        )
        y, x, by, over = ([each] * bool(each) if isinstance(each, str) else each for each in (y, x, by, over))
        problems: list[str] = []
        try:
            return figure(chart(self._frame, y, x, by, over, problems.append), options)
        finally:
            _warn(problems)

    def __repr__(self) -> str:
        return table_text(self._displayed())

    def _repr_html_(self) -> str:
        return table_html(self._displayed())

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, (self._runs,), {"_asked_for": self._asked_for}

    def _displayed(self) -> Listing:
        return list_runs(self._frame, Query(top=_DISPLAYED_ROWS), range(len(self)))

    def _narrowed(self, frame: Frame, names: Iterable[str] = ()) -> "Runs":
        runs = Runs(frame.runs)
        runs._frame, runs._asked_for = frame, self._asked_for.union(names)
        return runs

    def _none_finite(self, metric: str, rows: list[int]) -> str:
        leaves = self._runs[rows[0]]._record.non_finite or ["a metric"]
        return (
            f"best: each of the {counted(len(rows), 'run')} with '{metric}' is non-finite: "
            f"{listing(map(str, leaves))} held NaN or inf. Fix the job, "
            f"or rank them anyway with runs.where(non_finite=True).best({metric!r})."
        )


def _warn(problems: list[str]) -> None:
    for problem in problems:
        warnings.warn(problem, stacklevel=3)

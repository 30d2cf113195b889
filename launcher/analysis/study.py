"""`load_runs`, and the sequence of runs that it and `sweep` return."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from launcher.analysis.tables.export import flat_columns
from launcher.analysis.tables.fields import Field, Listing
from launcher.analysis.tables.listing import Query, list_runs
from launcher.analysis.tables.render import table_html, table_text
from launcher.analysis.tables.table import TableOptions, make_table, text_in
from launcher.errors import UsageError
from launcher.extras import require
from launcher.runs.run import Run
from launcher.runs.spec import Job
from launcher.storage.files.paths import Location
from launcher.study.children import with_children
from launcher.study.columns import Frame
from launcher.study.quality import tally
from launcher.study.ranking.order import LOST_RANK_LAST, Ranking, SettingRanking, SortKey
from launcher.study.ranking.pools import counted_runs
from launcher.study.scan import scan
from launcher.study.values import ABSENT, is_finite, listing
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

    Wherever a method takes a name, it can be an hparam, bare or in full, a metric, or a reduction of a curve such
    as `max(val/acc)`. If an hparam and a metric have one name, they are `train.NAME` and `metrics.NAME`.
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
        `superseded`, `non_finite`, `job` and `id` can be tested too.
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

        With `over='seed'` it is the best run of the setting whose mean is best. A superseded run is passed over, and so
        is one whose `metric` is not finite. While a stale run beats every current one there is no best, and the error
        gives the remedies.
        """
        if mode not in ("min", "max"):
            raise UsageError(f"best: mode is {mode!r}. Write 'min' or 'max'.")
        frame, everything = self._frame.in_force, tally(self._frame.qualities)
        qualities = frame.qualities
        if all(quality.unfinished for quality in qualities):
            which = "run" if frame is self._frame else "run that is not superseded"
            raise UsageError(f"best: no {which} has finished{f' ({everything})' if self else ''}.")
        key = SortKey(frame.column(metric, "best", "metrics"), descending=mode == "max")
        ranking = SettingRanking(frame, [over] if isinstance(over, str) else over) if over else Ranking(frame)
        if not (best := ranking.best_run(key)):
            raise UsageError(f"best: no finished run has a finite number for '{metric}' ({everything}).")
        if reason := ranking.why_no_winner([key]):
            raise UsageError(reason)
        (row, winner), problems = best, []
        means, sign = ranking.values(key.column), -1 if key.descending else 1
        if over and any(is_finite(mean) and sign * mean < sign * means[row] for mean in means):
            problems.append(f"best: {LOST_RANK_LAST}.")
        if qualities[winner].stale and "stale" not in self._asked_for:
            problems.append(
                f"best: run {frame.runs[winner].id} is stale: {listing(frame.changes(winner))} changed since."
            )
        _warn(problems)
        return frame.runs[winner]

    def table(
        self,
        format: str = "markdown",
        *,
        over: str | Sequence[str] = (),
        across: str | None = None,
        best: str | Sequence[str] | None = None,
        spread: str = "std",
        aggregate: str | None = None,
        columns: str | Sequence[str] = (),
        sort: str | Sequence[str] = (),
        top: int | None = None,
        rename: str | Mapping[Any, str] = "",
        order: str | Sequence[Any] | Mapping[str, Sequence[Any]] = "",
    ) -> str:
        """The text that `launcher ls` prints with these flags. Several names are a list.

        `rename` can be a dict such as `{'sgd': 'SGD'}`, and `order` a list of values or a dict of such lists.
        """
        options = TableOptions(
            format=format,
            over=_names(over),
            across=across,
            best=None if best is None else _names(best),
            spread=spread,
            aggregate=aggregate,
            columns=_names(columns),
            sort=_names(sort),
            top=top,
            rename=rename,
            order=order,
        )
        table = make_table(self._frame, options)
        _warn(list(table.no_winners))
        return text_in(format, table)

    def to_dataframe(self, *reductions: str) -> "pandas.DataFrame":
        """A row for each run: id, status, stale, superseded, non_finite, job, hparams, metrics, seconds and error.

        Each of `reductions`, such as `'max(val/acc)'`, adds a column. So that a `groupby` is right, a run that
        `ls --over seed` leaves out as unfinished, superseded, stale or repeated has its metrics in columns of their
        own, such as `uncounted.loss`.
        """
        frame = self._frame
        added = [frame.column(name, "to_dataframe", "metrics") for name in reductions if self]
        table = list_runs(frame, Query(complete=True, also=[each.label for each in added]), range(len(self)))
        used = counted_runs(frame)
        metrics = {column.label for column in (*frame.metrics, *added) if column.kind == "metrics"}
        if len(used) < len(self) and (used or self._asked_for.isdisjoint(["status", "superseded"])):

            def only(field: Field, wanted: bool) -> list[Any]:
                pairs = zip(self, field.values, strict=True)
                return [value if (run in used) == wanted else ABSENT for run, value in pairs]

            fields = [
                replace(each, values=only(each, True)) if each.name in metrics else each
                for each in table.fields
            ]
            for each in (each for each in table.fields if each.name in metrics):
                fields.append(replace(each, name=f"uncounted.{each.name}", values=only(each, False)))
            table = replace(table, fields=fields)
        return require("pandas", "analysis").DataFrame(flat_columns(table))

    def to_xarray(self, name: str) -> "xarray.DataArray":
        """A result or logged metric, with an axis per varying hparam and NaN for the runs that do not count."""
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
        panels: str | Sequence[str] = (),
        spread: str = "std",
        rename: str | Mapping[Any, str] = "",
        order: str | Sequence[Any] | Mapping[str, Sequence[Any]] = "",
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
        from launcher.analysis.plots.chart import PlotQuery, chart
        from launcher.analysis.plots.draw import figure
        from launcher.analysis.plots.options import PlotOptions, axis_options

        options = PlotOptions(
            title, axis_options("x", xlabel, xlim, logx), axis_options("y", ylabel, ylim, logy)
        )
        y, x, by, over, panels = (
            [each] * bool(each) if isinstance(each, str) else each for each in (y, x, by, over, panels)
        )
        query = PlotQuery(y, x, by, over, panels, spread, rename, order)
        problems: list[str] = []
        try:
            return figure(chart(self._frame, query, problems.append), options)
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


def _names(given: str | Sequence[str]) -> Sequence[str]:
    return [given] * bool(given) if isinstance(given, str) else given


def _warn(problems: list[str]) -> None:
    for problem in problems:
        warnings.warn(problem, stacklevel=3)

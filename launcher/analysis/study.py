"""`load_runs`, and the sequence of runs that it and `sweep` return."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from launcher.analysis.load.columns import Frame
from launcher.analysis.load.scan import scan
from launcher.analysis.load.trust import tally
from launcher.analysis.load.values import counted, is_finite, listing
from launcher.analysis.load.where import Condition, parse_conditions, select
from launcher.analysis.tables.export import flat_columns
from launcher.analysis.tables.listing import Listing, Query, list_runs
from launcher.analysis.tables.render import table_html, table_text
from launcher.errors import UsageError
from launcher.extras import require
from launcher.runs.run import Run
from launcher.storage.files.paths import Location

if TYPE_CHECKING:
    import pandas
    import xarray

_DISPLAYED_ROWS = 30


def load_runs(output_dir: Location = "runs") -> "Runs":
    """The runs in `output_dir`, sorted by the hparams that vary. A damaged one is skipped with a warning."""
    problems: list[str] = []
    frame = Frame(scan(output_dir, problems.append))
    _warn(problems)
    return Runs(frame.runs[row] for row in frame.in_order())


class Runs(Sequence[Run]):
    """A sequence of runs, which does not change if their folders do.

    Wherever a method takes a name, it can be an hparam, bare or in full, or a metric. If both have one name,
    they are `train.NAME` and `metrics.NAME`.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = tuple(runs)
        self._asked_for: frozenset[str] = frozenset()

    @cached_property
    def _frame(self) -> Frame:
        return Frame(self._runs)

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

    def best(self, metric: str, mode: str = "min") -> Run:
        """The finished run with the lowest `metric`, or with `mode='max'` the highest.

        Stale and non-finite runs are passed over, unless `where(stale=True)` or `where(non_finite=True)` has
        asked for them.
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
        marks = [mark for mark in ("stale", "non_finite") if mark not in self._asked_for]
        trusted = [row for row in rows if not any(getattr(qualities[row], mark) for mark in marks)]
        if not trusted:
            raise UsageError(self._none_trusted(metric, rows))
        return self._runs[(min if mode == "min" else max)(trusted, key=values.__getitem__)]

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

    def _none_trusted(self, metric: str, rows: list[int]) -> str:
        row = min(rows, key=self._frame.qualities.__getitem__)
        quality = self._frame.qualities[row]
        if quality.stale and "stale" not in self._asked_for:
            changed = listing(self._frame.changed_files(row))
            mark, cause = "stale", f"{changed} changed since. Sweep with rerun='stale'"
        else:
            leaves = self._runs[row]._record.get("non_finite") or ["a metric"]
            mark, cause = "non_finite", f"{listing(map(str, leaves))} held NaN or inf. Fix the job"
        return (
            f"best: each of the {counted(len(rows), 'run')} with '{metric}' is stale or non-finite: {cause}, "
            f"or rank them anyway with runs.where({mark}=True).best({metric!r})."
        )


def _warn(problems: list[str]) -> None:
    for problem in problems:
        warnings.warn(problem, stacklevel=3)

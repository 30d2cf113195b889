"""Makes the table that the flags of `launcher ls`, or the keywords of `Runs.table`, ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.analysis.tables.across import laid_across, shorter_side
from launcher.analysis.tables.best import with_best
from launcher.analysis.tables.export import csv_text, json_text
from launcher.analysis.tables.fields import Field, Listing
from launcher.analysis.tables.listing import Query, list_runs, list_settings
from launcher.analysis.tables.render import field_texts, table_text
from launcher.errors import UsageError
from launcher.study.columns import Frame
from launcher.study.presentation import Order, Presentation, Rename, presentation
from launcher.study.ranking.aggregates import AGGREGATES
from launcher.study.ranking.order import sort_keys
from launcher.study.ranking.spreads import spread_name
from launcher.study.values import factorize, is_finite

DOCUMENTS = ("markdown", "latex")
EXPORTS = ("csv", "json")
FORMATS = ("table", *EXPORTS, *DOCUMENTS)


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The flags of `launcher ls`."""

    format: str = "table"
    over: Sequence[str] = ()
    sort: Sequence[str] = ()
    top: int | None = None
    columns: Sequence[str] = ()
    best: Sequence[str] | None = None
    across: str | None = None
    spread: str = "std"
    aggregate: str | None = None
    rename: Rename = ""
    order: Order = ""

    def __post_init__(self) -> None:
        spread_name(self.spread)
        for name, known in (("format", FORMATS), ("aggregate", (None, *AGGREGATES))):
            if (given := getattr(self, name)) not in known:
                raise UsageError(f"--{name}: {given!r} is not one of {', '.join(filter(None, known))}.")
        if self.top is not None and self.top < 1:
            raise UsageError(f"--top: {self.top} is less than 1.")
        if self.aggregate and not self.across:
            raise UsageError("--aggregate sums up the columns of --across. Add that, as in --across task.")
        if self.spread != "std" and not self.over:
            raise UsageError("--spread is of the runs that --over averages. Add that, as in --over seed.")


def make_table(frame: Frame, options: TableOptions) -> Listing:
    is_document = options.format in DOCUMENTS
    if not frame.in_force.runs and (options.over or options.across or not frame.runs):
        if is_document:
            raise UsageError(
                f"there are no runs to make a table of{', except superseded ones' * bool(frame.runs)}."
            )
        options = replace(options, across="", aggregate=None, best=(), rename="", order="")
    sorted_by = _sorted_metrics(frame, options) if is_document or options.across else []
    best = options.best if options.best is not None else sorted_by * is_document
    keys = sort_keys(frame, best, "--best")
    named = [name.removeprefix("-") for name, key in zip(best, keys, strict=True) if key.column.is_result]
    query = Query(
        options.sort,
        options.top,
        options.columns,
        complete=options.format in EXPORTS,
        also=named,
        compile_time=not is_document and not options.across,
        spread=options.spread,
        presentation=presentation(frame, options.rename, options.order, also=["time", "step"]),
    )

    def listed(runs: Frame, query: Query) -> Listing:
        return list_settings(runs, options.over, query) if options.over else list_runs(runs, query)

    if not (across := options.across):
        table = listed(frame, query)
        across = (
            shorter_side(table) if across is None and is_document and len(table.rows) == table.total else ""
        )
    if across:
        runs = frame if options.over else frame.in_force
        query = replace(
            query, across=runs.in_force.setting(across, "--across").label, only=bool(named or sorted_by)
        )
        table = laid_across(
            listed(runs, replace(query, top=None)),
            query,
            best,
            options.aggregate,
            is_asked=bool(options.across),
        )
    else:
        table = with_best(table, best)
        if is_document and not options.columns:
            table = replace(table, fields=[field for field in table.fields if not field.follows])
    table = _ordered(table, query) if options.order else table
    return replace(table, fields=[_renamed(field, query.presentation) for field in table.fields])


def text_in(format: str, table: Listing) -> str:
    if format not in DOCUMENTS:
        return (
            table_text(table)
            if format == "table"
            else csv_text(table)
            if format == "csv"
            else json_text(table)
        )
    from launcher.analysis.tables.document import document_table
    from launcher.analysis.tables.latex import latex_text
    from launcher.analysis.tables.markdown import markdown_text

    return (latex_text if format == "latex" else markdown_text)(document_table(table))


def _sorted_metrics(frame: Frame, options: TableOptions) -> list[str]:
    """The names in --sort that are numeric results of the table."""
    shown = Query(columns=options.columns).named(frame)
    return [
        name
        for name, key in zip(options.sort, sort_keys(frame, options.sort), strict=True)
        if (key.column in shown if shown else key.column.kind == "metrics")
        and key.column.is_result
        and any(map(is_finite, key.column.values))
    ]


def _ordered(table: Listing, query: Query) -> Listing:
    """The values that --order leaves out stay in the order of --sort, or else in their own."""
    keys: list[Sequence[float]] = []
    for field in (each for each in table.fields if each.style == "setting" and not each.follows):
        keys.append([query.presentation.place(field.name, text) for text in field_texts(field)])
        keys += [] if query.sort else [factorize(field.values)[1]]
    return table.at(sorted(range(len(table.rows)), key=lambda row: [key[row] for key in keys]))


def _renamed(field: Field, shown: Presentation) -> Field:
    if shown == Presentation():
        return field
    if field.style == "setting":
        pairs = zip(field.values, field_texts(field), strict=True)
        key = field.above or field.name
        values = [value if (label := shown.value(key, text)) == text else label for value, text in pairs]
        field = replace(field, values=values)
    return (
        replace(field, above=shown.name(field.above))
        if field.above
        else replace(field, name=shown.name(field.name))
    )

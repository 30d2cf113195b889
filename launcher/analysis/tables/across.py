"""Gives each value of one hparam a column, as in a table of methods by tasks, and adds the aggregate over them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.analysis.tables.best import contest, directions, marked
from launcher.analysis.tables.fields import Field, Listing
from launcher.analysis.tables.listing import Query
from launcher.errors import UsageError
from launcher.study.ranking.aggregates import AGGREGATES, Estimate, aggregate
from launcher.study.ranking.order import SortKey, sort_keys
from launcher.study.ranking.spreads import Spread, averaged
from launcher.study.ranking.winner import Contender, why_no_winner
from launcher.study.values import ABSENT, distinct_texts, factorize, is_finite, listing

_MEANINGS = {
    "mean": "the mean of the means for each {}",
    "median": "the median of the means for each {}",
    "iqm": "the interquartile mean of the runs of every {}",
}


def shorter_side(table: Listing) -> str:
    """The key to lay across, if the table is one metric over a full grid of two keys."""
    keys = [field for field in table.fields if field.style == "setting" and not field.follows]
    if len(keys) != 2 or sum(field.is_result for field in table.fields) != 1:
        return ""
    (one, rows), (other, columns) = (factorize(key.values) for key in keys)
    is_grid = len(rows) == len(set(zip(rows, columns, strict=True))) == len(one) * len(other)
    return keys[len(other) <= len(one)].name if is_grid and min(len(one), len(other)) > 1 else ""


@dataclass(frozen=True)
class _Grid:
    table: Listing
    top: Field
    texts: list[str]
    """The values of `top`, in the order of their columns."""
    lines: list[list[int | None]]
    """For each new row, the row of `table` that fills each column."""

    def ranked(self, cells: Sequence[int | None]) -> list[int | None]:
        return [None if cell is None else self.table.rows[cell] for cell in cells]


def laid_across(table: Listing, query: Query, best: Sequence[str], kind: str | None) -> Listing:
    """`table` must have all its rows. `kind` is that of the aggregate, if one is wanted."""
    keys = [field for field in table.fields if field.style == "setting" and not field.follows]
    if not (top := next((key for key in keys if key.name == query.across), None)):
        raise UsageError(
            f"--across: name one of the table's hparams: {listing(k.name for k in keys) or 'none'}."
        )
    contents = [field for field in table.fields if field.is_result or (field.follows and query.columns)]
    if not contents:
        raise UsageError("--across: the table has no metric to fill its cells. Name one with --columns.")
    if kind and not any(field.is_result for field in contents):
        raise UsageError("--aggregate: the table has no metric. Name one with --columns.")
    left, captions = [key for key in keys if key is not top], list(table.captions)
    if not query.columns:
        _check_tuned(table, keys)
        if of_columns := _set_by(top, left):
            left = [key for key in left if key not in of_columns]
            names = listing(query.presentation.name(key.name) for key in of_columns)
            captions.append(f"The columns also differ in {names}.")
    grid, aims = _grid(table, top, left, query), directions(table, best)
    firsts = [next(cell for cell in line if cell is not None) for line in grid.lines]
    fields, reasons, order = [key.at(firsts) for key in left], list[str](), list(range(len(firsts)))
    first_key = next(iter(sort_keys(table.ranking.frame, query.sort)), None)
    for content in contents:
        aim, own_reasons = aims.get(content.name), []
        for place in range(len(grid.texts)):
            field, cells = _column(grid, content, place, query), [line[place] for line in grid.lines]
            if aim:
                rows = grid.ranked(cells)
                field, reason = contest(
                    field, aim, table.ranking, rows, {row for row in rows if row is not None}
                )
                own_reasons.append(reason)
            fields.append(field)
        if kind and content.is_result:
            field, sound = _aggregates(grid, content, kind, query)
            if aim:
                field, reason = _best_aggregate(grid, field, sound, aim, is_open=not any(own_reasons))
                own_reasons.append(reason)
            if first_key and first_key.column.label == content.name:
                order = _by_aggregate(field, sound, first_key)
            fields.append(field)
        reasons += own_reasons
    if kind:
        has_interval = any(
            each.low is not ABSENT for f in fields if f.style == "estimate" for each in f.values
        )
        meaning = _MEANINGS[kind].format(query.presentation.name(top.name))
        captions.append(
            f"{AGGREGATES[kind]}: {meaning}{', with a 95% stratified bootstrap interval' * has_interval}."
        )
    return replace(
        table,
        fields=fields,
        total=len(firsts),
        rows=[table.rows[first] for first in firsts],
        flaws=[""] * len(firsts),
        captions=captions,
        no_winners=list(dict.fromkeys(filter(None, reasons if aims else table.no_winners))),
    ).at(order[: query.top])


def _check_tuned(table: Listing, keys: Sequence[Field]) -> None:
    """A tuned hparam is among the keys only if some group has several values of it, which must not share a cell."""
    tuned = [key for key in keys if key.column in table.ranking.frame.tuned]
    group = [key for key in keys if key not in tuned]
    seen: dict[str, int] = {}
    for row in range(len(table.rows) if tuned else 0):
        name = ", ".join(f"{key.name} = {key.values[row]}" for key in group)
        if (other := seen.setdefault(name, row)) != row:
            differing = listing(key.name for key in tuned if key.values[row] != key.values[other])
            raise UsageError(
                f"--across: the runs{name and f' with {name}'} differ in the tuned {differing}, so they cannot share "
                "a cell. List them without --across, and choose some with --where."
            )


def _set_by(top: Field, left: Sequence[Field]) -> list[Field]:
    """The keys that have one value in each column, such as a task's number of epochs, if others name the rows."""
    places = factorize(top.values)[1]
    codes = [(key, each) for key in left if len(set(each := factorize(key.values)[1])) > 1]
    found = [key for key, each in codes if len(set(zip(places, each, strict=True))) == len(set(places))]
    return found if len(found) < len(codes) else []


def _grid(table: Listing, top: Field, left: Sequence[Field], query: Query) -> _Grid:
    distinct, places = factorize(top.values)
    texts, codes = distinct_texts(distinct), [factorize(key.values)[1] for key in left]
    order = sorted(range(len(texts)), key=lambda place: query.presentation.place(top.name, texts[place]))
    lines: dict[tuple[int, ...], dict[int, int]] = {}
    for row, place in enumerate(places):
        if lines.setdefault(tuple(each[row] for each in codes), {}).setdefault(place, row) != row:
            raise UsageError(
                "--across: several rows would share a cell. Average them with --over, "
                "or add what tells them apart to --columns."
            )
    names = list(lines) if query.sort else sorted(lines)
    return _Grid(
        table, top, [texts[each] for each in order], [list(map(lines[name].get, order)) for name in names]
    )


def _column(grid: _Grid, content: Field, place: int, query: Query) -> Field:
    table, key, text, shown = grid.table, grid.top.name, grid.texts[place], query.presentation
    label = shown.value(key, text)
    speaks_for_itself = label != text or all(isinstance(value, str) for value in grid.top.values)
    if query.complete or not speaks_for_itself:
        label = f"{shown.name(key)}{'=' if query.complete else ' = '}{label}"
    # A cell has no status beside it, so an unfinished run's last value would pass for a result.
    empty = Spread(ABSENT, ABSENT, 0) if content.style == "spread" else ABSENT
    values = [
        value if content.follows or table.ranking.runs_of(row) else empty
        for row, value in zip(table.rows, content.values, strict=True)
    ]
    field = replace(
        content, name=label, above=content.name, values=values, flaws=table.flaws if content.is_result else ()
    )
    return field.at([line[place] for line in grid.lines], empty)


def _aggregates(grid: _Grid, content: Field, kind: str, query: Query) -> tuple[Field, set[int]]:
    """Also returns the rows that lack nothing. A row without some task has no aggregate to compare with the others."""
    assert content.column
    ranking, values, shown = grid.table.ranking, content.column.values, query.presentation
    whole, estimates, flaws, sound = ranking.sound(content.column), [], [], set()
    for index, line in enumerate(grid.lines):
        rows = grid.ranked(line)
        tasks = [
            [] if row is None else averaged([values[run] for run in ranking.runs_of(row)]) for row in rows
        ]
        ages = {ranking.qualities[row].age for row in rows if row is not None}
        lacking = [
            text for text, each in zip(grid.texts, tasks, strict=True) if not (each and is_finite(each[0]))
        ]
        if lacking:
            flaw = f"no result for {listing((shown.value(grid.top.name, text) for text in lacking), 3)}"
        elif len(ages) > 1:
            flaw = "the results are of several versions"
        elif not whole.issuperset(rows):
            flaw = "from fewer runs" + ", stale" * any(ages)
        else:
            flaw = "stale" * any(ages)
            sound.add(index)
        estimates.append(Estimate() if lacking or len(ages) > 1 else aggregate(kind, tasks))
        flaws.append(flaw)
    name = kind if query.complete else AGGREGATES[kind]
    return Field(name, estimates, "estimate", True, True, above=content.name, flaws=flaws), sound


def _best_aggregate(
    grid: _Grid, field: Field, sound: set[int], aim: SortKey, *, is_open: bool
) -> tuple[Field, str]:
    """`is_open` is false if a stale result leaves some column without a winner."""
    qualities, values = grid.table.ranking.qualities, field.centres
    ages = {index: max(qualities[row or 0].age for row in grid.ranked(grid.lines[index])) for index in sound}
    sign = -1 if aim.descending else 1
    contenders = [Contender(sign * values[index], str(age or "")) for index, age in ages.items()]
    reason = why_no_winner(aim.column.label, contenders) if is_open else ""
    newest = {index: values[index] for index, age in ages.items() if age == min(ages.values())}
    return marked(field, aim, newest if is_open and not reason else {}, range(len(values))), reason


def _by_aggregate(field: Field, sound: set[int], key: SortKey) -> list[int]:
    sign = -1 if key.descending else 1
    places = [
        (value is ABSENT, index not in sound, 0 if value is ABSENT else sign * value)
        for index, value in enumerate(field.centres)
    ]
    return sorted(range(len(places)), key=places.__getitem__)

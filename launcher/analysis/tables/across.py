"""Gives each value of one hparam a column, as in a table of methods by tasks, and adds the aggregate over them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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
_LEFT_OUT = "A row that lacks a column or some of its runs does not compete for the best."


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

    @cached_property
    def firsts(self) -> list[int]:
        return [next(cell for cell in line if cell is not None) for line in self.lines]

    def ranked(self, cells: Sequence[int | None]) -> list[int | None]:
        return [None if cell is None else self.table.rows[cell] for cell in cells]


def laid_across(
    table: Listing, query: Query, best: Sequence[str], kind: str | None, *, is_asked: bool
) -> Listing:
    """`table` must have all its rows. `kind` is that of the aggregate, if one is wanted.

    If the user has asked for the columns, they are tasks, and a row competes only if it has them all.
    """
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
    named = [column.label for column in query.named(table.ranking.frame)]
    if of_columns := [key for key in _set_by(top, left) if key.name not in named]:
        left = [key for key in left if key not in of_columns]
        names = listing(query.presentation.name(key.name) for key in of_columns)
        captions.append(f"The columns also differ in {names}.")
    _check_tuned(table, [*left, top], [*named, top.name])
    grid, aims = _grid(table, top, left, query), directions(table, best)
    firsts = grid.firsts
    fields, reasons, order = [key.at(firsts) for key in left], list[str](), list(range(len(firsts)))
    first_key = next(iter(sort_keys(table.ranking.frame, query.sort)), None)
    for content in contents:
        own = [_column(grid, content, place, query) for place in range(len(grid.texts))]
        sound = set[int]()
        if kind and content.is_result:
            summed, sound = _aggregates(grid, content, kind, query)
            own.append(summed)
            if first_key and first_key.column.label == content.name:
                order = _by_aggregate(summed, sound, first_key)
        if aim := aims.get(content.name):
            own, refusals, has_left_out = _with_best(grid, own, sound, aim, is_asked)
            captions += [_LEFT_OUT] * (has_left_out and _LEFT_OUT not in captions)
            reasons += refusals
        fields += own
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


def _check_tuned(table: Listing, keys: Sequence[Field], named: Sequence[str]) -> None:
    """A tuned hparam is among the keys only if some group has several values of it, which must not share a cell."""
    tuned = [key for key in keys if key.column in table.ranking.frame.tuned and key.name not in named]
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
            flaw = "some runs are lacking" + ", stale" * any(ages)
        else:
            flaw = "stale" * any(ages)
            sound.add(index)
        estimates.append(Estimate() if lacking or len(ages) > 1 else aggregate(kind, tasks))
        flaws.append(flaw)
    name = kind if query.complete else AGGREGATES[kind]
    return Field(name, estimates, "estimate", True, True, above=content.name, flaws=flaws), sound


def _with_best(
    grid: _Grid, own: Sequence[Field], sound: set[int], aim: SortKey, by_row: bool
) -> tuple[list[Field], list[str], bool]:
    """`own` are the columns of one metric. None has a best if a stale result leaves one of them without a winner.

    Also returns why, and whether a row was kept from competing.
    """
    ranking, fields, reasons = grid.table.ranking, [], []
    columns, whole = (
        [grid.ranked(cells) for cells in zip(*grid.lines, strict=True)],
        ranking.sound(aim.column),
    )
    # A task on which no row has a sound result keeps none from competing on the others.
    lacking = {
        line
        for rows in columns
        if by_row and whole & set(rows)
        for line, row in enumerate(rows)
        if row not in whole
    }
    for field, rows in zip(own, columns, strict=False):
        among = {row for line, row in enumerate(rows) if row is not None and line not in lacking}
        field, reason = contest(field, aim, ranking, rows, among)
        fields.append(field)
        reasons.append(reason)
    for field in own[len(grid.texts) :]:
        values, sign = field.centres, -1 if aim.descending else 1
        ages = {line: ranking.qualities[grid.table.rows[grid.firsts[line]]].age for line in sound}
        newest = {line: values[line] for line, age in ages.items() if age == min(ages.values())}
        fields.append(marked(field, aim, newest, range(len(values))))
        contenders = [Contender(sign * values[line], str(age or "")) for line, age in ages.items()]
        reasons.append(why_no_winner(aim.column.label, contenders))
    if refusals := list(filter(None, reasons)):
        return [marked(field, aim, {}, ()) for field in own], refusals[:1], False
    return fields, [], bool(lacking)


def _by_aggregate(field: Field, sound: set[int], key: SortKey) -> list[int]:
    sign = -1 if key.descending else 1
    places = [
        (value is ABSENT, index not in sound, 0 if value is ABSENT else sign * value)
        for index, value in enumerate(field.centres)
    ]
    return sorted(range(len(places)), key=places.__getitem__)

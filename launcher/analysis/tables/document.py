"""Lays a listing out for a document: rounded numbers, the best ones marked, and one key across the top."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.analysis.tables.digits import Rounded, rounded
from launcher.analysis.tables.listing import Field, Listing
from launcher.analysis.tables.render import field_texts
from launcher.errors import UsageError
from launcher.study.ranking.spreads import Spread
from launcher.study.values import ABSENT, as_text, factorize, is_finite, is_number, listing, printable


@dataclass(frozen=True)
class Cell:
    content: str | Rounded = "-"
    bold: bool = False
    mark: str = ""
    """The name of a footnote."""
    identical: bool = False
    """Whether all of the averaged runs gave this value. It then has no deviation."""


@dataclass(frozen=True)
class DocumentColumn:
    heading: str
    cells: list[Cell]
    numeric: bool
    above: str = ""
    """A heading that it shares with its neighbours."""


@dataclass(frozen=True)
class DocumentTable:
    columns: list[DocumentColumn]
    notes: list[tuple[str, str]]
    """Each note's mark, which may be empty, and its text."""


def document_table(table: Listing, across: str | None) -> DocumentTable:
    """`across` names the field whose values become columns. None chooses one if the rows are a grid of two."""
    keys = [field for field in table.fields if field.style == "setting"]
    results = [field for field in table.fields if field.is_result]
    notes = [table.caption] if table.caption else []
    if len(table.flaws) < table.total:
        notes.append(f"The first {len(table.flaws):,} of {table.total:,}.")
    notes += [reason.splitlines()[0] for reason in table.no_winners]
    if across is None:
        across = _shorter_side(keys) if len(results) == 1 else ""
    if across:
        return _pivoted(table, keys, results, across, notes)
    fields = [field for field in table.fields if any(table.flaws) or not field.tells_flaws]
    return DocumentTable(list(map(_column, fields)), [("", note) for note in notes])


def _shorter_side(keys: Sequence[Field]) -> str:
    if len(keys) != 2:
        return ""
    (one, rows), (other, columns) = (factorize(key.values) for key in keys)
    is_grid = len(rows) == len(set(zip(rows, columns, strict=True))) == len(one) * len(other)
    return keys[len(other) <= len(one)].name if is_grid and min(len(one), len(other)) > 1 else ""


def _pivoted(
    table: Listing, keys: list[Field], results: list[Field], across: str, notes: list[str]
) -> DocumentTable:
    top = next((key for key in keys if key.name == across), None)
    if top is None:
        raise UsageError(
            f"--across: name one of the table's hparams: {listing(k.name for k in keys) or 'none'}."
        )
    if not results:
        raise UsageError("--across: the table has no metric to fill its cells. Name one with --columns.")
    left = [key for key in keys if key is not top]
    codes, places = [factorize(key.values)[1] for key in left], factorize(top.values)[1]
    lines: dict[tuple[int, ...], dict[int, int]] = {}
    for row, place in enumerate(places):
        if lines.setdefault(tuple(each[row] for each in codes), {}).setdefault(place, row) != row:
            raise UsageError(
                "--across: several rows would share a cell. Average them with --over, "
                "or add what tells them apart to --columns."
            )
    firsts = [min(line.values()) for line in lines.values()]
    columns = [replace(column, cells=[column.cells[row] for row in firsts]) for column in map(_column, left)]
    marks = {flaw: _mark(place) for place, flaw in enumerate(dict.fromkeys(filter(None, table.flaws)))}
    headings = dict(sorted(zip(places, field_texts(top), strict=True)))
    for field in results:
        # A cell has no status beside it, so an unfinished run's last value would pass for a result.
        values = [ABSENT if row in table.unfinished else value for row, value in enumerate(field.values)]
        cells = _column(replace(field, values=values)).cells
        cells = [
            replace(cell, mark=marks.get(flaw, "")) for cell, flaw in zip(cells, table.flaws, strict=True)
        ]
        for place, text in headings.items():
            own = [cells[line[place]] if place in line else Cell() for line in lines.values()]
            columns.append(
                DocumentColumn(f"{printable(top.name)} = {text}", own, True, printable(field.name))
            )
    return DocumentTable(
        columns, [*(("", note) for note in notes), *((m, printable(f)) for f, m in marks.items())]
    )


def _mark(place: int) -> str:
    return chr(ord("a") + place % 26) * (place // 26 + 1)


def _column(field: Field) -> DocumentColumn:
    if field.is_result:
        return DocumentColumn(printable(field.name), _result_cells(field), True)
    numeric = all(is_number(value) or value is ABSENT for value in field.values)
    return DocumentColumn(printable(field.name), list(map(Cell, field_texts(field))), numeric)


def _result_cells(field: Field) -> list[Cell]:
    """Those that round as the best does are bold too, since a reader cannot tell them from it."""
    spreads = [value if isinstance(value, Spread) else Spread(value, ABSENT, 1) for value in field.values]
    finite = {row: each for row, each in enumerate(spreads) if is_finite(each.mean)}
    plain = [each._replace(std=ABSENT) if each.is_identical else each for each in finite.values()]
    numbers = dict(zip(finite, rounded(plain), strict=True))
    shown = {row: (numbers[row].mean, numbers[row].power) for row in field.contenders}
    best = {shown[row] for row in shown if spreads[row].mean == field.best}
    return [
        Cell(numbers.get(row) or as_text(each.mean), shown.get(row) in best, identical=each.is_identical)
        for row, each in enumerate(spreads)
    ]

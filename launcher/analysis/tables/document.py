"""Lays a listing out for a document: rounded numbers, the best ones in bold, and footnotes."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.analysis.tables.digits import Rounded, rounded, with_interval
from launcher.analysis.tables.fields import Field, Listing
from launcher.analysis.tables.render import field_texts
from launcher.study.ranking.spreads import Spread
from launcher.study.values import ABSENT, as_text, is_finite, is_number, printable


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


def document_table(table: Listing) -> DocumentTable:
    notes = list(table.captions)
    if any(field.above and field.winners for field in table.fields):
        fewer = any(
            flaw and row not in each.contenders
            for each in table.fields
            if each.winners
            for row, flaw in enumerate(each.flaws)
        )
        notes.append(f"The best {'complete result ' * fewer}of each column is bold.")
    if len(table.rows) < table.total:
        notes.append(f"The first {len(table.rows):,} of {table.total:,}.")
    notes += dict.fromkeys(reason.splitlines()[0] for reason in table.no_winners)
    fields = [field for field in table.fields if any(table.flaws) or not field.tells_flaws]
    footnotes = [(letter, printable(flaw)) for flaw, letter in table.footnotes.items()]
    return DocumentTable(
        [_column(field, table) for field in fields], [*(("", note) for note in notes), *footnotes]
    )


def _column(field: Field, table: Listing) -> DocumentColumn:
    cells = _result_cells(field, table) if field.is_result else list(map(Cell, field_texts(field)))
    numeric = field.is_result or all(is_number(value) or value is ABSENT for value in field.values)
    return DocumentColumn(printable(field.name), cells, numeric, printable(field.above))


def _printed(field: Field, kind: str) -> list[Spread]:
    """Each cell's value, with the distance to the ends of its interval for a deviation."""
    if field.style == "spread":
        return [
            each._replace(std=ABSENT if each.is_identical else each.half_width(kind)) for each in field.values
        ]
    if field.style == "estimate":
        return [
            Spread(value, low if low is ABSENT else (high - low) / 2, 1) for value, low, high in field.values
        ]
    return [Spread(value, ABSENT, 1) for value in field.values]


def _finite(spreads: Sequence[Spread]) -> dict[int, Spread]:
    return {row: each for row, each in enumerate(spreads) if is_finite(each.mean)}


def _result_cells(field: Field, table: Listing) -> list[Cell]:
    """Those that round as the best does are bold too, since a reader cannot tell them from it."""
    others = (
        each
        for each in table.fields
        if field.above and each.above == field.above and each.style != "estimate"
    )
    beside = [list(_finite(_printed(each, table.spread)).values()) for each in others]
    finite, letters = _finite(_printed(field, table.spread)), table.footnotes
    numbers = dict(zip(finite, rounded(list(finite.values()), beside), strict=True))
    for row in numbers if field.style == "estimate" else ():
        if field.values[row].low is not ABSENT:
            numbers[row] = with_interval(numbers[row], field.values[row][1:])
    shown = {row: (numbers[row].mean, numbers[row].power) for row in field.contenders}
    best = {shown[row] for row in field.winners}
    return [
        Cell(
            numbers.get(row) or as_text(centre),
            shown.get(row) in best,
            letters.get(field.flaws[row], "") if field.flaws else "",
            field.style == "spread" and field.values[row].is_identical,
        )
        for row, centre in enumerate(field.centres)
    ]

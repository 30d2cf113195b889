"""Reads CSV and TSV: a row of keys, and then a row of values for each point."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NoReturn

from launcher.config.text.parse import parse_entries
from launcher.config.text.scalars import SPACES, mistake_in, read_number, read_scalar
from launcher.config.text.yaml_loader import TextSource
from launcher.config.values import Typed
from launcher.errors import UsageError

Row = tuple[int, list[str]]
"""A row's line number and its cells."""

_BLANKS = SPACES + "\n"
_SEPARATORS = ",;|\t"
_NO_SEPARATOR = "\x1f"
# Empty rows, comments and Excel's `sep=` line.
_PREAMBLE = re.compile(
    rf"""(?:(?:"?sep=(?P<separator>[^\w\n"])"?)?(?:[{_SEPARATORS}{SPACES}]|"")*+(?:#.*+)?\n)*+""",
    re.IGNORECASE,
)
_KEY = re.compile(r"%?[^\W\d][^\s:=,;|]*")

_DECIMAL = re.compile(r"[-+]?[0-9]*([.,])[0-9]+(?:[eE][-+]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_PAIR = re.compile(r"[-+]?[1-9][0-9]*,[0-9]+")
_BARE_COMMA = re.compile(r"[0-9],[0-9]")
_MARKS = {".": "point", ",": "comma"}

_SPREADSHEET_FORMS = {
    rf"[-+]?[1-9][0-9]{{0,2}}(?:[.,'\u2019{SPACES}][0-9]{{3}})+(?:[.,][0-9]+)?": (
        "has thousands separators. Save the number without them"
    ),
    r"[-+]?[0-9.,]+\s?%": "is a percentage. Save it as a plain number",
    r"[-+]?[\uff10-\uff19][\uff0e\uff10-\uff19.]*": "has full-width digits. Type 0 to 9",
    r"#.*|Err:[0-9]+": "is a spreadsheet's error or a comment. Correct or remove it",
    r"=.+": "is a formula. Save its result",
    r"-|NA|N/A|n/a|<NA>": "marks a missing value. Leave the cell empty, or write None",
}
_SPREADSHEET_FORM = re.compile("|".join(f"({form})" for form in _SPREADSHEET_FORMS))
_OR_QUOTE = "If it is text, put quotes around it inside the cell."


class Table:
    """The points of a CSV or TSV text. They are counted at once, and their values are read on iteration."""

    def __init__(self, text: str, name: str, reserved: Collection[str] = ()) -> None:
        """`reserved` has the lowercase keys that name no parameter, and so are matched here."""
        self._name, self._reserved = name, reserved
        preamble = _PREAMBLE.match(text)
        assert preamble is not None
        self._first_line, self._text = preamble[0].count("\n") + 1, text[preamble.end() :]
        header = self._text.partition("\n")[0]  # No key holds a separator, so this row shows which is in use.
        self._separator = preamble["separator"] or next(
            (char for char in _SEPARATORS if char in header), _NO_SEPARATOR
        )

    def __len__(self) -> int:
        return max(0, sum(1 for _ in self._rows()) - 1)

    def __iter__(self) -> Iterator[dict[str, Typed]]:
        rows = self._rows()
        line, keys = next(rows, (1, []))
        headings = [key.lower() if key.lower() in self._reserved else key for key in keys]
        self._check_keys(line, headings)
        mark = self._decimal_mark()
        for line, cells in rows:
            if cells == keys:
                self._fail(line, "the row of keys is repeated here. Remove it.")
            point, where = {}, f"\n  in {self._name}, line {line}"
            for column, cell in enumerate(cells):
                if not cell:
                    continue
                if column >= len(keys) or not keys[column]:
                    self._fail(
                        line,
                        f"{cell!r:.80} is in column {column + 1}, which has no key in the first row. Name or "
                        "remove the column, or put double quotes around a cell that holds the separator.",
                    )
                point[headings[column]] = self._value(keys[column], cell, mark, line, where)
            yield point

    def _fail(self, line: int, problem: str) -> NoReturn:
        raise UsageError(f"{self._name}, line {line}: {problem}") from None

    def _rows(self) -> Iterator[Row]:
        """The rows that are not empty."""
        reader = csv.reader(
            io.StringIO(self._text),
            delimiter=self._separator,
            skipinitialspace=self._separator != " ",
            strict=True,
        )
        line = self._first_line
        try:
            for row in reader:
                if any(cells := [cell.strip(_BLANKS) for cell in row]):
                    yield line, cells
                line = self._first_line + reader.line_num
        except csv.Error as error:
            self._fail(
                line,
                f'this row cannot be read ({error}). A cell that starts with " must end with one, and has "" '
                "for each one inside.",
            )

    def _check_keys(self, line: int, keys: list[str]) -> None:
        seen = set()
        for key in filter(None, keys):
            if not _KEY.fullmatch(key):
                self._fail(
                    line,
                    "expected a YAML list, with each point like '- lr: 0.1', JSON Lines, with each line like "
                    f"""{{"lr": 0.1}}, or a table whose first row has keys, like 'lr,steps'. {key!r:.80} is no key.""",
                )
            if key in seen:
                self._fail(line, f"{key} heads two columns. Keep one.")
            seen.add(key)

    def _decimal_mark(self) -> str | None:
        """The point or comma, if the table shows which its numbers use. `1,000` and `1.000` do not show it."""
        shown: dict[str, tuple[int, str]] = {}
        for line, cells in self._rows():
            for cell in cells:
                number = _DECIMAL.fullmatch(cell)
                if not number or number[1] in shown or _MAYBE_THOUSANDS.fullmatch(cell):
                    continue
                # `64,64` may be a list that lacks its brackets. Semicolons are a sign of decimal commas.
                if self._separator == ";" or not _PAIR.fullmatch(cell):
                    for mark, (other_line, other) in shown.items():
                        self._fail(
                            line,
                            f"{cell} has a decimal {_MARKS[number[1]]}, but {other} in line {other_line} has a "
                            f"decimal {_MARKS[mark]}. Use one of them. A list needs brackets. {_OR_QUOTE}",
                        )
                    shown[number[1]] = line, cell
        return next(iter(shown), "." if self._separator in (",", _NO_SEPARATOR) else None)

    def _value(self, key: str, cell: str, mark: str | None, line: int, where: str) -> Typed:
        if decimal := _DECIMAL.fullmatch(cell):
            if decimal[1] != mark and _MAYBE_THOUSANDS.fullmatch(cell):
                self._fail(
                    line,
                    f"{key}: the {_MARKS[decimal[1]]} in {cell} may mark thousands or decimals. "
                    f"Write {cell.replace(decimal[1], '')} or {cell.replace(',', '.')}0.",
                )
            if decimal[1] == mark and (number := read_number(cell.replace(",", "."))) is not None:
                return Typed(number, cell, where, in_table=True)
        if form := _SPREADSHEET_FORM.fullmatch(cell):
            problem = list(_SPREADSHEET_FORMS.values())[(form.lastindex or 1) - 1]
            self._fail(line, f"{key}: {cell:.80} {problem}. {_OR_QUOTE}")
        if mark == "," and cell[0] in "[(" and _BARE_COMMA.search(cell):
            self._fail(line, f"{key}: a comma in {cell:.80} may mark decimals. Write a list like [0.5, 1].")
        if cell[0] == "(" and isinstance(read_scalar(cell), int | float):  # (0.5) need not mean 0.5 here.
            return Typed(cell, cell, where, in_table=True)
        if cell[0] in "[({'\"":
            source = TextSource(self._name, is_file=True, first_line=line)
            value, *others = parse_entries(f"{key}: {cell}", source).values()
            if others:
                self._fail(line, f"{key}: {cell!r:.80} holds several values. {_OR_QUOTE}")
            return replace(value, where=where, in_table=True)
        if (scalar := read_scalar(cell)) is cell and (mistake := mistake_in(cell)):
            self._fail(line, f"{key}: {mistake}")
        return Typed(scalar, cell, where, in_table=True)

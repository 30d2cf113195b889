"""Writes a table in GitHub's Markdown, padded so that it reads well as plain text too."""

import re

from launcher.analysis.tables.document import Cell, DocumentColumn, DocumentTable

_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
"""An underscore inside a word means nothing in Markdown."""


def markdown_text(table: DocumentTable) -> str:
    shared = {column.above for column in table.columns} - {""}
    texts = [_column(column, len(shared) > 1) for column in table.columns]
    lines = [f"| {' | '.join(row)} |" for row in zip(*texts, strict=True)]
    notes = [f"Each cell is {_escaped(name)}." for name in shared if len(shared) == 1]
    notes += [
        f"<sup>{mark}</sup> {_escaped(text)}." if mark else _escaped(text) for mark, text in table.notes
    ]
    return "\n".join([*lines, "", " ".join(notes)] if notes else lines)


def _column(column: DocumentColumn, with_above: bool) -> list[str]:
    heading = f"{column.above}, {column.heading}" if with_above and column.above else column.heading
    texts = [_escaped(heading), *map(_cell, column.cells)]
    width = max(3, *map(len, texts))
    heading, *cells = (text.rjust(width) if column.numeric else text.ljust(width) for text in texts)
    return [heading, "-" * (width - 1) + (":" if column.numeric else "-"), *cells]


def _cell(cell: Cell) -> str:
    if isinstance(number := cell.content, str):
        text = _escaped(number)
    else:
        text = f"{number.mean} ± {number.std}" if number.std else number.mean
        text += f" [{', '.join(number.interval)}]" if number.interval else ""
        if number.power:
            text = f"({text})e{number.power}" if text != number.mean else f"{text}e{number.power}"
    text = (f"**{text}**" if cell.bold else text) + " (identical)" * cell.identical
    return text + (f"<sup>{cell.mark}</sup>" if cell.mark else "")


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)

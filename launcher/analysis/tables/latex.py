"""Writes a table as a LaTeX `tabular` that needs only booktabs, in ASCII, so that any engine compiles it."""

import itertools
import re
import unicodedata

from launcher.analysis.tables.document import Cell, DocumentColumn, DocumentTable

_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # At the start of a row, these would be read as options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "µ": r"$\mu$",
    "λ": r"$\lambda$",
    "Λ": r"$\Lambda$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    **{char: f"$\\{unicodedata.name(char).split()[-1].lower()}$" for char in "αβγδεζηθικμνξπρστυφχψω"},
    **{char: f"$\\{unicodedata.name(char).split()[-1].title()}$" for char in "ΓΔΘΞΠΣΦΨΩ"},
}
_LEAST_NOTE_EMS = 18
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030a\u030c\u0327", "`'^~=\"rvc", strict=True))


def latex_text(table: DocumentTable) -> str:
    columns = table.columns
    widths = [2 if any(_parts(cell)[1] for cell in column.cells) else 1 for column in columns]
    kinds = [
        "r@{}l" if width == 2 else "lr"[column.numeric] for column, width in zip(columns, widths, strict=True)
    ]
    texts = [_column(column, width) for column, width in zip(columns, widths, strict=True)]
    heading, *rows = (" & ".join(row) + r" \\" for row in zip(*texts, strict=True))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{@{{}}{' '.join(kinds)}@{{}}}}",
        r"\toprule",
    ]
    lines += [*_shared_headings(columns, widths), heading, r"\midrule", *rows, r"\bottomrule"]
    if table.notes:
        notes = (
            rf"{_mark(mark)}{'~' * bool(mark)}{_escaped(text)}{'.' * bool(mark)}"
            for mark, text in table.notes
        )
        # The notes take no width, or they would stretch the last column.
        box = rf"\makebox[0pt][l]{{\parbox[t]{{{_ems(columns)}em}}{{\footnotesize\raggedright"
        lines += [rf"\multicolumn{{{sum(widths)}}}{{@{{}}l}}{{{box}", *notes, r"}}} \\"]
    return "\n".join([*lines, r"\end{tabular}"])


def _ems(columns: list[DocumentColumn]) -> int:
    """About how wide the table is."""

    def length(cell: Cell) -> float:
        if isinstance(number := cell.content, str):
            return len(number)
        return len(number.mean) + 0.7 * len("  ".join([number.std, *number.interval]))

    width = sum(max(len(column.heading), *map(length, column.cells)) + 2 for column in columns)
    return max(round(0.5 * width), _LEAST_NOTE_EMS)


def _shared_headings(columns: list[DocumentColumn], widths: list[int]) -> list[str]:
    cells, rules, end = [], [], 0
    for above, group in itertools.groupby(zip(columns, widths, strict=True), lambda pair: pair[0].above):
        span = sum(width for _, width in group)
        cells.append(_centred(above, span))
        rules += [rf"\cmidrule(lr){{{end + 1}-{end + span}}}"] if above else []
        end += span
    return [" & ".join(cells) + r" \\", " ".join(rules)] if rules else []


def _column(column: DocumentColumn, width: int) -> list[str]:
    heading = _centred(column.heading, 2) if width == 2 else _escaped(column.heading)
    texts = [heading, *(" & ".join(_parts(cell)[:width]) for cell in column.cells)]
    return [text.ljust(min(max(map(len, texts)), 40)) for text in texts]


def _centred(text: str, span: int) -> str:
    return rf"\multicolumn{{{span}}}{{c}}{{{_escaped(text)}}}"


def _parts(cell: Cell) -> tuple[str, str]:
    """The mean, which is aligned on the right, and what follows it."""
    if isinstance(number := cell.content, str):
        return "--" if number == "-" else _escaped(number), _mark(cell.mark)
    mean, rest = number.mean.replace("-", "$-$"), rf"\,$\pm$\,{number.std}" if number.std else ""
    if number.interval:
        rest = rf"\ [{', '.join(number.interval).replace('-', '$-$')}]"
    mean = rf"\textbf{{{mean}}}" if cell.bold else mean
    rest = (
        rest and rf"{{\scriptsize{rest}}}"
    )  # In small type, the means stand out and more columns fit on a page.
    if number.power:
        mean, rest = (f"({mean}", f"{rest})") if rest else (mean, rest)
        rest += rf"$\times$10\textsuperscript{{{str(number.power).replace('-', '$-$')}}}"
    return mean, rest + r"{\scriptsize\,(identical)}" * cell.identical + _mark(cell.mark)


def _mark(mark: str) -> str:
    return mark and rf"\textsuperscript{{\,{mark}}}"


def _escaped(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", text)))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # Two of these would be joined into one glyph.


def _character(char: str) -> str:
    if char in _ESCAPES or (char.isascii() and char.isprintable()):
        return _ESCAPES.get(char, char)
    letter, *accents = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return rf"\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"

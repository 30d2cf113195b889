"""Names a plot's lines or panels by what tells them apart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.analysis.plots.shown import given_labels
from launcher.study.columns import Column
from launcher.study.values import ABSENT, as_text, is_number, setting_text

_MOST_TYPED = 9
"""More values than this were drawn or computed, and their last digits mean nothing to a reader."""
_MOST_LISTED = 3
"""Up to this many keys are all named, even if fewer would do."""


@dataclass(frozen=True)
class Naming:
    columns: list[Column]
    """The keys that the names are made of. The first ones were asked for."""
    heading: str
    texts: dict[int, str]
    """By row."""
    is_ablation: bool
    """Whether the names have different keys, since some do not apply or are as in a base."""


def name_rows(
    rows: Sequence[int], asked: Sequence[Column], others: Sequence[Column], keys: bool = False
) -> Naming:
    """Names by the columns `asked`, and by those of `others` that are needed.

    Where all names have the same keys, those stand in the heading instead, unless `keys` is set.
    """
    columns = _needed(rows, asked, others)
    settings = {_setting(columns, row): row for row in rows}
    base = _base([column for column in columns if column not in asked], list(settings.values()))
    is_ablation = bool(base) or not all(_applies(column, rows) for column in columns)
    texts = {column: short_texts(column) for column in columns}

    def pair(column: Column, code: int) -> str:
        absent = column.distinct[code] is ABSENT
        return f"no {column.label}" if absent else f"{column.label} = {texts[column][code]}"

    def name(row: int, with_absent: bool) -> str:
        if not (is_ablation or keys):
            return ", ".join(texts[column][column.codes[row]] for column in columns)
        own = (column for column in columns if column.codes[row] != base.get(column))
        shown = (c for c in own if c.values[row] is not ABSENT or (with_absent and c in base))
        return ", ".join(pair(c, c.codes[row]) for c in shown) or ", ".join(
            ["base"] if base else (pair(column, column.codes[row]) for column in columns)
        )

    uses = Counter(name(row, False) for row in settings.values())
    names = {setting: name(row, uses[name(row, False)] > 1) for setting, row in settings.items()}
    if base:
        heading = f"base: {', '.join(pair(column, code) for column, code in base.items())}"
    else:
        heading = "" if is_ablation or keys else ", ".join(column.label for column in columns)
    return Naming(columns, heading, {row: names[_setting(columns, row)] for row in rows}, is_ablation)


def panel_titles(rows: Sequence[int], columns: Sequence[Column], is_asked: bool) -> Naming:
    """One key that was asked for needs no mention if its values are names, such as those of tasks."""
    if is_asked and len(columns) == 1:
        labels = given_labels(columns[0])
        if all(code in labels or isinstance(value, str) for code, value in enumerate(columns[0].distinct)):
            return replace(name_rows(rows, columns, []), heading="")
    return name_rows(rows, columns, [], keys=True) if is_asked else name_rows(rows, [], columns, keys=True)


def short_texts(column: Column) -> list[str]:
    """As `Column.texts`, with three or four digits if those tell the values apart."""
    text = as_text if len(column.distinct) > _MOST_TYPED else setting_text
    tries = ([text(value, digits) for value in column.distinct] for digits in (3, 4))
    short = next((texts for texts in tries if len(set(texts)) == len(texts)), column.texts)
    return [given_labels(column).get(code, each) for code, each in enumerate(short)]


def _needed(rows: Sequence[int], asked: Sequence[Column], others: Sequence[Column]) -> list[Column]:
    """Leaves out keys that follow from those before them, as a momentum may from the optimiser."""
    varying = [column for column in others if len(_present(column, rows)) > 1]
    settings = list({_setting([*asked, *others], row): row for row in rows}.values())
    # A name that is read against a base must have every departure from it.
    base = _base(varying, settings)
    keeps_all = base or len(asked) + len(varying) <= _MOST_LISTED
    needed = list(asked)
    for column in sorted(others, key=lambda c: (not _applies(c, rows), any(map(is_number, c.distinct)))):
        if (keeps_all and column in varying) or _count([*needed, column], rows) > _count(needed, rows):
            needed.append(column)
    in_order = [*asked, *(column for column in others if column in needed)]
    return needed if base or not all(_applies(c, rows) for c in needed) else in_order


def _present(column: Column, rows: Sequence[int]) -> Counter[int]:
    return Counter(column.codes[row] for row in rows if column.values[row] is not ABSENT)


def _base(columns: Sequence[Column], rows: Sequence[int]) -> dict[Column, int]:
    """The values that most settings share, if several keys have one. An ablation departs from these."""
    base = {}
    for column in columns:
        for code, count in _present(column, rows).most_common(1):
            if 2 * count > len(rows):
                base[column] = code
    return base if len(base) > 1 else {}


def _applies(column: Column, rows: Sequence[int]) -> bool:
    return all(column.values[row] is not ABSENT for row in rows)


def _setting(columns: Sequence[Column], row: int) -> tuple[int, ...]:
    return tuple(column.codes[row] for column in columns)


def _count(columns: Sequence[Column], rows: Sequence[int]) -> int:
    return len({_setting(columns, row) for row in rows})

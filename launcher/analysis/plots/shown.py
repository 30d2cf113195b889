"""Columns with the labels and the order that `--rename` and `--order` give them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.study.columns import Column
from launcher.study.presentation import Presentation


@dataclass(frozen=True, eq=False)
class ShownColumn(Column):
    """Whatever is sorted by its `codes` comes out in the order that was asked for."""

    order: list[int]
    """The original's codes."""
    labels: dict[int, str]
    """By this column's codes, for the values that were renamed."""
    original: Column

    @cached_property
    def _factors(self) -> tuple[list[Any], list[int]]:
        new = {code: place for place, code in enumerate(self.order)}
        return [self.original.distinct[code] for code in self.order], [
            new[code] for code in self.original.codes
        ]


def shown(column: Column, presentation: Presentation) -> Column:
    texts = column.texts if column.is_setting else []
    order = list(range(len(column.distinct)))
    if texts:
        order.sort(key=lambda code: presentation.place(column.label, texts[code]))
    renamed = {text: new for text in texts if (new := presentation.value(column.label, text)) != text}
    labels = {
        place: renamed[texts[code]] for place, code in enumerate(order) if texts and texts[code] in renamed
    }
    label = presentation.name(column.label)
    return ShownColumn(column.kind, column.key, label, lambda *_: column.values, order, labels, column)


def given_labels(column: Column) -> dict[int, str]:
    return column.labels if isinstance(column, ShownColumn) else {}


def is_reordered(column: Column) -> bool:
    return isinstance(column, ShownColumn) and column.order != sorted(column.order)

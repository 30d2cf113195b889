"""A table of values, which every format is written from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from launcher.study.columns import Column, Frame
from launcher.study.ranking.order import Ranking
from launcher.study.values import ABSENT


@dataclass(frozen=True)
class Field:
    name: str
    values: Sequence[Any]
    style: Literal["id", "text", "setting", "result", "spread", "estimate", "size"]
    """The values of a "spread" are `Spread`s, and those of an "estimate" are `Estimate`s."""
    essential: bool = False
    """Whether this column is among the last to be hidden on a narrow terminal."""
    is_result: bool = False
    """Whether it holds a metric's numbers, or the time taken."""
    tells_flaws: bool = False
    """Whether it says nothing while no row has a flaw."""
    follows: bool = False
    """Whether it is a tuned hparam, which is not needed to name a row."""
    column: Column | None = None
    above: str = ""
    """With `--across`, the metric or hparam that fills the cells. `name` then tells the key's value."""
    flaws: Sequence[str] = ()
    """With `--across`, what is wrong with each cell's runs, if anything."""
    best: Any = None
    """If it was asked for, the best value among the sound rows, before --top is applied, or ABSENT."""
    contenders: Collection[int] = ()
    """The sound rows that are listed."""

    @property
    def centres(self) -> Sequence[Any]:
        """The values without their spreads or intervals."""
        return [value[0] for value in self.values] if self.style in ("spread", "estimate") else self.values

    @property
    def winners(self) -> set[int]:
        centres = self.centres
        return {row for row in self.contenders if centres[row] == self.best}

    def at(self, rows: Sequence[int | None], missing: Any = ABSENT) -> "Field":
        """The field with only these rows, where None gives an empty cell."""
        return replace(
            self,
            values=[missing if row is None else self.values[row] for row in rows],
            flaws=self.flaws and ["" if row is None else self.flaws[row] for row in rows],
            contenders={place for place, row in enumerate(rows) if row in self.contenders},
        )


@dataclass(frozen=True)
class Listing:
    fields: list[Field]
    total: int
    """The number of rows before --top is applied."""
    summary: str
    ranking: Ranking = field(default_factory=lambda: Ranking(Frame([])))
    rows: Sequence[int] = ()
    """The listed rows of `ranking`. With `--across`, that of each row's first cell."""
    flaws: Sequence[str] = ()
    """For each row, what is wrong with its runs, if anything."""
    spread: str = "std"
    captions: Sequence[str] = ()
    """What the numbers are."""
    no_winners: Sequence[str] = ()
    """For each result that was to have a best value and has none, the reason and the remedies."""

    def at(self, rows: Sequence[int]) -> "Listing":
        return replace(
            self,
            fields=[each.at(rows) for each in self.fields],
            rows=[self.rows[row] for row in rows],
            flaws=[self.flaws[row] for row in rows],
        )

    @property
    def footnotes(self) -> dict[str, str]:
        """The letter that marks each flaw of a cell."""
        cells = zip(*(each.flaws for each in self.fields if each.flaws), strict=True)
        flaws = dict.fromkeys(flaw for row in cells for flaw in row if flaw)
        return {flaw: chr(ord("a") + place % 26) * (place // 26 + 1) for place, flaw in enumerate(flaws)}

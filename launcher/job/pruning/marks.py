"""The steps at which trials are compared, and the length of a trial, from which they follow by default."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from launcher.runs.spec import Pruning

MARK_RATIOS = {"halving": 4.0, "median": 2**0.5}
_SHARE_BEFORE_THE_FIRST_MARK = 0.25


class Span(NamedTuple):
    """The steps from which and to which a trial runs."""

    start: float
    end: float


@dataclass(frozen=True)
class Marks:
    first: float
    """Counted from the start of `span`."""
    ratio: float
    span: Span | None = None
    """Of the trials that have these marks. None if the marks are the same for trials of any length."""

    def step(self, mark: int) -> float:
        """Infinite for a mark that lies at or past the end."""
        start, end = self.span or (0, math.inf)
        step = round(start + self.first * self.ratio**mark, 6)
        return step if start < step < end else math.inf

    def up_to(self, step: float) -> Iterator[int]:
        mark = 0
        while self.step(mark) <= step < math.inf:
            yield mark
            mark += 1


def marks_of(pruning: Pruning, span: Span | None) -> Marks | None:
    """None while they depend on a length that is not known."""
    ratio = MARK_RATIOS[pruning.rule]
    if pruning.after is not None:
        return Marks(max(pruning.after, 1e-6) if pruning.after else 1, ratio)
    return span and Marks((span.end - span.start) * _SHARE_BEFORE_THE_FIRST_MARK, ratio, span)


def expected_span(
    hparams: Mapping[str, str], finished: Iterable[tuple[Span, Mapping[str, str]]]
) -> Span | None:
    """The span of a trial that is still running, if the `finished` trials show it.

    Any hparam may set the length. So the trial has the span of some finished trials only if it agrees with them in
    every hparam in which they agree with each other.
    """
    by_span: dict[Span, list[Mapping[str, str]]] = {}
    for span, theirs in finished:
        by_span.setdefault(span, []).append(theirs)

    def agrees(others: list[Mapping[str, str]]) -> bool:
        seen = {key: {each.get(key) for each in others} for key in set(hparams).union(*others)}
        return all(len(values) > 1 or hparams.get(key) in values for key, values in seen.items())

    spans = [span for span, others in by_span.items() if agrees(others)]
    return max(spans, key=lambda span: span.end, default=None)

"""How a run ended, and whether its results can be trusted."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple


class Quality(NamedTuple):
    """How far a run's results can be trusted. The most trustworthy sorts first."""

    unfinished: bool
    non_finite: bool
    stale: bool
    status: str
    later: str
    """The status of an attempt that has begun since the result, if there is one."""

    @property
    def tier(self) -> tuple[bool, bool, str]:
        """Runs are ranked and averaged only within a tier. Being stale changes none: the result may be as good."""
        return self.unfinished, self.non_finite, self.status

    @property
    def flaws(self) -> list[str]:
        if self.unfinished:
            return [self.status]
        return ["non-finite"] * self.non_finite + ["stale"] * self.stale

    @property
    def text(self) -> str:
        marks = [*self.flaws, *([f"last attempt {self.later}"] if self.later else [])]
        return self.status if self.unfinished or not marks else f"done ({', '.join(marks)})"


@cache
def quality_of(status: str, non_finite: bool, stale: bool, later: str = "") -> Quality:
    return Quality(status != "done", non_finite and status == "done", stale, status, later)


def tally(qualities: Iterable[Quality]) -> str:
    """Counts runs by quality, such as `10 done, 2 failed`."""
    counts = Counter(qualities)
    texts = Counter[str]()
    for quality in sorted(counts):
        texts[quality.text] += counts[quality]
    return ", ".join(f"{count:,} {text}" for text, count in texts.items())

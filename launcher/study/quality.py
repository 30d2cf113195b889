"""How a run ended, and whether its results can be trusted."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from launcher.runs.record import SETTLED


class Quality(NamedTuple):
    """How far a run's results can be trusted. The most trustworthy sorts first."""

    superseded: bool
    unfinished: bool
    non_finite: bool
    """Whether any of its results has a NaN or an infinity. A ranking goes by the ranked metric alone."""
    age: int
    """0 for a current run. The study's older versions of the sources and inputs are counted from the newest."""
    status: str
    later: str
    """The status of an attempt that has begun since the result, if there is one."""

    @property
    def stale(self) -> bool:
        return self.age > 0 and self.status in SETTLED

    @property
    def has_result(self) -> bool:
        """Whether the run's final values count."""
        return not self.unfinished and not self.superseded

    @property
    def pool(self) -> tuple[bool, bool, int, str]:
        """Runs are averaged only within a pool. A setting uses the first pool in which it has a run."""
        return self.superseded, self.unfinished, self.age, self.status

    @property
    def _marks(self) -> list[str]:
        return ["non-finite"] * self.non_finite + (
            ["superseded"] if self.superseded else ["stale"] * self.stale
        )

    @property
    def flaws(self) -> list[str]:
        return [self.status] * self.unfinished + self._marks

    @property
    def text(self) -> str:
        marks = self._marks + ([f"last attempt {self.later}"] if self.later else [])
        return f"{self.status} ({', '.join(marks)})" if marks else self.status


@cache
def quality_of(status: str, non_finite: bool, age: int, superseded: bool, later: str) -> Quality:
    return Quality(superseded, status != "done", non_finite and status == "done", age, status, later)


def tally(qualities: Iterable[Quality]) -> str:
    """Counts runs by quality, such as `10 done, 2 failed`."""
    counts = Counter(qualities)
    texts = Counter[str]()
    for quality in sorted(counts):
        texts[quality.text] += counts[quality]
    return ", ".join(f"{count:,} {text}" for text, count in texts.items())

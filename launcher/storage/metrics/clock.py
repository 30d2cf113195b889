"""The time of a logged row: how long the job had worked, over all its attempts."""

import math
import time
from collections.abc import Callable


class LogClock:
    def __init__(self) -> None:
        self.earlier = 0.0
        """What to add to `read()` for the attempts before this one. NaN if their log has no times."""
        self.is_restored = False
        self.start(lambda: 0.0)

    def start(self, compiling: Callable[[], float]) -> None:
        """Begins at 0. `compiling` counts seconds that are left out, since a cache decides which trial pays them."""
        self._compiling, self._start = compiling, time.monotonic() - compiling()

    def read(self) -> float:
        """The seconds of this attempt."""
        return max(time.monotonic() - self._compiling() - self._start, 0.0)

    def total(self) -> float:
        return self.earlier + self.read()

    def restore(self, seconds: float) -> None:
        """Goes on from a checkpoint that was saved at `seconds`. Of several, the latest counts."""
        if not self.is_restored or seconds > self.total():
            self.earlier, self.is_restored = seconds - self.read(), True

    def follow(self, seconds: float) -> None:
        """Goes on from an inherited row, for a job that resumes from files of its own."""
        if not self.is_restored and (math.isnan(seconds) or seconds > self.earlier):
            self.earlier = seconds

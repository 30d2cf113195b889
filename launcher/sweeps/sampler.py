"""What the sweep loop asks of a sampler, and the sampler for points that are known ahead."""

from collections.abc import Sequence
from typing import Protocol

from launcher.runs.events import Task
from launcher.runs.spec import Trial
from launcher.sweeps.planner import Planner


class Sampler(Protocol):
    """Chooses a sweep's points, and has the planner make trials of them."""

    @property
    def ids(self) -> list[str]:
        """The sweep's runs so far, those that were finished before included."""

    @property
    def trials_to_come(self) -> int:
        """How many trials it still expects to give. The loop asks until this is 0."""

    def ask(self, workers: int) -> list[Task]:
        """More work, for a backend that can run `workers` tasks at once."""

    def tell(self, id: str) -> None:
        """Hears that a trial has ended for good. Its results are in its folder."""
        return None

    def say_why_short(self) -> None:
        """After the sweep, if it has had fewer points than were asked for."""
        return None


class FixedSampler(Sampler):
    def __init__(self, planner: Planner, trials: list[Trial], ids: Sequence[str] = ()) -> None:
        self._planner, self._trials, self._ids = planner, trials, list(ids)

    @property
    def ids(self) -> list[str]:
        return self._ids

    @property
    def trials_to_come(self) -> int:
        return len(self._trials)

    def ask(self, workers: int) -> list[Task]:
        trials, self._trials = self._trials, []
        return self._planner.tasks(trials, workers)

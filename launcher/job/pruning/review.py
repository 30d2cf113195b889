"""Takes the runs that are stale or gone out of a contest, and finds the verdicts that were reached against them."""

from collections.abc import Callable
from pathlib import Path

from launcher.job.pruning.state import Entrant, PruningFiles, PruningState
from launcher.runs.spec import Pruning


class Review:
    """Made when a sweep is planned, and changes nothing until `apply`."""

    def __init__(self, folder: Path, pruning: Pruning, is_current: Callable[[Entrant], bool]) -> None:
        self._folder, self._pruning, self._files = folder, pruning, PruningFiles(folder)
        self._void = {entrant for entrant in self._files.entrants() if not is_current(entrant)}
        *_, attempts = self._consequences()
        self.reopened = self._files.reopened() | attempts
        """The attempts that are to be judged again, if they were pruned."""

    def _state(self, setting: str) -> PruningState:
        return PruningState(self._folder, self._pruning, setting)

    def _consequences(self) -> tuple[set[str], set[str], set[str]]:
        """The settings that leave, the settings whose verdicts fall with them, and the current attempts of both."""
        entrants = self._files.entrants() if self._void else set()
        leaving = {each.setting for each in entrants & self._void}
        staying = {each.setting for each in entrants} - leaving
        overturned = {setting for setting in staying if self._state(setting).rests_on(leaving)}
        settings = leaving | overturned
        return (
            leaving,
            overturned,
            {each.attempt for each in entrants - self._void if each.setting in settings},
        )

    def apply(self) -> None:
        """If this is killed, the next review finishes it."""
        if not self._void:
            return
        with self._files.locked():  # Another shard may have done it meanwhile.
            leaving, overturned, attempts = self._consequences()
            self._files.reopen(attempts)
            for setting in overturned:
                self._state(setting).overturn()
            self._files.forget(leaving, self._void)
        self._void = set()

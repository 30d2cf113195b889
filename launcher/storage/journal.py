"""What a job keeps in its folder as it goes: logged metrics and checkpoints."""

import functools
from typing import TYPE_CHECKING

from launcher.storage.metrics.run_log import RunLog

if TYPE_CHECKING:
    from launcher.storage.checkpoints import Checkpoints

CHECKPOINTS = "checkpoints"


class Journal(RunLog):
    @functools.cached_property
    def checkpoints(self) -> "Checkpoints":
        from launcher.storage.checkpoints import Checkpoints

        return Checkpoints(None if self._directory is None else self._directory / CHECKPOINTS)

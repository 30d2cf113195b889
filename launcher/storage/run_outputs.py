"""Gives a running job its metrics log and its checkpoints, both in the run's folder."""

import functools
from typing import TYPE_CHECKING

from launcher.storage.metrics.run_log import RunLog

if TYPE_CHECKING:
    from launcher.storage.checkpoints import Checkpoints

CHECKPOINTS = "checkpoints"


class RunOutputs(RunLog):
    """What `current_run().log` and `current_run().checkpoints` use."""

    @functools.cached_property
    def checkpoints(self) -> "Checkpoints":
        from launcher.storage.checkpoints import Checkpoints

        return Checkpoints(None if self._directory is None else self._directory / CHECKPOINTS)

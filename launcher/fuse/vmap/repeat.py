"""Repeats one stored trial in a program of the shape that computed it, since the shape decides how XLA rounds."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax

from launcher.config.configuration import Configuration
from launcher.fuse.vmap.program import BatchProgram
from launcher.storage.metrics.run_log import RunLog

if TYPE_CHECKING:
    from launcher.runs.run import Run


class RepeatedTrial:
    """`fusion` is that field of the trial's record, whose way is "vmap" or "whole job". Raises `UsageError`."""

    def __init__(
        self,
        function: Callable[[], Any],
        configuration: Configuration,
        fusion: Mapping[str, Any],
        parent: "Run | None" = None,
    ) -> None:
        is_vmap = fusion["way"] == "vmap"
        devices, per_device = (
            (fusion["devices"], fusion["size"] // fusion["devices"]) if is_vmap else fusion["chunk"]
        )
        present = min(devices, jax.local_device_count())
        self._position = fusion.get("position", 0) % (present * per_device)
        program = self._program = BatchProgram(
            function,
            [configuration] * (self._position + 1),
            fusion["inputs"],
            size=present * per_device,
            devices=present,
            parent=parent,
            unsigned_seed=fusion.get("unsigned_seed", False),
            opens_jits=is_vmap,
        )
        self.usage = program.usage
        self.description = (
            program.description(self._position) if is_vmap else {**fusion, "chunk": [present, per_device]}
        )
        """For the new record's `fusion`."""
        self.caveat = ""
        """For the user: why the last bits may differ from the stored ones."""
        if present < devices:
            self.caveat = (
                f"The run was on {devices} devices and now has {present}, so its last bits may differ."
            )
        elif not is_vmap and per_device > 1:
            self.caveat = "The run's position in its batch was not recorded, so its last bits may differ."

    def printed(self) -> str:
        return self._program.printed(self._position)

    def run(self, log: RunLog) -> Any:
        return self._program.run([*[None] * self._position, log])[-1]

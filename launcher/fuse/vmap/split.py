"""How a batch is divided between devices, and on each device into passes that run one after another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_WIDEST_ON_CPU = 64
"""A wider `vmap` gains nothing on a CPU, and pushes the arrays out of its cache."""


@dataclass(frozen=True)
class Split:
    devices: Sequence[Any]
    trials: int
    logs: bool
    """A job that logs gets one pass, so that all its curves grow together."""

    @property
    def most_width(self) -> int:
        return _WIDEST_ON_CPU if self.devices[0].platform == "cpu" and not self.logs else 2**31

    @property
    def passes(self) -> int:
        return math.ceil(self.trials / len(self.devices) / self.most_width)

    @property
    def width(self) -> int:
        """How many trials `vmap` takes at once."""
        return math.ceil(self.trials / len(self.devices) / self.passes)

    @property
    def per_device(self) -> int:
        return self.passes * self.width

    @property
    def size(self) -> int:
        """With the padding that makes all passes alike."""
        return self.per_device * len(self.devices)

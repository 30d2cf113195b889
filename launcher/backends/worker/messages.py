"""The messages between a worker process and its owner, beside the tasks and events of `interface`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.runs.spec import Setup


@dataclass(frozen=True)
class Load:
    """Import the job and read its configuration. Answered by `Loaded` or `Refused`."""

    setup: Setup


@dataclass(frozen=True)
class Loaded:
    pass


@dataclass(frozen=True)
class Check:
    """Check these points. Answered by `Checked` or `Refused`."""

    points: Sequence[Mapping[str, Any]]
    wants_setup: bool = False


@dataclass(frozen=True)
class Checked:
    ids: list[str]
    setup: Setup | None
    """With the job located, and the files that loading it has read."""


@dataclass(frozen=True)
class Refused:
    message: str


@dataclass(frozen=True)
class Preparing:
    """Until the next trial starts, the process works for a whole fused task: it traces, compiles or checks."""


@dataclass(frozen=True)
class Idle:
    """The task is over."""

    spent: bool
    """The process must not be given another."""
    isolate: bool = False
    """Nor may any later process be given a second."""

"""The messages between a worker process and its owner, beside tasks and events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.runs.spec import Job, Setup


@dataclass(frozen=True)
class Load:
    """Import the job and read its configuration. Answered by `Loaded` or `Refused`."""

    setup: Setup


@dataclass(frozen=True)
class JobFiles:
    """What only importing the job can tell. The fields are those of `Setup`."""

    job: Job
    gin_texts: Mapping[tuple[str, str], tuple[str, str]]
    modules: Mapping[str, str]
    launch: Mapping[str, Any]
    sources: Mapping[str, bytes]


@dataclass(frozen=True)
class Loaded:
    found: JobFiles | None
    """None if the setup had it all."""


@dataclass(frozen=True)
class Check:
    """Check these points, which choose the same Gin files. Answered by `Checked` or `Refused`."""

    points: Sequence[Mapping[str, Any]]
    groups: bool
    """Whether to find out which of them can be fused."""


@dataclass(frozen=True)
class Checked:
    points: list[tuple[str, str]]
    """The id and the group of each."""
    found: JobFiles | None
    """If they choose any Gin files: what the job needs with those."""


@dataclass(frozen=True)
class Refused:
    message: str


@dataclass(frozen=True)
class Idle:
    """The task is over."""

    spent: bool
    """The process must not be given another."""
    isolate: bool = False
    """Nor may any later process be given a second."""

"""What a sweep asks of a backend, and what it hears back. All of it is plain data that can be pickled."""

from dataclasses import dataclass
from typing import Protocol

from launcher.runs.record import Record
from launcher.runs.spec import Trial


@dataclass(frozen=True)
class Task:
    """Trials for one process to run in turn. Each comes back exactly once: `Finished` or `Returned`."""

    trials: tuple[Trial, ...]
    fuse: bool = False
    """Whether to run them through one compiled program. Those that cannot share it are `Returned`."""
    check: bool = True
    """Whether one of the fused trials runs the ordinary way, to be compared."""
    workers: int = 1
    """How many workers the fused trials may be spread over."""
    compile_first: bool = False
    """Another worker starts on this group with the check. In the other order, each finds half its work cached."""


@dataclass(frozen=True)
class Started:
    id: str
    fused: bool = False


@dataclass(frozen=True)
class Finished:
    trial: Trial
    status: str
    attempt: str | None = None
    cause: str | None = None
    remarks: tuple[str, ...] = ()
    elsewhere: bool = False
    """Whether it was another sweep that ran it."""

    @classmethod
    def of(
        cls, trial: Trial, record: Record, remarks: tuple[str, ...] = (), elsewhere: bool = False
    ) -> "Finished":
        error = record.get("error")
        cause = error and (
            error["message"] if error["type"] == "killed" else f"{error['type']}: {error['message']}"
        )
        return cls(trial, record["status"], record.get("attempt"), cause, remarks, elsewhere)


@dataclass(frozen=True)
class Returned:
    """Trials that were not run, and are to be submitted again."""

    trials: tuple[Trial, ...]
    busy: bool = False
    """Another process holds their folders, so there is no hurry."""
    tasks: tuple[Task, ...] = ()
    """Those of the trials that are to be fused, in their groups. The others are submitted one by one."""


@dataclass(frozen=True)
class Notice:
    text: str


Event = Started | Finished | Returned | Notice


class Backend(Protocol):
    @property
    def room(self) -> int:
        """How many more tasks can be submitted now."""

    def submit(self, task: Task) -> None: ...

    def poll(self, timeout: float) -> list[Event]:
        """What has happened, waiting at most `timeout` seconds for something to."""

    def close(self) -> None:
        """Stops what is still running, and leaves it recorded as interrupted."""

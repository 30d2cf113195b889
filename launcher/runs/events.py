"""The tasks that a sweep hands out, and the events that it hears back. All are plain data that can be pickled."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from launcher.runs.record import Record
from launcher.runs.spec import Trial


@dataclass(frozen=True)
class Task:
    """One trial, or a group to fuse, for one process. Each comes back exactly once: `Finished` or `Returned`."""

    trials: tuple[Trial, ...]
    fuse: bool = False
    """Whether to run them through one compiled program. Those that cannot are `Returned`."""
    compile_first: bool = False
    """Set for every second share of a large group, so that two workers fill the persistent cache for each other."""
    check: bool = True
    """Whether that program is compared with the trials at the ends of the swept ranges."""
    obstacle: str = ""
    """For a trial from such a group, why it runs by itself."""


@dataclass(frozen=True)
class Started:
    id: str
    in_batch: bool = False
    """Whether it runs together with other trials, so that a crash may be another's."""


@dataclass(frozen=True)
class Finished:
    trial: Trial
    status: str
    """A record's, or `not run` for a failure without one, or `unstarted` after the deadline."""
    attempt: str | None = None
    cause: str | None = None
    remarks: tuple[str, ...] = ()
    elsewhere: bool = False
    """Whether it was another sweep that ran it."""
    final: bool = False
    """Whether the backend has done the retries itself."""
    seconds: float = 0
    compile_seconds: float = 0
    """The part of `seconds` that went to compiling, in a trial that was not fused."""

    @classmethod
    def of(
        cls, trial: Trial, record: Record, remarks: tuple[str, ...] = (), elsewhere: bool = False
    ) -> "Finished":
        error = record.get("error")
        cause = error and (
            error["message"] if error["type"] == "killed" else f"{error['type']}: {error['message']}"
        )
        event = cls(trial, record["status"], record.get("attempt"), cause, remarks, elsewhere)
        if record.get("fused") or not record.get("compiled"):
            return event
        return replace(event, seconds=record["seconds"] or 0, compile_seconds=record["compiled"]["seconds"])


@dataclass(frozen=True)
class Returned:
    """Work that was not done, and is to be submitted again."""

    tasks: tuple[Task, ...]
    busy: bool = False
    """Another process holds the folders, so there is no hurry."""

    @classmethod
    def singly(cls, trials: Iterable[Trial], busy: bool = False) -> "Returned":
        return cls(tuple(Task((trial,)) for trial in trials), busy)

    @property
    def trials(self) -> list[Trial]:
        return [trial for task in self.tasks for trial in task.trials]


@dataclass(frozen=True)
class Requeued:
    """Trials that are not running at present, and that the backend will start again by itself."""

    ids: tuple[str, ...]


@dataclass(frozen=True)
class Notice:
    text: str


Event = Started | Finished | Returned | Requeued | Notice


@dataclass(frozen=True)
class Listening:
    """From a runner to the worker's owner: the running job would use the grace period, if it were asked to stop."""


@dataclass(frozen=True)
class Preparing:
    """From a runner to the worker's owner: until the next trial starts, the process works for the whole task.

    If it dies or times out meanwhile, the trials are returned singly, and the user is told `notice` and the cause.
    """

    notice: str

"""`current_run()`: what a job can ask of the run that it is part of."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from launcher.errors import UsageError
from launcher.storage.run_outputs import Journal

if TYPE_CHECKING:
    from launcher.job.pruning.judge import Judge
    from launcher.runs.run import Run
    from launcher.storage.checkpoints import Checkpoints

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10
_listeners: list[Callable[[str], None]] = []


@dataclass
class RunContext:
    """The run that `current_run()` gives access to while one job is called."""

    dir: Path | None
    seed: Any
    journal: Journal
    terminal: TextIO | None = None
    """Where a live bar can be drawn without ending up in the log."""
    on_use: Callable[[str], None] = lambda attribute: None
    stopping: Callable[[], bool] = lambda: False
    judge: "Judge | None" = None
    parent: "Run | None" = None


class CurrentRun:
    """The run in progress. It may be kept in a global: it always stands for whichever run that is."""

    def __init__(self) -> None:
        self._context = RunContext(None, 0, Journal(None))
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def _use(self, attribute: str) -> RunContext:
        for listener in (*_listeners, self._context.on_use):
            listener(attribute)
        return self._context

    @property
    def dir(self) -> Path:
        """The run's folder. Outside the launcher, a temporary one that goes with the process."""
        if folder := self._use("dir").dir:
            return folder
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="launcher-")
        return Path(self._scratch.name)

    @property
    def key(self) -> Any:
        """`jax.random.key(seed)`: the same key each time, to be split."""
        import jax

        return jax.random.key(self._use("key").seed)

    @property
    def checkpoints(self) -> "Checkpoints":
        """The run's checkpoints, which an interrupted run finds again."""
        return self._use("checkpoints").journal.checkpoints

    @property
    def parent(self) -> "Run | None":
        """The run that `--parent` names."""
        return self._use("parent").parent

    @property
    def stopping(self) -> bool:
        """Whether the run has been asked to stop. A job that reads this gets time to save and return."""
        return self._use("stopping").stopping()

    def log(self, step: int | None = None, **values: Any) -> None:
        """Adds a row to each named metric in `metrics.h5`. Under `--prune`, this is where a trial may end."""
        context = self._use("log")
        names = context.journal.log(step, **values)
        if context.judge:
            context.judge.after_log(step, names)

    def prune(self, reason: str = "") -> None:
        """Ends the run here, as `pruned`. Under `--rerun pruned`, and outside the launcher, it does nothing."""
        if judge := self._use("prune").judge:
            judge.prune(str(reason))

    def progress(self, items: Iterable[T]) -> Iterator[T]:
        """Yields `items`, with a bar on a terminal and an occasional line in a log."""
        total = len(items) if isinstance(items, Sized) else None
        terminal = self._context.terminal or sys.stderr
        if terminal.isatty() and os.environ.get("TERM") != "dumb":
            return _with_bar(items, total, terminal)
        return _with_lines(items, total)


def _with_bar(items: Iterable[T], total: int | None, terminal: TextIO) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=terminal)
    with Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        yield from bar.track(items, total, description="")


def _with_lines(items: Iterable[T], total: int | None) -> Iterator[T]:
    start = last = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last > _SECONDS_BETWEEN_LINES:
            last = now
            print(f"{count}{f'/{total}' if total else ''} after {now - start:.0f} s", file=sys.stderr)


_CURRENT = CurrentRun()


def current_run() -> CurrentRun:
    """The run in progress: `dir`, `key`, `log`, `checkpoints`, `parent`, `stopping`, `prune` and `progress`.

    Outside the launcher it works all the same, with seed 0, and keeps nothing.
    """
    return _CURRENT


@contextlib.contextmanager
def running(context: RunContext) -> Iterator[None]:
    before, _CURRENT._context = _CURRENT._context, context
    try:
        yield
    finally:
        _CURRENT._context = before


@contextlib.contextmanager
def watching_use(listener: Callable[[str], None]) -> Iterator[None]:
    """`listener` hears the name of each attribute of the run that is used."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _refuse(attribute: str) -> None:
    raise UsageError(
        f"current_run().{attribute} is used at import, before there is a run. Use it inside the job."
    )


def importing() -> contextlib.AbstractContextManager[None]:
    """Refuses `current_run()` while the job is imported: a key or folder taken then would belong to no run."""
    return running(RunContext(None, 0, Journal(None), on_use=_refuse))

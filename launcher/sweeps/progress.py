"""What a sweep shows while it runs: a live bar on a terminal, plain lines anywhere else."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.config.secrets import Secrets
from launcher.config.values import untyped
from launcher.runs.events import Finished
from launcher.runs.folder import LOG
from launcher.runs.live import latest
from launcher.study.values import as_text, printable

_SECONDS_BETWEEN_LINES = 5
_SECONDS_BETWEEN_LOOKS = 2
_SECONDS_BETWEEN_LINES_OF_METRICS = 30
_REST_FACTOR = 50  # On slow storage, looks are spaced further apart.
_MOST_WATCHED = 8
_MOST_METRICS = 4
_LEAST_SECONDS_COMPILING = 2
_LEAST_SHARE_COMPILING = 0.3


def describe_point(point: Mapping[str, Any]) -> str:
    shown = Secrets().mask("", untyped(dict(point)))
    return ", ".join(f"{key}: {value!r}" for key, value in shown.items())


def describe_latest(folder: Path) -> str:
    """A running trial's step and first few metrics, or nothing if it has logged none."""
    step, metrics = latest(folder)
    values = [f"{printable(name)} {as_text(value, 4):.40}" for name, value in metrics.items()]
    return "" if step is None else "  ".join([folder.name[:8], f"step {step:,}", *values[:_MOST_METRICS]])


class FuseHint:
    """Adds up the time that trials spend starting and compiling, to say once what `--fuse` would save."""

    def __init__(self) -> None:
        self._count, self._seconds, self._compiling, self._is_said = 0, 0.0, 0.0, False

    def hint(self, event: Finished, workers: int) -> str | None:
        if event.elsewhere or self._is_said:
            return None
        self._count += 1
        if self._count <= workers:  # A worker's first trial compiles in any sweep.
            return None
        self._seconds += event.seconds
        self._compiling += event.compile_seconds
        if self._compiling < max(_LEAST_SECONDS_COMPILING, _LEAST_SHARE_COMPILING * self._seconds):
            return None
        self._is_said = True
        return (
            f"Trials after the first have spent {self._compiling / self._seconds:.0%} of their time starting "
            f"and compiling ({self._compiling:.0f} s so far). --fuse would save most of that, unless their shapes "
            "differ."
        )


class Progress(contextlib.AbstractContextManager["Progress"]):
    def __init__(self, total: int, output_dir: Path, said: set[str] | None = None) -> None:
        self.total = total
        self.done = self.pruned = self.failed = self.unstarted = 0
        self.is_open_ended = False
        """Whether more trials will come than `total` counts."""
        self.running: set[str] = set()
        self.remarked: list[str] = []
        """The finished trials that came with a remark, such as one on an unused binding."""
        self._output_dir = output_dir
        self._said = set() if said is None else said
        self._start: float | None = None
        self._last_line = time.monotonic()
        self._bar: Any = None
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._seen_running: set[str] = set()
        self._latest: dict[str, str] = {}
        """A line for each trial that is watched."""

    @property
    def ended(self) -> int:
        return self.done + self.pruned + self.failed + self.unstarted

    def __enter__(self) -> "Progress":
        if sys.stderr.isatty() and self.total:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn
            from rich.text import Text

            def latest_lines() -> list[Text]:
                lines = (line for id, line in self._latest.items() if id in self.running)
                return [Text(line, no_wrap=True, overflow="ellipsis") for line in lines]

            class Bar(Progress):
                def get_renderables(self) -> Iterator[Any]:
                    yield from super().get_renderables()
                    yield from latest_lines()

            columns = BarColumn(), TextColumn("{task.description}")
            self._bar = Bar(*columns, console=Console(stderr=True), transient=True)
            self._task = self._bar.add_task(self._counts(), total=self.total)
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            print(text, file=sys.stderr, flush=True)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def _counts(self) -> str:
        total, pruned = (
            "" if self.is_open_ended else f"/{self.total}",
            f"{self.pruned} pruned, " * bool(self.pruned),
        )
        text = f"{self.done}{total} done, {pruned}{self.failed} failed, {len(self.running)} running"
        if self._start is None or self.is_open_ended or not 0 < self.ended < self.total:
            return text
        left = (time.monotonic() - self._start) / self.ended * (self.total - self.ended)
        return f"{text}, {datetime.timedelta(seconds=round(left))} left"

    def started(self, id: str) -> None:
        self._start = self._start or time.monotonic()
        self.running.add(id)
        self._refresh(force=False)

    def finished(self, event: Finished, *, retrying: bool) -> None:
        trial = event.trial
        self.running.discard(trial.id)
        for remark in event.remarks:
            self.say_once(remark)
        if event.status == "done":
            self.done += 1
            self.remarked += [trial.id] if event.remarks else []
        elif event.status == "pruned":
            self.pruned += 1
        elif event.status == "unstarted":
            self.unstarted += 1
        else:
            self.failed += not retrying
            cause = (event.cause or "").strip().partition("\n")[0]
            log = "" if event.status == "not run" else f"\n    {self._output_dir / trial.id / LOG}"
            self.say(
                f"{trial.id} ({describe_point(trial.point)}) {event.status}{': ' if cause else ''}{cause}"
                f"{' Trying again.' if retrying else ''}{log}"
            )
        self._refresh(force=self.ended in (1, self.total))

    def watch(self) -> None:
        """Shows the latest metrics of trials that were already running at the last look, so never a short one's."""
        if (began := time.monotonic()) < self._next_look:
            return
        lasting, self._seen_running = sorted(self.running & self._seen_running), set(self.running)
        lines = {
            id: line for id in lasting[:_MOST_WATCHED] if (line := describe_latest(self._output_dir / id))
        }
        # The first reading is slow only because it imports h5py.
        rest = max(_SECONDS_BETWEEN_LOOKS, _REST_FACTOR * (time.monotonic() - began) * bool(self._latest))
        if not self._bar and lines and lines != self._latest:
            self.say("\n    ".join([self._counts(), *lines.values()]))
            rest = max(rest, _SECONDS_BETWEEN_LINES_OF_METRICS)
        self._latest, self._next_look = lines, time.monotonic() + rest

    def _refresh(self, *, force: bool) -> None:
        if self._bar:
            self._bar.update(self._task, completed=self.ended, total=self.total, description=self._counts())
        elif force or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(self._counts())

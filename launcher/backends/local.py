"""Warm worker processes on this machine."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.backends import compilation_cache, machine
from launcher.backends.source_files import read_sources
from launcher.backends.worker.handle import Worker, stop, wait
from launcher.backends.worker.messages import Check
from launcher.runs.events import Event, Task
from launcher.runs.spec import Setup

_SECONDS_BETWEEN_PRUNINGS = 60


class WorkerPool:
    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self._pruned = time.monotonic()
        self._submitted = False

    @property
    def size(self) -> int:
        return len(self.workers)

    @property
    def room(self) -> int:
        return sum(not worker.busy for worker in self.workers)

    def submit(self, task: Task) -> None:
        self._submitted = True
        next(worker for worker in self.workers if not worker.busy).submit(task)

    def poll(self, timeout: float) -> list[Event]:
        wait(self.workers, timeout)
        if time.monotonic() - self._pruned > _SECONDS_BETWEEN_PRUNINGS:
            compilation_cache.prune()
            self._pruned = time.monotonic()
        return [event for worker in self.workers for event in worker.events()]

    def close(self) -> None:
        hurry = not self._submitted or any(worker.working for worker in self.workers)
        stop(self.workers, hurry=hurry)
        if not hurry:
            compilation_cache.prune()


class LocalBackend(WorkerPool):
    """Workers that share this machine's cores and devices."""

    def __init__(
        self,
        setup: Setup,
        *,
        workers: int | None,
        most: int,
        timeout: float | None = None,
        isolate: bool = False,
    ) -> None:
        cache = compilation_cache.environment()
        shares = machine.shares(workers, most)
        super().__init__(
            [
                Worker(
                    setup,
                    replace(share, environment={**share.environment, **cache}),
                    timeout=timeout,
                    isolate=isolate,
                )
                for share in shares
            ]
        )

    def warm_up(self) -> None:
        """Has all workers import the job, while the first of them checks the sweep."""
        for worker in self.workers:
            worker.start()

    def check(self, points: Sequence[Mapping[str, Any]]) -> tuple[Setup, list[str], list[str]]:
        """The settled setup, the ids of `points`, and any warnings. Only while nothing is running."""
        checked, notices = self.workers[0].check(Check(points, wants_setup=True))
        assert checked.setup is not None
        taken = time.time()
        imported = {os.path.realpath(file): text for file, text in (checked.setup.sources or {}).items()}
        sources = {**read_sources(checked.setup, lambda message: None).files, **imported}
        setup = replace(
            checked.setup, hparams=self.workers[0].setup.hparams, sources=sources, sources_taken=taken
        )
        for worker in self.workers:
            worker.use(setup)
        return setup, checked.ids, notices

    def identify(self, points: Sequence[Mapping[str, Any]]) -> list[str]:
        """The ids of more points, after `check`. Only while there is room."""
        return next(worker for worker in self.workers if not worker.busy).check(Check(points))[0].ids

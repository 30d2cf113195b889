"""Warm worker processes on this machine."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from launcher.backends import compilation_cache, machine
from launcher.backends.source_files import read_sources
from launcher.backends.worker.group import make_worker
from launcher.backends.worker.handle import Worker, stop, wait
from launcher.backends.worker.messages import Check, JobFiles
from launcher.runs.choice import choice_of
from launcher.runs.events import Event, Task
from launcher.runs.spec import Job, Setup
from launcher.sweeps.backend import Backend
from launcher.sweeps.options import SweepOptions
from launcher.sweeps.planner import Points

_SECONDS_BETWEEN_PRUNINGS = 60


def local_workers(setup: Setup, options: SweepOptions, most: int) -> list[Worker]:
    """At most `most` workers, which share this machine's cores and devices."""
    # For a sweep on a cluster, a worker here only checks points.
    cache, each = compilation_cache.environment(), setup.processes if options.backend == "local" else 1
    shares = [
        replace(share, environment={**share.environment, **cache})
        for share in machine.shares(options.workers, most, options.gpus_per_trial, each)
    ]
    return [
        make_worker(setup, shares[start : start + each], timeout=options.timeout, isolate=options.isolate)
        for start in range(0, len(shares), each)
    ]


class LocalBackend(Backend):
    """Runs tasks on `workers`. For any backend, it imports the job and checks points, with warnings to `warn`."""

    def __init__(self, workers: list[Worker], warn: Callable[[str], None]) -> None:
        self._workers, self._warn = workers, warn
        self._pruned = time.monotonic()
        self._submitted = False
        self.setup = self._in_use = workers[0].setup
        """Complete after `resolve`, but for the Gin files that points choose, which `check` adds."""
        shares = [share for worker in workers for share in worker.shares]
        self.description = machine.describe(shares, len(workers[0].shares))

    def warm_up(self) -> None:
        """Has all workers import the job now, side by side."""
        for worker in self._workers:
            if worker.setup.processes == 1:
                worker.start()

    def resolve(self) -> Setup:
        """The setup with the job located and all its files read, from which every later process starts."""
        setup, found = self._workers[0].setup, self._workers[0].load(self._warn)
        job = replace(found.job, shipped=setup.job.shipped) if isinstance(setup.job, Job) else found.job
        setup = replace(setup, job=job, gin_texts=found.gin_texts, modules=found.modules, launch=found.launch)
        now, sources = time.time(), read_sources(setup, lambda message: None).files
        sources.update({os.path.realpath(file): text for file, text in found.sources.items()})
        setup = replace(setup, sources=sources, sources_taken=now)
        self.start(setup)
        self.setup = setup
        return setup

    def start(self, setup: Setup) -> None:
        if setup is not self._in_use:
            self._in_use = setup
            for worker in self._workers:
                worker.use(setup)

    def _add(self, found: JobFiles) -> None:
        """Adds the Gin files that a point has chosen to the setup, with the modules that they import."""
        setup, sources = self.setup, {os.path.realpath(file): text for file, text in found.sources.items()}
        if found.gin_texts.keys() - setup.gin_texts.keys() or found.modules.keys() - setup.modules.keys():
            self.setup = replace(
                setup,
                gin_texts={**found.gin_texts, **setup.gin_texts},
                modules={**found.modules, **setup.modules},
                sources={**sources, **(setup.sources or {})},
            )

    def _idle(self) -> Worker:
        return next(worker for worker in self._workers if not worker.busy)

    def check(self, points: Points, groups: bool) -> list[tuple[str, str]]:
        """The planner's `Check`. One of the workers must be idle."""
        by_choice: dict[object, list[int]] = {}
        for index, point in enumerate(points):
            by_choice.setdefault(choice_of(point), []).append(index)
        answers: dict[int, tuple[str, str]] = {}
        for indices in by_choice.values():
            checked = self._idle().check(Check([points[index] for index in indices], groups), self._warn)
            answers.update(zip(indices, checked.points, strict=True))
            if checked.found:
                self._add(checked.found)
        return [answers[index] for index in range(len(points))]

    @property
    def size(self) -> int:
        return len(self._workers)

    @property
    def room(self) -> int:
        return sum(not worker.busy for worker in self._workers)

    def submit(self, task: Task) -> None:
        self._submitted = True
        self._idle().submit(task)

    def poll(self, timeout: float) -> list[Event]:
        wait(self._workers, timeout)
        if time.monotonic() - self._pruned > _SECONDS_BETWEEN_PRUNINGS:
            compilation_cache.prune()
            self._pruned = time.monotonic()
        return [event for worker in self._workers for event in worker.events()]

    def close(self) -> None:
        hurry = not self._submitted or any(worker.working for worker in self._workers)
        stop(self._workers, hurry=hurry)
        if not hurry:
            compilation_cache.prune()

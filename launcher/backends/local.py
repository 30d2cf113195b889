"""Workers on this machine."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from launcher.backends import compilation_cache, machine
from launcher.backends.source_files import read_sources
from launcher.backends.worker.group import make_worker
from launcher.backends.worker.handle import Worker, wait
from launcher.backends.worker.messages import Check, Checked
from launcher.backends.worker.shutdown import stop
from launcher.runs.choice import choice_of
from launcher.runs.events import Event, Task
from launcher.runs.spec import Job, Request, ResolvedJob
from launcher.sweeps.backend import Backend
from launcher.sweeps.options import SweepOptions
from launcher.sweeps.planner import Points

_SECONDS_BETWEEN_PRUNINGS = 60


def _resolved(request: Request, found: Checked) -> ResolvedJob:
    """The job with all its files as they are now, from which every later process starts."""
    job = replace(found.job, pickled=request.job.pickled) if isinstance(request.job, Job) else found.job
    resolved = ResolvedJob(request, job, found.git, found.gin_texts, found.modules)
    now, sources = time.time(), read_sources(resolved, lambda message: None).files
    sources.update({os.path.realpath(file): text for file, text in found.sources.items()})
    return replace(resolved, sources=sources, sources_taken=now)


def _extended(resolved: ResolvedJob, found: Checked) -> ResolvedJob:
    """With the Gin files that a point has chosen, and the modules that they import."""
    if (
        found.gin_texts.keys() <= resolved.gin_texts.keys()
        and found.modules.keys() <= resolved.modules.keys()
    ):
        return resolved
    sources = {os.path.realpath(file): text for file, text in found.sources.items()}
    return replace(
        resolved,
        gin_texts={**found.gin_texts, **resolved.gin_texts},
        modules={**found.modules, **resolved.modules},
        sources={**sources, **(resolved.sources or {})},
    )


class LocalBackend(Backend):
    """Runs tasks on `workers`. For any backend, it imports the job and checks points, with warnings to `warn`."""

    def __init__(self, workers: list[Worker], warn: Callable[[str], None], *, batches: bool = False) -> None:
        """`batches` says that the checks are to find the points that differ only in floats and the seed."""
        self._workers, self._warn, self._batches = workers, warn, batches
        self._pruned = time.monotonic()
        self._submitted = False
        shares = [share for worker in workers for share in worker.shares]
        self.description = machine.describe(shares, len(workers[0].shares))

    @classmethod
    def for_sweep(
        cls, request: Request, options: SweepOptions, most: int, warn: Callable[[str], None]
    ) -> "LocalBackend":
        """With at most `most` workers, which share this machine's cores and devices."""
        # For a sweep on a cluster, a worker here only checks points.
        each = request.options.processes if options.backend == "local" else 1
        cache = compilation_cache.environment()
        shares = [
            replace(share, environment={**share.environment, **cache})
            for share in machine.shares(options.workers, most, options.gpus_per_trial, each)
        ]
        workers = [
            make_worker(
                request, shares[start : start + each], timeout=options.timeout, isolate=options.isolate
            )
            for start in range(0, len(shares), each)
        ]
        return cls(
            workers, warn, batches=options.vmap or (request.options.fuse and options.backend == "slurm")
        )

    @property
    def resolved(self) -> ResolvedJob:
        """There is one after the first `check`."""
        assert isinstance(work := self._workers[0].work, ResolvedJob)
        return work

    def warm_up(self) -> None:
        """Has all workers import the job's libraries now, side by side."""
        for worker in self._workers:
            worker.supply.prepare(worker.work)

    def _idle(self) -> Worker:
        return next(worker for worker in self._workers if not worker.busy)

    def check(self, points: Points) -> list[tuple[str, str]]:
        """The planner's `Check`. One of the workers must be idle."""
        by_choice: dict[object, list[int]] = {}
        for index, point in enumerate(points):
            by_choice.setdefault(choice_of(point), []).append(index)
        answers: dict[int, tuple[str, str]] = {}
        for indices in by_choice.values():
            found = self._idle().check(Check([points[index] for index in indices], self._batches), self._warn)
            answers.update(zip(indices, found.points, strict=True))
            work = self._workers[0].work
            work = _extended(work, found) if isinstance(work, ResolvedJob) else _resolved(work, found)
            for worker in self._workers:
                worker.work = work
        return [answers[index] for index in range(len(points))]

    def check_tracing(self, batch: Points) -> None:
        """Raises `UsageError` if `--vmap` cannot trace the job for these points."""
        self._idle().check(Check(batch, batches=False, trace=True), self._warn)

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

"""`launcher.sweep`: puts the sampler, the planner and the backend together, and starts the loop.

Nothing here imports JAX, or the job.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from launcher.backends.local import LocalBackend
from launcher.backends.machine import warn_if_held
from launcher.driver.parents import read_parents
from launcher.driver.request import make_request
from launcher.driver.sweep_arguments import SweepRequest, pruning_of, read_sweep
from launcher.errors import say, warn
from launcher.job.process import signals
from launcher.runs.folder import HIDDEN, contest_folder, earlier_record, true_record, writable_output_dir
from launcher.runs.options import BindingOptions, RunOptions, takes
from launcher.runs.run import Run
from launcher.runs.spec import Job, Request
from launcher.storage.files.atomic import remove
from launcher.storage.files.paths import Location, as_path, list_names
from launcher.sweeps.announce import announce
from launcher.sweeps.backend import Backend
from launcher.sweeps.loop import SweepLoop
from launcher.sweeps.options import SpaceOptions, SweepOptions
from launcher.sweeps.planner import Planner, by_batch
from launcher.sweeps.progress import Progress
from launcher.sweeps.repeated_trials import remark_on_repeats
from launcher.sweeps.sampler import FixedSampler, Sampler
from launcher.sweeps.tuning.pruned_sampler import PrunedSampler
from launcher.sweeps.tuning.search import Search

if TYPE_CHECKING:
    from launcher.analysis.study import Runs


@dataclass(frozen=True)
class SweepResult:
    ids: list[str]
    succeeded: bool
    """Whether every trial that ran is done or pruned."""
    conclusion: str


def _cluster(request: Request, options: SweepOptions, search: Search | None) -> Backend | None:
    """The backend, unless it is the local one. Made before the job's slow import, so that it fails early."""
    if options.backend == "slurm":
        from launcher.backends.slurm.backend import SlurmBackend

        return SlurmBackend(request, options, is_adaptive=search is not None)
    if options.backend == "dask" and not options.dry_run:
        from launcher.backends.dask.backend import DaskBackend

        return DaskBackend(request.output_dir, options)
    return None


def _sampler(planner: Planner, sweep: SweepRequest, ids: list[str], local: LocalBackend) -> Sampler:
    if sweep.search:
        from launcher.sweeps.tuning.search_sampler import SearchSampler

        return SearchSampler(planner, sweep.search, sweep.points)
    plan = planner.plan(sweep.points, ids)
    options, batches = sweep.options, by_batch(plan.trials)
    # A single batch is traced before its trials begin anyway. A login node may lack the job's data and devices.
    if options.vmap and (options.dry_run or (options.backend == "local" and len(batches) > 1)):
        for batch in batches:
            local.check_tracing([trial.point for trial in batch])
    announce(plan, planner)
    if sweep.aim:
        return PrunedSampler(planner, plan, sweep.aim)
    return FixedSampler(planner, plan.trials, list(plan.points))


def _starts_afresh(planner: Planner) -> bool:
    """Whether the runs of earlier sweeps are to be redone, or are gone. A shard redoes only some of them."""
    redoes = planner.options.rerun in ("all", "stale") and planner.options.shard is None
    return redoes or set(list_names(planner.output_dir)) <= {HIDDEN}


def _close(backend: Backend) -> None:
    with signals.held():
        backend.close()


def run_sweep(request: Request, sweep: SweepRequest) -> SweepResult:
    """Runs what is left of the sweep."""
    points, options, search = sweep.points, sweep.options, sweep.search
    to_check, most, said = points, len(points), set()
    if search:
        from launcher.sweeps.tuning.search_sampler import check_search

        to_check, most = (
            check_search(search, points, options),
            int(min(search.samples * len(points), sys.maxsize)),
        )

    def warn_once(text: str) -> None:
        if text not in said:
            said.add(text)
            warn(text)

    with signals.interruptible(), contextlib.ExitStack() as stack:
        if cluster := _cluster(request, options, search):
            stack.callback(_close, cluster)
        elif not options.dry_run:
            warn_if_held(warn)
        # A sweep on a cluster has one local worker too, which only checks its points.
        local = LocalBackend.for_sweep(request, options, 1 if cluster else most, warn_once)
        stack.callback(_close, local)
        if not options.dry_run and len(list_names(request.output_dir)) < most:
            local.warm_up()
        checked, backend = local.check(to_check), cluster or local
        pruning = pruning_of(local.resolved, sweep)
        planner = Planner(local.resolved, options, local.check, backend, pruning, sweep.deadline)
        sampler = _sampler(planner, sweep, planner.note(checked), local)
        if cluster and not search:
            _close(local)
        progress = Progress(sampler.trials_to_come, planner.output_dir, said=said)
        progress.is_open_ended = bool(search and search.samples == math.inf)
        if sampler.trials_to_come and not options.dry_run:
            writable_output_dir(request.output_dir)
            if pruning and _starts_afresh(planner):
                remove(contest_folder(planner.output_dir, pruning.contest))
            backend.start(local.resolved)
            with progress:
                loop = SweepLoop(sampler, backend, progress, options, sweep.deadline)
                loop.run(leave=lambda: options.detach and not sampler.trials_to_come)
            _say_what_is_left(progress, planner)
        is_over = not options.dry_run and not options.detach
        return SweepResult(sampler.ids, not progress.failed, sampler.conclusion() if is_over else "")


def _say_what_is_left(progress: Progress, planner: Planner) -> None:
    records = (earlier_record(planner.output_dir / id) for id in progress.remarked)
    if remark := remark_on_repeats(filter(None, records)):
        say(remark)
    if count := progress.unstarted:
        say(
            f"--budget: {count} trial{' was' if count == 1 else 's were'} not started. {planner.options.how_to_go_on}"
        )
    if (
        planner.options.detach and planner.options.rerun != "all"
    ):  # With --rerun all it would submit them again.
        say("The same command without --detach waits for them.")


def collect(output_dir: Location, ids: Iterable[str], job: Job | None = None) -> "Runs":
    from launcher.analysis.study import Runs

    root = as_path(output_dir)
    records = ((root / id, earlier_record(root / id)) for id in ids)
    return Runs((Run(folder, true_record(folder, record)) for folder, record in records if record), job)


@takes(BindingOptions, SpaceOptions, RunOptions, SweepOptions, without=["distributed"])
def sweep(
    job: Callable[..., Any] | str,
    space: Iterable[Mapping[str, Any]] | None = None,
    output_dir: Location = "runs",
    *,
    parent: Any = None,
    **keywords: Any,
) -> "Runs":
    """Runs `job` at each point of `space` in worker processes, skipping finished trials, and returns the runs.

    `space` is any iterable of dicts. Each keyword is the flag of `launcher sweep` with the same name. A trial
    that fails is reported and comes back with its status; it raises nothing. `scheduler` may also be a
    `distributed.Client`. With `detach`, only the runs that have begun come back.
    """
    from launcher.driver.for_workers import for_workers
    from launcher.job.code.importing import stop_if_importing

    stop_if_importing()
    request = make_request("", output_dir, keywords)
    asked = read_sweep(space, keywords, read_parents(parent, output_dir))
    # The choices of a search travel to the workers as the values of points do.
    choices = asked.search.options if asked.search else []
    request, fit = for_workers(request, job, [*choices, *asked.points])
    searched = asked.search and asked.search.with_options(fit[: len(choices)])
    result = run_sweep(request, replace(asked, points=fit[len(choices) :], search=searched))
    if result.conclusion:
        say(result.conclusion)
    return collect(request.output_dir, result.ids, request.job if isinstance(request.job, Job) else None)

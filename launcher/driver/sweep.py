"""Many trials, in other processes. Nothing here imports JAX, or the job."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from launcher.backends.local import LocalBackend
from launcher.driver.arguments import Hparams, Locations, make_setup
from launcher.errors import warn
from launcher.job.process import signals
from launcher.runs.events import Backend
from launcher.runs.folder import earlier_record, true_record, writable_output_dir
from launcher.runs.run import Run
from launcher.runs.spec import Setup
from launcher.storage.files.paths import Location, as_path, list_names
from launcher.sweeps.announce import Outcome, announce, say
from launcher.sweeps.loop import Dispatcher
from launcher.sweeps.options import SweepOptions
from launcher.sweeps.planner import parse_shard, plan_sweep
from launcher.sweeps.progress import Progress
from launcher.sweeps.spaces.search import Search, parse_search
from launcher.sweeps.spaces.space import collect_points

if TYPE_CHECKING:
    from launcher.analysis.study import Runs
    from launcher.backends.dask.backend import DaskBackend

Points = Sequence[Mapping[str, Any]]


def _close(backend: Backend) -> None:
    with signals.held():
        backend.close()


def _reach_cluster(setup: Setup, options: SweepOptions, stack: contextlib.ExitStack) -> Any:
    """Fails before the job has been imported, which may be slow. For Dask, returns the client."""
    if options.backend == "slurm":
        from launcher.backends.slurm import commands, ledger

        commands.check_available(ledger.ledger_folder(setup.output_dir))
    if options.backend == "dask" and not options.dry_run:
        from launcher.backends.dask.backend import connected

        return stack.enter_context(connected(options.scheduler))
    return None


def _dask_backend(
    client: Any, setup: Setup, options: SweepOptions, stack: contextlib.ExitStack
) -> "DaskBackend":
    from launcher.backends.dask.backend import DaskBackend
    from launcher.backends.source_bundle import pack

    packed = pack(setup, warn, timeout=options.timeout, isolate=options.isolate)
    backend = DaskBackend(client, setup.output_dir, packed, workers=options.workers)
    stack.callback(_close, backend)
    backend.start()
    return backend


@contextlib.contextmanager
def _dispatching(backend: Backend, progress: Progress, options: SweepOptions) -> Iterator[Dispatcher]:
    dispatcher = Dispatcher(backend, progress, retries=options.retries, fail_fast=options.fail_fast)
    with progress:
        try:
            yield dispatcher
        except KeyboardInterrupt:
            progress.say(f"Interrupted after {progress.done} of {progress.total}. {options.how_to_go_on}")
            raise
        if dispatcher.stopped and (unfinished := progress.total - progress.done - progress.failed):
            progress.say(f"--fail_fast: stopped with {unfinished} of {progress.total} unfinished.")


def _planner(setup: Setup, options: SweepOptions, most: int, stack: contextlib.ExitStack) -> LocalBackend:
    """The local workers. A sweep on a cluster has one too, which only checks its points."""
    local = LocalBackend(
        setup,
        workers=options.workers,
        most=most if options.backend == "local" else 1,
        timeout=options.timeout,
        isolate=options.isolate,
    )
    stack.callback(_close, local)
    if not options.dry_run and len(list_names(setup.output_dir)) < most:
        local.warm_up()
    return local


def _run_points(setup: Setup, points: Points, options: SweepOptions, stack: contextlib.ExitStack) -> Outcome:
    client = _reach_cluster(setup, options, stack)
    local = _planner(setup, options, len(points), stack)
    setup, ids, notices = local.check(points)
    for notice in notices:
        warn(notice)
    if options.backend != "local":
        _close(local)
    plan = plan_sweep(setup, points, ids, rerun=options.rerun, shard=parse_shard(options.shard))
    if options.backend == "slurm":
        from launcher.backends.slurm.backend import sweep_on_slurm

        return sweep_on_slurm(setup, plan, options, notices)
    if not plan.trials or options.dry_run:
        announce(plan, setup.output_dir, dry_run=options.dry_run)
        return Outcome(list(plan.points), True)

    output_dir = writable_output_dir(setup.output_dir)
    backend = local if client is None else _dask_backend(client, setup, options, stack)
    announce(plan, setup.output_dir, dry_run=False)
    progress = Progress(len(plan.trials), output_dir, said=notices)
    with _dispatching(backend, progress, options) as dispatcher:
        dispatcher.add(options.tasks(plan.trials, backend.size))
        dispatcher.run()
    return Outcome(list(plan.points), not progress.failed)


def _run_search(
    setup: Setup, search: Search, points: Points, options: SweepOptions, stack: contextlib.ExitStack
) -> Outcome:
    from launcher.sweeps.search_sampler import Searcher, check_search

    examples = check_search(search, points, options)
    client = _reach_cluster(setup, options, stack)
    local = _planner(setup, options, search.samples * len(points), stack)
    setup, _, notices = local.check(examples)
    for notice in notices:
        warn(notice)
    searcher = Searcher(setup, search, points, options, local.identify)
    if not searcher.trials_left or options.dry_run:
        return searcher.outcome(succeeded=True)

    output_dir = writable_output_dir(setup.output_dir)
    backend = local if client is None else _dask_backend(client, setup, options, stack)
    progress = Progress(searcher.trials_left, output_dir, said=notices)
    with _dispatching(backend, progress, options) as dispatcher:
        searcher.run(backend, dispatcher, progress)
    return searcher.outcome(succeeded=not progress.failed)


def run_sweep(setup: Setup, points: Points, options: SweepOptions, search: Search | None = None) -> Outcome:
    """Runs what is left of the sweep. With a `search`, each of its settings is tried at all of `points`."""
    with signals.interruptible(), contextlib.ExitStack() as stack:
        if search:
            return _run_search(setup, search, points, options, stack)
        return _run_points(setup, points, options, stack)


def collect(output_dir: Location, ids: Iterable[str]) -> "Runs":
    from launcher.analysis.study import Runs

    root = as_path(output_dir)
    records = ((root / id, earlier_record(root / id)) for id in ids)
    return Runs(Run(folder, true_record(folder, record)) for folder, record in records if record)


def sweep(
    job: Callable[..., Any] | str,
    space: Iterable[Mapping[str, Any]] | None = None,
    output_dir: Location = "runs",
    *,
    hparams: Hparams = None,
    gin_files: Locations = (),
    gin_bindings: str | Iterable[str] = (),
    gin_search_paths: Locations = (),
    strict: bool = False,
    compression: str | None = None,
    keep_bits: int | None = None,
    grid: Any = (),
    zip: Any = (),
    random: Any = (),
    samples: int | None = None,
    points: Any = (),
    search: Any = (),
    minimize: str | None = None,
    maximize: str | None = None,
    workers: int | None = None,
    isolate: bool = False,
    fuse: bool = False,
    fuse_check: bool = True,
    backend: str = "local",
    scheduler: Any = None,
    slurm: Any = None,
    trials_per_task: int | None = None,
    detach: bool = False,
    shard: str | tuple[int, int] | None = None,
    dry_run: bool = False,
    rerun: str | None = None,
    timeout: float | None = None,
    retries: int = 0,
    fail_fast: bool = False,
) -> "Runs":
    """Runs `job` at each point of `space` in worker processes, skipping finished trials, and returns the runs.

    `space` is any iterable of dicts. Each keyword is the flag of `launcher sweep` with the same name. A trial
    that fails is reported and comes back with its status; it raises nothing. `scheduler` may also be a
    `distributed.Client`. With `detach`, only the runs that have begun come back.
    """
    from launcher.driver.python_values import for_workers
    from launcher.job.code.importing import stop_if_importing

    stop_if_importing()
    options = SweepOptions(
        workers=workers,
        isolate=isolate,
        fuse=fuse,
        fuse_check=fuse_check,
        backend=backend,
        scheduler=scheduler,
        slurm=slurm,
        trials_per_task=trials_per_task,
        detach=detach,
        shard=shard,
        dry_run=dry_run,
        rerun=rerun,
        timeout=timeout,
        retries=retries,
        fail_fast=fail_fast,
    )
    setup = make_setup(
        "",
        hparams=hparams,
        gin_files=gin_files,
        gin_bindings=gin_bindings,
        gin_search_paths=gin_search_paths,
        output_dir=output_dir,
        strict=strict,
        compression=compression,
        keep_bits=keep_bits,
    )
    searched = parse_search(search, minimize=minimize, maximize=maximize, samples=samples, random=random)
    draws = None if searched else samples
    listed = collect_points(space, grid=grid, zip=zip, random=random, samples=draws, points=points)
    # The options of a search travel to the workers as the values of points do.
    choices = searched.options if searched else {}
    setup, (choices, *fit) = for_workers(setup, job, [choices, *listed])
    outcome = run_sweep(setup, fit, options, searched and searched.with_options(choices))
    if outcome.conclusion:
        say(outcome.conclusion)
    return collect(setup.output_dir, outcome.ids)

"""Runs many trials in worker processes. Finished trials are skipped, so the same command resumes.

    launcher sweep [JOB] --grid 'lr: geomspace(1e-4, 1e-1, 16), seed: range(4)' [FLAGS]

JOB is as for `launcher run`. Several space flags multiply. The exit status is 1 if a trial failed.
"""

import sys
from collections.abc import Callable
from typing import Any

from absl import flags

from launcher.cli.flags import job_flags, run_flags
from launcher.sweeps.options import SweepOptions

_SPACES = {
    "grid": (
        "Every combination of 'lr: [1e-3, 1e-2], seed: range(4)'. Also linspace(a, b, n), geomspace(a, b, n), "
        "and 'gin_file: [a.gin, b.gin]'."
    ),
    "zip": "Lists that vary together: 'width: [32, 64], depth: [2, 4]'.",
    "case": "A grid for one choice: 'opt: @sgd, momentum: [0, 0.9]'. Repeated, the cases add up.",
    "random": "Draws, with --samples: 'lr: loguniform(1e-4, 1e-1)'. Also uniform(a, b), randint(a, b), choice(x, y).",
    "points": "A file of trials: a YAML list, JSON Lines, CSV or TSV. - is stdin.",
}
_OTHER_FLAGS = {
    "samples": "How many points --random draws, or --search tries. Raising it keeps the earlier ones.",
    "search": "As --random, but each draw learns from the results so far.",
    "minimize": "The metric that --search or --prune is to make small.",
    "maximize": "The metric that --search or --prune is to make large.",
    "sampler": "How --search chooses: tpe (the default), gp, cmaes or qmc.",
    "prune": "End the trials whose logged metric falls behind the others'.",
    "pruner": "The rule of --prune: halving (the default) or median.",
    "prune_after": "The first step at which --prune compares trials.",
    "budget": "Start no new trial after this time, such as 2h or 1h30m.",
    "workers": "Worker processes. By default one per GPU, or else one per core. On a cluster, the most to use at once.",
    "gpus_per_trial": "How many GPUs each trial gets, or all. By default one for each of its processes.",
    "isolate": "Give each trial a process of its own.",
    "fuse": "Compile once for all trials that differ only in numbers or the seed. The last digits may change.",
    "fuse_check": "With --fuse, run a whole job as one program without first comparing it with real trials.",
    "backend": "Where trials run: local, dask or slurm.",
    "scheduler": "The address of the Dask scheduler.",
    "slurm": "Options of sbatch: 'partition: gpu, time: 60, gpus: 1'.",
    "trials_per_task": "How many trials share a Slurm task. By default one, or one fused group.",
    "detach": "Submit to Slurm and return.",
    "shard": "I/N: run only this part of the trials.",
    "dry_run": "Check the sweep, and list what would run and what is done.",
    "rerun": "Also redo finished trials: 'stale' (the code has changed) or 'all'. 'pruned' takes those to their end.",
    "timeout": "Kill a trial after this many seconds.",
    "retries": "Try a trial that fails or is killed this many more times.",
    "fail_fast": "Stop the sweep at the first failure.",
}
_KINDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*_SPACES, "search", "slurm"], flags.DEFINE_multi_string),
    **dict.fromkeys(["samples", "workers", "trials_per_task", "retries"], flags.DEFINE_integer),
    **dict.fromkeys(
        ["isolate", "fuse", "fuse_check", "detach", "dry_run", "fail_fast", "prune"], flags.DEFINE_bool
    ),
    **dict.fromkeys(["timeout", "prune_after"], flags.DEFINE_float),
}
_MOST_SUMMARISED = 2000


def define(values: flags.FlagValues) -> None:
    job_flags.define_bindings(values)
    for name, text in {**_SPACES, **_OTHER_FLAGS}.items():
        kind = _KINDS.get(name, flags.DEFINE_string)
        default = [] if kind is flags.DEFINE_multi_string else getattr(SweepOptions, name, None)
        kind(name, default, text, flag_values=values)
    job_flags.define_results(values)
    run_flags.define_parent(values)


def main(args: list[str], values: flags.FlagValues, function: Callable[..., Any] | None) -> int:
    from launcher.driver.arguments import make_setup
    from launcher.driver.sweep import collect, run_sweep
    from launcher.driver.sweep_arguments import read_request

    job = job_flags.job_argument(args, function)
    setup = make_setup(job if isinstance(job, str) else "", **job_flags.keywords(values))
    request = read_request(None, {name: values[name].value for name in values}, run_flags.parents(values))
    if function:
        from launcher.driver.for_workers import for_workers

        setup = for_workers(setup, function, [])[0]
    result = run_sweep(setup, request)
    ids, options = result.ids, request.options
    if ids and not options.dry_run and not options.detach:
        from launcher.analysis.tables.render import print_summary

        if len(ids) > _MOST_SUMMARISED:
            print(f"The first {_MOST_SUMMARISED} of {len(ids)} trials:")
        print_summary(collect(setup.output_dir, ids[:_MOST_SUMMARISED]), sys.stdout)
    if result.conclusion:
        print(result.conclusion)
    return 0 if result.succeeded else 1

"""Runs a job once, in this process. The last line of stdout is the run's folder.

Usage: launcher run [JOB] [FLAGS]

JOB is path/file.py:function, package.module:function, or one of the built-in mlp (the default), mcmc, vae
and particles.
"""

import sys
from collections.abc import Callable
from typing import Any

from absl import flags

from launcher.cli import job_flags
from launcher.errors import warn

_MOST_METRICS = 12


def define(values: flags.FlagValues) -> None:
    job_flags.define_bindings(values)
    job_flags.define_results(values)
    flags.DEFINE_bool(
        "fuse", False, "Reuse the programs that earlier runs compiled with other numbers.", flag_values=values
    )
    flags.DEFINE_bool("pdb_post_mortem", False, "Open the debugger where the job fails.", flag_values=values)


def _debug(error: BaseException) -> None:
    import pdb

    pdb.post_mortem(error.__traceback__)


def main(args: list[str], values: flags.FlagValues, function: Callable[..., Any] | None) -> int:
    from launcher.driver.arguments import make_setup
    from launcher.driver.run import run_once
    from launcher.job.code.locate import job_of

    job = job_flags.job_argument(args, function)
    setup = make_setup(job if isinstance(job, str) else job_of(job)[0], **job_flags.keywords(values))
    run, error = run_once(setup, warn, function, _debug if values.pdb_post_mortem else lambda error: None)
    record = run._record
    if record["error"] and (error is None or isinstance(error, OSError)):
        print(f"launcher: {record['error']['message']}", file=sys.stderr)
    metrics = list(run.metrics.items())
    print(f"\n{record['job']['name']}: {run.status} after {record['seconds']:.1f} s")
    for name, value in metrics[:_MOST_METRICS]:
        print(f"  {name}: {value:.6g}" if isinstance(value, float) else f"  {name}: {value!r}")
    if len(metrics) > _MOST_METRICS:
        print(f"  and {len(metrics) - _MOST_METRICS} more")
    if record["non_finite"]:
        print(f"  NaN or inf in: {', '.join(record['non_finite'][:_MOST_METRICS])}")
    print(run.dir)
    if isinstance(error, KeyboardInterrupt):
        raise error
    return 0 if run.status == "done" else 1

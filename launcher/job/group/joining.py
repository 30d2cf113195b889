"""Decides what part this process plays in a group, and begins a run accordingly."""

import contextlib

from launcher.config.active import activated
from launcher.config.children.parent import configuring_children
from launcher.jax_compat import distributed
from launcher.job.attempt import Attempt
from launcher.job.code.importing import imported_module
from launcher.job.current import RunContext, current_run, running
from launcher.job.group.shared_attempt import begin_together
from launcher.job.loaded_job import LoadedJob, Plan
from launcher.runs.options import RunOptions
from launcher.runs.spec import Trial
from launcher.storage.run_outputs import RunOutputs


def managed(options: RunOptions) -> contextlib.AbstractContextManager[None]:
    """Goes around the import and the call of the job."""
    role: distributed.Role = (
        "member" if options.distributed else "planner" if options.processes > 1 else "alone"
    )
    return distributed.managed(role, lambda: current_run().stopping)


def begin(loaded: LoadedJob, plan: Plan, trial: Trial | None = None, *, has_joined: bool = False) -> Attempt:
    """`has_joined` says that the job has made this process one of a group, all of which run it."""

    def call_job() -> None:
        with (
            activated(plan.configuration),
            configuring_children(plan.configuration, imported_module(loaded.job)),
            running(RunContext(None, 0, RunOutputs(None), on_use=distributed.refuse)),
        ):
            loaded.function()

    if loaded.options.distributed:
        distributed.join(call_job)
    elif not has_joined:
        return Attempt.begin(loaded, plan, trial)
    distributed.keep_group()
    return begin_together(loaded, plan, trial)

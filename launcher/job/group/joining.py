"""Decides what part this process plays in a group, and begins a run accordingly."""

import contextlib

from launcher.config.active import activated
from launcher.config.children.parent import configuring_children
from launcher.jax_compat import distributed
from launcher.job.attempt import Attempt
from launcher.job.code.importing import imported_module
from launcher.job.current import RunContext, current_run, running
from launcher.job.group.shared_attempt import begin_together
from launcher.job.loaded_job import Plan, Session
from launcher.runs.spec import Setup, Trial
from launcher.storage.run_outputs import Journal


def managed(setup: Setup) -> contextlib.AbstractContextManager[None]:
    """Goes around the import and the call of the job."""
    role: distributed.Role = "member" if setup.distributed else "planner" if setup.processes > 1 else "alone"
    return distributed.managed(role, lambda: current_run().stopping)


def begin(session: Session, plan: Plan, trial: Trial | None = None, *, has_joined: bool = False) -> Attempt:
    """`has_joined` says that the job has made this process one of a group, all of which run it."""

    def call_job() -> None:
        with (
            activated(plan.configuration),
            configuring_children(plan.configuration, imported_module(session.job)),
            running(RunContext(None, 0, Journal(None), on_use=distributed.refuse)),
        ):
            session.function()

    if session.setup.distributed:
        distributed.join(call_job)
    elif not has_joined:
        return Attempt.begin(session, plan, trial)
    distributed.keep_group()
    return begin_together(session, plan, trial)

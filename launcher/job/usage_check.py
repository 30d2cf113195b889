"""Whether the bindings reached a job that has returned: what the user should hear, and what fails the run."""

from dataclasses import dataclass

from launcher.config.active import Usage
from launcher.config.usage_report import lost_bindings, unseeded, unused_bindings
from launcher.job.loaded_job import LoadedJob, Plan
from launcher.runs.record import RecordedError


@dataclass(frozen=True)
class UsageCheck:
    unused: tuple[dict[str, str], ...] = ()
    """The record's field."""
    remarks: tuple[str, ...] = ()
    error: RecordedError | None = None


def check_usage(loaded: LoadedJob, plan: Plan, usage: Usage, *, resumes: bool) -> UsageCheck:
    """A resumed job is excused for an unused binding, which its first attempt may have used."""
    unused, since = (
        unused_bindings(plan.configuration, usage),
        " since the run was resumed" if resumes else "",
    )
    remarks = [f"Unused binding {item['key']} ({item['origin']}){since}: {item['reason']}" for item in unused]
    remarks += [
        f"The run's seed did not reach {key}. To pass it on, bind '{key}: %seed'."
        for key in unseeded(plan.configuration, usage)
    ]
    error = None
    if loaded.parent and (lost := lost_bindings(plan.configuration, usage, loaded.parent.hparams)):
        message = (
            f"the job ran without its parent's {', '.join(lost)}, since the function or its value was "
            "not known at the start. Import its module at the top of the job's file, or bind it yourself."
        )
        error = RecordedError("LostBindings", message)
    elif unused and loaded.options.strict and not resumes:
        message = f"--strict, and never used: {', '.join(item['key'] for item in unused)}"
        error = RecordedError("UnusedBindings", message)
    return UsageCheck(tuple(unused), tuple(remarks), error)

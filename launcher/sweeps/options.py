"""The flags that say how a sweep's trials execute, checked against each other."""

from dataclasses import dataclass, fields
from typing import Any

from launcher.config.values import untyped
from launcher.errors import UsageError, did_you_mean
from launcher.runs.events import Task
from launcher.runs.spec import Trial
from launcher.sweeps.planner import parse_shard

_BACKENDS = ("local", "dask", "slurm")
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(["workers", "trials_per_task", "retries"], (int, "an int")),
    "timeout": (int | float, "a number of seconds"),
    "shard": (str | tuple, "text such as '0/2', or a tuple such as (0, 2)"),
}


@dataclass(frozen=True)
class SweepOptions:
    """None of it changes an id."""

    workers: int | None = None
    isolate: bool = False
    fuse: bool = False
    fuse_check: bool = True
    backend: str = "local"
    scheduler: Any = None
    slurm: Any = None
    trials_per_task: int | None = None
    detach: bool = False
    shard: str | tuple[int, int] | None = None
    dry_run: bool = False
    rerun: str | None = None
    timeout: float | None = None
    retries: int = 0
    fail_fast: bool = False

    def __post_init__(self) -> None:
        self._check_types()
        parse_shard(self.shard)
        if self.workers is not None and self.workers < 1:
            raise UsageError(
                f"--workers {self.workers}: give 1 or more, or leave it out to suit the machine."
            )
        if self.fuse and self.isolate:
            raise UsageError(
                "--fuse runs many trials as one computation, and --isolate gives each its own process. "
                "Leave one out."
            )
        if not self.fuse_check and not self.fuse:
            raise UsageError("--nofuse_check has no effect without --fuse. Add --fuse, or leave it out.")
        if self.rerun not in (None, "stale", "all"):
            raise UsageError(f"--rerun {self.rerun}: write --rerun stale or --rerun all.")
        if self.timeout is not None and not self.timeout > 0:
            raise UsageError(f"--timeout {self.timeout}: give a positive number of seconds, or leave it out.")
        if self.retries < 0:
            raise UsageError(f"--retries {self.retries}: give 0 or more.")
        self._check_backend()

    def _check_types(self) -> None:
        """The command line has converted its flags, but Python's keywords come as they were written."""
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if getattr(value, "shape", None) == ():  # NumPy's scalars.
                object.__setattr__(self, name, value := value.item())
            if isinstance(field.default, bool) and not (isinstance(value, int) and value in (0, 1)):
                raise UsageError(f"{name}={value!r:.80}: give True or False.")
            kind, wanted = _KINDS.get(name, (None, ""))
            if kind and (isinstance(value, bool) or not isinstance(value, kind)):
                raise UsageError(f"{name}={value!r:.80}: give {wanted}.")

    def _check_backend(self) -> None:
        if not isinstance(self.backend, str):
            raise UsageError(
                "backend is 'local', 'dask' or 'slurm'. For a Client, write backend='dask', scheduler=client."
            )
        if self.backend not in _BACKENDS:
            raise UsageError(
                f"--backend {self.backend}: write local, dask or slurm.{did_you_mean(self.backend, _BACKENDS)}"
            )
        for flag, backend, given in (
            ("scheduler", "dask", self.scheduler is not None),
            ("slurm", "slurm", bool(self.slurm)),
            ("trials_per_task", "slurm", self.trials_per_task is not None),
            ("detach", "slurm", self.detach),
        ):
            if given and self.backend != backend:
                raise UsageError(f"--{flag} is for --backend {backend}. Add that, or leave --{flag} out.")
        if self.backend == "dask" and self.scheduler in (None, ""):
            raise UsageError("--backend dask needs a running cluster. Add --scheduler tcp://HOST:PORT.")
        if self.trials_per_task is not None and self.trials_per_task < 1:
            raise UsageError(f"--trials_per_task {self.trials_per_task}: give 1 or more.")
        if self.detach and self.fail_fast:
            raise UsageError(
                "--fail_fast needs the sweep to watch its jobs, and --detach leaves. Leave one out."
            )
        if self.slurm:
            from launcher.backends.slurm.options import parse_options

            parse_options(self.slurm)

    @property
    def how_to_go_on(self) -> str:
        """What to tell the user of a sweep that has stopped short."""
        if self.rerun == "all":
            return (
                "The same command would start over. Without --rerun all it runs only the unfinished trials, and "
                "those that were not reached keep their earlier results."
            )
        return "The same command goes on from here."

    def tasks(self, trials: list[Trial], workers: int) -> list[Task]:
        if self.fuse:
            from launcher.driver.fusing import fused_tasks

            return fused_tasks(trials, max(workers, 1), check=self.fuse_check)
        return [Task((trial,)) for trial in (_seed_by_seed(trials) if workers > 1 else trials)]


def _seed_by_seed(trials: list[Trial]) -> list[Trial]:
    """Trials that differ only in their seed compile the same programs, so they should not run side by side."""
    order: dict[str, int] = {}
    return sorted(
        trials, key=lambda trial: order.setdefault(repr(untyped(trial.point.get("seed"))), len(order))
    )

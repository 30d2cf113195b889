"""The flags that say how a sweep's trials execute, checked against each other."""

import math
import re
from dataclasses import dataclass, fields
from typing import Any

from launcher.errors import UsageError, did_you_mean

_BACKENDS = ("local", "dask", "slurm")
_PRUNERS = ("halving", "median")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME = r"([0-9]+(?:\.[0-9]+)?) ?([smhd]) ?"
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(["workers", "trials_per_task", "retries"], (int, "an int")),
    "timeout": (int | float, "a number of seconds"),
    "prune_after": (int | float, "a step"),
    "budget": (str | int | float, "text such as '2h', or a number of seconds"),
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
    gpus_per_trial: int | str | None = None
    prune: bool = False
    pruner: str | None = None
    prune_after: float | None = None
    budget: str | float | None = None

    def __post_init__(self) -> None:
        self._check_types()
        parse_shard(self.shard)
        if self.workers is not None and self.workers < 1:
            raise UsageError(
                f"--workers {self.workers}: give 1 or more, or leave it out to suit the machine."
            )
        if (gpus := self.gpus_per_trial) not in (None, "all"):
            if not (str(gpus).isdecimal() and int(str(gpus))):
                raise UsageError(f"--gpus_per_trial {gpus}: give a number, 1 or more, or all.")
            object.__setattr__(self, "gpus_per_trial", int(str(gpus)))
        if not self.fuse_check and not self.fuse:
            raise UsageError("--nofuse_check has no effect without --fuse. Add --fuse, or leave it out.")
        if self.rerun not in (None, "stale", "pruned", "all"):
            raise UsageError(f"--rerun {self.rerun}: write --rerun stale, --rerun pruned or --rerun all.")
        if self.timeout is not None and not self.timeout > 0:
            raise UsageError(f"--timeout {self.timeout}: give a positive number of seconds, or leave it out.")
        if self.retries < 0:
            raise UsageError(f"--retries {self.retries}: give 0 or more.")
        self._check_backend()
        self._check_pruning()
        if self.budget is not None and not 0 < self.budget_seconds < math.inf:
            raise UsageError(
                f"--budget {self.budget}: give a time with its unit, such as 90s, 45m, 2h, 1h30m or 2d."
            )

    @property
    def budget_seconds(self) -> float:
        """0 if `budget` is not a time."""
        if not isinstance(self.budget, str):
            return self.budget or 0
        parts = re.findall(_TIME, self.budget) if re.fullmatch(f"(?:{_TIME})+", self.budget) else ()
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)

    def _check_pruning(self) -> None:
        for flag in ("pruner", "prune_after"):
            if getattr(self, flag) is not None and not self.prune:
                raise UsageError(f"--{flag} has no effect without --prune. Add --prune, or leave it out.")
        if self.pruner not in (None, *_PRUNERS):
            hint = did_you_mean(str(self.pruner), _PRUNERS)
            raise UsageError(f"--pruner {self.pruner}: write halving or median.{hint}")
        if self.prune_after is not None:
            if not 0 <= self.prune_after < math.inf:
                raise UsageError(f"--prune_after {self.prune_after}: give a step, 0 or more.")
            object.__setattr__(self, "prune_after", float(self.prune_after))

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
        if self.gpus_per_trial is not None and self.backend != "local":
            remedy = (
                "--slurm 'gpus_per_task: N'"
                if self.backend == "slurm"
                else "Dask workers with that many GPUs"
            )
            raise UsageError(
                f"--gpus_per_trial shares out this machine's GPUs. Leave it out, and use {remedy}."
            )
        if self.backend == "dask" and self.scheduler in (None, ""):
            raise UsageError("--backend dask needs a running cluster. Add --scheduler tcp://HOST:PORT.")
        if self.trials_per_task is not None and self.trials_per_task < 1:
            raise UsageError(f"--trials_per_task {self.trials_per_task}: give 1 or more.")
        if self.detach and self.fail_fast:
            raise UsageError(
                "--fail_fast needs the sweep to watch its jobs, and --detach leaves. Leave one out."
            )

    @property
    def how_to_go_on(self) -> str:
        """What to tell the user of a sweep that has stopped short."""
        if self.rerun == "all":
            return (
                "The same command would start over. Without --rerun all it runs only the unfinished trials, and "
                "those that were not reached keep their earlier results."
            )
        return "The same command goes on from here."


def parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    """Shard N of N is shard 0, so that counting from 0 and counting from 1 both cover the sweep."""
    text = "/".join(map(str, shard)) if isinstance(shard, tuple) else shard or "0/1"
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 0 <= int(match[1]) <= int(match[2]) or int(match[2]) < 1:
        raise UsageError(f"--shard {shard}: write I/N with I from 0 to N-1, or from 1 to N, such as 2/4.")
    return int(match[1]) % int(match[2]), int(match[2])

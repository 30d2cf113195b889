"""Shares this machine's cores and devices among workers, without importing JAX to ask."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from launcher.errors import UsageError
from launcher.jax_compat import platforms
from launcher.job.process import cgroups
from launcher.job.process.accelerators import Gpus, tpu_chips, visible_gpus

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MEMORY_PER_PROCESS = 2**30
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@dataclass(frozen=True)
class MachineShare:
    """One process's share."""

    environment: Mapping[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    """XLA sizes its thread pools by the cores that it may use, and by nothing else."""
    kind: str = "core"
    """What the process computes on."""
    units: tuple[int, ...] = ()
    """Which of those it gets, counting from 0."""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _part(size: int, index: int, parts: int) -> range:
    """One of `parts` even parts of `range(size)`. If there are too many, they overlap."""
    start = index * size // parts
    return range(start, max((index + 1) * size // parts, start + 1))


def _unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in defaults.items() if name not in os.environ}


def _gpus_of_a_trial(gpus: Gpus, asked: int | str | None, processes: int) -> int:
    """0 for a trial that runs on something else."""
    there = len(gpus.names)
    if asked is None and not there:
        return 0
    given = f"--processes {processes}" if asked is None else f"--gpus_per_trial {asked}"
    wanted = processes if asked is None else there if asked == "all" else asked
    if not there:
        raise UsageError(
            f"{given}: JAX has no GPU here. Leave the flag out, or check nvidia-smi, CUDA_VISIBLE_DEVICES, "
            "JAX_PLATFORMS and that JAX's GPU plugin is installed."
        )
    if isinstance(wanted, str) or wanted < 1:
        raise UsageError(f"{given}: give 1 or more, or all.")
    if wanted > there:
        raise UsageError(
            f"{given}: a trial needs {wanted} GPUs, and only {there} can be seen here. Give at most {there}, "
            "or set JAX_PLATFORMS=cpu to use none."
        )
    if wanted % processes:
        raise UsageError(
            f"{given}: {_counted(wanted, 'GPU')} cannot be split evenly among --processes {processes}. "
            f"Give a multiple of {processes}."
        )
    return wanted


def _with_gpus(share: MachineShare, gpus: Gpus, units: range, *, is_shared: bool) -> MachineShare:
    names = [gpus.names[unit] for unit in units]
    if len(names) > 1 and any(name.startswith("MIG-") for name in names):
        raise UsageError(
            f"--gpus_per_trial: a process would get {len(names)} GPUs, but one that uses a MIG instance can use "
            f"no other. Give one for each process, or list only whole GPUs in {gpus.variable}."
        )
    # The first process would otherwise take most of a shared GPU's memory.
    defaults = _unless_set({_PREALLOCATE: "false"} if is_shared else {})
    environment = {**share.environment, **defaults, gpus.variable: ",".join(names)}
    return MachineShare(environment, kind="GPU", units=tuple(units))


def shares(
    workers: int | None, most: int, gpus_per_trial: int | str | None = None, processes: int = 1
) -> list[MachineShare]:
    """Shares for `workers` workers, or for as many as suit the machine, but for no more than `most`.

    Each worker has `processes` consecutive shares. Without `gpus_per_trial`, each process gets one GPU.
    """
    can_pin = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if can_pin else list(range(os.cpu_count() or 1))
    usable = int(min(len(cores), cgroups.core_limit()))
    gpus, chips = visible_gpus(), tpu_chips()
    if per_trial := _gpus_of_a_trial(gpus, gpus_per_trial, processes):
        room = len(gpus.names) // per_trial
    else:
        room = 1 if chips else min(usable, cgroups.memory()[1] // _MEMORY_PER_PROCESS) // processes
    count = max(min(room if workers is None else workers, most), 1) * processes
    if chips and count > 1:
        raise UsageError(
            f"{f'--processes {processes}' if processes > 1 else f'--workers {workers}'}: only one process at a "
            "time can use this machine's TPU. Leave the flag out, or set JAX_PLATFORMS=cpu to use the cores."
        )

    def share(index: int) -> MachineShare:
        threads = dict.fromkeys(_THREAD_VARIABLES, str(max(usable // count, 1))) if count > 1 else {}
        plain = MachineShare(_unless_set(threads), units=tuple(_part(usable, index, count)))
        if per_trial:
            places = room * processes
            units = _part(room * per_trial, index % places, places)
            return _with_gpus(plain, gpus, units, is_shared=count > places)
        if chips:
            return replace(plain, kind="TPU chip", units=tuple(range(chips)))
        own = tuple(cores[place] for place in _part(len(cores), index, count))
        return replace(plain, cores=own) if can_pin and 1 < count <= len(cores) else plain

    return [share(index) for index in range(count)]


def describe(shares: Sequence[MachineShare], processes: int = 1) -> str:
    """A sentence on what each trial gets, such as "2 workers, each with 2 GPUs."."""
    starts = range(0, len(shares), processes)
    trials = [
        {unit for share in shares[start : start + processes] for unit in share.units} for start in starts
    ]
    workers, kind = _counted(len(trials), "worker"), shares[0].kind
    in_all, fewest, most = len(set().union(*trials)), min(map(len, trials)), max(map(len, trials))
    if sum(map(len, trials)) > in_all:
        group = f" of {processes} processes" if processes > 1 else ""
        return f"{workers}{group}, which share {_counted(in_all, kind)}."
    group = f"{processes} processes and " if processes > 1 else ""
    amount = f"{fewest} or " * (fewest < most) + _counted(most, kind)
    return f"{workers}, {'each ' * (len(trials) > 1)}with {group}{amount}."


def warn_if_held(warn: Callable[[str], None]) -> None:
    """For a caller, such as a notebook, that has used the devices which its workers need."""
    held = platforms.started()
    # Workers inherit JAX_PLATFORMS, and not this setting.
    remedy = "Restart it, and call jax.config.update('jax_platforms', 'cpu') before it uses JAX"
    if "tpu" in held and tpu_chips():
        warn(f"This process holds the TPU, so the workers cannot use it. {remedy}. Or use launcher.run.")
    preallocates = os.environ.get(_PREALLOCATE, "").lower() not in ("false", "0")
    if held & {"cuda", "rocm"} and preallocates and visible_gpus().names:
        warn(
            "This process holds the GPU, with 75% of its memory by default, so the workers may run out. "
            f"{remedy}. Or start it with {_PREALLOCATE}=false."
        )

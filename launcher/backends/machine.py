"""Shares this machine's cores and devices among workers, without importing JAX to ask."""

import importlib.util
import math
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MEMORY_PER_WORKER = 2**30


@dataclass(frozen=True)
class MachineShare:
    """One worker's share."""

    environment: Mapping[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    """XLA sizes its thread pools by the cores that it may use, and by nothing else."""


def _core_limit() -> float:
    """A container's CPU quota, which the number of cores does not show."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(int(quota) // int(period), 1)
    except (OSError, ValueError):
        return math.inf


def _may_use_accelerator(*packages: str) -> bool:
    return os.environ.get("JAX_PLATFORMS") != "cpu" and any(map(importlib.util.find_spec, packages))


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that JAX would use, as entries for CUDA_VISIBLE_DEVICES."""
    if not _may_use_accelerator("jax_plugins"):
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, listed.split(",")) if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def shares(workers: int | None, most: int) -> list[MachineShare]:
    """Shares for `workers` workers, or for as many as suit the machine, but for no more than `most`."""
    can_pin = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if can_pin else list(range(os.cpu_count() or 1))
    usable = int(min(len(cores), _core_limit()))
    gpus = visible_gpus()
    if workers is None and gpus:
        workers = len(gpus)
    elif workers is None and _may_use_accelerator("libtpu", "jax_plugins") and _has_other_accelerator():
        workers = 1
    elif workers is None:
        workers = min(usable, psutil.virtual_memory().available // _MEMORY_PER_WORKER)
    count = max(min(workers, most), 1)

    def share(index: int) -> MachineShare:
        defaults = dict.fromkeys(_THREAD_VARIABLES, str(max(usable // count, 1))) if count > 1 else {}
        if gpus and count > len(gpus):  # The first would otherwise take most of the shared GPU's memory.
            defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        environment = {name: value for name, value in defaults.items() if name not in os.environ}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        own = cores[index * len(cores) // count : (index + 1) * len(cores) // count]
        is_pinned = can_pin and not gpus and 1 < count <= len(cores)
        return MachineShare(environment, tuple(own) if is_pinned else ())

    return [share(index) for index in range(count)]


def _has_other_accelerator() -> bool:
    """A TPU or an AMD GPU, which one process takes whole."""
    return any(map(os.path.exists, ("/dev/accel0", "/dev/vfio/0", "/dev/kfd")))

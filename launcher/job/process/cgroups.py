"""The cores and memory that this process may use. A container or a Slurm job has less than its machine."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
"""The folder that holds `proc` and `sys`."""
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""For cgroup v2 and v1: a limit, the use, and the prefix of the statistics that include nested cgroups."""


def _lines(name: str) -> list[str]:
    try:
        return os.fsdecode((ROOT / "proc/self" / name).read_bytes()).splitlines()
    except OSError:
        return []


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _folders() -> Iterator[Path]:
    """This process's cgroups and their ancestors, since the limits of all of them apply."""
    memberships = [line.split(":", 2)[1:] for line in _lines("cgroup")]
    for line in _lines("mountinfo"):
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        # A container mounts only its own part of the hierarchy.
        top, mount = map(_unescaped, fields[3:5])
        for controllers, path in memberships:
            is_v1_match = kind == "cgroup" and controllers.split(",")[0] in options
            if (is_v1_match if controllers else kind == "cgroup2") and Path(path).is_relative_to(top):
                own = Path(path).relative_to(top)
                yield from (ROOT / mount.lstrip("/") / part for part in (own, *own.parents))


def core_limit() -> float:
    """The CPU quota in whole cores, or infinity."""
    limit = math.inf
    for folder in _folders():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No quota is "max" in v2, and -1 in v1.
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    limit = min(limit, max(quota // period, 1))
    return limit


def memory() -> tuple[int, int]:
    """The bytes in all, and those that are free."""
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for folder in _folders():
        for *names, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in names)
                total = min(total, limit)
                # The use includes cached files, which the kernel drops when memory is needed.
                statistics = (folder / "memory.stat").read_text()
                cache = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
                free = min(free, limit - used + sum(map(int, cache)))
    return total, max(free, 0)

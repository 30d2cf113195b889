"""How many trials fit in memory. This goes by the machine's size and not its load, so a sweep's batches repeat."""

from typing import Any

from launcher.job.process import cgroups

MOST_TRIALS = 1024
_SHARE_OF_HOST = 0.5
_SHARE_OF_DEVICE = 0.9


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might not have raised `error`."""
    words = ("RESOURCE_EXHAUSTED", "Out of memory")
    is_xlas = type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError", "ValueError", "RuntimeError")
    return isinstance(error, MemoryError) or (is_xlas and any(word in str(error) for word in words))


def trials_that_fit(
    compiled: Any, devices: list[Any], per_device: int, shared_bytes: int, share: float
) -> int:
    """For a program that was compiled for `per_device` trials on each device, all of which read `shared_bytes`.

    `share` is the part of the machine that this process may use. The answer may be more than the program takes.
    """
    if (needs := compiled.memory_analysis()) is None:
        return MOST_TRIALS
    results = max(needs.output_size_in_bytes, 1) / per_device
    each = results + needs.temp_size_in_bytes / per_device
    host = cgroups.memory()[0] * _SHARE_OF_HOST * share / len(devices)
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
    # A CPU reports no limit. An accelerator's limit is this process's own part already.
    room = min(limits) * _SHARE_OF_DEVICE if all(limits) else host
    return max(int(min((room - shared_bytes) / each, host / results)), 0) * len(devices)

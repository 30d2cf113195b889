"""How many trials fit in memory. This goes by the machine's size and not its load, so a sweep's batches repeat."""

from typing import Any

from launcher.fuse.vmap.split import Split
from launcher.job.process import cgroups

MOST_TRIALS = 1024
_SHARE_OF_HOST = 0.5
_SHARE_OF_DEVICE = 0.9


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might not have raised `error`."""
    words = ("RESOURCE_EXHAUSTED", "Out of memory")
    is_xlas = type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError", "ValueError", "RuntimeError")
    return isinstance(error, MemoryError) or (is_xlas and any(word in str(error) for word in words))


def trials_that_fit(compiled: Any, split: Split, shared_bytes: int, share: float) -> int:
    """For one device, going by a program that was compiled for `split`. All trials read the `shared_bytes`.

    `share` is the part of the machine's memory that this process may use.
    """
    if (needs := compiled.memory_analysis()) is None:
        return MOST_TRIALS
    results = max(needs.output_size_in_bytes, 1) / split.per_device
    scratch = needs.temp_size_in_bytes / split.width
    host = cgroups.memory()[0] * _SHARE_OF_HOST * share / len(split.devices)
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in split.devices]
    # A CPU reports no limit. An accelerator's limit is this process's own part already.
    room = (min(limits) * _SHARE_OF_DEVICE if all(limits) else host) - shared_bytes
    # Trials beyond the widest pass need room only for their results.
    most = max(room / (results + scratch), (room - scratch * split.most_width) / results)
    return max(int(min(most, host / results)), 0)

"""Counts what JAX compiles in this process, and how long that takes."""

import functools
import sys
from dataclasses import dataclass, replace
from typing import Any

from launcher.jax_compat import internals


@dataclass
class Compiled:
    programs: int = 0
    """How many XLA has compiled, without those that it found in the persistent cache."""
    seconds: float = 0
    saveable_seconds: float = 0
    """With lowering and reading the cache, which a shared program also spares a trial."""

    def since(self, earlier: "Compiled") -> dict[str, Any]:
        return {
            "programs": self.programs - earlier.programs,
            "seconds": round(self.seconds - earlier.seconds, 3),
        }


_total = Compiled()
_was_cached = False


def _note(event: str, duration_secs: float, **details: Any) -> None:
    global _was_cached
    if event.startswith("/jax/core/compile/") and "trace" not in event:
        _total.saveable_seconds += duration_secs
    if event.endswith("/cache_retrieval_time_sec"):
        _was_cached = True
    elif event.endswith("/backend_compile_duration"):
        if not _was_cached:
            _total.programs += 1
            _total.seconds += duration_secs
        _was_cached = False


@functools.cache
def listen() -> None:
    """JAX must be imported."""
    sys.modules["jax"].monitoring.register_event_duration_secs_listener(_note)


def read() -> Compiled:
    if internals.is_imported():
        listen()
    return replace(_total)

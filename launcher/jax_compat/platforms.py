"""Which of JAX's backends have started, and which have failed to."""

from typing import Any

from launcher.jax_compat.internals import has_started, private


def started() -> set[str]:
    """Such as "cpu", "cuda", "rocm" and "tpu"."""
    return set(private("xla_bridge._backends")) if has_started() else set()


def failed() -> list[str]:
    """The backends for which JAX raised an error. It keeps no note of that, so they are found by their absence."""
    registered = private("xla_bridge._backend_factories")
    absent = [name for name in registered if not registered[name].fail_quietly and name not in started()]
    # JAX does not try CUDA on a machine without the driver's device files.
    return [name for name in absent if name != "cuda" or private("hardware_utils.has_visible_nvidia_gpu")()]


def backend_lookup() -> tuple[Any, str]:
    """The module and the name of the function through which JAX finds a backend that it has not cached."""
    private("xla_bridge._get_backend_uncached")
    return private("xla_bridge"), "_get_backend_uncached"


def forget_lookups() -> None:
    private("xla_bridge.get_backend.cache_clear")()

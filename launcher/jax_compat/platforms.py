"""Which of JAX's backends have started, and which have failed to."""

from typing import Any

from launcher.jax_compat.internals import has_started, optional


def started() -> set[str]:
    """Such as "cpu", "cuda", "rocm" and "tpu". Empty if JAX does not tell."""
    return set(optional("xla_bridge._backends") or ()) if has_started() else set()


def failed() -> list[str]:
    """The backends for which JAX raised an error. It keeps no note of that, so they are found by their absence."""
    registered = optional("xla_bridge._backend_factories") or {}
    loud = [name for name in registered if not getattr(registered[name], "fail_quietly", True)]
    # JAX does not try CUDA on a machine without the driver's device files.
    has_driver = optional("hardware_utils.has_visible_nvidia_gpu") or bool
    return [name for name in loud if name not in started() and (name != "cuda" or has_driver())]


def backend_lookup() -> tuple[Any, str] | None:
    """The module and the name of the function through which JAX finds a backend that it has not cached."""
    return (
        (optional("xla_bridge"), "_get_backend_uncached")
        if optional("xla_bridge._get_backend_uncached")
        else None
    )


def forget_lookups() -> None:
    if clear := optional("xla_bridge.get_backend.cache_clear"):
        clear()

"""Stops a job from running on the CPU because its GPU failed to start.

JAX raises one error if a backend fails, and none if its plugin does. Either way it then goes on with the CPU.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from launcher.jax_compat import internals, platforms
from launcher.job.process.accelerators import visible_gpus
from launcher.job.process.patching import replaced

_awaiting_jax: list[Callable[[], None]] = []


def cause(*, was_given_gpu: bool) -> str | None:
    """Why JAX has only the CPU, unless that is what the user chose."""
    if platforms.started() != {"cpu"}:
        return None
    settings = sys.modules["jax"].config.values
    if "cpu" in ((settings["jax_platforms"] or "").split(",")[0], settings.get("jax_platform_name")):
        return None
    if failed := platforms.failed():
        return f"JAX could not start its {failed[0]} backend"
    # To hide the GPUs is another way for a job to choose the CPU.
    return "JAX could not start the worker's GPU" if was_given_gpu and visible_gpus().names else None


def on_jax_import() -> None:
    for watch in _awaiting_jax:
        watch()


@contextlib.contextmanager
def refused(*, was_given_gpu: bool = False) -> Iterator[None]:
    """Goes around a job. If JAX has fallen back, each use of a device raises, and so does a job that returns."""

    def check() -> None:
        if found := cause(was_given_gpu=was_given_gpu):
            raise RuntimeError(
                f"{found}, so the job would run on the CPU. To see why, run: python -c 'import jax; jax.devices()'. "
                "Then start a new process, or set JAX_PLATFORMS=cpu to choose the CPU."
            )

    def watch() -> None:
        if (place := platforms.backend_lookup()) is None:
            return
        module, name = place
        look_up = getattr(module, name)

        def checked(*arguments: Any) -> Any:
            backend = look_up(*arguments)
            check()
            return backend

        stack.enter_context(replaced(module, name, checked))

    # Not an error yet, since the job may still choose the CPU.
    if cause(was_given_gpu=was_given_gpu):
        platforms.forget_lookups()
    with contextlib.ExitStack() as stack:
        if internals.is_imported():
            watch()
        else:
            _awaiting_jax.append(watch)
            stack.callback(_awaiting_jax.remove, watch)
        yield
    check()

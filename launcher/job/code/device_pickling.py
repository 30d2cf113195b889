"""Pickles JAX's devices, and so meshes, shardings and sharded arrays, for a worker with devices of its own."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from launcher.errors import UsageError
from launcher.jax_compat import internals


def _device(platform: str | None, index: int, count: int) -> Any:
    import jax

    devices = jax.devices(platform)
    if index >= len(devices):
        raise UsageError(
            f"The job uses a mesh, a sharding or a device from the caller, which has {count} devices, but a "
            f"worker has only {len(devices)}. Give it more with gpus_per_trial={count}, or make the mesh "
            "inside the job, from jax.devices()."
        )
    return devices[index]


def _sharded(rebuild: Callable[..., Any], arguments: tuple[Any, ...], sharding: Any) -> Any:
    return sys.modules["jax"].device_put(rebuild(*arguments), sharding)


def reduced(value: Any) -> tuple[Any, ...] | None:
    """What `__reduce__` should give for `value`, or None if its own will do."""
    if not internals.is_imported():
        return None
    jax, kind = sys.modules["jax"], type(value)
    if issubclass(kind, jax.Device):
        # By position among the default devices, so that a notebook kept on the CPU can lay out its workers' GPUs.
        platform = None if value in jax.devices() else value.platform
        devices = jax.devices(platform)
        return _device, (platform, devices.index(value), len(devices))
    if kind is jax.sharding.Mesh:  # Its own pickle has cached facts about the caller's devices.
        return functools.partial(kind, axis_types=value.axis_types), (value.devices, value.axis_names)
    if kind is internals.array_type() and len(value.sharding.device_set) > 1:  # Its own drops the sharding.
        return _sharded, (*value.__reduce__(), value.sharding)
    return None

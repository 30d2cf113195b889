"""Which process of a multi-process JAX job writes the files that they share."""

import sys


def is_in_group() -> bool:
    """Whether `jax.distributed` is initialised. Imports no JAX, and starts no backend."""
    # While another thread is importing JAX, the module exists but lacks its attributes.
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    return distributed is not None and distributed.is_initialized()


def is_first_process() -> bool:
    """Whether this is process 0, or the only one. Imports no JAX, and starts no single-process backend."""
    return not is_in_group() or sys.modules["jax"].process_index() == 0

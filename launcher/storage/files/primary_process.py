"""Which process of a multi-process JAX job writes the files that they share."""

import sys


def is_first_process() -> bool:
    """Whether this is process 0, or the only one. Imports no JAX, and starts no single-process backend."""
    jax = sys.modules.get("jax")
    # While another thread is importing JAX, the module exists but lacks its attributes.
    distributed = getattr(jax, "distributed", None)
    return jax is None or distributed is None or not distributed.is_initialized() or jax.process_index() == 0

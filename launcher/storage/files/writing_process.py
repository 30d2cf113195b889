"""Which process of a multi-process JAX job writes the files that they share."""

import sys


def is_first_process() -> bool:
    """Whether this is process 0, or the only one. It neither imports JAX nor starts a lone job's backend."""
    jax = sys.modules.get("jax")
    # The module is there, and still empty, while another thread imports it.
    distributed = getattr(jax, "distributed", None)
    return jax is None or distributed is None or not distributed.is_initialized() or jax.process_index() == 0

"""JAX's settings that change numbers. Reading them does not import JAX."""

import os
import sys

NUMERIC_SETTINGS = {
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_disable_jit": False,
    "jax_disable_most_optimizations": False,
    "jax_enable_x64": False,
    "jax_numpy_dtype_promotion": "standard",
    "jax_random_seed_offset": 0,
    "jax_threefry_partitionable": True,
}
"""With their defaults."""


def changed_settings() -> dict[str, str]:
    """Those that this process or its variables have changed, as text."""
    values = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    changed = {}
    for name, usual in NUMERIC_SETTINGS.items():
        value = values.get(name, os.environ.get(name.upper(), usual))
        if isinstance(value, str) and isinstance(usual, bool):
            value = value.lower() in ("1", "on", "t", "true", "y", "yes")
        if (text := str(getattr(value, "value", value))) != str(usual):
            changed[name] = text
    return changed

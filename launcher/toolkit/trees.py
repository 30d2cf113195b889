"""Counts the parameters of a pytree, and adds or indexes its batch axis."""

import math
import numbers
from typing import Any

import numpy as np

from launcher.errors import UsageError
from launcher.toolkit.checks import concrete_bool, count, is_traced


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """The leaves with their `/`-joined paths. A bare leaf is called `value`."""
    import jax

    return [
        (jax.tree_util.keystr(path, simple=True, separator="/") or "value", leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def get_num_params(params: Any) -> int:
    """The number of elements in a pytree's arrays. PRNG keys and leaves that are not arrays do not count."""
    return sum(math.prod(leaf.shape) for _, leaf in _parameters(params))


def print_params_shapes(params: Any) -> None:
    """Prints the path, type and shape of each array that `get_num_params` counts, and then the count."""
    rows = [(name, f"{leaf.dtype}{list(leaf.shape)}") for name, leaf in _parameters(params)]
    width = max((len(name) for name, _ in rows), default=0)
    for name, description in rows:
        print(f"{name:{width}}  {description}")
    print(f"{get_num_params(params):,} parameters")


def broadcast_to_batch(tree: Any, batch_size: int) -> Any:
    """Repeats each array and number along a new first axis. Other leaves pass through."""
    import jax
    import jax.numpy as jnp

    batch_size = count("batch_size", batch_size)

    def repeat(leaf: Any) -> Any:
        if not _is_array(leaf) and not isinstance(leaf, numbers.Number):
            return leaf
        # JAX would narrow NumPy's 64-bit types.
        library: Any = np if isinstance(leaf, np.ndarray | np.generic) else jnp
        return library.broadcast_to(leaf, (batch_size, *getattr(leaf, "shape", ())))

    return jax.tree.map(repeat, tree)


def broadcast_from_batch(tree: Any, index: Any) -> Any:
    """Takes entry `index` of each array's first axis. Other leaves pass through."""
    import jax
    import jax.numpy as jnp

    traced = is_traced(index)
    array = index if traced else np.asarray(index)
    if array.ndim or array.dtype.kind not in "iu":
        raise UsageError(f"broadcast_from_batch: the index must be an integer, not {index!r}.")
    index = index if traced else int(index)
    for name, leaf in named_leaves(tree):
        if not _is_array(leaf):
            continue
        # JAX would silently clamp an index that is out of range.
        if not leaf.shape or concrete_bool(index >= leaf.shape[0]) or concrete_bool(index < -leaf.shape[0]):
            raise UsageError(f"broadcast_from_batch: '{name}' has shape {leaf.shape}, so no entry {index}.")

    def take(leaf: Any) -> Any:
        if not _is_array(leaf):
            return leaf
        return jnp.asarray(leaf)[index] if traced else leaf[index]

    return jax.tree.map(take, tree)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _parameters(tree: Any) -> list[tuple[str, Any]]:
    import jax

    return [
        (name, leaf)
        for name, leaf in named_leaves(tree)
        if _is_array(leaf) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    ]

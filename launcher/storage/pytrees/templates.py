"""Loads stored values into the structure, classes and shardings of a `like=` template."""

import dataclasses
import sys
from typing import Any

import numpy as np

from launcher.errors import UsageError
from launcher.jax_compat import internals
from launcher.storage.pytrees import nodes
from launcher.storage.pytrees.nodes import Array, Branch, CodePlaceholder, Constant, Node, child_path

_NUMBERS = (bool, int, float, complex)


class _Mismatch(Exception):
    """The file and the template differ. The message says where."""


def fill(node: Node, like: Any, source: object, path: str = "tree") -> Any:
    """The values of `node`, from the file `source`, in the containers and on the devices of `like`."""
    try:
        return _fill(node, like, path)
    except _Mismatch as mismatch:
        raise UsageError(
            f"{source} does not match like=: {mismatch}. Build the template as the saved tree was built, "
            "or load without like= to see what the file holds."
        ) from None


def _fill(node: Node, like: Any, path: str) -> Any:
    parts = nodes.split(like)
    if parts and isinstance(node, Branch):
        branch, rebuild = parts
        saved = _pair_up(node, branch, path)
        values = [
            _fill(saved[key], child, child_path(path, branch, key))
            for key, child in zip(branch.keys, branch.children, strict=True)
        ]
        if branch.kind == "dict":
            filled = rebuild(values)
            return {key: filled[key] for key in saved}
        return rebuild(values)
    if not parts:
        if isinstance(node, CodePlaceholder) and nodes.is_code(like):
            return like
        if isinstance(node, Constant) and _accepts(like, node.value):
            return node.value
        if isinstance(node, Array) and _shape(like) == node.shape and _dtypes_agree(node, like):
            return _place(node, like, path)
    raise _Mismatch(f"{path} is {_describe_saved(node)} in the file and {_describe(like)} in the template")


def _pair_up(node: Branch, like: Branch, path: str) -> dict[Any, Node]:
    """The saved children by the template's keys, in the saved order."""
    keys = list(node.keys)
    if node.kind in ("list", "tuple") and like.kind in ("list", "tuple", "named"):
        if len(keys) != len(like.keys):
            raise _Mismatch(f"{path} has {len(keys)} items in the file and {len(like.keys)} in the template")
        keys = list(like.keys)
    elif set(keys) != set(like.keys):  # Other programs' files have only strings for keys.
        spelled = {str(key): key for key in like.keys}
        keys = [spelled.get(key, key) for key in keys]
    saved = dict(zip(keys, node.children, strict=True))
    wanted = set(like.keys)
    if len(saved) < len(keys):
        raise _Mismatch(f"{path} has the keys {node.keys} in the file and {like.keys} in the template")
    for key in like.keys:
        if key not in saved:
            raise _Mismatch(
                f"{child_path(path, like, key)} is not in the file, which has {list(saved)} there"
            )
    for key in saved:
        if key not in wanted:
            raise _Mismatch(f"{child_path(path, node, key)} is in the file and not in the template")
    return saved


def _shape(like: Any) -> tuple[int, ...] | None:
    if hasattr(like, "dtype") and hasattr(like, "shape") and not nodes.is_code(like):
        return tuple(like.shape)
    return () if isinstance(like, (*_NUMBERS, str, bytes)) else None


def _accepts(like: Any, value: Any) -> bool:
    if isinstance(value, _NUMBERS):
        return _shape(like) == () and not isinstance(like, str | bytes) and not _is_key(like)
    return isinstance(like, type(value))


def _is_key(like: Any) -> bool:
    return str(getattr(like, "dtype", "")).startswith("key<")


def _is_for_jax(like: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(like, jax.Array | jax.ShapeDtypeStruct)


def _dtypes_agree(node: Array, like: Any) -> bool:
    if node.kind == "key" or _is_key(like):
        import jax

        if node.kind != "key" or not _is_key(like):
            return False
        return bool(jax.eval_shape(lambda: jax.random.key(0, impl=node.dtype)).dtype == like.dtype)
    if node.dtype.kind in "SUO" or isinstance(like, str | bytes):
        return node.dtype.kind in "SUO" and (
            like.dtype.kind in "SUO" if hasattr(like, "dtype") else not isinstance(like, _NUMBERS)
        )
    # A freshly initialised state often has a Python number or NumPy array where a trained one has a JAX array.
    if not hasattr(like, "dtype") or node.dtype == like.dtype:
        return True
    if getattr(like, "weak_type", False):
        return _can_become(like.dtype, node.dtype)
    if node.kind == "jax" and not _is_for_jax(like):
        import jax

        return bool(jax.dtypes.canonicalize_dtype(like.dtype) == node.dtype)
    return _lost_its_dtype(node, like)


def _can_become(weak: Any, dtype: Any) -> bool:
    """Whether type promotion can turn a weak type into `dtype`. A weak float never becomes an integer."""
    import jax.numpy as jnp

    kinds = (jnp.number, jnp.inexact, jnp.complexfloating)
    return all(jnp.issubdtype(dtype, kind) for kind in kinds if jnp.issubdtype(weak, kind))


def _lost_its_dtype(node: Array, like: Any) -> bool:
    """Whether `node` is raw bytes of the template's dtype, as NumPy and h5py store bfloat16 and float8."""
    anonymous = node.kind == "foreign" and node.dtype.type is np.void and node.dtype.names is None
    return anonymous and like.dtype.isbuiltin == 2 and like.dtype.itemsize == node.dtype.itemsize


def _place(node: Array, like: Any, path: str) -> Any:
    if node.kind == "foreign" and not hasattr(like, "dtype"):
        value = node.read().item()
        return value.decode() if isinstance(like, str) and isinstance(value, bytes) else value
    if _lost_its_dtype(node, like):
        read = node.read
        node = dataclasses.replace(node, read=lambda: read().view(like.dtype))
    if not _is_for_jax(like):
        return nodes.build_array(node)
    if node.kind != "key":
        node = dataclasses.replace(node, kind="jax")
    return nodes.build_array(node, _sharding(like, path))


def _sharding(like: Any, path: str) -> Any:
    import jax

    # Leave an uncommitted array uncommitted, or jit could no longer mix it with sharded ones.
    sharding = like.sharding if getattr(like, "committed", True) else None
    wanted, mesh = getattr(sharding, "mesh", None), internals.mesh()
    if like.sharding is None and mesh is not None and jax.sharding.AxisType.Explicit in mesh.axis_types:
        # Before JAX 0.10, jax.eval_shape leaves out the sharding of some replicated arrays.
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    if sharding is None or not isinstance(wanted, jax.sharding.AbstractMesh):
        return sharding
    # The mesh that jax.eval_shape gives has axes, but no devices.
    if not wanted.empty and mesh is not None and mesh.shape_tuple == wanted.shape_tuple:
        return sharding.update(mesh=mesh)
    if all(axis is None for axis in sharding.spec):
        return None
    raise UsageError(
        f"like= shards {path} over the axes {dict(wanted.shape)}, and names no devices for them. "
        "Load it inside 'with jax.set_mesh(mesh):', with the mesh that the template was made under."
    )


def _describe_saved(node: Node) -> str:
    if isinstance(node, Branch):
        return f"a {node.name.rpartition(':')[2]} of {len(node.keys)} items"
    if isinstance(node, Array):
        dtype = f"key<{node.dtype}>" if node.kind == "key" else node.dtype
        return f"an array of shape {node.shape} and dtype {dtype}"
    return f"the function {node.name}" if isinstance(node, CodePlaceholder) else _describe(node.value)


def _describe(like: Any) -> str:
    if parts := nodes.split(like):
        return _describe_saved(parts[0])
    if hasattr(like, "dtype") and _shape(like) is not None:
        return f"an array of shape {_shape(like)} and dtype {like.dtype}"
    if isinstance(like, _NUMBERS):
        return f"a Python {type(like).__name__} of shape ()"
    return "None" if like is None else f"a {type(like).__name__}"

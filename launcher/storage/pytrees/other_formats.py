"""Loads pytrees that other programs wrote, as typed HDF5 groups or as a .npy and .pkl pair."""

import functools
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from launcher.errors import BadFile, UsageError
from launcher.storage.files.atomic import local_copy
from launcher.storage.files.hdf5 import raising_bad_file
from launcher.storage.pytrees.nodes import Array, Branch, Constant, Node, build
from launcher.storage.pytrees.templates import fill

_ARRAYS, _STRUCTURE = "_array.npy", "_tree.pkl"


def load_groups(root: h5py.HLObject, path: Path, like: Any) -> Any:
    """Loads a tree whose containers are groups with a `type` attribute."""
    unordered: set[str] = set()
    with raising_bad_file(path):
        node = _group_node(root, path, unordered)
    if like is not None:
        return fill(node, like, path)
    if unordered:
        warnings.warn(
            f"{path} does not keep the field order of {', '.join(sorted(unordered))}. "
            "Read the fields by name, or pass like=.",
            stacklevel=3,
        )
    return build(node, path)


def _group_node(item: h5py.HLObject, path: Path, unordered: set[str]) -> Node:
    if isinstance(item, h5py.Dataset):
        if item.shape is None:
            return Constant(None)
        if h5py.check_string_dtype(item.dtype) and item.dtype.kind == "O" and not item.shape:
            return Constant(item.asstr(errors="surrogateescape")[()])
        return Array("foreign", item.shape, item.dtype, functools.partial(_read_dataset, item, path))
    if "type" not in item.attrs:
        raise BadFile(f"{path} is not a saved pytree: {item.name} has no 'type'. Try launcher.h5_to_dict.")
    name = item.attrs["type"]
    name = name.decode() if isinstance(name, bytes) else str(name)
    if name == "NoneType":
        return Constant(None)
    keys = list(item)
    numbered = all(re.fullmatch(r"arr\d+", key) for key in keys)
    if name in ("dict", "OrderedDict", "defaultdict", "FrozenDict"):
        kind = "dict"
    elif name in ("list", "tuple") or (keys and numbered):
        kind = "list" if name == "list" else "tuple"
        keys = [f"arr{index}" for index in range(len(keys))]
        if set(keys) != set(item):
            raise BadFile(f"{path} is damaged: {item.name} should hold arr0 to {keys[-1]}, not {list(item)}.")
    else:
        kind = "unordered" if len(keys) > 1 else "named"
        if kind == "unordered":
            unordered.add(name)
    children = [_group_node(item[key], path, unordered) for key in keys]
    return Branch(kind, name, range(len(keys)) if kind in ("list", "tuple") else keys, children)


def _read_dataset(dataset: h5py.Dataset, path: Path) -> np.ndarray:
    with raising_bad_file(path):
        return np.asarray(dataset[()])


def pair_stem(path: Path) -> Path | None:
    """NAME, if `path` is NAME, NAME_array.npy or NAME_tree.pkl of a pair."""
    for suffix in (_ARRAYS, _STRUCTURE):
        if path.name.endswith(suffix) and path.name != suffix:
            return path.with_name(path.name.removesuffix(suffix))
    if path.name and not path.is_file() and path.with_name(path.name + _ARRAYS).is_file():
        return path
    return None


def load_pair(stem: Path, like: Any, allow_pickle: bool) -> Any:
    """Loads leaves that were `np.save`d one after another, in the order in which JAX flattens their tree."""
    arrays, pickled = stem.with_name(stem.name + _ARRAYS), stem.with_name(stem.name + _STRUCTURE)
    if like is None and not allow_pickle:
        raise UsageError(
            f"The structure of {arrays} is in {pickled.name}, a pickle, which can run any code. "
            "Pass like=, or allow_pickle=True if you trust the file."
        )
    import jax

    leaves = _read_leaves(arrays, allow_pickle)
    structure = _unpickle(pickled) if like is None else like
    if not isinstance(structure, jax.tree_util.PyTreeDef):
        structure = jax.tree.structure(structure)
    if structure.num_leaves != len(leaves):
        other = pickled.name if like is None else "like="
        raise UsageError(
            f"{arrays} holds {len(leaves)} arrays, but {other} has {structure.num_leaves} leaves."
        )
    if like is None:
        return structure.unflatten(leaves)
    return structure.unflatten(
        fill(
            Array("foreign", leaf.shape, leaf.dtype, leaf.view),
            template,
            arrays,
            f"tree{jax.tree_util.keystr(place)}",
        )
        for leaf, (place, template) in zip(leaves, jax.tree.leaves_with_path(like), strict=True)
    )


def _read_leaves(path: Path, allow_pickle: bool) -> list[np.ndarray]:
    leaves = []
    with local_copy(path) as local, open(local, "rb") as file, raising_bad_file(path):
        while file.peek(1):
            try:
                leaves.append(np.lib.format.read_array(file, allow_pickle=allow_pickle))
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise UsageError(
                    f"{path} holds pickled objects. Pass allow_pickle=True if you trust the file."
                ) from None
    return leaves


def _unpickle(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return pickle.loads(data)
    except (pickle.UnpicklingError, EOFError) as error:
        raise BadFile(f"{path} is truncated or not a pickle: {error}") from None

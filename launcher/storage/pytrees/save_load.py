"""`save_pytree` and `load_pytree`, which round-trip a pytree exactly, without pickle."""

import functools
from typing import Any

from launcher.storage.files.hdf5 import open_h5, raising_bad_file
from launcher.storage.files.paths import Location, as_path
from launcher.storage.gathering import with_gathered
from launcher.storage.pytrees import encoding, other_formats
from launcher.storage.pytrees.nodes import build
from launcher.storage.pytrees.templates import fill


def save_pytree(path: Location, tree: Any) -> None:
    """Saves `tree` as one HDF5 file, which replaces `path` atomically.

    Containers, their order and keys, None, Python scalars, strings, dtypes and typed keys are all kept.
    If an array is sharded across processes, every process must make the call, and process 0 writes.
    """
    encoder = encoding.Encoder(tree=tree)
    with_gathered(encoder.split, functools.partial(encoder.write, path))


def load_pytree(path: Location, like: Any = None, *, allow_pickle: bool = False) -> Any:
    """Loads what `save_pytree` saved.

    Args:
        path: The file. Two other layouts load too: an HDF5 file whose group `pytree` holds groups with a
            `type` attribute, and a pair NAME_array.npy and NAME_tree.pkl, given as NAME.
        like: A tree of the same structure, shapes and dtypes, which supplies classes, functions and
            shardings. Its arrays may be `jax.ShapeDtypeStruct`s.
        allow_pickle: Whether NAME_tree.pkl may be unpickled, which can run any code.
    """
    path = as_path(path)
    stem = other_formats.pair_stem(path)
    if stem is not None:
        return other_formats.load_pair(stem, like, allow_pickle)
    with open_h5(path) as file:
        with raising_bad_file(path):
            root = None if encoding.MARK in file.attrs else file.get("pytree")
        if root is not None:
            return other_formats.load_groups(root, path, like)
        node = encoding.read_trees(file, path)["tree"]
        return build(node, path) if like is None else fill(node, like, path)

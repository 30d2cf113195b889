"""Saves and loads results as one HDF5 dataset per leaf. Values stay exact, but container types are lost."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from launcher.errors import UsageError
from launcher.storage.files.hdf5 import BadFile, open_h5, raising_bad_file
from launcher.storage.files.paths import Location, as_path
from launcher.storage.pytrees import encoding
from launcher.storage.results.compression import check_compaction
from launcher.storage.results.leaves import ENCODES, Leaf
from launcher.storage.results.read import read_group
from launcher.storage.results.tree import Tree, to_tree
from launcher.storage.results.write import FORMAT, FORMAT_ATTR, leaves, write_tree

_MAX_METRICS = 256
_MAX_METRIC_CHARACTERS = 200
_MAX_PROBLEMS_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Saved:
    """A summary of the saved results, for `run.json`. Leaves are named by their '/'-joined paths."""

    metrics: dict[str, bool | int | float | str]  # Scalar leaves, shallowest first. Floats may be NaN or inf.
    non_finite: list[str]
    skipped: dict[str, str]  # Why each of these could not be stored.


def save_h5py(
    path: Location,
    value: Any,
    *,
    pack_lists: bool = False,
    compression: str | None = None,
    keep_bits: int | None = None,
) -> None:
    """Saves `value` atomically, as one dataset per leaf. Containers become groups and None is dropped.

    Args:
        path: A local path, or an s3:// or gs:// URL. Missing folders are created.
        value: Any nest of containers, arrays, numbers and text. A bare leaf is stored as `value`.
        pack_lists: Stores a list of scalars of one type as one array, not one dataset per item.
        compression: 'gzip', or None.
        keep_bits: Rounds float arrays to this many mantissa bits, and compresses.

    Raises:
        ValueError: A leaf cannot be stored or two paths collide. An existing file is left as it was.
    """
    check_compaction(compression, keep_bits)
    target = as_path(path)

    def refuse(problems: Mapping[str, str]) -> None:
        lines = [f"  {name}: {reason}" for name, reason in problems.items()]
        if len(lines) > _MAX_PROBLEMS_SHOWN:
            lines[_MAX_PROBLEMS_SHOWN:] = [f"  and {len(lines) - _MAX_PROBLEMS_SHOWN} more"]
        raise UsageError("\n".join([f"Cannot save {target}. Convert or remove:", *lines]))

    tree, skipped = to_tree(value, pack_lists=pack_lists)
    if skipped:
        refuse(skipped)
    write_tree(target, tree, {}, compression, keep_bits, lambda name, reason: refuse({name: reason}))


def save_results(
    path: Location,
    value: Any,
    *,
    attrs: Mapping[str, str | int],
    compression: str | None = None,
    keep_bits: int | None = None,
) -> Saved:
    """Saves a job's return value, skipping what cannot be stored. Packs lists, and puts `attrs` on the root."""
    check_compaction(compression, keep_bits)
    tree, skipped = to_tree(value, pack_lists=True)
    write_tree(as_path(path), tree, attrs, compression, keep_bits, refused=skipped.__setitem__)
    metrics = dict(itertools.islice(_scalars(tree), _MAX_METRICS))
    return Saved(metrics, [name for name, leaf in leaves(tree) if not _is_finite(leaf)], skipped)


def load_h5py(path: Location) -> h5py.File:
    """Opens a local or remote HDF5 file, read-only. Datasets are read when they are indexed."""
    file = open_h5(path)
    try:
        _check_format(file, os.fsdecode(path))
    except BaseException:
        file.close()
        raise
    return file


def h5_to_dict(group_or_path: h5py.Group | Location) -> dict[str, Any]:
    """Reads an h5py group, or the HDF5 file at a path, as nested dicts of NumPy arrays and strings.

    Scalars are 0-d arrays. Links to other files are left out, with a warning.
    """
    if isinstance(group_or_path, str | os.PathLike):
        with load_h5py(group_or_path) as file:
            return _read(file, os.fsdecode(group_or_path))
    if not isinstance(group_or_path, h5py.Group):
        raise UsageError(f"h5_to_dict takes an h5py group or a path, not a {type(group_or_path).__name__}.")
    if not group_or_path:
        raise UsageError(
            "h5_to_dict was given a closed file. Call it inside the 'with' block, or give it the path."
        )
    file = group_or_path.file
    _check_format(file, file.filename)
    return _read(group_or_path, file.filename)


def _read(group: h5py.Group, name: str) -> dict[str, Any]:
    with raising_bad_file(name):
        is_pytree = encoding.MARK in group.attrs
    if is_pytree:
        raise UsageError(f"{name} is a saved pytree or a checkpoint. Read it with launcher.load_pytree.")
    return read_group(group, name)


def _check_format(file: h5py.File, name: str) -> None:
    try:
        version = int(file.attrs.get(FORMAT_ATTR, FORMAT))
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise BadFile(f"{name} is damaged: {error}") from None
    if version > FORMAT:
        raise BadFile(
            f"{name} has format {version} and this launcher reads up to {FORMAT}. Upgrade launcher."
        )


def _scalars(tree: Tree) -> Iterator[tuple[str, bool | int | float | str]]:
    for name, leaf in leaves(tree):
        if leaf.array.ndim or leaf.attrs.get(ENCODES) not in (None, "int"):
            continue
        value = leaf.array.astype(leaf.dtype).item()
        if isinstance(value, str):
            if len(value) <= _MAX_METRIC_CHARACTERS:
                yield name, int(value) if ENCODES in leaf.attrs else value
        elif leaf.dtype.kind in "biuf":
            yield name, float(value) if leaf.dtype.kind == "f" else value


def _is_finite(leaf: Leaf) -> bool:
    if leaf.dtype.kind not in "fc":
        return True
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite(leaf.array).all())

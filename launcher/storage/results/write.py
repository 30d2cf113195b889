"""Writes a tree of leaves as an HDF5 file, atomically.

HDF5 must never see a failed write. So a small file is built in memory, and a large one goes through `H5Writer`.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from h5py import h5a, h5d, h5f, h5g, h5p, h5s, h5t

from launcher.storage.files.atomic import atomic_write, write_bytes
from launcher.storage.files.hdf5_writer import H5Writer
from launcher.storage.results.compression import can_round, round_mantissa
from launcher.storage.results.leaves import TEXT, Leaf, is_clean
from launcher.storage.results.tree import Tree, describe

FORMAT = 1
FORMAT_ATTR = "launcher_plain_format"
NAME_ATTR = "launcher_name"
"""The real name of a group or dataset whose name has a slash, which is written as `%2F`."""
_IN_MEMORY_BYTES = 4 << 20
_BLOCK_BYTES = 1 << 20
# The index of a compressed dataset is larger than this, so compression would add to the file.
_INCOMPRESSIBLE_BYTES = 2048
_CREATION_ORDER = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
_SCALAR = h5s.create(h5s.SCALAR)
_ATTRIBUTE_TYPES = {
    dtype.kind: (h5t.py_create(dtype, logical=True), h5t.py_create(dtype))
    for dtype in (np.dtype(np.int64), TEXT)
}


def leaves(tree: Tree) -> Iterator[tuple[str, Leaf]]:
    """Every leaf with its path, shallowest first."""
    groups = [("", tree)]
    for prefix, group in groups:
        for name, node in group.items():
            if isinstance(node, Leaf):
                yield prefix + name, node
            else:
                groups.append((f"{prefix}{name}/", node))


def write_tree(
    path: Path,
    tree: Tree,
    attrs: Mapping[str, str | int],
    compression: str | None,
    keep_bits: int | None,
    refused: Callable[[str, Any, str], None],
) -> None:
    """Writes the file. What HDF5 rejects is removed from `tree` and reported to `refused(path, value, reason)`."""
    compress = compression is not None or keep_bits is not None

    def fill(file: Any, check: Callable[[], None]) -> None:
        _set_attrs(file, {**attrs, FORMAT_ATTR: FORMAT})
        _Writer(compress, keep_bits, refused, check).group(file, tree, "")

    if sum(leaf.array.nbytes for _, leaf in leaves(tree)) <= _IN_MEMORY_BYTES:
        write_bytes(path, _build_in_memory(fill))
    else:
        options = {"libver": ("earliest", "v110"), "track_order": True}
        with atomic_write(path) as temporary, H5Writer(temporary, "w", **options) as writer:
            writer.write(lambda file: fill(file.id, writer.check))


def _build_in_memory(fill: Callable[..., None]) -> bytes:
    creation = h5p.create(h5p.FILE_CREATE)
    creation.set_link_creation_order(_CREATION_ORDER)
    creation.set_obj_track_times(False)
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fapl_core(64 << 10, backing_store=False)
    access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_V110)
    access.set_fclose_degree(h5f.CLOSE_STRONG)
    # HDF5 identifies open files by name, even in memory, so each needs a unique one.
    file = h5f.create(os.urandom(16).hex().encode(), h5f.ACC_TRUNC, fcpl=creation, fapl=access)
    with contextlib.closing(file):
        fill(file, lambda: None)
        h5f.flush(file)
        return bytes(file.get_file_image())


class _Writer:
    """Uses h5py's low-level calls, which take a fraction of the time for the small results of a sweep."""

    def __init__(
        self,
        compress: bool,
        keep_bits: int | None,
        refused: Callable[[str, Any, str], None],
        check: Callable[[], None],
    ) -> None:
        self._compress, self._keep_bits, self._refused, self._check = compress, keep_bits, refused, check
        self._link = h5p.create(h5p.LINK_CREATE)
        self._link.set_char_encoding(h5t.CSET_UTF8)
        self._group = h5p.create(h5p.GROUP_CREATE)
        self._group.set_link_creation_order(_CREATION_ORDER)
        self._group.set_obj_track_times(False)
        self._contiguous = h5p.create(h5p.DATASET_CREATE)
        self._contiguous.set_obj_track_times(False)

    def group(self, parent: Any, tree: Tree, prefix: str) -> None:
        for name, node in list(tree.items()):
            encoded = name.replace("/", "%2F").encode()
            try:
                if isinstance(node, Leaf):
                    child = self._dataset(parent, encoded, node)
                else:
                    child = h5g.create(parent, encoded, lcpl=self._link, gcpl=self._group)
                if "/" in name:
                    _set_attrs(child, {NAME_ATTR: name})
            except Exception as error:
                self._check()
                self._refused(prefix + name, node.array if isinstance(node, Leaf) else node, describe(error))
                del tree[name]
                with contextlib.suppress(KeyError):
                    parent.unlink(encoded)
            else:
                if not isinstance(node, Leaf):
                    self.group(child, node, f"{prefix}{name}/")

    def _dataset(self, parent: Any, name: bytes, leaf: Leaf) -> Any:
        array, dtype = leaf.array, leaf.dtype
        block = _block_shape(array.shape, dtype.itemsize)
        creation = self._contiguous
        is_large = array.size * dtype.itemsize >= _INCOMPRESSIBLE_BYTES
        if self._compress and is_large and array.ndim and not dtype.hasobject:
            creation = creation.copy()
            creation.set_chunk(block)
            creation.set_shuffle()
            creation.set_deflate(4)
        space = h5s.create_simple(array.shape)
        dataset = h5d.create(
            parent, name, h5t.py_create(dtype, logical=True), space, dcpl=creation, lcpl=self._link
        )

        keep_bits = self._keep_bits if array.ndim and can_round(dtype) and not leaf.holds_integers else None
        _set_attrs(dataset, leaf.attrs if keep_bits is None else {**leaf.attrs, "keep_bits": keep_bits})
        if not array.size:
            return dataset
        for start in itertools.product(*map(functools.partial(range, 0), array.shape, block)):
            self._check()
            index: Any = tuple(slice(first, first + size) for first, size in zip(start, block, strict=True))
            data = array[index or ...].astype(dtype, order="C", copy=False)
            if keep_bits is not None:
                data = round_mantissa(data, keep_bits)
            if block == array.shape:
                dataset.write(h5s.ALL, h5s.ALL, data)
            else:
                space.select_hyperslab(start, data.shape)
                dataset.write(h5s.create_simple(data.shape), space, data)
        return dataset


def _block_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The shape of the contiguous blocks in which an array is converted, rounded, compressed and written."""
    block = list(shape)
    for axis, length in enumerate(shape):
        if math.prod(block) * itemsize <= _BLOCK_BYTES:
            break
        most = max(1, _BLOCK_BYTES // (math.prod(shape[axis + 1 :]) * itemsize))
        block[axis] = math.ceil(length / math.ceil(length / most))  # Even pieces: HDF5 pads the last one.
    return tuple(block)


def _set_attrs(target: Any, attrs: Mapping[str, str | int]) -> None:
    for name, value in attrs.items():
        if not isinstance(value, str) and -(2**63) <= value < 2**63:
            array = np.array(value, np.int64)
        else:
            # Variable-length strings are kept outside the object's header, and so escape its limit of 64 kB.
            text = str(value)
            if not is_clean(text):
                text = text.replace("\0", "\\x00").encode("utf-8", "backslashreplace").decode()
            array = np.array(text, TEXT)
        on_disk, in_memory = _ATTRIBUTE_TYPES[array.dtype.kind]
        h5a.create(target, name.encode(), on_disk, _SCALAR).write(array, in_memory)

"""Writes and reads the HDF5 format of `save_pytree` and of checkpoints.

The dataset `structure` is UTF-8 JSON that describes one or more named trees and holds their Python scalars.
Each array is a dataset in the group `arrays`. Both carry a CRC-32, since HDF5 checks only its own metadata.
"""

import enum
import functools
import json
import struct
import sys
import zlib
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from launcher.errors import BadFile, UsageError
from launcher.storage.files.atomic import atomic_write, sync_directory
from launcher.storage.files.hdf5 import raising_bad_file
from launcher.storage.files.hdf5_writer import H5Writer
from launcher.storage.files.paths import Location, as_path
from launcher.storage.gathering import Gathered, is_split
from launcher.storage.pytrees import nodes
from launcher.storage.pytrees.nodes import Array, Branch, CodePlaceholder, Constant, Node, child_path

FORMAT = 1
MARK = "launcher_pytree_format"
_BATCH_BYTES = 1 << 20  # Smaller arrays are written together, since each write changes threads.


class Encoder:
    """The content of one file. Trees are checked as they are added, and no array is copied before `write`."""

    def __init__(self, **trees: Any) -> None:
        self.split: list[tuple[str, Any]] = []
        """The arrays that are sharded across processes, which `write` must be given."""
        self._split_entries: list[dict[str, Any]] = []
        self._local: list[tuple[dict[str, Any], Callable[[], np.ndarray]]] = []
        self._open_containers: set[int] = set()
        self._structure: dict[str, Any] = {}
        self.add(**trees)

    def add(self, **trees: Any) -> None:
        self._structure.update({name: self._encode(tree, name) for name, tree in trees.items()})

    def write(self, path: Location, gathered: Gathered) -> None:
        """Saves the trees atomically. At most one array is copied at a time."""
        with atomic_write(path) as temporary, H5Writer(temporary, "w", libver="v108") as writer:
            arrays = _ArrayWriter(writer)
            for index, data in gathered:
                self._split_entries[index].update(arrays.store(data))
                del data  # Before the next one is gathered.
            for entry, fetch in self._local:
                entry.update(arrays.store(fetch()))
            # Escaping to ASCII would join two lone surrogates into one character.
            text = json.dumps(self._structure, ensure_ascii=False).encode("utf-8", "surrogatepass")

            def finish(file: h5py.File) -> None:
                arrays.write_batch(file)
                file["structure"] = np.frombuffer(text, np.uint8)
                file.attrs.update({MARK: FORMAT, "crc32": zlib.crc32(text)})

            writer.write(finish)
        sync_directory(as_path(path).parent)

    def _encode(self, value: Any, path: str, in_model: bool = False) -> dict[str, Any]:
        jax = sys.modules.get("jax")
        if jax is not None and isinstance(value, jax.Array | jax.core.Tracer):
            return self._jax_array(value, path)
        if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
            data = np.asarray(value)
            _check_dtype(data.dtype, path)
            entry = {"array": "numpy" if isinstance(value, np.ndarray) else "scalar"}
            self._local.append((entry, lambda: data))
            return entry
        if constant := _encode_constant(value):
            return constant
        if parts := nodes.split(value):
            return self._branch(value, parts[0], path, in_model)
        if in_model and nodes.is_code(value):
            return {"code": str(getattr(value, "__name__", type(value).__name__))}
        raise UsageError(
            f"Cannot save {path}, a {type(value).__name__}. Convert it to an array, a number, a string or a "
            "container of them, or register its class with jax.tree_util."
        )

    def _branch(self, value: Any, branch: Branch, path: str, in_model: bool) -> dict[str, Any]:
        if id(value) in self._open_containers:
            raise UsageError(f"Cannot save {path}, which contains itself.")
        self._open_containers.add(id(value))
        in_model = in_model or branch.kind == "custom"
        encoded: dict[str, Any] = {"branch": branch.kind, "name": branch.name}
        if branch.kind not in ("list", "tuple"):
            encoded["keys"] = [self._encode(key, f"a key of {path}") for key in branch.keys]
        encoded["children"] = [
            self._encode(child, child_path(path, branch, key), in_model)
            for key, child in zip(branch.keys, branch.children, strict=True)
        ]
        self._open_containers.remove(id(value))
        return encoded

    def _jax_array(self, array: Any, path: str) -> dict[str, Any]:
        import jax

        if isinstance(array, jax.core.Tracer):
            raise UsageError(f"Cannot save {path}, which is being traced. Save outside jit, vmap and grad.")
        if array.is_deleted():
            raise UsageError(f"Cannot save {path}, which was deleted or donated. Save the newer state.")
        entry: dict[str, Any]
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            entry = {"array": "key", "impl": str(jax.random.key_impl(array)), "key_shape": array.shape}
            array = jax.random.key_data(array)
        else:
            _check_dtype(array.dtype, path)
            entry = {"array": "jax", "weak": array.weak_type}
        if is_split(array):
            self.split.append((path, array))
            self._split_entries.append(entry)
        else:
            self._local.append((entry, functools.partial(_fetch, array)))
        return entry


def _check_dtype(dtype: np.dtype, path: str) -> None:
    if dtype.hasobject or _decode_dtype(_encode_dtype(dtype)) != dtype:
        raise UsageError(f"Cannot save {path}, an array of {dtype}. Convert it with tolist().")


class _ArrayWriter:
    def __init__(self, writer: H5Writer) -> None:
        self._writer = writer
        self._batch: dict[str, np.ndarray] = {}
        self._batch_bytes = self._count = 0

    def store(self, data: np.ndarray) -> dict[str, Any]:
        """Writes a dataset, and returns what the structure says of it."""
        entry = {"dtype": _encode_dtype(data.dtype), "shape": data.shape}
        if not data.nbytes:
            return entry
        data = np.asarray(data, order="C")
        name = str(self._count)
        self._count += 1
        self._batch[name] = _storable(data)
        self._batch_bytes += data.nbytes
        if self._batch_bytes >= _BATCH_BYTES:
            self._writer.write(self.write_batch)
            self._writer.start_writeback()  # It overlaps the checksum and the next array.
        return {**entry, "dataset": name, "crc32": _checksum(data)}

    def write_batch(self, file: h5py.File) -> None:
        arrays = file.require_group("arrays")
        for name, data in self._batch.items():
            arrays.create_dataset(name, data.shape, data.dtype).id.write(h5py.h5s.ALL, h5py.h5s.ALL, data)
        self._batch, self._batch_bytes = {}, 0


def _fetch(array: Any) -> np.ndarray:
    """Copies a JAX array to the host. Reads through an alias, or JAX would cache the copy on `array`."""
    import jax

    count = len(array.sharding.device_set)
    if count > 1 and not array.is_fully_replicated:
        shards = [array.addressable_data(index) for index in range(count)]
    else:
        array = array if count == 1 else array.addressable_data(0)
        shards = [array]
    return jax.device_get(jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards))


def _storable(data: np.ndarray) -> np.ndarray:
    """A view that HDF5 stores bit for bit: the array itself, or its bytes along a new last axis."""
    if data.dtype.kind in "biufc" and data.dtype.isbuiltin == 1:
        return data
    return data.reshape(-1).view(np.uint8).reshape(*data.shape, data.itemsize)


def _checksum(data: np.ndarray) -> int:
    return zlib.crc32(data.reshape(-1).view(np.uint8).data)


def _encode_dtype(dtype: np.dtype) -> Any:
    if dtype.type.__module__.startswith("ml_dtypes"):
        return {"ml_dtypes": dtype.name}
    return np.lib.format.dtype_to_descr(dtype)


def _decode_dtype(encoded: Any) -> np.dtype:
    if isinstance(encoded, dict):
        import ml_dtypes  # noqa: F401 (gives NumPy the names)

        return np.dtype(encoded["ml_dtypes"])
    dtype = np.lib.format.descr_to_dtype(encoded)
    # Return NumPy's own instance of the dtype, since `_storable` tests `isbuiltin`.
    return np.dtype(dtype.name) if dtype.kind in "biufc" and dtype.isnative else dtype


def _encode_constant(value: Any) -> dict[str, Any] | None:
    if isinstance(value, enum.Enum):
        return None
    if value is None or isinstance(value, bool | str):
        return {"value": value}
    if isinstance(value, int):
        return {"int": hex(value)}  # Decimal conversion refuses very long numbers.
    if isinstance(value, float):
        return {"float": struct.pack(">d", value).hex()}
    if isinstance(value, complex):
        return {"complex": struct.pack(">dd", value.real, value.imag).hex()}
    return {"bytes": value.hex()} if isinstance(value, bytes) else None


def read_trees(file: h5py.File, path: Location) -> dict[str, Node]:
    """The trees in an open file. Their arrays can be read until it closes."""
    with raising_bad_file(path):
        if MARK not in file.attrs:
            raise BadFile(
                f"{path} is an HDF5 file, but save_pytree did not write it. Try launcher.h5_to_dict."
            )
        if (version := int(file.attrs[MARK])) > FORMAT:
            raise UsageError(
                f"{path} has format {version}, from a newer launcher. Upgrade launcher to read it."
            )
        text = file["structure"][()].tobytes()
        if zlib.crc32(text) != file.attrs["crc32"]:
            raise BadFile(f"{path} is damaged: its structure fails its checksum.")
        structure = json.loads(text.decode("utf-8", "surrogatepass"))
        return {name: _decode(entry, file["arrays"], path) for name, entry in structure.items()}


def _decode(entry: dict[str, Any], arrays: h5py.Group, path: Location) -> Node:
    match entry:
        case {"branch": kind, "name": name, "children": encoded}:
            children = [_decode(child, arrays, path) for child in encoded]
            keys = [nodes.build(_decode(key, arrays, path), path) for key in entry.get("keys", ())]
            return Branch(kind, name, keys or range(len(children)), children)
        case {"array": kind}:
            read = functools.partial(_read_array, entry, arrays, path)
            if kind == "key":
                return Array(kind, tuple(entry["key_shape"]), entry["impl"], read)
            dtype = _decode_dtype(entry["dtype"])
            return Array(kind, tuple(entry["shape"]), dtype, read, entry.get("weak", False))
        case {"code": name}:
            return CodePlaceholder(name)
        case {"int": digits}:
            return Constant(int(digits, 16))
        case {"float": digits}:
            return Constant(*struct.unpack(">d", bytes.fromhex(digits)))
        case {"complex": digits}:
            return Constant(complex(*struct.unpack(">dd", bytes.fromhex(digits))))
        case {"bytes": digits}:
            return Constant(bytes.fromhex(digits))
    return Constant(entry["value"])


def _read_array(entry: dict[str, Any], arrays: h5py.Group, path: Location) -> np.ndarray:
    with raising_bad_file(path):
        dtype = _decode_dtype(entry["dtype"])
        if dtype.hasobject:  # Its bytes would be taken for pointers.
            raise BadFile(f"{path} is damaged: it describes an array of Python objects.")
        data: np.ndarray = np.ndarray(entry["shape"], dtype)
        if data.nbytes:
            arrays[entry["dataset"]].read_direct(_storable(data))
            if _checksum(data) != entry["crc32"]:
                raise BadFile(f"{path} is damaged: the dataset arrays/{entry['dataset']} fails its checksum.")
        return data

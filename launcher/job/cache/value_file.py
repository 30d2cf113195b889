"""Writes a cached value to a file, and reads it with its arrays mapped, so that processes share their memory.

The file holds the arrays' bytes, then a pickle that describes them, then that pickle's position. It never outlives
its sweep, so the format has no version.
"""

import ctypes
import mmap
import os
import pickle
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from launcher.job.cache.value import PackedValue, is_users_map
from launcher.job.code import device_pickling
from launcher.job.code.fingerprint import bytes_of

_ALIGNMENT = 64
"""JAX uses an array on the CPU without copying it only if it is aligned like this."""
_POSITION_BYTES = 8
_LEAST_MAPPED_BYTES = 2**20
"""Smaller files are read, since a process can have only so many maps."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def write(file: BinaryIO, value: PackedValue) -> None:
    arrays = [_store(file, array) for array in value.arrays]
    position = file.tell()
    _DevicePickler(file).dump((value.pickled, arrays, value.used))
    file.write(position.to_bytes(_POSITION_BYTES))


def read(path: Path) -> PackedValue:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        content = _mapped(file, size) if size >= _LEAST_MAPPED_BYTES else memoryview(file.read())
    pickled, arrays, used = pickle.loads(content[int.from_bytes(content[-_POSITION_BYTES:]) :])
    data = np.frombuffer(content, np.uint8)
    return PackedValue(pickled, [array.load(data) for array in arrays], used)


def _mapped(file: BinaryIO, size: int) -> memoryview:
    """Python's `mmap` would keep a descriptor open for each value, and a process often has only 1024."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()


class _DevicePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return device_pickling.reduced(value) or NotImplemented


def _store(file: BinaryIO, array: Any) -> "_HostArray | _UsersMap | _DeviceArray | _Keys":
    if is_users_map(array):
        return _UsersMap.of(array)
    if isinstance(array, np.ndarray):
        return _HostArray.store(file, array)
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return _Keys(_DeviceArray.store(file, jax.random.key_data(array)), jax.random.key_impl(array))
    return _DeviceArray.store(file, array)


@dataclass(frozen=True)
class _HostArray:
    offset: int
    dtype: np.dtype
    stored_shape: tuple[int, ...]
    axes: list[int]
    """In their order in memory, which decides the last bits of a sum."""

    @staticmethod
    def store(file: BinaryIO, array: np.ndarray) -> "_HostArray":
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset, stored = file.tell(), array.transpose(axes)
        file.write(bytes_of(stored))
        return _HostArray(offset, array.dtype, stored.shape, axes)

    def load(self, data: np.ndarray) -> np.ndarray:
        stored = np.ndarray(self.stored_shape, self.dtype, data, self.offset)
        return stored.transpose([self.axes.index(axis) for axis in range(stored.ndim)])


def _version(file: str) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class _UsersMap:
    """A view of the user's own file."""

    file: str
    version: tuple[int, int, int]
    start: int
    length: int
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(array: np.memmap) -> "_UsersMap":
        whole = array
        while isinstance(whole.base, np.memmap):
            whole = whole.base
        if not isinstance(whole.base, mmap.mmap) or whole.filename is None:
            raise ValueError("it holds a memory map whose file is unknown")
        file, offset = str(whole.filename), array.ctypes.data - whole.ctypes.data
        layout = array.dtype, array.shape, array.strides
        return _UsersMap(file, _version(file), whole.offset, whole.nbytes, offset, *layout)

    def load(self, data: np.ndarray) -> np.memmap:
        if _version(self.file) != self.version:
            raise ValueError(f"{self.file} has changed")
        whole = np.memmap(self.file, np.uint8, "r", self.start, (self.length,))
        view = np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides).view(np.memmap)
        view.__array_finalize__(whole)  # Gives it the file's name and mode, as slicing would.
        return view


@dataclass(frozen=True)
class _DeviceArray:
    content: Any
    """A `_HostArray`, or JAX's own pickle for a weak type, which no public function can set."""
    sharding: Any
    committed: bool

    @staticmethod
    def store(file: BinaryIO, array: Any) -> "_DeviceArray":
        content = pickle.dumps(array) if array.weak_type else _HostArray.store(file, np.asarray(array))
        return _DeviceArray(content, array.sharding, array.committed)

    def load(self, data: np.ndarray) -> Any:
        import jax
        import jax.experimental

        # The function may have turned on 64 bits for itself. JAX 0.6 has only the second name.
        wide = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
        device, *others = self.sharding.device_set
        with wide(True), jax.default_device(device):
            array = pickle.loads(self.content) if isinstance(self.content, bytes) else self.content.load(data)
            return jax.device_put(array, self.sharding if self.committed or others else None)


@dataclass(frozen=True)
class _Keys:
    bits: _DeviceArray
    implementation: Any

    def load(self, data: np.ndarray) -> Any:
        import jax

        return jax.random.wrap_key_data(self.bits.load(data), impl=self.implementation)

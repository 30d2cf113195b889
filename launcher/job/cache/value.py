"""A cached value: a pickle with its arrays beside it.

Each call unpickles it. So a caller can change its containers and objects freely, these are instances of the present
trial's classes, and only the arrays are shared.
"""

import functools
import io
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from launcher.errors import UsageError
from launcher.job.code.user_files import lookup
from launcher.job.used.recording import Used


@dataclass(frozen=True)
class PackedValue:
    pickled: bytes
    arrays: list[Any]
    used: Used = Used()
    """The code and the files that it was made from."""

    @functools.cached_property
    def size(self) -> int:
        return len(self.pickled) + sum(array.nbytes for array in self.arrays if not is_users_map(array))

    @property
    def is_whole(self) -> bool:
        """False once the job has donated one of the arrays."""
        return all(isinstance(array, np.ndarray) or not array.is_deleted() for array in self.arrays)

    def detached(self) -> "PackedValue":
        """With read-only copies, since the function may have returned an array that the job still holds."""
        return PackedValue(self.pickled, [_read_only(array) for array in self.arrays], self.used)

    def unpack(self) -> Any:
        return _ValueUnpickler(self).load()


def pack(name: str, result: Any) -> PackedValue:
    """`result` is what the function called `name` has returned. Its arrays are not copied."""
    pickler = _ValuePickler(file := io.BytesIO())
    try:
        pickler.dump(result)
    except Exception as error:
        raise UsageError(
            f"@launcher.cached cannot keep what {name} returned: {error}. Return arrays, and containers or objects "
            "that can be pickled. Open files and make iterators outside it."
        ) from None
    return PackedValue(file.getvalue(), pickler.arrays)


def is_users_map(array: Any) -> bool:
    """Whether it is a read-only map of a file that the function opened, which needs no copy."""
    return type(array) is np.memmap and array.mode == "r" and not array.flags.writeable


def _read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray) and not is_users_map(array):
        array = np.array(array)
        array.flags.writeable = False
    return array


def _is_tracer(value: Any) -> bool:
    return "jax" in sys.modules and issubclass(type(value), sys.modules["jax"].core.Tracer)


def _is_jax_array(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _is_numpy_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def _has_name(value: Any) -> bool:
    return lookup(sys.modules.get(value.__module__), value.__qualname__) is value


def _stand_in(index: int) -> None:
    """Named in a pickle where an array was left out."""


class _ValuePickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.arrays: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if _is_tracer(value):
            raise TypeError("it holds a traced array")
        if type(value) is getattr(sys.modules.get("jax"), "Ref", None):
            raise TypeError("it holds a jax.Ref, which a trial could change")
        if _is_numpy_array(value) or _is_jax_array(value):
            self.arrays.append(value)
            return _stand_in, (len(self.arrays) - 1,)
        if isinstance(value, type) and _has_name(value):
            return NotImplemented  # By name, also for a notebook's class.
        return super().reducer_override(value)


class _ValueUnpickler(pickle.Unpickler):
    def __init__(self, value: PackedValue) -> None:
        super().__init__(io.BytesIO(value.pickled))
        self._arrays = value.arrays

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _stand_in.__name__):
            return super().find_class(module, name)
        arrays = self._arrays
        # Unlike the array itself, a view cannot be made writable again.
        return lambda index: arrays[index].view() if isinstance(arrays[index], np.ndarray) else arrays[index]

"""Converts a single value, such as an array, a number or text, into an HDF5 dataset without loss."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import sys
import uuid
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

TEXT = h5py.string_dtype()
# Marks a dataset that stands in for a value HDF5 has no type for: bytes, str, int, or a NumPy time type.
ENCODES = "launcher_encodes"

_NUMBERS = (bool, int, float, complex)
EXACT_IN_FLOAT64 = 2**53


class NoDatasetForm(Exception):
    """A value cannot be stored as a dataset. The message says why."""


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A dataset to write. `array` is cast to `dtype` in blocks while writing, to save memory."""

    array: np.ndarray
    dtype: np.dtype
    attrs: dict[str, str] = dataclasses.field(default_factory=dict)
    holds_integers: bool = False  # It came from a list of ints and floats, so must not be rounded.


def to_leaf(value: Any) -> Leaf:
    if isinstance(value, enum.Enum):
        return to_leaf(enum_value(value))
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, bytes | bytearray):
        return _from_bytes(bytes(value), "bytes")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return Leaf(np.array(str(value), TEXT), TEXT, {ENCODES: "int"})
    if isinstance(value, (*_NUMBERS, np.ndarray, np.generic)):
        return _from_array(np.asarray(value))
    if (text := _as_text(value)) is not None:
        return _from_text(text)
    if isinstance(value, datetime.timedelta):
        return _from_array(np.asarray(np.timedelta64(value // datetime.timedelta(microseconds=1), "us")))
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        return _from_jax(jax, value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _from_torch(torch, value)
    if is_array(value):
        return _from_array(np.asarray(value))
    raise NoDatasetForm(f"a {type(value).__name__} is not an array, a number, text or a container of them")


def is_array(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in ("__array__", "__array_interface__"))


def enum_value(member: enum.Enum) -> Any:
    return member.value if isinstance(member.value, bool | int | float | str) else member.name


def is_clean(text: str) -> bool:
    """Whether HDF5's strings, which are UTF-8 and end at a NUL, can hold `text`."""
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


def pack(items: Sequence[Any]) -> Leaf | None:
    """One array of `items`, if they are scalars of one kind and the array holds each of them exactly."""
    kinds = set(map(type, items))
    if len(kinds) <= 1 and all(
        kind in (bool, float, complex) or issubclass(kind, np.inexact) for kind in kinds
    ):
        return _from_array(np.array(items))
    if kinds == {int}:
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(items) and max(items) <= np.iinfo(dtype).max:
                return _from_array(np.array(items, dtype))
        return None
    leaves = []
    for item in items:
        if getattr(item, "shape", ()) != ():
            return None
        try:
            leaves.append(to_leaf(item))
        except Exception:  # Unpacked, only this item fails, and it is reported under its own path.
            return None
    return _stack(leaves)


def _stack(leaves: list[Leaf]) -> Leaf | None:
    if any(leaf.array.ndim or ENCODES in leaf.attrs for leaf in leaves):
        return None
    first = leaves[0]
    if all(leaf.array.dtype == first.array.dtype for leaf in leaves):
        array = np.array([leaf.array[()] for leaf in leaves], first.array.dtype)
        return dataclasses.replace(first, array=array)
    if not all(leaf.dtype.kind in "iuf" for leaf in leaves):
        return None
    scalars = [leaf.array.astype(leaf.dtype)[()] for leaf in leaves]
    integers = [int(scalar) for scalar in scalars if scalar.dtype.kind != "f"]
    if len(integers) == len(scalars):
        return pack(integers)
    if any(abs(integer) > EXACT_IN_FLOAT64 for integer in integers):
        return None
    array = np.array(scalars, np.result_type(np.float64, *{leaf.dtype for leaf in leaves}))
    return Leaf(array, array.dtype, holds_integers=bool(integers))


def _as_text(value: Any) -> str | None:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | fractions.Fraction | uuid.UUID | np.dtype):
        return str(value)
    if isinstance(value, type) and (
        issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    ):
        return np.dtype(value).name  # np.float32 or jnp.float32 as a setting.
    return None


def _from_text(text: str) -> Leaf:
    if is_clean(text):
        return Leaf(np.array(str.__str__(text), TEXT), TEXT)
    return _from_bytes(text.encode("utf-8", "surrogatepass"), "str")


def _from_bytes(data: bytes, kind: str) -> Leaf:
    return Leaf(np.frombuffer(data, np.uint8), np.dtype(np.uint8), {ENCODES: kind})


def _from_jax(jax: Any, value: Any) -> Leaf:
    if isinstance(value, jax.core.Tracer):
        raise NoDatasetForm("it is a tracer; return it from the traced function and save it there")
    if value.is_deleted():
        raise NoDatasetForm("the array was deleted, or donated to a jitted function")
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _from_key(jax, value, np.asarray(jax.random.key_data(value)))
    return _from_array(np.asarray(value))


def from_gathered(array: Any, data: np.ndarray) -> Leaf:
    """The leaf of an array that is sharded across processes, given its gathered `data`."""
    import jax

    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return _from_key(jax, array, data) if is_key else _from_array(data)


def _from_key(jax: Any, key: Any, data: np.ndarray) -> Leaf:
    return Leaf(data, data.dtype, {"key_impl": str(jax.random.key_impl(key))})


def _from_torch(torch: Any, value: Any) -> Leaf:
    narrow = value.is_floating_point() and value.element_size() < 4 and value.dtype != torch.float16
    try:
        return _from_array((value.detach().float() if narrow else value).numpy(force=True))
    except (TypeError, RuntimeError) as error:  # It is sparse, nested or quantized, or has no data.
        raise NoDatasetForm(f"this tensor has no plain array: {str(error).rstrip('.')}") from None


def _from_array(array: np.ndarray) -> Leaf:
    dtype = array.dtype
    if dtype.kind in "UT" or (dtype.kind == "O" and all(isinstance(item, str) for item in array.flat)):
        if not all(map(is_clean, array.flat)):
            raise NoDatasetForm("an array of strings cannot hold a NUL or a lone surrogate")
        if dtype.kind == "O":  # h5py takes no subclass of str.
            array = np.array([str.__str__(item) for item in array.flat], TEXT).reshape(array.shape)
        return Leaf(array, TEXT)
    if dtype.kind in "mM":
        return Leaf(array, np.dtype(np.int64), {ENCODES: str(dtype.newbyteorder("="))})
    if dtype.names == ("float0",):  # JAX's gradient with respect to an integer.
        return Leaf(np.zeros(array.shape, np.float32), np.dtype(np.float32), {"dtype": "float0"})
    if _is_narrow(dtype):
        return Leaf(array, _widened(dtype), {"dtype": dtype.name})
    return Leaf(array, _widened(dtype))


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")


def _widened(dtype: np.dtype) -> np.dtype:
    """A type that every HDF5 reader knows, and that holds each value of `dtype`."""
    if _is_narrow(dtype):
        name = dtype.name
        wide = "i1" if name.startswith("int") else "u1" if name.startswith("uint") else "f4"
        return np.dtype("c8" if "complex" in name else wide)
    if dtype.names:
        return np.dtype([(name, _widened(dtype[name])) for name in dtype.names])
    if dtype.subdtype:
        return np.dtype((_widened(dtype.base), dtype.shape))
    return TEXT if dtype.kind == "U" else dtype

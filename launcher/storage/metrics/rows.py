"""Turns what a job logs into flat rows of named NumPy arrays, with the names and types of `save_h5py`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from launcher.errors import UsageError
from launcher.storage.files.primary_process import is_in_group
from launcher.storage.gathering import gather, is_split
from launcher.storage.metrics.columns import has_huge_integers
from launcher.storage.pytrees.nodes import split
from launcher.storage.results.leaves import ENCODES, TEXT, Leaf, NoDatasetForm, is_array, pack, to_leaf
from launcher.storage.results.tree import to_tree
from launcher.storage.results.write import leaves


def flatten(values: Mapping[Any, Any], skip: Callable[[str], bool] | None = None) -> dict[str, Any]:
    """The leaves of `values` by '/'-joined name, without None. A list of numbers or arrays is one leaf.

    Arrays that are sharded across processes are gathered here, in the caller's thread, where all processes agree
    on the order of collectives.
    """
    row: dict[str, Any] = {}

    def visit(prefix: str, items: Any) -> None:
        for key, value in items:
            name = prefix + _name_of(key)
            if value is None or (skip and skip(name)):
                continue
            if (children := _children(value)) is not None:
                visit(f"{name}/", children)
            elif name in row:
                raise UsageError(f"Cannot log two values named {name!r} at once. Rename one of the keys.")
            else:
                row[name] = value

    visit("", values.items())
    if is_in_group():
        for name in sorted(row):  # A dict that was built from a set has another order in each process.
            row[name] = _gathered(name, row[name])
    return row


def _gathered(name: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_gathered(name, item) for item in value)
    return gather(repr(name), value) if is_split(value) else value


@functools.lru_cache(maxsize=4096, typed=True)
def _name_of(key: Any) -> str:
    """The path at which `save_h5py` would put `key`."""
    [(name, _)] = leaves(to_tree({key: 0}, pack_lists=False).tree)
    return name


def _children(value: Any) -> Any:
    if isinstance(value, float | int | str | np.ndarray | np.generic) or hasattr(value, "is_ready"):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if _is_array_literal(value) or (parts := split(value)) is None:
        return None
    return zip(parts[0].keys, parts[0].children, strict=True)


def _is_array_literal(value: Any) -> bool:
    return type(value) in (list, tuple) and all(
        isinstance(item, int | float | complex | str) or is_array(item) or _is_array_literal(item)
        for item in value
    )


def to_host(name: str, value: Any) -> np.ndarray:
    """A NumPy copy of `value`, unaffected if the job later changes or deletes the original."""
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return np.array(value)
    try:
        if isinstance(value, np.ma.MaskedArray):
            raise NoDatasetForm("its mask would be lost; log its filled() values")
        leaf = _from_list(name, value) if type(value) in (list, tuple) else to_leaf(value)
        if ENCODES in leaf.attrs or not (leaf.dtype.kind in "biufcS" or leaf.dtype.metadata == TEXT.metadata):
            raise NoDatasetForm(
                f"this {type(value).__name__} has no plain HDF5 type; convert it to a float or to clean text"
            )
    except NoDatasetForm as reason:
        raise UsageError(f"Cannot log {name!r}: {reason}.") from None
    if leaf.dtype.kind == "S":
        return to_host(name, np.char.decode(leaf.array, "utf-8", "backslashreplace"))
    native = leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder("=")
    return np.array(leaf.array, native, order="C")


def bad_step(step: Any) -> UsageError:
    return UsageError(f"step must be one finite number, not {step!r}. Write log(step=i, loss=loss).")


def step_to_host(step: Any, copy: Callable[[str, Any], Any] = to_host) -> Any:
    """Checks `step`, and returns what `copy` makes of it."""
    if not isinstance(step, Mapping):
        array = copy("step", step)
        is_number = not array.shape and array.dtype.kind in "iuf"
        if is_number and (not isinstance(array, np.ndarray) or math.isfinite(array)):
            return array
    raise bad_step(step)


def _from_list(name: str, items: Any) -> Leaf:
    if leaf := pack(items):
        return leaf
    arrays = [to_host(name, item) for item in items]
    if arrays[0].ndim and len({(array.shape, array.dtype.hasobject) for array in arrays}) == 1:
        stacked = np.stack(arrays)
        if stacked.dtype.kind in "iu" or not any(map(has_huge_integers, arrays)):
            return to_leaf(stacked)
    raise NoDatasetForm("its items do not make one array; log them under separate names")

"""Converts nested containers into a tree of named HDF5 groups and leaves."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView
from typing import Any

import numpy as np

from launcher.storage.gathering import is_split
from launcher.storage.pytrees.nodes import key_name
from launcher.storage.results.leaves import Leaf, NoDatasetForm, enum_value, is_array, is_clean, pack, to_leaf

Tree = dict[str, "Tree | Leaf"]
"""A leaf cannot be a group too. So beside the leaf `loss`, the path `loss/aux` is one key, with its slash."""
_Path = tuple[str, ...]

ROOT_LEAF = "value"
_MAX_DEPTH = 100


class _Role(enum.IntEnum):
    """Where a value sits, which decides what may be skipped silently if it cannot be stored."""

    DATA = 0  # Nothing.
    FIELD = 1  # A field of a model or state: functions may be skipped.
    STATIC = 2  # A static field, outside the pytree: anything may be skipped.


_Child = tuple[Any, Any, _Role]


@dataclasses.dataclass(frozen=True)
class Converted:
    tree: Tree = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why each of these paths is not in the tree."""
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values that were skipped, and a model's functions that hold data."""

    def keep_object(self, name: str, value: Any, reason: str | None) -> None:
        while name in self.objects:
            name += "'"
        self.objects[name] = value
        if reason:
            self.skipped[name] = reason


def to_tree(value: Any, *, pack_lists: bool) -> Converted:
    """The leaf of an array that is sharded across processes holds that array itself, still to be gathered."""
    walk = _Walk(pack_lists)
    walk.visit(value, (), _Role.DATA)
    return walk.converted


def place_of(tree: Tree, path: Sequence[str]) -> tuple[Tree, str]:
    """The group that holds `path`, which is made if need be, and the key of `path` in that group."""
    group, key = tree, path[0]
    for name in path[1:]:
        child = group.setdefault(key, {})
        group, key = (group, f"{key}/{name}") if isinstance(child, Leaf) else (child, name)
    return group, key


class _Walk:
    def __init__(self, pack_lists: bool) -> None:
        self.converted = Converted()
        self._pack_lists = pack_lists
        self._ancestors: set[int] = set()

    def visit(self, value: Any, path: _Path, role: _Role) -> None:
        try:
            self._visit(value, path, role)
        except Exception as error:  # A user's object can raise anything when it is looked into.
            is_code = role == _Role.FIELD and _is_code(value)
            if role != _Role.STATIC and (not is_code or _holds_data(value)):
                name = "/".join(path) or ROOT_LEAF
                self.converted.keep_object(name, value, None if is_code else describe(error))

    def _visit(self, value: Any, path: _Path, role: _Role) -> None:
        value = _unwrapped(value)
        if value is None:
            return
        if self._pack_lists and _is_list(value, at_root=not path) and (packed := pack(value)):
            return self._place(path, packed)
        children = _children(value)
        if children is None:
            return self._place(path, Leaf(value, value.dtype) if is_split(value) else to_leaf(value))
        if id(value) in self._ancestors:
            raise NoDatasetForm("it contains itself")
        if max(len(self._ancestors), len(path)) >= _MAX_DEPTH:
            raise NoDatasetForm(f"it is nested more than {_MAX_DEPTH} levels deep")
        if role != _Role.STATIC and path:
            group, name = place_of(self.converted.tree, path)
            group.setdefault(name, {})
        self._ancestors.add(id(value))
        try:
            for key, child, child_role in children:
                self.visit(child, path + _segments(key), max(role, child_role))
        finally:
            self._ancestors.remove(id(value))

    def _place(self, path: _Path, leaf: Leaf) -> None:
        group, name = place_of(self.converted.tree, path or (ROOT_LEAF,))
        if isinstance(earlier := group.get(name, {}), Leaf):
            raise NoDatasetForm("its path collides with that of an earlier entry; rename one of the keys")
        group[name] = leaf
        group.update({f"{name}/{key}": node for key, node in earlier.items()})


def describe(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, NoDatasetForm) else f"{type(error).__name__}: {text}"


def _is_code(value: Any) -> bool:
    """Whether `value` is a function or class. Other callables may hold weights, so must be reported."""
    if isinstance(value, type | functools.partial) or inspect.isroutine(value):
        return True
    is_wrapper = hasattr(value, "__wrapped__") or type(value).__name__ == "ufunc"
    return callable(value) and is_wrapper and not is_array(value) and not dataclasses.is_dataclass(value)


def _holds_data(function: Any) -> bool:
    return isinstance(function, functools.partial) or bool(
        inspect.isfunction(function) and function.__closure__
    )


def _segments(key: Any) -> _Path:
    """Splits a key into group names, percent-encoding what HDF5 would refuse or misread."""
    if isinstance(key, enum.Enum):
        key = enum_value(key)
    if isinstance(key, tuple) and key:  # As in flax's flattened dicts.
        return tuple(segment for part in key for segment in _segments(part))
    text = key.decode("utf-8", "backslashreplace") if isinstance(key, bytes) else str(key)
    if not is_clean(text):
        text = text.replace("\0", "%00").encode("utf-8", "backslashreplace").decode()
    segments = tuple("%2E" if segment == "." else segment for segment in text.split("/") if segment)
    return segments or (text.replace("/", "%2F") or "%",)


def _unwrapped(value: Any) -> Any:
    """Converts nnx variables, pandas and xarray objects, masked arrays and sets to plain containers."""
    if type(value) in (dict, list, float, int, str):
        return value
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(value, nnx.Variable):
        return _unwrapped(value.get_value() if hasattr(type(value), "get_value") else value.value)
    if pandas := sys.modules.get("pandas"):
        if isinstance(value, pandas.Series):
            has_pandas_na = value.hasnans and not isinstance(value.dtype, np.dtype)
            values = value.to_numpy(object if has_pandas_na else None)
            value = {"index": value.index, "values": values} if _has_labels(pandas, value) else values
        elif isinstance(value, pandas.Index):
            value = value.to_numpy()
    if xarray := sys.modules.get("xarray"):
        if isinstance(value, xarray.Dataset):
            return dict(value.variables)
        if isinstance(value, xarray.DataArray) and value.coords:
            return {"values": value.variable, **value.coords.variables}
    if (ma := sys.modules.get("numpy.ma")) and isinstance(value, ma.MaskedArray):
        return {"data": ma.getdata(value), "mask": ma.getmaskarray(value)}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value if all(isinstance(item, str) for item in value.flat) else value.tolist()
    if isinstance(value, Set | ValuesView):
        with contextlib.suppress(TypeError):
            return sorted(value) if isinstance(value, set | frozenset) else list(value)
        return sorted(value, key=repr)
    return value


def _has_labels(pandas: Any, table: Any) -> bool:
    return not table.index.equals(pandas.RangeIndex(len(table)))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _is_list(value: Any, *, at_root: bool) -> bool:
    # Do not pack a tuple at the root (several return values), an empty one (an empty state) or a namedtuple.
    if isinstance(value, tuple) and (at_root or not value or hasattr(value, "_fields")):
        return False
    return _is_sequence(value)


def _children(value: Any) -> list[_Child] | None:
    """The keyed contents of a container; None for a leaf."""
    if isinstance(value, float | int | str | np.ndarray | np.generic | enum.Enum | type):
        return None
    if isinstance(value, Mapping):
        return _with_role(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _with_role(zip(value._fields, tuple.__iter__(value), strict=True))
    if dataclasses.is_dataclass(value):
        return [
            (field.name, getattr(value, field.name, None), _Role.STATIC if _is_static(field) else _Role.FIELD)
            for field in dataclasses.fields(value)
        ]
    if _is_sequence(value):
        return _with_role(enumerate(value))
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return _with_role(vars(value).items())
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame):
        index = [("index", value.index)] if _has_labels(pandas, value) else []
        return _with_role([*value.reset_index(drop=True).items(), *index])
    if (jax := sys.modules.get("jax")) and not isinstance(value, jax.Array):
        return _registered_children(jax, value)
    return None


def _with_role(items: Iterable[tuple[Any, Any]], role: _Role = _Role.DATA) -> list[_Child]:
    return [(key, child, role) for key, child in items]


def _is_static(field: dataclasses.Field) -> bool:
    return bool(field.metadata.get("static") or not field.metadata.get("pytree_node", True))


def _registered_children(jax: Any, value: Any) -> list[_Child] | None:
    """One level of a class that is registered with JAX as a pytree."""
    root = iter([False])  # JAX asks about the root first.
    entries, _ = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda _: next(root, True))
    if entries and not entries[0][0]:
        return None
    named = ((key_name(key), child) for (key,), child in entries)
    # An nnx module lists its own bookkeeping among its children.
    return _with_role((entry for entry in named if entry[0] != "_pytree__state"), _Role.FIELD)

"""Reads any HDF5 group as nested dicts, without following links to other files."""

import re
import warnings
from typing import Any

import h5py
import numpy as np

from launcher.errors import BadFile
from launcher.storage.results.leaves import ENCODES
from launcher.storage.results.write import NAME_ATTR

_MAX_SOFT_LINKS = 16
LOG_STAMP = "launcher_stamp"
"""In a run's log, the launcher's own dataset beside each metric's steps and values."""


class _NotFollowed(Exception):
    """An entry leads out of the file, or nowhere. The message says which."""


def read_group(group: h5py.Group, filename: str) -> dict[str, Any]:
    reader = _GroupReader()
    try:
        result = reader.group(group)
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        hint = ""
        if re.search("plugin|filter.*not registered|can't open directory", str(error)):
            hint = " It needs a compression plugin; 'import hdf5plugin' provides the common ones."
        raise BadFile(
            f"{filename}: cannot read {reader.position!r}, which is damaged or unsupported: {error}.{hint}"
        ) from None
    if reader.left_out:
        warnings.warn(f"{filename}: left out {'; '.join(reader.left_out)}.", stacklevel=3)
    return result


def real_name(name: str, node: Any) -> str:
    """The key that the job gave to the entry `name` of a group."""
    return str(node.attrs.get(NAME_ATTR, name)) if "%2F" in name else name


class _GroupReader:
    def __init__(self) -> None:
        self.position = "/"
        self.left_out: list[str] = []
        # A group may be linked from many places and is read once. None marks one that is being read.
        self._groups: dict[h5py.Group, dict[str, Any] | None] = {}

    def group(self, group: h5py.Group) -> dict[str, Any]:
        if group in self._groups:
            if (known := self._groups[group]) is None:
                raise _NotFollowed("a link to a group that contains it")
            return known
        self._groups[group] = None
        result = {}
        prefix = _text(group.name or "").rstrip("/")
        for name in _ordered_names(group):
            self.position = f"{prefix}/{name}"
            try:
                node = _follow(group, name.encode("utf-8", "surrogateescape"), _MAX_SOFT_LINKS)
                if isinstance(node, h5py.Group):
                    result[real_name(name, node)] = self.group(node)
                elif isinstance(node, h5py.Dataset) and not _is_stamp(name, node):
                    result[real_name(name, node)] = _read_dataset(node)
            except _NotFollowed as reason:
                self.left_out.append(f"{self.position}, {reason}")
        self._groups[group] = result
        return result


def _is_stamp(name: str, dataset: h5py.Dataset) -> bool:
    return name == LOG_STAMP and "has_step" in (dataset.dtype.names or ())


def _ordered_names(group: h5py.Group) -> list[str]:
    """The names in creation order if the file tracks it. Otherwise, or if all are indices, 2 before 10."""
    names = [_text(name) for name in group.id]
    if not all(name.isdecimal() for name in names):
        opened = group["."].id  # A file's own handle does not tell how its root group was made.
        if opened.get_create_plist().get_link_creation_order():
            return [_text(name) for name in opened]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _follow(group: Any, name: bytes, budget: int) -> Any:
    """`group[name]`. Soft links are walked here, since HDF5 would take one through an external link."""
    if not isinstance(group, h5py.Group) or not budget or not group.id.links.exists(name):
        raise _NotFollowed("a link that leads nowhere")
    kind = group.id.links.get_info(name).type
    if kind == h5py.h5l.TYPE_HARD:
        return group[name]
    if kind != h5py.h5l.TYPE_SOFT:
        raise _NotFollowed("a link to another file")
    target = group.id.links.get_val(name)
    node = group["/"] if target.startswith(b"/") else group
    for part in target.split(b"/"):
        if part not in (b"", b"."):
            node = _follow(node, part, budget - 1)
    return node


def _read_dataset(dataset: h5py.Dataset) -> Any:
    if dataset.external or (
        dataset.is_virtual and any(source.file_name != "." for source in dataset.virtual_sources())
    ):
        raise _NotFollowed("whose data is in another file")
    if dataset.shape is None:
        return None
    array = _decoded(dataset[...], dataset.dtype.base, dataset)
    encodes = dataset.attrs[ENCODES] if h5py.h5a.exists(dataset.id, ENCODES.encode()) else None
    if encodes == "bytes":
        return array.tobytes()
    if encodes == "str":
        return array.tobytes().decode("utf-8", "surrogatepass")
    if encodes == "int":
        return int(array.item())
    if encodes:
        return array.astype(encodes)
    return array.item() if array.shape == () and array.dtype == object else array


def _decoded(array: np.ndarray, dtype: np.dtype, dataset: h5py.Dataset) -> np.ndarray:
    """Decodes strings, and replaces object references by paths, which outlive the open file."""
    if dtype.names:
        fields = {name: _decoded(array[name], dtype[name].base, dataset) for name in dtype.names}
        result = np.empty(array.shape, [(name, fields[name].dtype, dtype[name].shape) for name in fields])
        for name, values in fields.items():
            result[name] = values
        return result
    if h5py.check_string_dtype(dtype):
        items = [_text(item) for item in array.flat]
    elif h5py.check_ref_dtype(dtype) is h5py.Reference:
        items = [dataset.file[item].name if item else "" for item in array.flat]
    else:
        return array
    return np.array(items, object).reshape(array.shape)


def _text(value: str | bytes) -> str:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value

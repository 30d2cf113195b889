"""Finds the datasets of a results file by path, without reading them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from launcher.errors import BadFile
from launcher.storage.results.read import real_name
from launcher.storage.results.save_load import load_h5py


@contextlib.contextmanager
def datasets_in(path: Path, only: str | None = None) -> Iterator[dict[str, h5py.Dataset]]:
    """All of them, or `only` that one."""
    with load_h5py(path) as file:
        try:
            yield dict(_walk(file["/"], "", only, set()))
        except BadFile:
            raise
        except (OSError, KeyError, RuntimeError) as error:
            raise BadFile(f"{path} is damaged: {error}") from None


def _walk(
    group: h5py.Group, prefix: str, only: str | None, seen: set[Any]
) -> Iterator[tuple[str, h5py.Dataset]]:
    """Yields the datasets under `group`. Skips soft and external links, which the launcher never writes."""
    seen.add(group)
    names = list(group) if only is None else [only.removeprefix(prefix).partition("/")[0]]
    if only and "/" in only.removeprefix(prefix) and isinstance(group.get(names[0]), h5py.Dataset):
        names = list(group)  # `loss/aux` is stored beside the leaf `loss`.
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    for name in names:
        if name in ("", ".") or not isinstance(group.get(name, getlink=True), h5py.HardLink):
            continue
        path = prefix + real_name(name, node := group[name])
        if (
            isinstance(node, h5py.Group)
            and node not in seen
            and (only is None or only.startswith(f"{path}/"))
        ):
            yield from _walk(node, f"{path}/", only, seen)
        elif only in (None, path) and _is_leaf(node):
            yield path, node


def _is_leaf(node: Any) -> bool:
    return (
        isinstance(node, h5py.Dataset) and node.shape is not None and not (node.external or node.is_virtual)
    )

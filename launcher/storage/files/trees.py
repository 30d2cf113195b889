"""Measures a folder and copies it, on a disk or an object store."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from launcher.storage.files import object_store
from launcher.storage.files.atomic import atomic_write, local_copy, sync_directory
from launcher.storage.files.paths import is_remote, list_names
from launcher.storage.files.stale_handles import retrying_stale

_MOST_FILES_LOOKED_AT = 1000


def file_sizes(path: Path) -> dict[str, int]:
    """The bytes of each file at or below `path`, by its path from there. Symbolic links are not followed."""
    if is_remote(path):
        return object_store.sizes(path)
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        if not path.is_dir() or path.is_symlink():
            return {"": path.lstat().st_size}
        for entry in path.iterdir():
            sizes.update(
                {f"{entry.name}/{name}".rstrip("/"): size for name, size in file_sizes(entry).items()}
            )
    return sizes


def last_write(folder: Path, without: Collection[str] = ()) -> float:
    """About when a file below `folder` was last written, apart from the entries `without`. 0 if there is none."""
    times = [0.0]
    for top in (folder / name for name in list_names(folder) if name not in without):
        with contextlib.suppress(OSError):
            if is_remote(
                top
            ):  # Each file costs a request, and the last name is likely the newest checkpoint.
                times += [
                    object_store.modified(top / name if name else top)
                    for name in sorted(file_sizes(top))[-1:]
                ]
            else:
                below = () if top.is_symlink() else itertools.islice(top.rglob("*"), _MOST_FILES_LOOKED_AT)
                times += [path.lstat().st_mtime for path in (top, *below)]
    return max(times)


def copy_tree(source: Path, target: Path, *, may_link: bool = False) -> dict[Path, Path]:
    """Copies a file or a folder, each file atomically, and overwrites nothing.

    Symbolic links are left to the caller: this returns the place for the copy of each, and where the link leads.
    With `may_link` both are on one disk or store, and a hard link stands for a copy where there can be one.
    """
    links: dict[Path, Path] = {}
    if is_remote(source):
        for name in object_store.sizes(source):
            _copy_file(*((source / name, target / name) if name else (source, target)), may_link)
    elif source.is_symlink():
        links[target] = Path(os.path.realpath(source))
    elif source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for name in list_names(source):
            links.update(copy_tree(source / name, target / name, may_link=may_link))
        if not is_remote(target):
            _copy_permissions(source, target, 0o700)
            sync_directory(target)
    elif source.is_file():  # A pipe or a socket holds no data.
        _copy_file(source, target, may_link)
    return links


def _copy_file(source: Path, target: Path, may_link: bool) -> None:
    if target.exists():
        return
    if may_link and is_remote(source):
        return object_store.copy(source, target)
    if may_link:
        with contextlib.suppress(OSError):
            return os.link(source, target)
    with local_copy(source) as original, atomic_write(target) as temporary:
        if not is_remote(source):
            _copy_permissions(source, temporary, 0o600)
        retrying_stale(lambda: shutil.copyfile(original, temporary))


def _copy_permissions(source: Path, target: Path, owners: int) -> None:
    with contextlib.suppress(OSError):  # Some mounts have no permissions.
        target.chmod(source.stat().st_mode | owners)


def link_within(link: Path, real: Path, copied: Mapping[Path, Path]) -> bool:
    """Makes `link` lead to the copy of `real`. False if `real` is in none of the folders that were `copied`."""
    for old, new in copied.items():
        if real.is_relative_to(old := old.resolve()):
            link.symlink_to(os.path.relpath(new / real.relative_to(old), link.parent))
            return True
    return False

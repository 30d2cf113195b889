"""Measures a folder and copies a file, on a disk or an object store."""

import contextlib
import os
import shutil
from pathlib import Path

from launcher.storage.files import object_store
from launcher.storage.files.atomic import atomic_write, local_copy
from launcher.storage.files.paths import is_remote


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


def copy_file(source: Path, target: Path, *, may_link: bool = False) -> None:
    """Copies atomically. With `may_link`, a hard link stands for a copy where there can be one."""
    if may_link and not is_remote(source) and not is_remote(target):
        with contextlib.suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            return os.link(source, target)
    with local_copy(source) as original, atomic_write(target) as temporary:
        shutil.copyfile(original, temporary)

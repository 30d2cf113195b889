"""The user's Python files as they are at launch: those that the job has imported, and those that it may later."""

import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from launcher.job.code.user_files import is_user_file
from launcher.runs.folder import HIDDEN
from launcher.runs.record import RECORD
from launcher.runs.spec import ResolvedJob

MOST_BYTES = 32 * 2**20
_MOST_FOLDERS = 5000
_MOST_ENTRIES_WITHOUT_CODE = 2000
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_NOT_CODE_MARKS = ("pyvenv.cfg", "conda-meta", HIDDEN, RECORD)


@dataclass(frozen=True)
class SourceFiles:
    """All paths are absolute and resolved. In a key of `links`, only the last part is a symbolic link."""

    files: dict[str, bytes] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    tops: list[str] = field(default_factory=list)
    """The folders that were searched, and the project's."""
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    """The user's entries of `sys.path`, on either side of the standard library."""


def _is_users(folder: str) -> bool:
    is_bin = folder == os.path.realpath(sysconfig.get_path("scripts"))
    return os.path.isdir(folder) and not is_bin and is_user_file(os.path.join(folder, "module.py"))


def _top_package(name: str, file: str) -> Path | None:
    """The outermost package of a module, or the module's own file, if the path shows its name."""
    path, parts = Path(file.removesuffix(f"{os.sep}__init__.py")), name.split(".")
    top = [path, *path.parents][min(len(parts) - 1, len(path.parents))]
    return top if top.name.removesuffix(".py") == parts[0] else None


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """The entries of `folder`. Stops early in a large folder without code."""
    has_code = False
    try:
        with os.scandir(folder) as entries:
            for count, entry in enumerate(entries):
                has_code |= entry.name.endswith(".py")
                if not has_code and count > _MOST_ENTRIES_WITHOUT_CODE:
                    return
                if not entry.name.startswith(".") and entry.name not in ("__pycache__", "node_modules"):
                    yield entry
    except OSError:
        return


def _may_hold_code(entry: os.DirEntry[str], real: str, loaded: list[str]) -> bool:
    if not _is_users(real) or any(os.path.exists(os.path.join(real, mark)) for mark in _NOT_CODE_MARKS):
        return False
    # A link to a folder leads to a data set more often than to code.
    return (
        not entry.is_symlink()
        or os.path.exists(os.path.join(real, "__init__.py"))
        or any(file.startswith(real + os.sep) for file in loaded)
    )


def _read(sources: SourceFiles, file: str, most_bytes: float) -> int | None:
    """Adds `file`, and returns the bytes that it took, or None if it is too large."""
    try:
        if file in sources.files or not os.path.isfile(file):
            return 0
        if os.path.getsize(file) > most_bytes:
            return None
        sources.files[file] = Path(file).read_bytes()
    except OSError:
        return 0
    return len(sources.files[file])


def _search(sources: SourceFiles, tops: list[str], most_bytes: int) -> str | None:
    """Adds the files under `tops`, the shallow ones first. Returns one that there was no room for, if any."""
    loaded, queue, seen, left_out = list(sources.files), deque(tops), set(tops), None
    while queue:
        for entry in sorted(_entries(queue.popleft()), key=lambda entry: entry.name):
            real = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            if entry.name.endswith(".py") and not os.path.isdir(real):
                size = _read(sources, real, most_bytes)
                most_bytes -= size or 0
                fits = size is not None
            elif (entry.is_symlink() or entry.is_dir()) and _may_hold_code(entry, real, loaded):
                fits = real in seen or len(seen) < _MOST_FOLDERS
                if fits and real not in seen:
                    seen.add(real)
                    queue.append(real)
            else:
                continue
            if not fits:
                left_out = left_out or entry.path
            elif real != entry.path:
                sources.links[entry.path] = real
    return left_out


def read_sources(
    resolved: ResolvedJob, warn: Callable[[str], None], most_bytes: int = MOST_BYTES
) -> SourceFiles:
    """The sources of a job that has been imported. What it has imported is taken whatever its size."""
    job = resolved.job
    path = [os.path.realpath(entry) for entry in sys.path]
    standard = os.path.realpath(sysconfig.get_path("stdlib"))
    split = path.index(standard) if standard in path else len(path)
    before, after = path[:split], path[split:]
    own = {name: file for name, file in resolved.modules.items() if is_user_file(file)}
    packages = [top for name, file in own.items() if (top := _top_package(name, file))]
    tops, files = [], list(own.values())
    if job.file and is_user_file(job.file):
        tops, files = [os.path.dirname(job.file), job.import_root or job.root], [*files, job.file]
        # The job's own root goes first when it is loaded, unless it is on the path already.
        after += [entry for entry in (tops[0], os.getcwd()) if entry != job.import_root]
        if any(os.path.exists(os.path.join(job.root, mark)) for mark in _PROJECT_MARKS):
            tops.append(job.root)
    tops += [*before, *after, *map(os.path.realpath, packages)]
    # An editable install has a finder in place of an entry, and that would lead back to the original.
    after += {os.path.realpath(top.parent) for top in packages} - {*before, job.import_root}

    def users(folders: list[str]) -> list[str]:
        return list(filter(_is_users, dict.fromkeys(folders)))

    sources = SourceFiles(tops=users([*tops, job.root]), before=users(before), after=users(after))
    for file in files:
        _read(sources, os.path.realpath(file), float("inf"))
    if left_out := _search(sources, users(tops), most_bytes):
        warn(
            f"The project is too large to send whole, so {left_out} and perhaps more is left out. A module that "
            "is imported at the top of the job's file is always sent."
        )
    return sources

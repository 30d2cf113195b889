"""Digests of data files and of folders' listings, which stay the same when a file is touched, copied or cloned."""

import contextlib
import glob
import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from launcher.runs.folder import HIDDEN, RUN_ID

MOST_OF_A_KIND = 1000
"""How many files with one suffix are watched. More are a data set, and a sample stands for them."""
_BLOCKS, _BLOCK_BYTES = 64, 2**14
_LEAST_REMEMBERED_BYTES = _BLOCKS * _BLOCK_BYTES
_SECONDS_TO_SETTLE = 2
"""Some file systems keep times to the second, so a younger file can change and keep its stamp."""


class InputFile(NamedTuple):
    size: int
    digest: str
    is_whole: bool
    """Otherwise the digest is of blocks from all over the file, its two ends included."""
    stamp: str
    """While the file has this stamp, it need not be read again."""


def _stamp(status: os.stat_result) -> str:
    if abs(time.time() - status.st_ctime) < _SECONDS_TO_SETTLE:
        return ""
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def _remembered(key: str, stamp: str, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, kept in the user's cache for as long as the stamp stays the same."""
    name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
    note = Path(platformdirs.user_cache_dir("launcher"), "digests-1", name)
    with contextlib.suppress(OSError, ValueError, LookupError):
        return json.loads(note.read_bytes())[stamp]
    value = compute()
    with contextlib.suppress(OSError):  # A note that is cut short is no JSON.
        if stamp:
            note.parent.mkdir(0o700, parents=True, exist_ok=True)
            note.write_text(json.dumps({stamp: value}))
    return value


def _digest(path: str, size: int, is_whole: bool) -> str:
    with open(path, "rb", buffering=0) as file:
        if is_whole:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        offsets = (index * (size - _BLOCK_BYTES) // (_BLOCKS - 1) for index in range(_BLOCKS))
        blocks = (os.pread(file.fileno(), _BLOCK_BYTES, offset) for offset in offsets)
        return hashlib.sha256(b"".join(blocks)).hexdigest()[:16]


def regular_file(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def describe(path: str, status: os.stat_result, *, whole: bool) -> InputFile | None:
    """The file as it is now, if it can be read. A small file is always read whole."""
    size, stamp = status.st_size, _stamp(status)
    try:
        if size < _LEAST_REMEMBERED_BYTES:
            return InputFile(size, _digest(path, size, True), True, stamp)
        digest = _remembered(f"{whole} {path}", stamp, lambda: _digest(path, size, whole))
        return InputFile(size, digest, whole, stamp)
    except OSError:
        return None


def has_changed(path: str, then: InputFile) -> bool:
    """A file that is absent or unreadable here is unknown, and has not changed."""
    if not (status := regular_file(path)) or (then.stamp and then.stamp == _stamp(status)):
        return False
    if status.st_size != then.size:
        return True
    return (now := describe(path, status, whole=then.is_whole)) is not None and now.digest != then.digest


def holder(path: str, paths: Collection[str]) -> str | None:
    """The one of `paths` that is `path`, or a folder above it. A folder that was moved into place ends in a slash."""
    while paths and path:
        if path in paths:
            return path
        path = path[: path.rfind("/", 0, -1) + 1]
    return None


def is_run_folder(folder: str) -> bool:
    study, name = os.path.split(folder)
    return bool(RUN_ID.fullmatch(name)) and os.path.isdir(os.path.join(study, HIDDEN))


def _digest_of_names(names: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:16]


def _entries(folder: str) -> tuple[str, list[str], list[str]]:
    """The digest of a folder's visible names, its first files, and its folders."""
    with os.scandir(folder) as found:
        entries = [entry for entry in found if entry.name[0] != "." and entry.name != "__pycache__"]
    folders = sorted(entry.name for entry in entries if entry.is_dir() and not is_run_folder(entry.path))
    files = sorted(entry.name for entry in entries if not entry.is_dir())
    return _digest_of_names([*files, *folders]), files[: MOST_OF_A_KIND + 1], folders


def _walk(folder: str, seen: set[tuple[int, int]]) -> Iterator[tuple[str, str, list[str]]]:
    """Each folder at and below `folder`, with the digest of its names and its first files."""
    try:
        status = os.stat(folder)
        if (identity := (status.st_dev, status.st_ino)) in seen:
            return
        seen.add(identity)
        digest, files, folders = _remembered(f"names {folder}", _stamp(status), lambda: _entries(folder))
    except OSError:
        return
    yield folder, digest, files
    for name in folders:
        yield from _walk(os.path.join(folder, name), seen)


def split_pattern(pattern: str) -> tuple[str, str]:
    """The path up to the first part with a wildcard, and the rest. A path that exists has no wildcards."""
    parts = pattern.split("/")
    wild = (index for index, part in enumerate(parts) if glob.has_magic(part))
    cut = len(parts) if os.path.lexists(pattern) else next(wild, len(parts))
    return os.path.abspath("/".join([*parts[:cut], "."])), "/".join(parts[cut:])


def listing(base: str, pattern: str) -> tuple[str, list[str]]:
    """The digest of the names that `pattern` finds in `base` and in the folders that it matches, and the first files.

    The digest is empty if nothing is there.
    """
    matches = sorted(glob.glob(pattern, root_dir=base, recursive=True)) if pattern else [""]
    names, files, seen = [], [], set[tuple[int, int]]()
    for match in matches:
        path = os.path.join(base, match) if match else base
        if os.path.isfile(path):
            names.append(match)
            files.append(path)
            continue
        for folder, digest, inner in _walk(path, seen):
            names += [match, digest]
            files += [f"{folder}/{name}" for name in inner[: None if len(files) < 10 * MOST_OF_A_KIND else 3]]
    return _digest_of_names(names) if names else "", files

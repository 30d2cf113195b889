"""Has one process of a sweep compute a value, and the others on its machine wait for the file.

The files only save work. Whatever goes wrong with them, the caller gets its value.
"""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.errors import warn
from launcher.job.cache import folder, value_file
from launcher.job.cache.value import PackedValue
from launcher.storage.files.locks import try_lock
from launcher.storage.files.primary_process import is_in_group

_SECONDS_BETWEEN_TRIES = 0.02
_BLOCK_BYTES = 4096

_computing: set[tuple[int, Path]] = set()
"""The threads of this process that hold a lock, each with the file that it is for."""
_warned: set[str] = set()
_bytes_until_count = 0
"""How much this process may write before it adds up the folder again, which is slow if the values are many."""


def get(key: str, name: str, compute: Callable[[], PackedValue], most_bytes: int) -> PackedValue:
    """The value for `key` of the function called `name`. The sweep's files stay within `most_bytes`."""
    # Each process of a group may load its own part, or compute with the others, who must then not be waiting.
    if (directory := folder.in_use()) is None or is_in_group():
        return compute().detached()
    path = directory / f"{key}.value"
    if value := _read(path):
        return value
    with _turn_to_compute(path):
        if value := _read(path):
            return value
        value = compute()
        try:
            _write(path, value, most_bytes)
            # Read back like everyone else's, so that this process keeps no copy. A device may have no room for two.
            value = None
            return value_file.read(path)
        except Exception as error:
            _give_up(path, name, error)
    return (value or compute()).detached()


def _read(path: Path) -> PackedValue | None:
    try:
        folder.check_private(path.parent)
        os.utime(path)
        return value_file.read(path)
    except Exception:  # It is missing, or it needs a file or a device that is.
        return None


@contextlib.contextmanager
def _turn_to_compute(path: Path) -> Iterator[None]:
    """Waits while another process or thread computes this value. A lock ends with its holder, however that ends.

    There is a lock for each value, so calls could wait in a circle only if a value needed itself.
    """
    claim = threading.get_ident(), path
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            folder.check_private(path.parent)
            while claim not in _computing and not path.with_suffix(".unshared").exists():
                if lock := try_lock(path.with_suffix(".lock")):
                    held.enter_context(lock)
                    held.callback(_computing.discard, claim)
                    _computing.add(claim)
                else:
                    time.sleep(_SECONDS_BETWEEN_TRIES)
        yield


def _write(path: Path, value: PackedValue, most_bytes: int) -> None:
    folder.check_private(path.parent)
    _make_room(path.parent, value.size + _BLOCK_BYTES, most_bytes)
    descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            value_file.write(file, value)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _make_room(directory: Path, size: int, most_bytes: int) -> None:
    """Removes the least recently used files. Half of the disk's room is left for results and other programs."""
    global _bytes_until_count
    _bytes_until_count -= size
    if _bytes_until_count >= 0:
        return
    files = []
    for path in (*directory.glob("*.value"), *directory.glob("*.partial")):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size + _BLOCK_BYTES, path))
    used = sum(taken for _, taken, _ in files)
    limit = min(most_bytes, (used + shutil.disk_usage(directory).free) // 2)
    if size > limit:
        raise OSError(errno.ENOSPC, f"It takes {size:,} bytes, and the cache may use {limit:,}")
    for _, taken, path in sorted(files):
        if used + size > limit:
            path.unlink(missing_ok=True)
            used -= taken
    _bytes_until_count = limit // 1000


def _give_up(path: Path, name: str, error: Exception) -> None:
    with contextlib.suppress(OSError):
        folder.check_private(path.parent)
        path.with_suffix(".unshared").touch()  # Or the others would compute it one after another.
    if name not in _warned:
        _warned.add(name)
        warn(
            f"@launcher.cached cannot share what {name} returned, so each trial computes it: {error}. "
            f"If {path.parent.parent} is the cause, set TMPDIR to a folder of yours on a local disk with room."
        )

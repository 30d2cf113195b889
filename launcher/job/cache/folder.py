"""The folder in which the processes of one sweep on one machine share cached values.

Each process that owns workers holds a shared `flock` on the folder. So a folder that nobody has locked is left over,
however its sweep ended. The sweep's own process imports this module, which therefore needs only the standard library.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_in_use: Path | None = None


def keep_in(folder: Path) -> None:
    """Has `@launcher.cached` share its values through `folder`, which `sweep_folder` gave to this worker's owner."""
    global _in_use
    _in_use = folder


def in_use() -> Path | None:
    return _in_use


@contextlib.contextmanager
def sweep_folder(token: str) -> Iterator[Path]:
    """The same folder for all on this machine who enter with `token`. The last to leave removes it.

    If the folder cannot be made, the sweep goes on. Only a job that uses the cache is affected, and it is warned.
    """
    # With the host, since machines may share a temporary directory and not see each other's locks.
    prefix = f"launcher-cached-{os.getuid()}-{_short(os.uname().nodename)}-"
    folder = Path(tempfile.gettempdir(), prefix + _short(token))
    for other in folder.parent.glob(f"{prefix}*"):
        _remove_if_unused(other)
    descriptor, owner = None, os.getpid()
    try:
        with contextlib.suppress(OSError):
            descriptor = _join(folder)
        yield folder
    finally:
        if descriptor is not None and os.getpid() == owner:
            _unlock(descriptor)
            _remove_if_unused(folder)


def check_private(folder: Path) -> None:
    """Raises if another user could have put files there. They hold pickles, and reading one can run any code."""
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(errno.EACCES, "The folder is not private to this user", str(folder))


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _join(folder: Path) -> int:
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        try:
            check_private(folder)
            return _lock(folder, fcntl.LOCK_SH)
        except FileNotFoundError:
            continue  # Another process took it for a leftover before it was locked.
        except OSError:
            os.rmdir(folder)  # Nobody could tell when to remove what workers would put there.
            raise


def _lock(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, mode)
        if not os.path.samestat(os.fstat(descriptor), folder.lstat()):
            raise FileNotFoundError(errno.ENOENT, "The folder was replaced", str(folder))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough while a forked child has a copy.
    os.close(descriptor)


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if folder.lstat().st_uid == os.getuid():
            descriptor = _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                shutil.rmtree(folder)
            finally:
                _unlock(descriptor)

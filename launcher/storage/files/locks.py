"""Exclusive file locks that are freed when their process dies: flock if available, otherwise a lease.

A lock uses the file `path` and, at times, siblings whose names begin with its name. Releasing removes them.
"""

import contextlib
import errno
import fcntl
import os
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path

from launcher.storage.files import leases
from launcher.storage.files.atomic import open_creating_parents
from launcher.storage.files.paths import Location, absolute, is_remote
from launcher.storage.files.stale_handles import retrying_stale

_ENOTSUPP = 524  # Meant to stay inside Linux, so it has no name in Python. Cray's DVS returns it.
NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, _ENOTSUPP)
_PATIENCE_SECONDS = 60

# An flock lasts while any copy of its descriptor is open, so a forked child closes the copies it inherits.
_descriptors: set[int] = set()
_no_fork = threading.RLock()


def _close_inherited() -> None:
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.pop())
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_inherited
)


class Lock:
    """A held lock."""

    def __init__(self, release: Callable[[], None], lease: leases.Lease | None = None) -> None:
        self._pending, self._lease = [release], lease
        self._pid = os.getpid()

    def guard(self, on_loss: Callable[[], None]) -> None:
        """If the lock is ever lost, writes in its folder fail, and a thread calls `on_loss`. Only a lease can be."""
        if self._lease:
            self._lease.guard(on_loss)

    def release(self) -> None:
        """Frees the lock. Does nothing a second time, or in a forked child."""
        if self._pending and self._pid == os.getpid():
            self._pending.pop()()

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def try_lock(path: Location) -> Lock | None:
    """Takes the lock, or returns None if another process or thread has it."""
    path = absolute(path)
    if is_remote(path):
        return _try_lease(path)
    try:
        lock = retrying_stale(lambda: _try_flock(path))
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        return _try_lease(_lease_path(path))
    if lock is None:
        return None
    with contextlib.ExitStack() as undo:
        undo.enter_context(lock)
        if leases.is_held(_lease_path(path)):  # Held from a machine that mounts this without flock.
            return None
        undo.pop_all()
    return lock


def wait_for_lock(path: Location) -> Lock:
    """Takes a lock that others hold only briefly."""
    deadline = time.monotonic() + leases.EXPIRY_SECONDS + _PATIENCE_SECONDS
    while (lock := try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(
                errno.ETIMEDOUT, "Another process holds this lock. Let it end first", str(path)
            )
        time.sleep(random.SystemRandom().uniform(0, 0.05))
    return lock


def is_locked(path: Location) -> bool:
    """Whether a live process holds the lock. Writes nothing."""
    path = absolute(path)
    if is_remote(path):
        return leases.is_held(path)
    return retrying_stale(lambda: _is_flocked(path)) or leases.is_held(_lease_path(path))


def _is_flocked(path: Path) -> bool:
    try:
        descriptor = _open(lambda: os.open(path, os.O_RDONLY))
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return not _flock(descriptor, fcntl.LOCK_SH)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        return False
    finally:
        _close(descriptor)


def _lease_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def _try_lease(path: Path) -> Lock | None:
    lease = leases.acquire(path)
    return None if lease is None else Lock(lease.release, lease)


def _try_flock(path: Path) -> Lock | None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        descriptor = _open(lambda: open_creating_parents(path, os.O_RDWR))
        with contextlib.ExitStack() as undo:
            undo.callback(_close, descriptor)
            if _flock(descriptor, fcntl.LOCK_EX):
                # The previous holder may have just deleted the file, and locking that excludes nobody.
                if _is_at(descriptor, path):
                    undo.pop_all()
                    return Lock(lambda: _unlock(descriptor, path))  # noqa: B023 (the loop ends here)
            elif not _flock(descriptor, fcntl.LOCK_SH):
                return None
        # Retry: the file was deleted, or `is_locked` briefly held a shared lock on it.
        time.sleep(random.SystemRandom().uniform(0, 0.002))
    raise TimeoutError(
        errno.ETIMEDOUT, "A suspended process is in the middle of checking this lock", str(path)
    )


def _unlock(descriptor: int, path: Path) -> None:
    try:
        with contextlib.suppress(OSError):
            if _is_at(descriptor, path):
                os.unlink(path)
    finally:
        _close(descriptor)


def _flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _open(opener: Callable[[], int]) -> int:
    with _no_fork:
        descriptor = opener()
        _descriptors.add(descriptor)
    return descriptor


def _close(descriptor: int) -> None:
    with _no_fork:
        # Unlock explicitly: between its fork and its exec, a subprocess has a copy of the descriptor.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        _descriptors.discard(descriptor)
        with contextlib.suppress(OSError):  # It is closed all the same, and the file has no data to lose.
            os.close(descriptor)

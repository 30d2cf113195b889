"""An HDF5 file that grows at a cost linear in its size, and that is whole at every moment.

HDF5 cannot update a file safely in place, and copying it for each update costs the square of its size. So
there are two copies. An update brings the hidden spare up to date and renames it over the visible file, which
in turn becomes the spare. A spare that a reader still has open is left to that reader, and copied afresh.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import math
import os
import re
import shutil
import signal
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from launcher.errors import UsageError
from launcher.storage.files import atomic
from launcher.storage.files.paths import is_remote, list_names

FORMAT = 1
MARK = "launcher_log_format"
_VERSIONS = {MARK: FORMAT, "launcher_plain_format": 1}  # h5_to_dict checks the second.
_SPARE_FROM_BYTES = 1 << 17  # Copying less than this costs no more than the rest of an update.
_CHUNK_BYTES = 1 << 12
_MAX_CHUNK_BYTES = 1 << 24


@dataclasses.dataclass(frozen=True)
class Change:
    """The rows of a dataset from `start` on, or with no start, its whole value. It is safe to repeat."""

    name: str
    data: np.ndarray
    start: int | None = None


class GrowingFile:
    """The one writer of `path`. Its first update replaces whatever is there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._local: Path | None = None
        self._token = os.urandom(8).hex()
        self._spare_lacks: list[Change] | None = None
        self.exists = False

    def update(self, changes: Sequence[Change]) -> None:
        """Applies all of `changes` or none. After an error, give them again, with any later ones."""
        local = self._local or self._begin()
        spare = _spare_of(local)
        lacks, self._spare_lacks = self._spare_lacks, None
        with atomic.atomic_write(local) as temporary, contextlib.ExitStack() as claim:
            if lacks is not None and claim.enter_context(_claim(spare, temporary)):
                os.replace(spare, temporary)
            else:
                lacks = []
                _discard(spare)
                if self.exists:
                    shutil.copyfile(local, temporary)
            with self._open(temporary) as file:
                for change in (*lacks, *changes):
                    _apply(file, change)
            with contextlib.suppress(OSError):  # Without hard links every update makes a copy.
                if self.exists and local.stat().st_size >= _SPARE_FROM_BYTES:
                    os.link(local, spare)
        # Or a power cut could bring the visible name back to the copy that the next update changes.
        atomic.sync_directory(local.parent)
        self._spare_lacks = list(changes)
        if is_remote(self._path):
            from launcher.storage.files import remote

            remote.upload(local, self._path)
        self.exists = True

    def tidy(self) -> None:
        """Removes the spare. Later updates still work."""
        self._spare_lacks = None
        if self._local is not None:
            _discard(_spare_of(self._local))

    def _begin(self) -> Path:
        if is_remote(self._path):
            folder = Path(tempfile.mkdtemp(prefix="launcher."))
            weakref.finalize(self, _remove_if_owner, folder, os.getpid())
            self._local = folder / "log.h5"
            return self._local
        self._local = local = Path(os.path.realpath(self._path))
        weakref.finalize(self, _remove_if_owner, _spare_of(local), os.getpid())
        for name in list_names(local.parent):  # What a killed writer left.
            if re.fullmatch(rf"\.{re.escape(local.name)}\.[0-9a-f]{{16}}\.tmp", name):
                _discard(local.parent / name)
        return local

    @contextlib.contextmanager
    def _open(self, temporary: Path) -> Iterator[h5py.File]:
        if not self.exists:
            # Without a lasting record of free space, a value that is set often would bloat the file.
            space = {"fs_strategy": "fsm", "fs_persist": True}
            with h5py.File(temporary, "w", locking=False, track_order=True, **space) as file:
                file.attrs.update({**_VERSIONS, "writer": np.bytes_(self._token)})
                yield file
            return
        with h5py.File(temporary, "r+", locking=False) as file:
            if file.attrs.get("writer") != self._token.encode():
                raise UsageError(f"Another writer has replaced {self._path}. Give each logger its own file.")
            yield file


def keep_as_old(path: Path) -> None:
    """Moves `path`, if it exists, to `path.old`, and an earlier `.old` to the first free `.old.N`."""
    if not is_remote(path):
        path = Path(os.path.realpath(path))
    if not path.is_file():
        return
    old = path.with_name(f"{path.name}.old")
    if old.exists():
        numbered = (path.with_name(f"{old.name}.{number}") for number in itertools.count(1))
        atomic.move(old, next(free for free in numbered if not free.exists()))
    atomic.move(path, old)


def _spare_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.spare")


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _remove_if_owner(path: Path, pid: int) -> None:
    if pid == os.getpid():  # A forked child runs its parent's finalizers too.
        with contextlib.suppress(OSError):
            atomic.remove(path)


@contextlib.contextmanager
def _claim(spare: Path, unseen: Path) -> Iterator[bool]:
    """Yields whether nobody else uses `spare`. `unseen` is a file beside it that nobody has open."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(spare, "r+b"))
            locked = _lock(file.fileno())
        except OSError:  # There is no spare, or a reader holds HDF5's shared lock on it.
            free = False
        else:
            if locked:  # Closing would not unlock it if another thread has forked meanwhile.
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
            free = _is_only_opener(file.fileno())
            if locked and not free:
                with open(unseen, "r+b") as control:  # Where there are no leases, the lock alone decides.
                    free = not _is_only_opener(control.fileno())
            free = free and os.fstat(file.fileno()).st_nlink == 1
        yield free


def _lock(descriptor: int) -> bool:
    """Takes the flock. Returns False where there is no such thing, and raises if someone has it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _is_only_opener(descriptor: int) -> bool:
    """Linux grants a write lease only on a file that nobody else has open, with or without a lock."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        # An open during the lease is announced by a signal. The default one is fatal; this one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True


def _apply(file: h5py.File, change: Change) -> None:
    name, data, start = change.name, change.data, change.start
    dataset = file.get(name)
    if start is None:
        if (
            dataset is not None
            and (dataset.shape, dataset.dtype) == (data.shape, data.dtype)
            and not data.dtype.hasobject
        ):
            dataset[...] = data
        else:
            _create(file, name, data)
    elif start == 0:
        _create(file, name, data, **_extensible(data))
    elif np.promote_types(dataset.dtype, data.dtype) != dataset.dtype:
        widened = np.concatenate([dataset[:start], data])
        _create(file, name, widened, **_extensible(widened))
    else:
        dataset.resize(start + len(data), axis=0)
        if data.size:
            dataset[start:] = data


def _create(file: h5py.File, name: str, data: np.ndarray, **layout: object) -> None:
    if name in file:
        del file[name]
    file.create_dataset(name, data=data, **layout)


def _extensible(rows: np.ndarray) -> dict[str, object]:
    chunk = [max(size, 1) for size in rows.shape[1:]]
    while math.prod(chunk) * rows.itemsize > _MAX_CHUNK_BYTES:
        chunk[chunk.index(max(chunk))] = (max(chunk) + 1) // 2
    count = max(1, _CHUNK_BYTES // (math.prod(chunk) * rows.itemsize))
    return {"chunks": (count, *chunk), "maxshape": (None, *(size or None for size in rows.shape[1:]))}

"""Writes HDF5 files so that a full disk, or Ctrl-C, raises an ordinary exception.

HDF5 does not recover from a failed write: the file cannot be closed, and the process may crash, at once or as it
exits. So HDF5 must never see one. It writes through a file object that hides errors, to be raised afterwards.
"""

import concurrent.futures
import contextlib
import io
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import h5py

_LONGEST_READ_BACK = 1 << 24  # A longer write is an array's data, which HDF5 does not read again.


class _QuietFile(io.FileIO):
    """Reports success to HDF5 whatever happens, and remembers the first failure."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+")
        self.failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []  # HDF5 may read it back, and trusts what it reads.

    def write(self, data: Any) -> int:
        start, rest = self.tell(), memoryview(data)
        size = rest.nbytes
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._note(error)
        if self.failure and size <= _LONGEST_READ_BACK:
            self._unwritten.append((start, bytes(memoryview(data))))
        return size

    def readinto(self, buffer: Any) -> int:
        start, view, count = self.tell(), memoryview(buffer).cast("B"), 0
        try:
            while count < len(view) and (more := super().readinto(view[count:])):
                count += more
        except OSError as error:
            self._note(error)
        view[count:] = bytes(len(view) - count)
        for offset, data in self._unwritten:
            first, last = max(start, offset), min(start + len(view), offset + len(data))
            if first < last:
                view[first - start : last - start] = data[first - offset : last - offset]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._note(error)
        return size or 0

    def _note(self, error: OSError) -> None:
        # Without the traceback, whose frames refer to HDF5's buffers after they are freed.
        self.failure = self.failure or error.with_traceback(None)


class H5Writer:
    """Has the existing local file `path` open for a `with` block. `mode` and `options` are those of `h5py.File`.

    After an error the file's content is undefined, so it should be the temporary file of an `atomic_write`.
    """

    def __init__(self, path: Path, mode: str, **options: Any) -> None:
        self._mode, self._options = mode, options
        self._raw = _QuietFile(path)
        self._file: h5py.File | None = None
        self._turn = threading.Lock()
        self._is_closing = False

    def write(self, action: Callable[[h5py.File], object]) -> None:
        """Calls `action` with the file, perhaps on another thread. It must not keep any h5py object."""

        def act() -> None:
            self.check()
            if self._file is None:
                self._file = h5py.File(self._raw, self._mode, **self._options)
            action(self._file)

        self._undisturbed(act)

    def check(self) -> None:
        """For a long action to call now and then. Raises if there is no point in going on."""
        if self._raw.failure:
            raise self._raw.failure
        if self._is_closing:
            raise concurrent.futures.CancelledError

    def start_writeback(self) -> None:
        """Has the disk start on what is written so far, so that it overlaps the caller's next work."""
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._raw.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        def close() -> None:
            with self._raw:
                if self._file is not None:
                    self._file.close()

        self._is_closing = True
        try:
            self._undisturbed(close)
        except OSError:
            if error is None:
                raise

    def _undisturbed(self, action: Callable[[], None]) -> None:
        """On the main thread, Ctrl-C could be raised inside the file object, and HDF5 would see a failed write."""
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

        def run() -> None:
            try:
                with self._turn:  # An action whose caller was interrupted may still be running.
                    action()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=run, name="launcher-hdf5", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # No thread can start in an exit handler.
                run()
            else:
                thread.join()
        else:
            run()
        if error := self._raw.failure or outcome.exception():
            raise error

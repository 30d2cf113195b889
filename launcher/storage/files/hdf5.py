"""Opening HDF5 files, with errors that say what is wrong with one."""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import h5py

from launcher.errors import BadFile, UsageError
from launcher.storage.files.atomic import local_copy
from launcher.storage.files.locks import NO_FLOCK
from launcher.storage.files.paths import Location, as_path
from launcher.storage.files.stale_handles import retrying_stale

_LOOKALIKES = {
    b"\x93NUMPY": "a NumPy .npy file",
    b"PK\x03\x04": "a zip archive, such as a .npz file or a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip archive",
    b"\x80": "a pickle",
    b"CDF": "a NetCDF 3 file",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with 'git lfs pull'",
}


@contextlib.contextmanager
def raising_bad_file(path: Location) -> Iterator[None]:
    """Converts the various errors from reading a damaged file into BadFile."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, EOFError) as error:
        if isinstance(error, OSError) and error.errno:  # A disk or network error: the file may be fine.
            raise
        for code in (errno.EIO, errno.ESTALE):  # In a KeyError or a RuntimeError, only the text tells.
            if f"errno = {code}," in str(error):
                raise OSError(code, os.strerror(code), str(path)) from None
        raise BadFile(f"{path} is truncated or damaged: {error}") from None


def open_h5(path: Location) -> h5py.File:
    """Opens a local or remote HDF5 file to read. Raises FileNotFoundError or BadFile."""
    path = as_path(path)
    # A temporary download is deleted on return, but stays readable through the open file.
    with local_copy(path) as local:
        try:
            return retrying_stale(lambda: _open(local))
        except OSError as error:
            if error.errno == errno.EAGAIN:
                raise OSError(
                    error.errno, "Another process has the file open for writing", str(path)
                ) from None
            if error.errno and error.errno != errno.EINVAL:
                raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
            raise BadFile(f"{path} {_diagnosis(local, str(error))}.") from None


def _open(path: Path) -> h5py.File:
    sys.audit(
        "open", os.fspath(path), "r", os.O_RDONLY
    )  # h5py does not tell, and the file may be a run's input.
    # Try HDF5's default locking first: it refuses to open one file twice with different locking settings.
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if error.errno in NO_FLOCK or "locking" in str(error):
            return h5py.File(path, "r", locking=False)
        raise


def _diagnosis(path: Path, message: str) -> str:
    size = path.stat().st_size
    with open(path, "rb") as file:
        start = file.read(32)
    if not size:
        return "is empty, so it is not an HDF5 file"
    if expected := re.search(r"stored_eof = (\d+)", message):
        return f"is truncated: it has {size:,} of its {int(expected[1]):,} bytes"
    if "already open for write" in message:
        return "is open for writing, or its writer was killed; if so, 'h5clear -s' may recover it"
    if b"\x89HDF\r\n\x1a\n".startswith(start[:8]) or "signature not found" not in message:
        return f"is a truncated or damaged HDF5 file of {size:,} bytes: {message}"
    for magic, kind in _LOOKALIKES.items():
        if start.startswith(magic):
            return f"is not an HDF5 file: it looks like {kind}"
    return f"is not an HDF5 file: it begins with {start[:16]!r}"

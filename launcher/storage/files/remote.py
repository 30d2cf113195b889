"""Object stores: an etils path that is safe to share between processes, and whole-object transfers.

Imported only once a URL is seen.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from etils.epath import backend, gpath

_PARALLEL_PARTS = 8


def _on_s3(url: object) -> bool:
    return str(url).startswith("s3://")


def _filesystem(url: object) -> Any:
    # fsspec keeps one instance per process and set of options, so the user's own is left as it is.
    if _on_s3(url):
        # A download in parallel parts could mix two versions of an object that is being replaced.
        return fsspec.filesystem("s3", use_listings_cache=False, max_concurrency=1)
    return fsspec.filesystem("gs", use_listings_cache=False, finalize_on_close=True)


@contextlib.contextmanager
def _store(url: object) -> Iterator[Any]:
    """The file system of `url`. Whatever its client raises becomes an OSError that names `url`."""
    try:
        yield _filesystem(url)
    except Exception as error:
        codes: dict[type, int] = {
            FileNotFoundError: errno.ENOENT,
            FileExistsError: errno.EEXIST,
            PermissionError: errno.EACCES,
        }
        code = codes.get(type(error)) or getattr(error, "errno", None) or errno.EIO
        reason = getattr(error, "strerror", None) or str(error)
        if not reason or reason in str(url):
            reason = os.strerror(code)
        raise OSError(code, reason, str(url)) from error


class _Backend(backend._FileSystemSpecBackend):
    """etils' own caches listings, breaks after a fork, and gives way to TensorFlow if that is installed."""

    def fs(self, path: Any) -> Any:
        return _filesystem(path)

    def open(self, path: Any, mode: str) -> Any:
        with _store(path) as fs:
            return fs.open(path, mode)

    def exists(self, path: Any) -> bool:
        return _kind(path) is not None

    def isdir(self, path: Any) -> bool:
        return _kind(path) == "directory"

    def listdir(self, path: Any) -> list[str]:
        with _store(path) as fs:
            prefix = _key(path) + "/"
            names = {
                key.removeprefix(prefix).strip("/")
                for key in fs.ls(path, detail=False)
                if key.startswith(prefix)
            }
        # Consoles mark a folder with an empty object of its own name.
        return sorted(names - {""})

    def stat(self, path: Any) -> Any:
        with _store(path):
            return super().stat(path)

    def mkdir(self, path: Any, **options: Any) -> None:
        """Stores have no folders, and s3fs would answer a mistyped bucket name by creating that bucket."""

    makedirs = mkdir


class RemotePath(gpath.PosixGPath):
    """An etils path that always asks the store, since other processes write there too."""

    _backend: Any = _Backend()

    def is_file(self) -> bool:
        return _kind(self) == "file"

    def read_bytes(self) -> bytes:
        # One request, where open() makes two and fails if the object is replaced between them.
        with _store(self) as fs:
            return bytes(fs.cat_file(str(self)))

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8", errors or "strict")


def _key(url: object) -> str:
    return str(url).partition("://")[2].rstrip("/")


def _kind(url: object) -> str | None:
    """'file', 'directory' or None. fsspec's own checks can take a store that is down for an absent file."""
    try:
        with _store(url) as fs:
            return str(fs.info(str(url))["type"])
    except FileNotFoundError:
        return None


def _objects(path: Path) -> list[str]:
    """The keys at and below `path`. fsspec's recursive operations would read `[`, `*` and `?` as patterns."""
    try:
        with _store(path) as fs:
            return list(fs.find(str(path)))
    except FileNotFoundError:
        return []


def put(path: Path, data: bytes) -> None:
    with _store(path) as fs:
        fs.pipe_file(str(path), data)


def create(path: Path, data: bytes) -> None:
    """Like `put`, but raises FileExistsError if the object exists and the store can tell."""
    try:
        with _store(path) as fs:
            fs.pipe_file(str(path), data, mode="create")
    except OSError as error:
        if error.errno == errno.ENOSYS:  # The store has no conditional writes.
            put(path, data)
        elif path.exists():  # Stores and client versions report a lost race in several ways.
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        else:
            raise


def upload(source: Path, target: Path) -> None:
    options = {"max_concurrency": _PARALLEL_PARTS} if _on_s3(target) else {}
    with _store(target) as fs:
        fs.put_file(str(source), str(target), **options)


def download(source: Path, target: Path) -> None:
    with _store(source) as fs:
        fs.get_file(str(source), str(target))


def modified(path: Path) -> float:
    """When the object was written, in seconds since the epoch."""
    with _store(path) as fs:
        return float(fs.modified(str(path)).timestamp())


def move(source: Path, target: Path) -> None:
    """Copies all before it deletes any, so an interruption can double an object but not lose it."""
    keys = _objects(source)
    if not keys:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
    if source == target:
        return
    if keys != [_key(source)] and (source in target.parents or _objects(target)):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(target))
    with _store(target) as fs:
        for key in keys:
            if not key.endswith("/"):
                fs.cp_file(key, _key(target) + key.removeprefix(_key(source)))
    _delete(source, keys)


def remove(path: Path) -> None:
    _delete(path, _objects(path))


def _delete(path: Path, keys: list[str]) -> None:
    for key in keys:
        with contextlib.suppress(FileNotFoundError), _store(path) as fs:
            fs.rm_file(key)

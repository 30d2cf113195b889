"""The path class for s3:// and gs:// URLs. It needs etils, so it is imported only once a URL is seen."""

import functools
from typing import Any

from etils.epath import backend, gpath

from launcher.storage.files import fences
from launcher.storage.files.object_store import connect, filesystem, key_of, kind_of


@functools.cache
def _fenced(kind: Any) -> type:
    """The file class `kind`, with a check at the flush that makes the object. That can be hours after the opening."""

    def flush(file: Any, force: bool = False) -> None:
        if force:
            fences.check(file.fenced_url)
        kind.flush(file, force)

    return type(kind.__name__, (kind,), {"flush": flush})


class _Backend(backend._FileSystemSpecBackend):
    """Replaces etils' backend, which caches listings, breaks after a fork, and prefers TensorFlow's I/O."""

    def fs(self, path: Any) -> Any:
        return filesystem(path)

    def open(self, path: Any, mode: str) -> Any:
        with connect(path) as fs:
            file = fs.open(path, mode)
        if "r" not in mode and fences.around(path):
            binary = file if "b" in mode else file.buffer
            binary.__class__, binary.fenced_url = _fenced(binary.__class__), path
        return file

    def exists(self, path: Any) -> bool:
        return kind_of(path) is not None

    def isdir(self, path: Any) -> bool:
        return kind_of(path) == "directory"

    def listdir(self, path: Any) -> list[str]:
        with connect(path) as fs:
            prefix = key_of(path) + "/"
            names = {
                key.removeprefix(prefix).strip("/")
                for key in fs.ls(path, detail=False)
                if key.startswith(prefix)
            }
        # Web consoles mark a folder with an empty object named after it, which is not an entry.
        return sorted(names - {""})

    def stat(self, path: Any) -> Any:
        with connect(path):
            return super().stat(path)

    def remove(self, path: Any) -> None:
        fences.check(path)
        super().remove(path)

    def rmtree(self, path: Any) -> None:
        fences.check(path)
        super().rmtree(path)

    def rename(self, path: Any, dst: Any) -> None:
        fences.check(dst)
        super().rename(path, dst)

    def replace(self, path: Any, dst: Any) -> None:
        fences.check(dst)
        super().replace(path, dst)

    def copy(self, path: Any, dst: Any, overwrite: bool) -> None:
        fences.check(dst)
        super().copy(path, dst, overwrite)

    def mkdir(self, path: Any, **options: Any) -> None:
        """Does nothing. Stores have no folders, and s3fs would create a bucket whose name is mistyped."""

    makedirs = mkdir


class RemotePath(gpath.PosixGPath):
    """An etils path that caches nothing, since other processes write to the store too."""

    _backend: Any = _Backend()

    def is_file(self) -> bool:
        return kind_of(self) == "file"

    def read_bytes(self) -> bytes:
        # One request, where open() makes two and fails if the object is replaced between them.
        with connect(self) as fs:
            return bytes(fs.cat_file(str(self)))

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8", errors or "strict")

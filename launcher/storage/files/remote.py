"""The path class for s3:// and gs:// URLs. It needs etils, so it is imported only once a URL is seen."""

from typing import Any

from etils.epath import backend, gpath

from launcher.storage.files.object_store import connect, filesystem, key_of, kind_of


class _Backend(backend._FileSystemSpecBackend):
    """Replaces etils' backend, which caches listings, breaks after a fork, and prefers TensorFlow's I/O."""

    def fs(self, path: Any) -> Any:
        return filesystem(path)

    def open(self, path: Any, mode: str) -> Any:
        with connect(path) as fs:
            return fs.open(path, mode)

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

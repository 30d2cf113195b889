"""Turns a local path or an s3:// or gs:// URL into a path object."""

import os
import re
import urllib.parse
from pathlib import Path
from typing import cast

from launcher.errors import UsageError
from launcher.extras import require
from launcher.storage.files.stale_handles import retrying_stale

Location = str | os.PathLike

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_DRIVERS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}


def as_path(location: Location) -> Path:
    """A `pathlib.Path` for a local location, and an `etils.epath.Path` for a URL.

    Local paths avoid etils, which is slow to import and treats `/s3/x` and `/gs/x` as URLs.
    """
    text = os.fsdecode(location)
    if not text:
        raise UsageError("The path is empty. Write '.' for the working directory.")
    if url := _URL.match(text):
        return _from_url(text, url[1].lower(), url[2])
    if text.startswith(("s3:/", "gs:/")):
        raise UsageError(
            f"{text} has lost a slash, as a URL does in a pathlib.Path. "
            f"Give it as a string: {text.replace(':/', '://', 1)!r}"
        )
    if text.startswith("~"):
        return Path(os.path.expanduser(text))
    return location if isinstance(location, Path) else Path(text)


def _from_url(url: str, scheme: str, rest: str) -> Path:
    host, slash, tail = rest.partition("/")
    if scheme == "file":
        if host not in ("", "localhost", "~") or not rest:
            raise UsageError(
                f"{url} names no file on this machine. Write file:///absolute/path or a plain path."
            )
        return as_path(urllib.parse.unquote(rest if host == "~" else slash + tail))
    scheme = "gs" if scheme == "gcs" else scheme
    if scheme not in _DRIVERS:
        raise UsageError(f"{url}: {scheme}:// is not supported. Give a local path, or an s3:// or gs:// URL.")
    if not host:
        raise UsageError(f"{url} names no bucket. Write {scheme}://BUCKET/PATH.")
    require(*_DRIVERS[scheme])
    from launcher.storage.files.remote import RemotePath

    return cast(Path, RemotePath(f"{scheme}://{rest}"))


def is_remote(path: Location) -> bool:
    """Whether `path` is on an object store."""
    url = _URL.match(os.fsdecode(path))
    return url is not None and url[1].lower() != "file"


def absolute(path: Location) -> Path:
    """Makes `path` independent of the working directory, without resolving symbolic links if possible."""
    path = as_path(path)
    if is_remote(path):
        return path
    # Only the file system knows where '..' leads after a symbolic link.
    return path.resolve() if ".." in path.parts else path.absolute()


def list_names(directory: Location) -> list[str]:
    """The sorted names in `directory`, hidden ones included; none if there is no such directory."""
    directory = as_path(directory)
    try:
        if is_remote(directory):
            return sorted(child.name for child in directory.iterdir())
        return sorted(os.listdir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_text(path: Path) -> str | None:
    """A file's text for display, with invalid bytes replaced. None if the file cannot be read."""
    try:
        return retrying_stale(path.read_bytes).decode(errors="replace")
    except OSError:
        return None

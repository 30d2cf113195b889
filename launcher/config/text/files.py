"""Reads the files that users type: Gin files, flagfiles, hparams files and points files."""

import os
import sys
from typing import Any

import webencodings

from launcher.errors import UsageError, did_you_mean
from launcher.storage.files.paths import Location, as_path, is_remote, list_names

MEGABYTE = 1_000_000


def file_name(location: Location) -> str:
    """What errors call the file."""
    return "standard input" if location == "-" else os.fsdecode(location)


def read_file(location: Location, flag: str, megabytes: int = 10) -> str:
    """The text of a local or remote file that `flag` names, or of standard input for `-`."""
    name = file_name(location)
    try:
        data = _read(location, megabytes * MEGABYTE)
    except OSError as error:
        nearby = list_names(as_path(location).parent) if isinstance(error, FileNotFoundError) else []
        hint = did_you_mean(os.path.basename(name), nearby)
        raise UsageError(f"{flag}: cannot read {name}: {error.strerror or error}.{hint}") from None
    if data is None or len(data) > megabytes * MEGABYTE:
        raise UsageError(
            f"{flag}: {name} is over {megabytes} MB. If it holds data or a model, make its path an hparam."
        )
    return decode(data, name)


def _read(location: Location, limit: int) -> bytes | None:
    """None for a file of over `limit` bytes. A pipe has no size, so it is read to just past the limit."""
    if location == "-":
        stream = sys.stdin
        return stream.buffer.read(limit + 1) if hasattr(stream, "buffer") else stream.read(limit + 1).encode()
    path: Any = as_path(location)
    if is_remote(path):
        return path.read_bytes() if path.stat().length <= limit else None
    with path.open("rb") as file:
        return file.read(limit + 1) if os.fstat(file.fileno()).st_size <= limit else None


def decode(data: bytes, name: str) -> str:
    """`data` as text with Unix line ends. It is UTF-8 unless a byte order mark says UTF-16."""
    advice = "this is not UTF-8 text. Save the file as UTF-8, and a workbook as CSV."
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise UsageError(f"{name}, line {len(error.object[: error.end].splitlines())}: {advice}") from None
    if "\0" in text:
        raise UsageError(f"{name}: {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")

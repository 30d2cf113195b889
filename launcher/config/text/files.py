"""Reads the files that users type: Gin files, flagfiles, hparams files and points files."""

import codecs
import os
import sys

from launcher.errors import UsageError, did_you_mean
from launcher.storage.files.paths import Location, as_path, list_names

# UTF-32 comes first, since its little-endian byte order mark starts with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ZIP = b"PK\x03\x04"


def file_name(location: Location) -> str:
    """What errors call the file."""
    return "standard input" if location == "-" else os.fsdecode(location)


def read_file(location: Location, flag: str) -> str:
    """The text of a local or remote file that `flag` names, or of standard input for `-`."""
    name = file_name(location)
    try:
        if location != "-":
            data = as_path(location).read_bytes()
        else:
            data = sys.stdin.buffer.read() if hasattr(sys.stdin, "buffer") else sys.stdin.read().encode()
    except OSError as error:
        nearby = list_names(as_path(location).parent) if isinstance(error, FileNotFoundError) else []
        hint = did_you_mean(os.path.basename(name), nearby)
        raise UsageError(f"{flag}: cannot read {name}: {error.strerror or error}.{hint}") from None
    return decode(data, name)


def decode(data: bytes, name: str) -> str:
    """`data` as text with Unix line ends. It is UTF-8 unless a byte order mark says otherwise."""
    if data.startswith(_ZIP):
        raise UsageError(f"{name} is a workbook or another zip file, not text. Save it as text, such as CSV.")
    encoding = next((codec for mark, codec in _BOMS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise UsageError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{name} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return _unix(text).removesuffix("\x1a")


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")

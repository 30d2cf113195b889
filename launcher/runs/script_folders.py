"""A study's notes of where its scripts' folders are.

A script that is in no project has its folder's name in its job's name, and so in its ids. The study keeps that name for
the folder, whatever the folder is called later.
"""

import contextlib
import ctypes
import json
import os
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.errors import UsageError
from launcher.runs.code import digest
from launcher.runs.folder import HIDDEN
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import is_remote, list_names

FORMAT = 1
_STATX_BTIME = 0x800


@dataclass(frozen=True)
class ScriptFolder:
    name: str
    """What the study calls the folder."""
    dir: str
    script: str
    """The name of a job's file in it."""
    study: str = ""
    """Where the study was while the folder was at `dir`, if that is known."""
    birth: str = ""

    @classmethod
    def seen_now(cls, name: str, file: Path, study: Path) -> "ScriptFolder":
        return cls(name, str(file.parent), file.name, _real(study), birth(file.parent))

    def find(self, study: Path, *candidates: Path) -> Path | None:
        """Where the folder is now, or its copy if `study` was copied with it. It may be one of `candidates`."""
        old, here = Path(self.dir), _real(study)
        if self.study not in ("", here) and not is_remote(here) and not is_remote(self.study):
            along = Path(os.path.normpath(os.path.join(here, os.path.relpath(old, self.study))))
            # If the study has left and the folder has stayed, the study was moved alone.
            was_moved_alone = old.is_dir() and not os.path.exists(self.study) and birth(old) == self.birth
            if os.path.isfile(along / self.script) and not was_moved_alone:
                return along
        if self.birth:
            for each in _with_neighbours(old, *candidates):
                if birth(each) == self.birth:
                    return each.resolve()
        return old.resolve() if os.path.isdir(old) else None

    def note(self, study: Path) -> Path:
        """The file that holds it."""
        return _notes(study) / f"{digest(json.dumps([self.name, self.dir]).encode())}.json"

    def write(self, study: Path) -> None:
        write_bytes(self.note(study), json.dumps({"format": FORMAT, **asdict(self)}).encode())


def _real(study: Path) -> str:
    return str(study) if is_remote(study) else os.path.realpath(study)


def _notes(study: Path) -> Path:
    return study / HIDDEN / "folders"


def _with_neighbours(folder: Path, *others: Path) -> Iterator[Path]:
    yield from (folder, *others)
    with contextlib.suppress(OSError):
        yield from folder.parent.iterdir()


def birth(folder: Path) -> str:
    """The inode and the time of creation, which a renamed folder keeps and no other has. Empty if they are unknown.

    The inode alone would not do, since the next new folder gets that of a deleted one.
    """
    try:
        status = os.stat(folder)
    except OSError:
        return ""
    if created := getattr(status, "st_birthtime", None):
        return f"{status.st_ino} {created}"
    # On Linux, only statx(2) tells it. Its result has a mask of the valid fields at 0, and the time at 80.
    statx, result = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(0, os.fsencode(folder.absolute()), 0, _STATX_BTIME, result):
        return ""
    mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", result)
    return f"{status.st_ino} {seconds}.{nanoseconds:09}" if mask & _STATX_BTIME and seconds else ""


def script_folders(study: Path) -> list[ScriptFolder]:
    found = []
    for path in (_notes(study) / name for name in list_names(_notes(study)) if name.endswith(".json")):
        # A damaged note is left out, and the runs' records take its place.
        with contextlib.suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise UsageError(
                    f"{path} has format {stored['format']}, from a newer launcher. Upgrade launcher."
                )
            found.append(ScriptFolder(*(str(stored[name]) for name in ScriptFolder.__dataclass_fields__)))
    return found

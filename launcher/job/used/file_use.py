"""Sorts the files that a run uses into its inputs and its outputs. The paths are absolute."""

import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from launcher.job.files.audit import Access
from launcher.job.used.foreign_files import ForeignFiles
from launcher.runs.stale.input_files import (
    MOST_OF_A_KIND,
    InputFile,
    describe,
    has_changed,
    holder,
    regular_file,
)
from launcher.runs.stale.stored_use import Outputs

_MOST_WHOLE_BYTES = 2**30
"""How much of a run's inputs is read for their digests. The larger files beyond that are sampled."""
_DIGITS = re.compile(r"\d+")

Kind = tuple[int, bool, str]


def kind_of(path: str) -> Kind:
    """What the files of a data set share, and its labels do not: the depth, a number in the name, and the suffix."""
    name = path[path.rfind("/") + 1 :]
    _, dot, suffix = name[1:].rpartition(".")
    suffix = dot and dot + (suffix if suffix.isalpha() else _DIGITS.sub("", suffix))
    return path.count("/"), _DIGITS.search(name) is not None, suffix


def normal(path: str) -> str:
    """Keeps symbolic links, since to point one at other data is a change. Only the disk knows where `..` leads."""
    before, up, after = path.rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(before + up)}/{after}" if up else path)


def _folder_of(path: str) -> str:
    return os.path.dirname(path.rstrip("/"))


def _modified(path: str) -> int | None:
    return status.st_mtime_ns if (status := regular_file(path)) else None


class FileUse:
    def __init__(self) -> None:
        self.foreign = ForeignFiles()
        self.has_children = False
        self.read: dict[str, InputFile] = {}
        self.written: set[str] = set()
        self.named: dict[str, int | None] = {}
        """What hparams name and Python has not read, with its time then. Native code may read or write it."""
        self._made: set[str] = set()
        self._state: dict[str, set[str]] = {}
        """By folder, what was replaced since the run last read a file of its own there."""
        self._updated: set[str] = set()
        """Inputs that were also opened for writing, as by `np.memmap`. They are outputs only if they change."""
        self._read_kinds, self._written_kinds = Counter[Kind](), Counter[Kind]()
        self._whole_bytes, self._start = 0, time.time()

    @property
    def size(self) -> tuple[int, int, int]:
        return len(self.read), len(self.written), sum(map(len, list(self._state.values())))

    def count_like(self, path: str) -> int:
        return self._read_kinds[kind_of(path)]

    def hear_read(self, path: str) -> str | None:
        """Returns the file's normal path if it is a new input."""
        if self._read_kinds[kind_of(path)] > MOST_OF_A_KIND or self.foreign.holds(path := normal(path)):
            return None
        if own := holder(path, self.written):
            if os.path.isfile(path):  # A folder is opened to delete it.
                self._state.pop(_folder_of(own), None)
            return None
        if self.named.pop(path, None) and has_changed(path, self.read[path]) and self.has_children:
            del self.read[path]
        if path in self.read or not (status := regular_file(path)):
            return None
        if self.has_children and self._start < status.st_ctime <= time.time():
            return None  # The job has had another program make it.
        return path if self._note(path, status) else None

    def hear_write(self, access: Access, path: str, *, is_folder: bool) -> str | None:
        """Returns the file's normal path if it is a new output."""
        if self._written_kinds[kind_of(path)] > MOST_OF_A_KIND or self.foreign.holds(path := normal(path)):
            return None
        path += "/" * is_folder
        if access is Access.UPDATE and path in self.read:
            self._updated.add(path)
            return None
        if access in (Access.WRITE, Access.MOVE):
            self._state.setdefault(_folder_of(path), set()).add(path)
            if path not in self.read or path in self.named:
                self._made.add(path)
        is_new = path not in self.written
        self.add({}, [path])
        return path if is_new else None

    def name(self, paths: Iterable[str], *, are_certain: bool) -> None:
        """Adds files that native code may read. Those of `--inputs` are certain, and those of hparams are not."""
        for path in paths:
            if self.count_like(path) > MOST_OF_A_KIND or (path := normal(path)) in self.read:
                continue
            if are_certain or not self.foreign.holds(path):
                is_noted = (status := regular_file(path)) and self._note(path, status)
                if not are_certain:
                    self.named[path] = status.st_mtime_ns if status and is_noted else None

    def _note(self, path: str, status: os.stat_result) -> bool:
        entry = describe(path, status, whole=self._whole_bytes + status.st_size <= _MOST_WHOLE_BYTES)
        self.add({path: entry} if entry else {}, ())
        return path in self.read

    def add(self, read: Mapping[str, InputFile], written: Collection[str]) -> None:
        for path, entry in read.items():
            if path not in self.read and self._read_kinds[kind := kind_of(path)] <= MOST_OF_A_KIND:
                self.read[path] = entry
                self._read_kinds[kind] += 1
                self._whole_bytes += entry.size * entry.is_whole
        self._written_kinds.update(kind_of(path) for path in written if path not in self.written)
        self.written.update(written)

    def all_written(self) -> frozenset[str]:
        """Also what native code has made under a name from the hparams, or has changed through a map."""
        appeared = (path for path, then in list(self.named.items()) if then is None and regular_file(path))
        changed = (path for path in list(self._updated) if has_changed(path, self.read[path]))
        return frozenset([*self.written.copy(), *appeared, *changed])

    def outputs(self, *, has_ended: bool) -> Outputs:
        made, room = {}, _MOST_WHOLE_BYTES
        for path in sorted(self._made.copy()) if has_ended else ():
            if (status := regular_file(path)) and (
                entry := describe(path, status, whole=status.st_size <= room)
            ):
                made[path], room = entry.digest, room - entry.size * entry.is_whole
        written = sorted(self.all_written())
        return Outputs(
            written,
            made,
            [path for path in written if path in self._state.get(_folder_of(path), ())],
            {path: then for path, then in list(self.named.items()) if then and _modified(path) != then},
        )

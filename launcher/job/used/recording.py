"""Notes the modules that are imported, the lines that are executed and the files that are used, while it is open."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.config.children.report_file import ReportFile
from launcher.job.files import audit
from launcher.job.files.audit import Access
from launcher.job.used import lines
from launcher.job.used.foreign_files import ForeignFiles
from launcher.runs.stale.input_files import MOST_OF_A_KIND, InputFile, describe, has_changed, regular_file

IsOwn = Callable[[str], bool]
"""Whether a source file is the user's."""

_MOST_WHOLE_BYTES = 2**30
"""How much of a run's inputs is read for their digests. The larger files beyond that are sampled."""
_FIRST_OF_A_KIND = 3
_CLUSTERS = ("distributed", "ray")
"""These libraries can run a function in a process that the job has not started."""


@dataclass(frozen=True)
class Used:
    """What a cached call or another process hands on. The paths are absolute."""

    modules: frozenset[str] = frozenset()
    lines: Mapping[str, frozenset[int]] | None = None
    files: Mapping[str, InputFile] = field(default_factory=dict)
    written: frozenset[str] = frozenset()

    def to_json(self) -> list[Any]:
        """Without the lines."""
        return [list(self.modules), self.files, list(self.written)]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Used":
        modules, files, written = stored
        return cls(
            frozenset(modules), None, {path: InputFile(*files[path]) for path in files}, frozenset(written)
        )

    @property
    def is_current(self) -> bool:
        with audit.unheard():
            return not any(has_changed(path, then) for path, then in self.files.items())


def kind_of(path: str) -> str:
    """A file's suffix, without the digits that number the shards of a data set."""
    name = path[path.rfind("/") + 2 :]
    return _kind(name[name.rfind(".") :] if "." in name else "")


@functools.lru_cache(maxsize=1024)
def _kind(suffix: str) -> str:
    return "".join(letter for letter in suffix.lower() if not letter.isdigit())


def _normal(path: str) -> str:
    """Keeps symbolic links, since to point one at other data is a change. Only the disk knows where `..` leads."""
    before, up, after = path.rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(before + up)}/{after}" if up else path)


class Recording:
    def __init__(self, is_own: IsOwn, executed: Callable[[], Mapping[str, frozenset[int]] | None]) -> None:
        self.modules: set[str] = set()
        """The user's files that were imported, also for a cached value or in a child process."""
        self.foreign = ForeignFiles()
        self._on_news: Callable[[str], None] = lambda written: None
        self._is_own = is_own
        self._executed, self._start = executed, time.time()
        self._files: dict[str, InputFile] = {}
        self._written: set[str] = set()
        self._updated: set[str] = set()
        """Inputs that were also opened for writing, as by `np.memmap`. They are outputs only if they change."""
        self._named: set[str] = set()
        """Inputs that were not seen to be read. If they change, native code has written them."""
        self._read_kinds, self._written_kinds = Counter[str](), Counter[str]()
        self._whole_bytes = 0
        self._has_children = False
        self._of_children: ReportFile | None = None
        self._to_parents: Sequence[ReportFile] = ()

    @contextlib.contextmanager
    def telling(self, listener: Callable[[str], None]) -> Iterator[None]:
        """`listener` gets the path of a file that is about to be written, and no path for a new module or input."""
        before, self._on_news = self._on_news, listener
        try:
            yield
        finally:
            self._on_news = before

    def hear(self, access: Access, path: str, target: str) -> None:
        if access is Access.READ:
            self._hear_read(path)
            return
        path = _normal(target or path)
        if access is Access.UPDATE and path in self._files:
            self._updated.add(path)
        elif self._written_kinds[kind_of(path)] < MOST_OF_A_KIND and not self.foreign.holds(path):
            self._add(Used(written=frozenset([path])))
        self._on_news(path)

    def _hear_read(self, path: str) -> None:
        if self._to_parents and path.endswith(".pyc"):  # A spawned process imports in the ordinary way.
            with contextlib.suppress(ValueError):
                if self._is_own(source := importlib.util.source_from_cache(path)):
                    self._add(Used(modules=frozenset([source])))
        elif self._read_kinds[kind := kind_of(path)] <= MOST_OF_A_KIND:
            if (path := _normal(path)) in self._named:
                self._named.remove(path)
                del self._files[path]
            if (
                not self.foreign.holds(path)
                and self._note(path)
                and self._read_kinds[kind] <= _FIRST_OF_A_KIND
            ):
                self._on_news("")

    def _note(self, path: str, *, may_be_new: bool = False) -> bool:
        """A file that has appeared since the start was made by the job, if need be through another program."""
        if path in self._files or path in self._written or not (status := regular_file(path)):
            return False
        if self._start < status.st_ctime <= time.time() and not may_be_new:
            return False
        entry = describe(path, status, whole=self._whole_bytes + status.st_size <= _MOST_WHOLE_BYTES)
        self._add(Used(files={path: entry} if entry else {}))
        return True

    def name(self, paths: Iterable[str], *, are_certain: bool) -> None:
        """Adds files that native code may read. Those of `--inputs` are certain, and those of hparams are not."""
        with audit.unheard():
            for path in paths:
                if self._read_kinds[kind_of(path)] > MOST_OF_A_KIND:
                    continue
                path = _normal(path)
                if are_certain:
                    self._note(path, may_be_new=True)
                elif not self.foreign.holds(path) and self._note(path):
                    self._named.add(path)

    def _add(self, used: Used) -> None:
        self.modules.update(used.modules)
        for path, entry in used.files.items():
            if path not in self._files and self._read_kinds[kind := kind_of(path)] <= MOST_OF_A_KIND:
                self._files[path] = entry
                self._read_kinds[kind] += 1
                self._whole_bytes += entry.size * entry.is_whole
        self._written_kinds.update(map(kind_of, used.written - self._written))
        self._written.update(used.written)
        for reports in self._to_parents:
            reports.write(used)

    @property
    def size(self) -> tuple[int, ...]:
        """Changes whenever more than a line is added."""
        reported = os.fstat(self._of_children.descriptor).st_size if self._of_children else 0
        return len(self.modules), len(self._files), len(self._written), reported

    def used(self) -> Used:
        """Everything so far."""
        for report in self._of_children.read() if self._of_children and not self._to_parents else ():
            self._add(report)
        files = dict(self._files)
        with audit.unheard():
            doubtful = (self._updated | self._named) & files.keys()
            changed = {path for path in doubtful if has_changed(path, files[path])}
        written = frozenset(self._written | (changed & self._updated))
        is_unseen = self._has_children or any(name in sys.modules for name in _CLUSTERS)
        return Used(
            frozenset(self.modules),
            None if is_unseen else self._executed(),
            {path: entry for path, entry in files.items() if path not in written and path not in changed},
            written,
        )

    def _reports(self) -> ReportFile:
        """For a child process that is starting."""
        self._has_children = True
        with audit.unheard():
            self._of_children = self._of_children or ReportFile.create()
        return self._of_children


_open: list[Recording] = []
_importing = threading.local()


@contextlib.contextmanager
def recording(is_own: IsOwn) -> Iterator[Recording]:
    """Recordings can overlap, and each notes what all threads do."""
    multiprocessing.current_process()._config["launcher-used"] = _Carrier()  # type: ignore[attr-defined]
    with lines.recording(is_own) as executed:
        new = Recording(is_own, executed.found)
        new.foreign.exempt(os.getcwd())
        _open.append(new)
        try:
            with audit.listening(new.hear, on_program=_note_program):
                yield new
        finally:
            _open.remove(new)
            if new._of_children and not new._to_parents:
                new.used()
                reports, new._of_children = new._of_children, None
                reports.close()


def note_import(file: str) -> None:
    for each in list(_open):
        each._add(Used(modules=frozenset([file])))
        each._on_news("")


def used_so_far() -> Used:
    """By the oldest open recording, without the files that are only named, which may turn out to be outputs."""
    used = (oldest := _open[0]).used()
    return replace(used, files={path: each for path, each in used.files.items() if path not in oldest._named})


def receive(used: Used) -> None:
    """The open recordings count `used` as their own."""
    lines.received(used.lines)
    for each in list(_open):
        size = each.size
        each._add(used)
        if each.size != size:
            each._on_news("")


@contextlib.contextmanager
def library_import() -> Iterator[None]:
    """A program that a library starts as it is imported, such as `uname`, runs none of the user's code."""
    outer, _importing.is_library = getattr(_importing, "is_library", False), True
    try:
        yield
    finally:
        _importing.is_library = outer


def _note_program() -> None:
    for each in list(_open):
        each._has_children |= not getattr(_importing, "is_library", False)


def _before_fork() -> None:
    for each in list(_open):
        each._reports()


def _after_fork() -> None:
    for each in _open:
        each._on_news = lambda written: None
        each._to_parents = each._to_parents or [each._reports()]


class _Carrier:
    """`multiprocessing` pickles this for each process that it spawns."""

    def __reduce__(self) -> Any:
        files = [reports for each in list(_open) for reports in each._to_parents or [each._reports()]]
        return _listen_in_child, (files, _open[0]._is_own if _open else bool)


def _listen_in_child(files: list[ReportFile], is_own: IsOwn) -> _Carrier:
    if files:
        _open.append(new := Recording(is_own, lambda: None))
        new._to_parents = files
        new.foreign.exempt(os.getcwd())
        _until_exit.enter_context(audit.listening(new.hear))
    return _Carrier()


_until_exit = contextlib.ExitStack()
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)

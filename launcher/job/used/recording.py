"""Notes the modules that are imported, the lines that are executed and the files that are used, while it is open."""

import contextlib
import importlib.util
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.config.children.report_file import ReportFile
from launcher.job.files import audit
from launcher.job.files.audit import Access
from launcher.job.used import lines
from launcher.job.used.file_use import FileUse
from launcher.runs.stale.input_files import InputFile, has_changed, holder

IsOwn = Callable[[str], bool]
"""Whether a source file is the user's."""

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


class Recording:
    def __init__(self, is_own: IsOwn, executed: Callable[[], Mapping[str, frozenset[int]] | None]) -> None:
        self.modules: set[str] = set()
        """The user's files that were imported, also for a cached value or in a child process."""
        self.files = FileUse()
        self.files.foreign.exempt(os.getcwd())
        self._on_news: Callable[[str], None] = lambda written: None
        self._is_own, self._executed = is_own, executed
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
        if access is not Access.READ:
            if new := self.files.hear_write(
                access, target or path, is_folder=bool(target) and os.path.isdir(path)
            ):
                self._add(Used(written=frozenset([new])))
            self._on_news(new or target or path)
        elif self._to_parents and path.endswith(".pyc"):  # A spawned process imports in the ordinary way.
            with contextlib.suppress(ValueError):
                if self._is_own(source := importlib.util.source_from_cache(path)):
                    self._add(Used(modules=frozenset([source])))
        elif new := self.files.hear_read(path):
            self._add(Used(files={new: self.files.read[new]}))
            if self.files.count_like(new) <= _FIRST_OF_A_KIND:
                self._on_news("")

    def _add(self, used: Used) -> None:
        self.modules.update(used.modules)
        self.files.add(used.files, used.written)
        for reports in self._to_parents:
            reports.write(used)

    @property
    def size(self) -> tuple[int, ...]:
        """Changes whenever more than a line is added."""
        reported = os.fstat(self._of_children.descriptor).st_size if self._of_children else 0
        return len(self.modules), *self.files.size, reported

    def used(self) -> Used:
        """Everything so far."""
        for report in self._of_children.read() if self._of_children and not self._to_parents else ():
            self._add(report)
        with audit.unheard():
            written = self.files.all_written()
        is_unseen = self.files.has_children or any(name in sys.modules for name in _CLUSTERS)
        return Used(
            frozenset(self.modules),
            None if is_unseen else self._executed(),
            {path: entry for path, entry in self.files.read.copy().items() if not holder(path, written)},
            written,
        )

    def _reports(self) -> ReportFile:
        """For a child process that is starting."""
        self.files.has_children = True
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
    return replace(
        used, files={path: each for path, each in used.files.items() if path not in oldest.files.named}
    )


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
        each.files.has_children |= not getattr(_importing, "is_library", False)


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
        _until_exit.enter_context(audit.listening(new.hear))
    return _Carrier()


_until_exit = contextlib.ExitStack()
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)

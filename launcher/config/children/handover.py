"""Carries a run's `Inheritance` into each spawned process, where it waits until something imports Gin.

Every such process imports this module, so it imports neither Gin nor much else.
"""

import contextlib
import importlib.util
import multiprocessing
import sys
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from launcher.config.children.report_file import ReportFile
from launcher.errors import EndOfDefinitions


@dataclass(frozen=True)
class Inheritance:
    reports: ReportFile
    child: int
    """Numbers the job's children. Their own children have the same number."""
    job_module: str
    job_file: str | None
    job_is_script: bool
    """Whether the job's module is the program's `__main__`."""
    early_modules: bytes
    """The names of the modules that were imported before the job was called, compressed."""
    scope: tuple[str, ...]
    places: bytes
    """Where to find the configurables and constants. This and `bindings` are unpickled once Gin is imported."""
    bindings: bytes


sources: list[Callable[[], Inheritance]] = []
"""The last makes the inheritance of a process that starts now."""


class _Imports(threading.local):
    early = 0
    """How many of the modules that this thread is importing came before the job's call."""
    ours = 0


_imports = _Imports()


def is_importing() -> bool:
    """Whether this thread of a child repeats an import that its parent made before the run had bindings."""
    return _imports.early > 0


def is_importing_script() -> bool:
    """Whether `multiprocessing` is running the program's script again, to get its definitions into a new process."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


class _Carrier:
    def __reduce__(self) -> Any:
        return (_arrive, (sources[-1](),)) if sources else (type(None), ())


def attach() -> None:
    """Each new `Process` copies these settings of the present one, and is pickled with them when it starts."""
    multiprocessing.current_process()._config["launcher"] = _Carrier()  # type: ignore[attr-defined]


class _JobFinder:
    """Finds a job whose file is not named as its module is, such as `my-job.py`."""

    def __init__(self, name: str, file: str) -> None:
        self._name, self._file = name, file

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._file) if name == self._name else None


def _watch_imports(early: set[str], on_gin: Callable[[], None]) -> None:
    exec_module, has_gin = SourceFileLoader.exec_module, False
    waiting = [on_gin]

    def execute(loader: SourceFileLoader, module: ModuleType) -> None:
        nonlocal has_gin
        is_early, is_ours = loader.name in early, loader.name.startswith("launcher.")
        _imports.early += is_early
        _imports.ours += is_ours
        try:
            with contextlib.suppress(EndOfDefinitions):
                exec_module(loader, module)
        finally:
            _imports.early -= is_early
            _imports.ours -= is_ours
        has_gin |= loader.name == "gin"
        # `on_gin` needs launcher's modules whole, and it may be one of them that imports Gin.
        if has_gin and waiting and not _imports.ours:
            waiting.pop()()

    SourceFileLoader.exec_module = execute  # type: ignore[method-assign, assignment]
    if "gin" in sys.modules:
        waiting.pop()()


def _arrive(inheritance: Inheritance) -> _Carrier:
    """Runs in the new process, after the script's import and before that of the process's target."""
    sources[:] = [lambda: inheritance]
    if inheritance.job_is_script and sys.modules["__main__"].__name__ == "__mp_main__":
        sys.modules.setdefault(inheritance.job_module, sys.modules["__main__"])
    if inheritance.job_file:
        sys.meta_path.append(_JobFinder(inheritance.job_module, inheritance.job_file))
    _watch_imports(
        set(zlib.decompress(inheritance.early_modules).decode().split("\n")),
        lambda: importlib.import_module("launcher.config.children.spawned").configure(inheritance),
    )
    return _Carrier()

"""The user's own modules: which they are, the text that they are imported from, and what importing libraries did.

A worker imports the user's modules again for each trial and keeps the libraries. So the state to which it returns
between trials is the one that it started with, plus whatever the libraries changed as they were imported.
"""

import contextlib
import importlib.machinery
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy.random  # noqa: F401 (saving its state around an import must not start another)

from launcher.runs.code import SESSION, Code
from launcher.runs.spec import Job
from launcher.runtime import process_state
from launcher.runtime.launch_copy import LaunchCopy
from launcher.runtime.patching import replaced
from launcher.runtime.process_state import Changes
from launcher.runtime.sources import is_user_file, module_file, place
from launcher.seeds import generators_kept

_NEVER_RENEWED = ("jax", "jaxlib", "jax_plugins")
"""These register with C++, so even a checkout of them can be imported only once."""

_texts: dict[str, tuple[Any, bytes]] = {}
"""By file: the module's spec, which a reload replaces, and the text that the module was imported from."""


Around = Callable[..., contextlib.AbstractContextManager[Any]]


def _nothing(*arguments: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


@dataclass(frozen=True)
class Unloaded:
    """What `UserCode.unload` took out of the process."""

    modules: dict[str, ModuleType]
    changes: Changes
    stuck: list[str]
    """The settings that could not be changed back."""


class UserCode:
    """Sees every import of a source file, while it is `installed`."""

    def __init__(self, around_own: Around = _nothing, around_library: Around = _nothing) -> None:
        """The contexts go around the import of a module, and get its name.

        `around_library` also gets the library's `Changes`, which are filled in before it exits.
        """
        self._around_own, self._around_library = around_own, around_library
        self.renews = True
        """Whether `unload` drops the user's modules. If not, they are treated as libraries."""
        self.baseline: process_state.State = {}
        """The state to which `unload` returns."""
        self.launch_copy = LaunchCopy()
        self._job: Job | None = None
        self._staying: set[str] = set()
        self._not_own: set[str] = set()
        self._importing = threading.local()
        self._compiled: dict[tuple[type, str], tuple[bytes, CodeType]] = {}
        self._codes: dict[Any, Code] = {}

    def use(self, job: Job) -> None:
        if self._job is None:
            self._not_own.clear()
        self._job = job

    def is_own(self, name: str, file: str) -> bool:
        """An installed job counts with its package, and a built-in one with the other built-ins."""
        job = self._job
        if name in ("__main__", "__mp_main__"):  # A script that only launches has no part in the results.
            return job is not None and os.path.realpath(file) == job.file
        if job is not None:
            package = "launcher.examples" if job.module.startswith("launcher.") else job.module.split(".")[0]
            if f"{name}.".startswith(f"{package}."):
                return True
        return name != "launcher.gin_configs" and is_user_file(file)

    def owns(self, frame: FrameType) -> bool:
        name, file = frame.f_globals.get("__name__"), frame.f_globals.get("__file__")
        return name == "__main__" or (
            isinstance(file, str) and os.path.isabs(file) and self.is_own(str(name), file)
        )

    def runs_in(self, thread: threading.Thread) -> bool:
        """Whether the user's code is on the thread's stack."""
        frame = sys._current_frames().get(thread.ident or 0)
        return frame is not None and any(self.owns(each) for each, _ in traceback.walk_stack(frame))

    def _is_renewed(self, name: str, file: str) -> bool:
        return self.renews and name.partition(".")[0] not in _NEVER_RENEWED and self.is_own(name, file)

    @property
    def library_in_import(self) -> str | None:
        """The library that this thread is importing, if any."""
        return getattr(self._importing, "library", None)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.baseline, self._staying = process_state.read(), set(sys.modules)
        get_code, exec_module = SourceFileLoader.get_code, SourceFileLoader.exec_module

        def own_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            return self._compile(loader) if is_user_file(loader.path) else get_code(loader, name)

        def execute(loader: SourceFileLoader, module: ModuleType) -> None:
            with self._import(module, loader.path):
                exec_module(loader, module)

        with (
            replaced(SourceFileLoader, "get_code", own_code),
            replaced(SourceFileLoader, "exec_module", execute),
        ):
            yield

    def _compile(self, loader: SourceFileLoader) -> CodeType:
        """Never from a `.pyc`, which would hide an edit of the same size within the same second."""
        file = str(loader.path)
        text, key = self.launch_copy.read(file), (type(loader), file)
        _texts[file] = getattr(sys.modules.get(loader.name), "__spec__", None), text
        if key not in self._compiled or self._compiled[key][0] != text:
            self._compiled[key] = text, loader.source_to_code(text, file)
        self.launch_copy.show_in_tracebacks(file)
        return self._compiled[key][1]

    def _import(self, module: ModuleType, file: str) -> contextlib.AbstractContextManager[Any]:
        name = getattr(module, "__name__", "")
        if self._is_renewed(name, file):
            if "__path__" in vars(module):
                self._attach_extensions(module)
            return self._around_own(name)
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        # JAX is noted apart from a library that imports it, so that the library's changes to its settings show.
        if is_standard or (self.library_in_import and name != "jax"):
            return contextlib.nullcontext()
        return self._library_import(name)

    def _attach_extensions(self, package: ModuleType) -> None:
        """A compiled module stays imported, and Python would not attach it to its new package."""
        prefix = f"{package.__name__}."
        for name in [name for name in self._staying if name.startswith(prefix) and name in sys.modules]:
            if (last := name.removeprefix(prefix)).isidentifier():
                setattr(package, last, sys.modules[name])

    @contextlib.contextmanager
    def _library_import(self, name: str) -> Iterator[None]:
        outer, before = self.library_in_import, process_state.read()
        changes: Changes = {}
        self._importing.library = outer or name
        # The generators, because only the first trial would make the draws of an import.
        with generators_kept(), self._around_library(name, changes):
            try:
                yield
            finally:
                self._importing.library = outer
                before["jax"] = {**self.baseline["jax"], **before["jax"]}  # If this import has brought JAX.
                changes.update(process_state.changes(before, process_state.read()))
                self.baseline = process_state.with_changes(self.baseline, changes)

    def modules(self) -> dict[str, ModuleType]:
        """The user's modules that are imported now, by name."""
        found = {}
        for name in sys.modules.keys() - self._not_own:
            module: Any = sys.modules.get(name)
            if (file := module_file(module)) and file.endswith(".py") and self.is_own(name, file):
                found[name] = module
            elif not _is_users_namespace(module):
                self._not_own.add(name)
        return found

    def texts(self) -> dict[str, bytes]:
        """By file: what the job's file and the user's modules said when they were imported."""
        assert self._job is not None
        specs = {module_file(module) or "": module.__spec__ for module in self.modules().values()}
        if self._job.file and self._job.file not in specs:
            specs[self._job.file] = None
        for file, spec in specs.items():
            if file not in _texts or _texts[file][0] is not spec:
                with contextlib.suppress(OSError):
                    _texts[file] = spec, self.launch_copy.read(file)
        return {file: _texts[file][1] for file in sorted(specs) if file in _texts}

    def code(self) -> Code:
        """The sources, as the record and the study keep them."""
        job, texts = self._job, self.texts()
        assert job is not None
        if (key := tuple(texts.items())) not in self._codes:
            root = job.under("").root
            contents = {SESSION: job.session.encode()} if job.session else {}
            for file, text in texts.items():
                contents[place(os.path.realpath(file).removeprefix(job.mirror), root)] = text
            self._codes[key] = Code(root, contents)
        return self._codes[key]

    def renewed_modules(self) -> dict[str, ModuleType]:
        """Those that `unload` drops."""
        found = {}
        for name in sorted(sys.modules.keys() - self._staying):
            module: Any = sys.modules.get(name)
            file = module_file(module)
            if self._is_renewed(name, file) and file.endswith(".py") if file else _is_users_namespace(module):
                found[name] = module
            else:
                self._staying.add(name)
        return found if self.renews else {}

    def unload(self) -> Unloaded:
        """Drops the user's modules, and undoes the changes to the process that no library's import made."""
        modules = self.renewed_modules()
        for name in modules:
            del sys.modules[name]
        for name, module in modules.items():
            parent, _, last = name.rpartition(".")
            if parent in sys.modules and getattr(sys.modules[parent], "__dict__", {}).get(last) is module:
                delattr(sys.modules[parent], last)
        return Unloaded(modules, *process_state.restore(self.baseline))

    def put_back(self, unloaded: Unloaded) -> None:
        """Reverses `unload`."""
        sys.modules.update(unloaded.modules)
        process_state.restore(process_state.with_changes(self.baseline, unloaded.changes))


def _is_users_namespace(module: Any) -> bool:
    """Whether `module` is a package without `__init__.py`, among the user's files."""
    namespace = vars(module) if type(module) is ModuleType else {}
    if not isinstance(namespace.get("__loader__"), importlib.machinery.NamespaceLoader):
        return False
    with contextlib.suppress(KeyError):  # Its parent is gone.
        return all(is_user_file(os.path.join(folder, "module.py")) for folder in namespace["__path__"])
    return True


def library_patch(own: Mapping[str, ModuleType]) -> str | None:
    """Names a function of the modules `own` that was put into a library. A new import would wrap it again."""
    namespaces = {id(vars(module)) for module in own.values()}
    for name, module in list(sys.modules.items()):
        if name in own or name in ("__main__", "builtins", "sys") or type(module) is not ModuleType:
            continue
        spaces = {name: vars(module)}
        for attribute, value in list(vars(module).items()):
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                spaces[f"{name}.{attribute}"] = vars(value)
        for owner, space in spaces.items():
            for attribute, value in list(space.items()):
                if type(value) is FunctionType and id(value.__globals__) in namespaces:
                    return f"the job replaces {owner}.{attribute} with a function of its own"
    return None

"""Gives each trial of a worker a new import of the job, in a process that is as the first trial found it.

Whatever cannot be undone is a reason to replace the process.
"""

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any

import psutil

from launcher.config import registry
from launcher.config.active import watching_reads
from launcher.config.hparams import Warn
from launcher.errors import UsageError
from launcher.jax_compat.internals import is_distributed, is_tracing
from launcher.job import cached
from launcher.job.code.provenance import device_variables, is_device_variable
from launcher.job.code.user_code import Unloaded, UserCode, library_patch
from launcher.job.loaded_job import Session, load_session
from launcher.job.process import cpu_fallback
from launcher.job.process.accelerators import visible_gpus
from launcher.job.process.patching import replaced
from launcher.job.process.state import ABSENT, Changes, forget_unheld_loggers
from launcher.runs.choice import with_choice
from launcher.runs.spec import Setup

_BACKEND_SETTINGS = ("platform", "_devices", "jax_cpu_", "jax_pjrt_", "jax_xla_backend", "mock_")
"""Parts of the names of the settings that JAX reads once, when its backend starts."""
_DROPPED = "__dropped_by_launcher__"


class NeedsNewProcess(BaseException):
    """This process cannot give the trial what a new one would. No `Exception`, so that the job lets it pass."""


def _is_backend_setting(name: str) -> bool:
    return any(part in name for part in _BACKEND_SETTINGS)


def _read_once(name: str) -> str:
    return f"the job sets {name}, which is read once in a process"


def _jax_settings() -> dict[str, Any]:
    return sys.modules["jax"].config.values if "jax" in sys.modules else {}


def _live_child() -> str | None:
    try:
        if hasattr(os, "waitid"):  # Far quicker than the listing below.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE and "resource_tracker" not in " ".join(child.cmdline()):
                return child.name()
    return None


def _ran_dropped_code(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if any(_DROPPED in frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _release(unloaded: Unloaded) -> None:
    """Empties the modules, since registries such as JAX's keep their classes, and through them all their data."""
    for (_, name), (before, after) in unloaded.changes.get("loggers", {}).items():
        for handler in after if name == "handlers" and after is not ABSENT else ():
            if before is ABSENT or handler not in before:
                with contextlib.suppress(Exception):
                    handler.close()
    for module in reversed(unloaded.modules.values()):
        namespace = vars(module) if type(module) is ModuleType else {}
        while namespace:  # The last first, so that a `__del__` still finds the imports above it.
            namespace.popitem()
        namespace[_DROPPED] = True


class Reloader:
    """The job of one worker process."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._code = UserCode(around_own=self._own_import, around_library=self._library_import)
        self._setup: Setup
        self._session: Session | None = None
        self.is_warm = False
        """Whether an earlier import of the job has been used or dropped."""
        self._has_run = False
        """Whether the job of the present import has been called."""
        self._in_job = False
        self._after_import: tuple[dict[str, Any], dict[str, str]] | None = None
        self._set_by_job: set[str] = set()
        self._imported: set[str] = set()
        self._read_by_libraries: set[str] = set()
        self._threads: set[threading.Thread] = set()
        self._held_loggers: set[str] = set()
        self._has_unloaded = False
        self._was_given_gpu = bool(visible_gpus().names)
        self._refusal: NeedsNewProcess | None = None
        self.import_seconds = 0.0
        """The time spent on imports of the job, the first aside."""
        self.obstacle: str | None = None
        """Why this process must not run another trial."""
        self.is_hopeless = False
        """Whether any other process would fail at its second trial too."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        register = atexit.register

        def note_exit_handler(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if self._code.owns(sys._getframe(1)):
                self._retire("the job registered an exit handler")
            return register(function, *arguments, **keywords)

        sys.meta_path.insert(0, self._code.launch_copy)
        self._threads = set(threading.enumerate())
        noting_exit_handlers = replaced(atexit, "register", note_exit_handler)
        with self._code.installed(), cached.shared_by_imports(), noting_exit_handlers:
            yield

    def _retire(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def refuse(self, reason: str) -> None:
        """For what only a process's first trial can do: raises in any later one."""
        self._retire(reason)
        if self.is_warm:
            self._refusal = NeedsNewProcess(reason)
            raise self._refusal

    def use(self, setup: Setup) -> None:
        """Imports the job, unless that has been done. An import that `setup` would not give is dropped."""
        session, self._setup = self._session, setup
        if setup.sources is not None:
            self._code.launch_copy.fill(setup.sources, setup.sources_taken, self._warn)
        if session is None:
            if not self.is_warm:
                self.session  # noqa: B018 (imports it)
            return
        texts = self._code.texts().items()
        if session.setup.gin_texts.items() <= setup.gin_texts.items() and all(
            self._code.launch_copy.read(file) == text for file, text in texts
        ):
            self._session = replace(session, setup=setup)
        else:
            self.unload()

    @property
    def session(self) -> Session:
        """The present import of the job, or else a new one. Its job may have been called."""
        if self._session is None:
            if self.obstacle:
                raise NeedsNewProcess(self.obstacle)
            start = time.monotonic()
            try:
                self._session = load_session(self._setup, self._warn, self._code)
            except UsageError as error:
                self.refuse(f"the job cannot be imported twice in one process ({error})")
                raise
            self.import_seconds += (time.monotonic() - start) * self.is_warm
            self._setup = self._session.setup
            self._check_import()
        return self._session

    def fresh(self, point: Mapping[str, Any]) -> Session:
        """An import of the job that has not been called, with the Gin files and parent that `point` chooses."""
        if self._has_run or (self._session and not self._session.suits(point)):
            self.unload()
        if self._session is None:
            self._setup = with_choice(self._setup, point)
        return self.session

    def _check_import(self) -> None:
        """A library that is imported already does not repeat what it did between the job's own lines."""
        variables = device_variables()
        settings = _jax_settings()
        first_settings, first_variables = self._after_import = self._after_import or (settings, variables)
        changed = [name for name, value in first_settings.items() if settings[name] != value]
        for name in [*changed, *(name for name, _ in first_variables.items() ^ variables.items())]:
            self.refuse(f"importing the job again gives {name} another value")

    @contextlib.contextmanager
    def _own_import(self, name: str) -> Iterator[None]:
        if library := self._code.library_in_import:
            self._retire(f"the installed package {library} imports your module {name}")
        try:
            yield
        except Exception as error:
            if name in self._imported and self.is_warm:
                self.refuse(
                    f"{name} cannot be imported twice in one process ({type(error).__name__}: {error})"
                )
            raise
        self._imported.add(name)

    @contextlib.contextmanager
    def _library_import(self, name: str, changes: Changes) -> Iterator[None]:
        """Only some trials may import a library inside the job, and none will do so again."""
        if not self._in_job:
            yield
            return
        encode, read = os.environ.encodekey, set()

        def note_read(variable: str) -> bytes:
            read.add(variable)
            return encode(variable)  # type: ignore[return-value]

        # While the job is traced, the library would otherwise keep traced arrays in its globals.
        untraced = sys.modules["jax"].core.eval_context() if is_tracing() else contextlib.nullcontext()
        with replaced(os.environ, "encodekey", note_read), untraced:
            yield
        self._read_by_libraries |= read
        for variable in read & self._set_by_job:
            self._retire(_read_once(variable))
        settings = [key for key, (old, _) in changes.get("jax", {}).items() if old is not ABSENT]
        variables = filter(is_device_variable, map(os.fsdecode, changes.get("environment", ())))
        for changed in [*settings, *variables, *(["Gin's bindings"] if "gin bindings" in changes else [])]:
            self._retire(f"{name} changes {changed} when it is imported, and the job imports it late")

    def _on_read(self, scope: str, selector: str, asker: FrameType | None) -> None:
        entry = self._code.baseline["gin configurables"].get(selector)
        if entry and entry.module not in ("gin", "launcher.toolkit"):
            self._retire(f"the job uses {selector}, a configurable of an installed package")
        elif asker and not self._code.owns(asker):
            self._retire(f"the installed module {asker.f_globals.get('__name__')} asks Gin for a binding")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Goes around a call of the job. Raises `NeedsNewProcess` as soon as that is plain."""
        jax, putenv, unsetenv = sys.modules.get("jax"), os.putenv, os.unsetenv
        update: Any = jax and jax.config.update

        def change_variable(key: Any, *value: Any) -> None:
            name = os.fsdecode(key)
            is_new = os.environ.get(name) != (os.fsdecode(value[0]) if value else None)
            if is_new and not self._code.library_in_import:
                self._set_by_job.add(name)
                if is_device_variable(name) or name in self._read_by_libraries:
                    self.refuse(_read_once(name))
            putenv(key, *value) if value else unsetenv(key)

        def change_setting(name: str, val: Any) -> None:
            if _is_backend_setting(name) and _jax_settings().get(name, val) != val:
                self.refuse(_read_once(name))
            update(name, val)

        self._has_run, self._in_job, self._set_by_job = True, True, set()
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(replaced(os, "putenv", change_variable))
                stack.enter_context(replaced(os, "unsetenv", change_variable))
                stack.enter_context(watching_reads(self._on_read))
                stack.enter_context(cpu_fallback.refused(was_given_gpu=self._was_given_gpu))
                if jax:
                    stack.enter_context(replaced(jax.config, "update", change_setting))
                yield
        except Exception as error:
            if _ran_dropped_code(error):
                self.is_hopeless = True
                self.refuse("an installed package keeps and calls a function of an earlier trial")
            if not self._refusal:
                raise
        finally:
            self._in_job, self.is_warm = False, True
            if cause := cpu_fallback.cause(was_given_gpu=self._was_given_gpu):
                self._retire(cause)  # JAX tries only once in a process, and the next try may work.
        if self._refusal:  # The job caught it, or it was raised in a thread.
            raise self._refusal

    def _lasting_change(self) -> str | None:
        if any(map(self._code.runs_in, set(threading.enumerate()) - self._threads)):
            return "the job left a thread running"
        if child := _live_child():
            return f"the job left a process running ({child}), which is killed"
        if is_distributed():
            return "the job calls jax.distributed.initialize"
        for name in ("stdin", "stdout", "stderr"):  # To let go of the job's stream could close ours.
            if getattr(sys, name) is not self._code.baseline["attributes"]["sys", name]:
                return f"the job replaces sys.{name}"
        assert self._after_import is not None
        usual, settings = {**self._code.baseline["jax"], **self._after_import[0]}, _jax_settings()
        for name in usual:
            if settings[name] != usual[name] and _is_backend_setting(name):
                return _read_once(name)
        own = self._code.renewed_modules()
        for selector in set(registry.selectors()).difference(self._code.baseline["gin configurables"]):
            entry = registry.configurable(selector)
            if entry.wrapped is entry.wrapper and entry.wrapped.__module__ not in (*own, "__main__"):
                return (
                    f"gin.configurable changes the installed class {selector}, where gin.register would not"
                )
        # The search takes as long as several small trials, so it is made once.
        return None if self._has_unloaded else library_patch(own)

    def _take_out(self) -> Unloaded | None:
        """None if the process is to end, and so is left as its exit handlers expect it."""
        if self._session is not None and not self.obstacle:
            self.obstacle = self._lasting_change()
        if self._session is None or self.obstacle:
            return None
        unloaded = self._code.unload()
        self._session, self._has_run, self.is_warm, self._has_unloaded = None, False, True, True
        # The backend keeps its settings, and the next import asks for the same.
        for stuck in unloaded.stuck:
            if not _is_backend_setting(stuck):
                self._retire(f"the job changes {stuck}, and that cannot be undone")
        return unloaded

    def unload(self) -> None:
        """Drops the job and frees its memory, or else finds an `obstacle`."""
        if unloaded := self._take_out():
            _release(unloaded)
            del unloaded
            registry.clear_caches()
            cached.end_run()
            if equinox := sys.modules.get("equinox"):  # `filter_jit` keeps every function and its constants.
                equinox.clear_caches()
            gc.collect()
            forget_unheld_loggers(self._held_loggers)
            gc.freeze()  # So that the next collection walks only what the next trial makes.
        if self.obstacle:
            self._session, self._has_run = None, False

"""Loads a job into the process of the program or command that runs it, and leaves that process as it was."""

import contextlib
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.config import registry
from launcher.config.hparams import Warn
from launcher.errors import UsageError
from launcher.runs.spec import Setup
from launcher.runtime import cached, loading
from launcher.runtime.locate import locate
from launcher.runtime.session import Session, load_session
from launcher.runtime.sources import CACHE_TYPE, is_user_file
from launcher.runtime.user_code import Unloaded, UserCode, library_patch
from launcher.seeds import generators_kept


@dataclass(frozen=True)
class _LastImport:
    file: str | None
    texts: dict[str, bytes]
    unloaded: Unloaded

    def is_current(self, file: str | None) -> bool:
        try:
            return file == self.file and all(
                Path(name).read_bytes() == text for name, text in self.texts.items()
            )
        except OSError:
            return False


_last: list[_LastImport] = []
"""Kept for a job that cannot be imported twice."""


def clear_caches() -> None:
    """Empties JAX's caches, and the `functools` caches of the user's functions. They may hold earlier bindings."""
    if jax := sys.modules.get("jax"):
        jax.clear_caches()
    for item in gc.get_objects():
        code = type(item) is CACHE_TYPE and getattr(inspect.unwrap(item), "__code__", None)
        if code and is_user_file(code.co_filename):
            item.cache_clear()


def _import_anew(setup: Setup, warn: Warn, code: UserCode, file: str | None) -> Session:
    last = _last.pop() if _last else None
    if last is None or not last.is_current(file):
        if last:
            cached.forget()
        return load_session(setup, warn, code)
    if not (reason := library_patch(last.unloaded.modules)):
        try:
            return load_session(setup, warn, code)
        except UsageError as error:
            if error.__cause__ is None:  # The mistake is in the configuration.
                raise
            reason = str(error)
            code.unload()
    warn(f"The job cannot be imported again, so it keeps the globals of its last run: {reason}")
    code.put_back(last.unloaded)
    return load_session(setup, warn, code)


@contextlib.contextmanager
def open_session(setup: Setup, warn: Warn, function: Callable[..., Any] | None = None) -> Iterator[Session]:
    """`function` is the job's, if this process has it already. A module that the program has imported stays."""
    code = UserCode()
    loading.prepare_absl()
    with generators_kept(), code.installed(), cached.shared_by_imports():
        texts = None
        try:
            job = locate(setup.job) if isinstance(setup.job, str) else setup.job
            setup, code.renews = replace(setup, job=job), function is None and not loading.is_imported(job)
            if code.renews:
                session = _import_anew(setup, warn, code, job.file)
            else:
                session = load_session(setup, warn, code, function)
            texts = code.texts()
            yield session
        finally:
            texts = texts and code.texts()
            unloaded = code.unload()
            if texts and code.renews:
                _last[:] = [_LastImport(job.file, texts, unloaded)]
            registry.clear_caches()
            cached.end_run()

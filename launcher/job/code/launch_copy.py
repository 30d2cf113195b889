"""Lets a worker import the user's files as they were when the sweep was launched."""

import contextlib
import importlib.util
import linecache
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from launcher.job.code.user_files import is_user_file


class LaunchCopy:
    """The text of each file by its real path. As a finder on `sys.meta_path`, it also finds those that are gone."""

    def __init__(self) -> None:
        self._given: Mapping[str, bytes] | None = None
        self._texts: dict[str, bytes] = {}
        self._folders: set[str] = set()
        self._names: set[str] = set()
        self._taken: float | None = None
        self._warn: Callable[[str], None] = print
        self._real: dict[str, str] = {}

    def fill(self, texts: Mapping[str, bytes], taken: float, warn: Callable[[str], None]) -> None:
        """`taken` is the time at which the files were read."""
        if texts is self._given:
            return
        self._given, self._texts, self._taken, self._warn = texts, dict(texts), taken, warn
        for file in texts:
            linecache.cache.pop(file, None)
            folder = os.path.dirname(file)
            while folder not in self._folders:
                self._folders.add(folder)
                folder = os.path.dirname(folder)
        self._names = {os.path.basename(path).removesuffix(".py") for path in (*texts, *self._folders)}

    def _real_path(self, path: str) -> str:
        if not os.path.isabs(path):
            return os.path.realpath(path)
        if path not in self._real:
            self._real[path] = os.path.realpath(path)
        return self._real[path]

    def _is_new(self, file: str) -> bool:
        return self._taken is not None and self._taken < os.stat(file).st_mtime <= time.time()

    def read(self, file: str) -> bytes:
        if (real := self._real_path(file)) in self._texts:
            with contextlib.suppress(OSError):
                if self._is_new(file) and Path(file).read_bytes() != self._texts[real]:
                    self._warn(f"{file} has changed since the sweep began. Its trials run it as it was then.")
            return self._texts[real]
        text = Path(file).read_bytes()
        if self._is_new(file):
            self._warn(f"{file} was written after the sweep began, and trials import it as it is now.")
        elif self._taken is not None:
            self._texts[real] = text
        return text

    def show_in_tracebacks(self, file: str) -> None:
        is_shown = linecache.cache.get(file, ())[1:2] == (None,)
        if not is_shown and (text := self._texts.get(self._real_path(file))) is not None:
            lines = [f"{line}\n" for line in importlib.util.decode_source(text).split("\n")]
            linecache.cache[file] = len(text), None, lines, file  # With no time, it is never read again.

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if (last := name.rpartition(".")[2]) not in self._names:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        present = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if present and present.origin:
            is_source = present.origin.endswith(".py") and is_user_file(present.origin)
            if not is_source or self._real_path(present.origin) in self._texts:
                return present
        search_path = sys.path if path is None else path
        stems = [os.path.abspath(os.path.join(folder, last)) for folder in search_path]
        for stem in stems:
            for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if self._real_path(file) in self._texts:
                    return importlib.util.spec_from_file_location(name, file)
        if present is None and (
            folders := [stem for stem in stems if self._real_path(stem) in self._folders]
        ):
            present = ModuleSpec(name, None, is_package=True)
            present.submodule_search_locations = folders
        return present

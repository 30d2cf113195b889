"""Stores what a run has used in its study, and gives the names that its record refers to it by."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.config.values import Text
from launcher.job.code.user_code import UserCode
from launcher.job.code.user_files import module_file
from launcher.job.files import audit
from launcher.job.used.file_use import Kind, kind_of
from launcher.job.used.recording import Used
from launcher.runs.code import Code
from launcher.runs.record import Basis, Record
from launcher.runs.spec import ResolvedJob
from launcher.runs.stale.input_files import MOST_OF_A_KIND, InputFile, listing, split_pattern
from launcher.runs.stale.inputs import mode_of_list
from launcher.runs.stale.stored_use import Inputs, store_inputs, store_lines, store_outputs
from launcher.storage.files.paths import as_path

_SAMPLE = 100
"""How many files of a data set are stored. Runs may each read others, and `ls` looks at them all."""
_LONGEST_PATH = 1024


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Text):
        yield value.text
    elif isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _without_data_sets(files: Mapping[str, InputFile]) -> tuple[dict[str, InputFile], set[str]]:
    """Keeps a sample of each kind that has too many files, and also returns the suffixes of those kinds."""
    sampled = {kind for kind, count in Counter(map(kind_of, files)).items() if count > MOST_OF_A_KIND}
    kept, counts = {}, Counter[Kind]()
    for path, entry in files.items():
        counts[kind := kind_of(path)] += 1
        if kind not in sampled or counts[kind] <= _SAMPLE:
            kept[path] = entry
    return kept, {suffix for *_, suffix in sampled}


class BasisKeeper:
    """There is one for each import of a job. Under `--vmap`, the trials of a batch share it."""

    def __init__(self, resolved: ResolvedJob, sources: UserCode) -> None:
        self._resolved, self._sources, self._recording = resolved, sources, sources.recording
        self._root, self._study = resolved.job.under("").root, as_path(resolved.request.output_dir)
        self._storing = threading.RLock()
        self._named: set[str] = set()
        self._declared: list[str] = []
        self._listings: dict[tuple[str, str], str] = {}
        self._last: tuple[Any, Basis] | None = None
        with audit.unheard():
            for base, pattern in map(split_pattern, resolved.request.inputs):
                digest, files = listing(base, pattern)
                self._listings |= {(self.name_of(base), pattern): digest} if digest else {}
                self._recording.files.name(files, are_certain=True)
                self._declared += files if pattern else [base]

    def name_of(self, path: str) -> str:
        plain = Path(path.removeprefix(self._resolved.job.source_root))
        name = (plain.relative_to(self._root) if plain.is_relative_to(self._root) else plain).as_posix()
        return f"{name}/" if path.endswith("/") else name

    def note_values(self, *values: Any) -> None:
        """Adds the files that hparams or defaults name."""
        new = {text for text in _texts(values) if 0 < len(text) < _LONGEST_PATH} - self._named
        self._named |= new
        paths = (
            os.path.join(os.getcwd(), os.path.expanduser(text)) for text in sorted(new) if "\0" not in text
        )
        with audit.unheard():
            self._recording.files.name(paths, are_certain=False)

    def is_declared(self, path: str) -> bool:
        """Whether `--inputs` names the file."""
        return any(f"{path}/".startswith(f"{each}/") for each in self._declared)

    def store_outputs(self, record: Record, *, has_ended: bool) -> None:
        with self._storing, audit.unheard():
            outputs = self._recording.files.outputs(has_ended=has_ended)
            if outputs.written or outputs.changed:
                store_outputs(self._study, record, outputs.renamed(self.name_of), mode_of_list(outputs.made))

    def store(self, *, with_lines: bool) -> Basis:
        """An attempt that is still running may execute any line. Raises `OSError` if the study cannot be written."""
        with self._storing, audit.unheard():
            used, code = self._recording.used(), self._sources.code()
            if (last := self._last) and last[0] == (used, code, with_lines):
                return last[1]
            study = self._study
            code.keep(study)
            lines = store_lines(study, self._lines(used, code)) if with_lines else ""
            basis = Basis(code.summary, lines, self._store_inputs(used))
            self._last = (used, code, with_lines), basis
        return basis

    def _lines(self, used: Used, code: Code) -> dict[str, frozenset[int]]:
        lines: dict[str, frozenset[int]] = {}
        for file, executed in (used.lines or {}).items():  # A file can be imported by two paths.
            if (name := self._sources.name_of(file)) in code.contents:
                lines[name] = lines.get(name, frozenset()) | executed
        return lines

    def _store_inputs(self, used: Used) -> str:
        files, sampled = _without_data_sets(used.files)
        for path in self._configuration_and_code(files, used):
            del files[path]
        inputs = Inputs({self.name_of(path): entry for path, entry in files.items()}, self._listings, sampled)
        return store_inputs(self._study, inputs, mode_of_list(files))

    def _configuration_and_code(self, paths: Iterable[str], used: Used) -> list[str]:
        """Gin files count through the id. A module's file is code, or has been read only for a traceback."""
        known = [path for path, _ in self._resolved.gin_texts.values()]
        if any(path.endswith(".py") for path in paths):
            known += [*used.modules, *filter(None, map(module_file, list(sys.modules.values())))]
        names = {os.path.basename(path) for path in paths}
        real = {os.path.realpath(path) for path in known if os.path.basename(path) in names}
        return [path for path in paths if os.path.realpath(path) in real] if real else []

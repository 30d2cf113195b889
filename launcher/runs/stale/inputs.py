"""Compares the inputs of runs with the files that are there now."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from launcher.runs.project import Project
from launcher.runs.stale.input_files import describe, has_changed, holder, listing, regular_file
from launcher.runs.stale.stored_use import Inputs, all_outputs, read_inputs, store_inputs
from launcher.storage.files.permissions import allowed_mode


class InputCheck:
    """Looks at each file once."""

    def __init__(self) -> None:
        self._read, self._outputs = functools.cache(read_inputs), functools.cache(all_outputs)
        self.written = functools.cache(self._find_written)
        self._has_changed, self._exists = functools.cache(has_changed), functools.cache(os.path.exists)
        self._listing = functools.cache(lambda base, pattern: listing(base, pattern)[0])
        self._path = functools.cache(lambda project, name: os.fspath(project.file(name)))

    def _find_written(self, study: Path, job: str) -> set[str]:
        """What the job's trials write. A file that changed during only one trial may have been edited by the user."""
        lists = self._outputs(study, job).values()
        changes = Counter(
            name for name, _ in {change for outputs in lists for change in outputs.changed.items()}
        )
        return {name for outputs in lists for name in outputs.written} | {
            name for name in changes if changes[name] > 1
        }

    def inputs(self, study: Path, job: str, name: str) -> Inputs:
        """The stored list `name`, without what the trials of `job` write, and the listings that they write into."""
        stored, outputs = self._read(study, name), self.written(study, job) if name else set[str]()
        files = {file: entry for file, entry in stored.files.items() if not holder(file, outputs)}
        listings = {
            key: digest
            for key, digest in stored.listings.items()
            if not any(_could_hold(*key, output) for output in outputs)
        }
        return Inputs(files, listings, stored.sampled)

    def changes(
        self, study: Path, job: str, name: str, project: Project, is_stale: Callable[[str, str], bool]
    ) -> list[str]:
        """A file that an attempt has made counts only if it is gone or made anew, and that attempt `is_stale`."""
        stored = self._read(study, name)
        changed = self._changes(stored, project)
        differing = [
            file for file in stored.files if file in changed or not self._exists(self._path(project, file))
        ]
        if not changed and not differing:  # The outputs can be many lists.
            return []
        return self._changes(self.inputs(study, job, name), project) + [
            file
            for file in differing
            if file in self.written(study, job)
            and any(
                outputs.made.get(file) == stored.files[file].digest and is_stale(*attempt)
                for attempt, outputs in self._outputs(study, job).items()
            )
        ]

    def _changes(self, inputs: Inputs, project: Project) -> list[str]:
        changed = [
            name for name, then in inputs.files.items() if self._has_changed(self._path(project, name), then)
        ]
        return changed + [
            f"{base}/{pattern}"
            for (base, pattern), then in inputs.listings.items()
            if self._listing(self._path(project, f"{base}/"), pattern) not in ("", then)
        ]

    def store_present(self, study: Path, lists: Iterable[Inputs], project: Project) -> str:
        """Stores the inputs of all `lists` as they are now. One that is absent stays as it was."""
        files, listings, sampled = {}, {}, set[str]()
        for inputs in lists:
            for name, then in inputs.files.items():
                status = regular_file(path := self._path(project, name))
                files[project.present_name(name)] = (
                    status and describe(path, status, whole=then.is_whole)
                ) or then
            for (base, pattern), digest in inputs.listings.items():
                present = self._listing(self._path(project, f"{base}/"), pattern)
                listings[project.present_name(base), pattern] = present or digest
            sampled.update(inputs.sampled)
        mode = mode_of_list(self._path(project, name) for name in files)
        return store_inputs(study, Inputs(files, listings, sampled), mode)


def mode_of_list(paths: Iterable[str]) -> int:
    """A short secret can be guessed from its digest, so a list is no more readable than the files in it."""
    return allowed_mode(filter(os.path.exists, paths)) & 0o666


def _could_hold(base: str, pattern: str, name: str) -> bool:
    """Whether the file `name` can be a part of a listing. A pattern with a suffix finds only files with that suffix."""
    suffix = os.path.splitext(pattern)[1]
    is_inside = not os.path.isabs(name) if base == "." else name.startswith(f"{base}/")
    return is_inside and (name.endswith(suffix) or not suffix[1:].isalnum())

"""Sorts stale runs into versions. Two runs have one version only if every file that both used was the same."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from launcher.runs.code import OLDER_CODE, SENT, SESSION, meaning, stored_source
from launcher.runs.folder import earlier_record, place_of, study_of
from launcher.runs.parent_links import parent_folder
from launcher.runs.project import as_in_study
from launcher.runs.record import Basis, CodeSummary, DamagedRecord, Record
from launcher.runs.stale.inputs import InputCheck

Contents = dict[tuple[str, str], frozenset[str]]
"""By job and name, the digests that a file had. There are several if it changed between two attempts."""


class Versions:
    def __init__(self, bases_of: Callable[[Path, Record], list[Basis]], inputs: InputCheck) -> None:
        self._bases_of, self._inputs = bases_of, inputs
        self._versions: list[Contents] = []
        self._numbers: dict[tuple[object, ...], int] = {}
        self._meanings: dict[str, str] = {}

    def number(self, folder: Path, record: Record) -> int:
        used = ((basis.code.fingerprint, basis.inputs) for basis in self._bases_of(folder, record))
        if (key := (record.job.name, record.parent and record.parent.attempt, *used)) not in self._numbers:
            self._numbers[key] = self._join(self._contents(folder, record, set()))
        return self._numbers[key]

    def _join(self, contents: Contents) -> int:
        """Adds `contents` to the first version that agrees with them."""
        for number, version in enumerate(self._versions, 1):
            if all(version.get(name, digests) == digests for name, digests in contents.items()):
                version.update(contents)
                return number
        self._versions.append(contents)
        return len(self._versions)

    def _contents(self, folder: Path, record: Record, seen: set[str]) -> Contents:
        """Of the sources and inputs of the run and of its ancestors."""
        found, study, job = defaultdict[str, set[str]](set), study_of(folder), record.job.name
        known = as_in_study(record).present_name
        for basis in self._bases_of(folder, record):
            inputs = self._inputs.inputs(study, job, basis.inputs).digests()
            for name, digest in (*self._sources(study, basis.code).items(), *inputs.items()):
                found[known(name)].add(digest)
        contents = {(job, name): frozenset(digests) for name, digests in found.items()}
        if (link := record.parent) and link.attempt not in seen:
            older = {("", ""): frozenset([link.code])}
            if parent := _parent_attempt(folder, record):
                older = self._contents(*parent, {*seen, link.attempt})
            contents |= {(f"parent {owner}", name): digests for (owner, name), digests in older.items()}
        return contents

    def _sources(self, study: Path, code: CodeSummary) -> dict[str, str]:
        digests = {
            # Without digests, a notebook's runs are known to have the same code only if all of it was stored alike.
            SESSION: code.fingerprint if lacks_digests(code) else "",
            OLDER_CODE: code.files.get(OLDER_CODE, ""),
        }
        for name in code.files.keys() - {SENT, *digests}:
            if (key := code.files[name]) not in self._meanings:
                source = stored_source(study, code, name)
                self._meanings[key] = key if source is None else meaning(source)
            digests[name] = self._meanings[key]
        return digests | (digests_of_globals(study, code) if SENT in code.files else {})


def _parent_attempt(folder: Path, record: Record) -> tuple[Path, Record] | None:
    """The attempt that a child has built on, unless it has been deleted."""
    assert record.parent
    try:
        then = earlier_record(place := place_of(parent_folder(folder, record), record.parent.attempt))
    except (OSError, DamagedRecord):
        return None
    return (place, then) if then and then.attempt == record.parent.attempt else None


def digests_of_globals(study: Path, code: CodeSummary) -> dict[str, str]:
    """Of the objects that a notebook's job used."""
    stored = stored_source(study, code, SENT)
    return {SENT: code.files[SENT]} if stored is None else json.loads(stored)


def lacks_digests(code: CodeSummary) -> bool:
    return SESSION in code.files and SENT not in code.files

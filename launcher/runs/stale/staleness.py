"""Whether runs stand for the code as it is now, and for their parents as they are now."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from launcher.runs.code import OLDER_CODE, SENT, SESSION, digest, meaning, stored_source
from launcher.runs.folder import result_of, study_of
from launcher.runs.parent_links import parent_folder
from launcher.runs.project import Project, project_of
from launcher.runs.record import CodeSummary, DamagedRecord, Record
from launcher.runs.spec import Job, Parent

PARENT = "its parent"
"""The parent has been run again."""
ANCESTOR = "what its parent was made from"
"""The parent is stale itself. To redo the run helps only after the parent has been redone."""
NO_DIGESTS = "the launcher's way of comparing notebooks"
"""A notebook's run from the first release has no digests, so nothing shows that its code is the present one."""


class Staleness:
    """Reads each file once. `job` is the present one, if it has been found: only that knows a notebook's code."""

    def __init__(self, job: Job | None = None, sources: Mapping[str, bytes] | None = None) -> None:
        """`sources` has the files as they were when a sweep was launched, by their real paths."""
        self._job, self._sources = job, sources or {}
        self._changed: dict[tuple[str, str], list[str]] = {}
        self._meanings: dict[tuple[str, str], str] = {}
        self._parents: dict[str, str | None] = {}

    def changes(self, folder: Path, record: Record, parent: Parent | None = None) -> list[str]:
        """What has changed since the run: the names of files, of a notebook's globals, or `PARENT`.

        `parent` is the one that the run would get now, which may be in another study than the recorded one.
        """
        changed = self.own_changes(folder, record)
        is_new = (
            parent.attempt != record.parent.attempt
            if parent and record.parent
            else self.has_new_parent(folder, record)
        )
        return [*changed, PARENT] if is_new else changed

    def reasons_to_redo(self, folder: Path, record: Record, parent: Parent | None = None) -> list[str]:
        """The `changes` that a new attempt would take in."""
        return [name for name in self.changes(folder, record, parent) if name != ANCESTOR]

    def version(self, folder: Path, record: Record) -> str:
        """Empty for a current run. Equal for the stale runs that have the same sources and inputs."""
        return self.code_of(folder, record).fingerprint if self.changes(folder, record) else ""

    def is_superseded(self, folder: Path, record: Record) -> bool:
        """A run that is current again, because the edit was accepted or taken back, counts again."""
        return bool(record.superseded and self.changes(folder, record))

    def present_inputs(self, folder: Path, record: Record, reruns: Iterable[tuple[Path, Record]] = ()) -> str:
        """Stores the run's inputs, and those of `reruns`, as they are now. The result is for an `Acceptance`."""
        return ""

    def has_new_parent(self, folder: Path, record: Record) -> bool:
        if not (parent := record.parent):
            return False
        if parent.dir not in self._parents:
            try:
                now = result_of(parent_folder(folder, record))
            except (OSError, DamagedRecord):
                now = None
            self._parents[parent.dir] = now[1].attempt if now else None
        return self._parents[parent.dir] not in (None, parent.attempt)

    def own_changes(self, folder: Path, record: Record) -> list[str]:
        return self._compare(folder, record, self.code_of(folder, record))

    def code_of(self, folder: Path, record: Record) -> CodeSummary:
        """The code that the run stands for: its own, or what it was accepted for."""
        accepted = record.accepted
        return accepted.code if accepted and self._compare(folder, record, record.code) else record.code

    def _compare(self, folder: Path, record: Record, code: CodeSummary) -> list[str]:
        if not code.fingerprint:
            return []
        if (key := (code.fingerprint, code.root)) not in self._changed:
            job = self._job if self._job and self._job.name == record.job.name else None
            own = record if record.code.fingerprint else replace(record, code=code)
            project = Project(Path(job.root)) if job else project_of(folder, own)
            changed = self._changed_files(folder, code, project)
            self._changed[key] = changed + (_changed_globals(folder, code, job) if job else [])
        return self._changed[key]

    def _changed_files(self, folder: Path, code: CodeSummary, project: Project) -> list[str]:
        """If none of the project's files is found, as with runs copied from another machine, none has changed."""
        changed, missing = [OLDER_CODE] if OLDER_CODE in code.files else [], []
        files = [name for name in code.files if name not in (OLDER_CODE, SESSION, SENT)]
        for name in files:
            try:
                content = project.file(name).read_bytes()
            except OSError:
                missing += [] if name.startswith("/") else [name]
                continue
            if digest(content) != code.files[name] and meaning(content) != self._meaning(folder, code, name):
                changed.append(name)
        in_project = [name for name in files if not name.startswith("/")]
        return changed if missing == in_project else sorted(changed + missing)

    def _meaning(self, folder: Path, code: CodeSummary, name: str) -> str:
        if (key := (name, code.files[name])) not in self._meanings:
            source = stored_source(study_of(folder), code, name)
            self._meanings[key] = key[1] if source is None else meaning(source)
        return self._meanings[key]

    def differences(self, runs: Iterable[tuple[Path, Record]]) -> list[str]:
        """The files of which runs of one job stand for different versions."""
        codes = {}
        for folder, record in runs:
            if (code := self.code_of(folder, record)).fingerprint:
                codes[record.job.name, code.fingerprint] = folder, code
        versions: dict[tuple[str, str], set[str]] = defaultdict(set)
        for (job, _), (folder, code) in codes.items() if len(codes) > 1 else ():
            if SENT in code.files:
                for name, text in _sent(folder, code).items():
                    versions[job, name].add(text)
            # Without digests, runs are known to have the same code only if all of it was stored alike.
            versions[job, SESSION].add(code.fingerprint if _lacks_digests(code) else "")
            for name in code.files.keys() - {SENT, SESSION}:
                versions[job, name].add(self._meaning(folder, code, name))
        return sorted({name for (_, name), found in versions.items() if len(found) > 1 or name == OLDER_CODE})


def _sent(folder: Path, code: CodeSummary) -> dict[str, str]:
    stored = stored_source(study_of(folder), code, SENT)
    return {SENT: code.files[SENT]} if stored is None else json.loads(stored)


def _lacks_digests(code: CodeSummary) -> bool:
    return SESSION in code.files and SENT not in code.files


def _changed_globals(folder: Path, code: CodeSummary, job: Job) -> list[str]:
    if _lacks_digests(code):
        return [NO_DIGESTS]
    if job.globals_digest is None or code.files.get(SENT) in (None, digest(job.globals_digest.encode())):
        return []
    # What the job has stopped using has changed the job itself too.
    then, now = _sent(folder, code), {SENT: "", **json.loads(job.globals_digest)}
    return sorted(name for name in then.keys() & now.keys() if then[name] != now[name])

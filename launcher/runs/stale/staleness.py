"""Whether runs stand for their code, their inputs and their parents as these are now."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from launcher.runs.code import OLDER_CODE, SENT, SESSION, digest, stored_source
from launcher.runs.folder import earlier_record, place_of, result_of, run_folder, study_of
from launcher.runs.parent_links import parent_folder
from launcher.runs.project import Project, project_at, project_of
from launcher.runs.record import Basis, CodeSummary, DamagedRecord, Record
from launcher.runs.spec import Job, Parent, ResolvedJob
from launcher.runs.stale.edits import touches
from launcher.runs.stale.former_winners import former_winners
from launcher.runs.stale.inputs import InputCheck
from launcher.runs.stale.stored_use import Inputs, read_lines
from launcher.runs.stale.versions import Versions, digests_of_globals, lacks_digests

PARENT = "its parent"
"""The parent has been run again."""
ANCESTOR = "what its parent was made from"
"""The parent is stale itself. To redo the run helps only after the parent has been redone."""
SETTINGS = "a setting of JAX, such as JAX_ENABLE_X64,"
"""Only `run` and `sweep` compare settings. Tables do not, since a study may mix them on purpose."""
NO_DIGESTS = "the launcher's way of comparing notebooks"
"""A notebook's run from the first release has no digests, so nothing shows that its code is the present one."""


class Staleness:
    """Reads each file once. `job` is the present one, if it has been found: only that knows a notebook's code."""

    def __init__(
        self,
        job: Job | None = None,
        sources: Mapping[str, bytes] | None = None,
        peers: Iterable[tuple[Path, Record]] = (),
    ) -> None:
        """`sources` has the files as they were when a sweep was launched, by their real paths.

        Where a job's code is not at hand, as in a copied study or for a notebook, the newest of `peers` stands for it.
        """
        self._job, self._sources, self._peers = job, sources or {}, peers
        self._settings: Mapping[str, str] | None = None
        self._inputs, self._lines = InputCheck(), functools.cache(read_lines)
        self._former_winners = functools.cache(former_winners)
        self._text = functools.cache(self._present_text)
        self._projects: dict[tuple[str | None, ...], Project] = {}
        self._changed: dict[tuple[str, ...], list[str]] = {}
        self._parents: dict[str, tuple[Path, Record] | None] = {}
        self._stale_parents: dict[str, bool] = {}
        self._versions = Versions(self.bases_of, self._inputs)

    @classmethod
    def at_launch(cls, resolved: ResolvedJob) -> "Staleness":
        """Judges by the code and JAX's settings as they were at launch, and by the data as it is now."""
        staleness = cls(resolved.job, resolved.sources)
        staleness._settings = resolved.request.caller.settings
        return staleness

    def changes(self, folder: Path, record: Record, parent: Parent | None = None) -> list[str]:
        """What has changed since the run: the names of files or of a notebook's globals, `PARENT` or `ANCESTOR`.

        `parent` is the one that the run would get now, which may be in another study than the recorded one.
        """
        changed = self.own_changes(folder, record) + [SETTINGS] * self._has_other_settings(record)
        if not record.parent:
            return changed
        if parent.attempt != record.parent.attempt if parent else self.has_new_parent(folder, record):
            return [*changed, PARENT]
        return [*changed, ANCESTOR] if self._has_stale_parent(folder, record) else changed

    def reasons_to_redo(self, folder: Path, record: Record, parent: Parent | None = None) -> list[str]:
        """The `changes` that a new attempt would take in."""
        return [name for name in self.changes(folder, record, parent) if name != ANCESTOR]

    def version(self, folder: Path, record: Record) -> str:
        """Empty for a current run. Equal for the stale runs that have the same sources and inputs."""
        return str(self._versions.number(folder, record)) if self.changes(folder, record) else ""

    def is_former_winner(self, folder: Path, record: Record) -> bool:
        return record.id in self._former_winners(study_of(folder))

    def is_superseded(self, folder: Path, record: Record) -> bool:
        """A run that is current again, because the edit was accepted or taken back, counts again."""
        if self.is_former_winner(folder, record):
            return True
        if not self.changes(folder, record):
            return False
        if record.superseded or (place := run_folder(folder)) == folder:
            return bool(record.superseded)
        # A result that was redone, and pruned this time, stays in `previous/` as the run's last finished attempt.
        latest = earlier_record(place)
        return latest is not None and latest.status == "pruned" and not self.reasons_to_redo(place, latest)

    def own_changes(self, folder: Path, record: Record) -> list[str]:
        """The sources and inputs that have changed."""
        return self._compare_all(folder, record, self.bases_of(folder, record))

    def bases_of(self, folder: Path, record: Record) -> list[Basis]:
        """What the run stands for: what it used, or what it was accepted for."""
        if (accepted := record.accepted) and self._compare_all(folder, record, record.bases):
            return [Basis(accepted.code, inputs=accepted.inputs)]
        return record.bases

    def code_of(self, folder: Path, record: Record) -> CodeSummary:
        return self.bases_of(folder, record)[0].code

    def inputs_of(self, folder: Path, record: Record) -> list[Inputs]:
        """Of the attempt, and of those that it resumed."""
        names = dict.fromkeys(basis.inputs for basis in record.bases if basis.inputs)
        return [self._inputs.inputs(study_of(folder), record.job.name, name) for name in names]

    def present_inputs(self, folder: Path, record: Record, reruns: Iterable[tuple[Path, Record]] = ()) -> str:
        """Stores the run's inputs, and those of `reruns`, as they are now. The result is for an `Acceptance`."""
        lists = [inputs for run in ((folder, record), *reruns) for inputs in self.inputs_of(*run)]
        if record.accepted:
            lists.append(self._inputs.inputs(study_of(folder), record.job.name, record.accepted.inputs))
        project = self._project(folder, record, self.code_of(folder, record))
        return self._inputs.store_present(study_of(folder), lists, project)

    def _has_other_settings(self, record: Record) -> bool:
        """The job may have chosen for itself what this launch asks for."""
        if (then := record.settings) is None or (now := self._settings) is None:
            return False
        used = {name: str(value) for name, value in (record.jax or {}).items()}
        return bool(then.keys() - now.keys()) or any(
            now[name] not in (then.get(name), used.get(name)) for name in now
        )

    def has_new_parent(self, folder: Path, record: Record) -> bool:
        now = self._parent(folder, record)
        return bool(record.parent and now and now[1].attempt != record.parent.attempt)

    def _parent(self, folder: Path, record: Record) -> tuple[Path, Record] | None:
        if not record.parent:
            return None
        if record.parent.dir not in self._parents:
            try:
                self._parents[record.parent.dir] = result_of(parent_folder(folder, record))
            except (OSError, DamagedRecord):
                self._parents[record.parent.dir] = None
        return self._parents[record.parent.dir]

    def _has_stale_parent(self, folder: Path, record: Record) -> bool:
        assert record.parent
        if (key := record.parent.dir) not in self._stale_parents:
            self._stale_parents[key] = False  # Ends a circle of damaged links.
            parent = self._parent(folder, record)
            self._stale_parents[key] = bool(parent and self.changes(*parent))
        return self._stale_parents[key]

    def _job_of(self, record: Record) -> Job | None:
        return self._job if self._job and self._job.name == record.job.name else None

    def _project(self, folder: Path, record: Record, code: CodeSummary) -> Project:
        record = record if record.code.fingerprint else replace(record, code=code)
        if job := self._job_of(record):
            return project_at(Path(job.under("").root), Path(job.under("").file or ""), record)
        if (
            key := (code.root, record.job.file, os.path.dirname(folder), code.fingerprint)
        ) not in self._projects:
            self._projects[key] = project_of(folder, record)
        return self._projects[key]

    def _compare_all(self, folder: Path, record: Record, bases: list[Basis]) -> list[str]:
        found = [self._compare(folder, record, basis) for basis in bases]
        return found[0] if len(found) == 1 else list(dict.fromkeys(name for names in found for name in names))

    def _compare(self, folder: Path, record: Record, basis: Basis) -> list[str]:
        code, name = basis.code, record.job.name
        if not code.fingerprint:
            return []
        of_code, of_inputs = (name, code.root, code.fingerprint, basis.lines), (name, code.root, basis.inputs)
        if of_code not in self._changed or of_inputs not in self._changed:
            study, project = study_of(folder), self._project(folder, record, code)
            if of_code not in self._changed:
                changed = self._changed_files(study, record, basis, project)
                self._changed[of_code] = changed + self._changed_globals(study, record, code)
            if of_inputs not in self._changed:
                self._changed[of_inputs] = []  # For an attempt that has read what it made.
                is_stale = functools.partial(self._is_stale_attempt, study)
                self._changed[of_inputs] = self._inputs.changes(study, name, basis.inputs, project, is_stale)
        return self._changed[of_code] + self._changed[of_inputs]

    def _is_stale_attempt(self, study: Path, id: str, attempt: str) -> bool:
        record = earlier_record(place := place_of(study / id, attempt))
        return record is not None and record.attempt == attempt and bool(self.own_changes(place, record))

    def _present_text(self, file: str) -> bytes | None:
        try:
            text = self._sources.get(os.path.realpath(file))
            return Path(file).read_bytes() if text is None else text
        except OSError:
            return None

    @functools.cached_property
    def _newest(self) -> dict[tuple[str, str], tuple[Path, CodeSummary]]:
        """By job and file, the study and the code of the last of the peers to use the file, or to be accepted."""
        dated = []
        for folder, record in self._peers:
            dated.append((record.started or "", record.job.name, study := study_of(folder), record.code))
            if record.accepted:
                dated.append((record.accepted.when, record.job.name, study, record.accepted.code))
        dated.sort(key=lambda each: each[0])
        return {(job, name): (study, code) for _, job, study, code in dated for name in code.files}

    def _changed_files(self, study: Path, record: Record, basis: Basis, project: Project) -> list[str]:
        code, job = basis.code, self._job_of(record)
        files = [name for name in code.files if name not in (OLDER_CODE, SESSION, SENT)]
        now = {name: self._text(f"{job.source_root if job else ''}{project.file(name)}") for name in files}
        in_project = [name for name in files if not name.startswith("/")]
        is_found = any(now[name] is not None for name in in_project)
        changed = [name for name in in_project if is_found and now[name] is None]
        for name in files:
            text = now[name]
            if text is None and (newest := self._newest.get((record.job.name, name))):
                text = stored_source(*newest, name)
            if text is not None and name not in changed and self._is_edited(study, basis, name, text):
                changed.append(name)
        generated = self._inputs.written(study, record.job.name) if changed else ()
        changed = [name for name in changed if name not in generated]
        return sorted(changed) + [OLDER_CODE] * (OLDER_CODE in code.files)

    def _is_edited(self, study: Path, basis: Basis, name: str, text: bytes) -> bool:
        code = basis.code
        if digest(text) == code.files[name]:
            return False
        if (then := stored_source(study, code, name)) is None:
            return True
        lines = self._lines(study, basis.lines)
        others = (
            (source, lines.get(other))
            for other in code.files
            if other not in (name, SENT) and (source := stored_source(study, code, other)) is not None
        )
        return touches(then, text, lines.get(name), name=name, others=others)

    def _changed_globals(self, study: Path, record: Record, code: CodeSummary) -> list[str]:
        """Of a notebook's job."""
        job = self._job_of(record)
        if lacks_digests(code):
            newest = None if job else self._newest.get((record.job.name, SESSION), (study, code))[1]
            return [] if newest and newest.fingerprint == code.fingerprint else [NO_DIGESTS]
        if SENT not in code.files:
            return []
        if job and job.globals_digest is not None:
            now = {SENT: digest(job.globals_digest.encode()), **json.loads(job.globals_digest)}
        else:
            now = digests_of_globals(*self._newest.get((record.job.name, SENT), (study, code)))
        # What the job has stopped using has changed the job itself too.
        then = digests_of_globals(study, code)
        return sorted(name for name in then.keys() & now.keys() if then[name] != now[name])

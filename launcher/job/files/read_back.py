"""Fails a trial that reads back a file which it wrote, and which another trial has since replaced.

A trial cannot tell when it has finished writing a file. So the trial that is about to replace the file takes its
digest, and leaves that in the writer's claim. The writer may still read the file if it has the same bytes again.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from launcher.errors import UsageError
from launcher.job.files import audit
from launcher.job.files.audit import Access
from launcher.job.files.claims import Claim, Notes, editing
from launcher.runs.folder import HIDDEN
from launcher.storage.files.paths import is_remote

_SECONDS_TO_OPEN = 1.0
"""How long after its claim a trial may take to open the file. After that, the attempt to open it has failed."""
_SECONDS_FOR_A_SHORT_WRITE = 0.2
"""A writer lets another finish for this long. A longer wait would slow trials that keep a common log open."""
_SECONDS_BEFORE_FAILING = 10.0
"""A reader lets a writer finish for this long, since the writer may be writing the same bytes."""
_SECONDS_BETWEEN_LOOKS = 0.002
_MOST_LINKS = 40


def _state(path: str) -> list[int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _digest(path: str) -> str:
    try:
        if not os.path.isfile(path):
            return os.readlink(path)
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "missing"


def _entry(path: str) -> str:
    """`path` with its folder resolved. If it is a link, it still names the link."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def _links_and_file(path: str) -> Iterator[str]:
    """Each link that opening `path` follows, and then the file."""
    resolved, parts, links = "/", path.split("/"), 0
    while parts and links < _MOST_LINKS:
        step = os.path.normpath(os.path.join(resolved, parts.pop(0)))
        try:
            target = os.readlink(step)
        except OSError:
            resolved = step
        else:
            yield step
            resolved, parts, links = (
                "/" if target[0] == "/" else resolved,
                target.split("/") + parts,
                links + 1,
            )
    yield resolved


def _files_in(path: str) -> Iterator[str]:
    """The files and links below a folder, or else `path` itself."""
    if os.path.islink(path) or not os.path.isdir(path):
        yield path
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(path):
            yield from _files_in(f"{path}/{name}")


def _open_modes(claim: Claim, path: str) -> set[str]:
    """How the claim's trial has the file open. Of a trial on another machine, an empty file is the only sign."""
    if not claim.is_local:
        return {"w"} if (state := _state(path)) and not state[1] else set()
    try:
        files = psutil.Process(claim.pid).open_files()
    except (OSError, psutil.Error):
        return set()
    return {"r" if getattr(file, "mode", "w") == "r" else "w" for file in files if file.path == path}


def _is_about_to_write(claim: Claim, path: str) -> bool:
    return abs(time.time() - claim.time) < _SECONDS_TO_OPEN and _state(path) == claim.before


class _OwnFiles:
    """The files that one attempt has written."""

    def __init__(self, study: Path, run: Path, attempt: str) -> None:
        self._claim = Claim(attempt, run.name, os.uname().nodename, os.getpid(), 0.0, None)
        self._cache = audit.cache_folder()
        hidden = None if is_remote(study) else os.path.realpath(study / HIDDEN)
        self._notes = Notes(self._cache, hidden)
        self._not_shared = (f"{hidden}/", f"{os.path.realpath(run)}/") if hidden else ()
        self._written: set[str] = set()
        self._names: set[str] = set()
        """The last parts of the paths in `_written`, by which most reads are passed over with no look at the disk."""
        self.failure: UsageError | None = None

    def hear(self, access: Access, path: str, target: str) -> None:
        if access is Access.READ:
            if self._names and (not self._names.isdisjoint(path.split("/")) or os.path.islink(path)):
                for each in _links_and_file(path):
                    self._refuse(each, self._replacer(each))
        elif access is Access.WRITE:
            self._write(os.path.realpath(path), in_place=True)
        elif access is Access.UPDATE:
            self._update(os.path.realpath(path))
        elif access is Access.REMOVE:
            for file in _files_in(_entry(path)):
                self._take_away(file, is_deleted=True)
        elif os.path.lexists(path):
            path, target = _entry(path), _entry(target)
            for file in _files_in(path):
                self._move(file, target + file.removeprefix(path))

    def _is_shared(self, path: str) -> bool:
        return not path.startswith(self._not_shared) and not audit.is_incidental(path, self._cache)

    def _own(self, notes: list[list[Claim]]) -> list[Claim]:
        return [claim for claims in notes for claim in claims if claim.attempt == self._claim.attempt]

    def _last_writers(self, notes: list[list[Claim]]) -> list[Claim]:
        """The other trials whose bytes the file holds."""
        others = (claim for claims in notes for claim in claims if claim.attempt != self._claim.attempt)
        return [claim for claim in others if not claim.replaced_by]

    def _withdraw(self, notes: list[list[Claim]]) -> None:
        for claims in notes:
            claims[:] = [claim for claim in claims if claim.attempt != self._claim.attempt]

    @contextlib.contextmanager
    def _between_writes(self, path: str, patience: float, *, create: bool) -> Iterator[list[list[Claim]]]:
        """Edits the file's notes once its last writer has closed it, or has had it for `patience` seconds."""

        def is_busy(claim: Claim) -> bool:
            is_recent = abs(time.time() - claim.time) < patience
            return _is_about_to_write(claim, path) or (is_recent and "w" in _open_modes(claim, path))

        while True:
            with editing(self._notes.of(path), create=create) as notes:
                if not any(map(is_busy, self._last_writers(notes))):
                    yield notes
                    return
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _note_replacement(self, path: str, writers: list[Claim]) -> None:
        digest = _digest(path) if writers else ""
        for claim in writers:
            claim.replaced_by, claim.digest = self._claim.run, digest

    def _write(self, path: str, *, in_place: bool, mixed_by: str = "") -> None:
        """`mixed_by` names a run whose bytes the new file will hold."""
        if not self._is_shared(path):
            return
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.lstat(path).st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
                return
        self._written.add(path)
        self._names.add(os.path.basename(path))
        with self._between_writes(path, _SECONDS_FOR_A_SHORT_WRITE, create=True) as notes:
            self._note_replacement(path, writers := self._last_writers(notes))
            for claim in writers if in_place else ():
                modes = _open_modes(claim, path)
                claim.was_reading |= "r" in modes
                if "w" in modes:
                    claim.mixed_by, mixed_by = self._claim.run, claim.run
            own = replace(self._claim, time=time.time(), before=_state(path), mixed_by=mixed_by)
            own.was_reading = any(claim.was_reading for claim in self._own(notes))
            self._withdraw(notes)
            for claims in notes:
                claims.append(own)

    def _update(self, path: str) -> None:
        """Trials that have each written the same header may all go on to append to the file and read it."""
        if not self._is_shared(path):
            return
        with editing(self._notes.of(path)) as notes:
            replaced = [
                claim for claims in notes for claim in claims if claim.replaced_by and not claim.mixed_by
            ]
            digest = _digest(path) if replaced else ""
            for claim in replaced:
                if claim.digest == digest:
                    claim.replaced_by = claim.digest = ""
                else:
                    claim.mixed_by = claim.replaced_by

    def _take_away(self, path: str, *, is_deleted: bool) -> None:
        if not self._is_shared(path):
            return
        with editing(self._notes.of(path)) as notes:
            self._note_replacement(path, self._last_writers(notes))
            for claim in self._own(notes):
                claim.time = (
                    0.0  # It stays after a move, since `shutil.move` goes on to copy if renaming fails.
                )
            if is_deleted:
                self._withdraw(notes)
                self._written.discard(path)

    def _move(self, path: str, target: str) -> None:
        replacer = self._replacer(path)
        if not self._is_shared(target):  # It would stay in the run's folder as the run's own.
            self._refuse(path, replacer)
        self._write(target, in_place=False, mixed_by=replacer)
        self._take_away(path, is_deleted=False)

    def _replacer(self, path: str) -> str:
        """The run that has replaced what this attempt wrote to `path` with other bytes, if one has."""
        if path not in self._written:
            return ""
        with self._between_writes(path, _SECONDS_BEFORE_FAILING, create=False) as notes:
            for claim in self._own(notes):
                if claim.mixed_by or (claim.replaced_by and claim.digest != _digest(path)):
                    return claim.mixed_by or claim.replaced_by
        return ""

    def _refuse(self, path: str, replacer: str) -> None:
        if replacer:
            error = UsageError(
                f"This run wrote {path} and reads it back, but {replacer} has written to the same path meanwhile. "
                f"Give each run its own file: launcher.current_run().dir / {os.path.basename(path)!r}. "
                "If the runs are to share the file, make it before the sweep, or only append to it."
            )
            self.failure = self.failure or error
            raise error

    def end(self) -> None:
        for path in list(self._written):
            with editing(self._notes.of(path)) as notes:
                own = self._own(notes)
                self._withdraw(notes)
            for claim in own:
                if claim.was_reading and claim.digest != _digest(path):
                    with contextlib.suppress(UsageError):
                        self._refuse(path, claim.replaced_by or "another run")
        if self._names:
            self._notes.tidy()


@contextlib.contextmanager
def own_files_checked(study: Path, run: Path, attempt: str) -> Iterator[None]:
    """Goes around the call of a job. The block fails after such a read, also if the job has caught the error."""
    files = _OwnFiles(study, run, attempt)
    try:
        with audit.listening(files.hear):
            yield
    except (Exception, SystemExit) as error:
        if files.failure is None or str(files.failure) in str(error):
            raise
        raise files.failure from error
    finally:
        with audit.unheard():
            files.end()
    if files.failure:
        raise files.failure

"""Temporary notes, one for each file, that say which running trials have written the file.

A trial removes its claims when it ends, and those of killed trials with them. Nothing depends on a note afterwards.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from launcher.storage.files.atomic import open_creating_parents

FOLDER = "file-claims-1.tmp"
"""The number is the version of the notes' format."""
_LONGEST_TRIAL_SECONDS = 30 * 24 * 3600
_LIVE_NOTES_TO_VISIT = 16
_TRIES = 100


@dataclass
class Claim:
    attempt: str
    run: str
    host: str
    pid: int
    time: float
    before: list[int] | None
    """The file's inode, size and time just before the trial wrote it."""
    replaced_by: str = ""
    """The run that has replaced the file since."""
    digest: str = ""
    """Of what the trial had written, taken just before the file was replaced."""
    mixed_by: str = ""
    """A run whose bytes are in the file, so that no digest can show it to be the trial's own."""
    was_reading: bool = False
    """Whether the trial had the file open for reading when another truncated it."""

    @property
    def is_local(self) -> bool:
        return self.host == os.uname().nodename

    @property
    def may_be_running(self) -> bool:
        if self.is_local:
            return psutil.pid_exists(self.pid)
        return time.time() - self.time < _LONGEST_TRIAL_SECONDS


def _device(path: str) -> int:
    """Of the nearest folder that exists."""
    while True:
        try:
            return os.stat(path).st_dev
        except OSError:
            path = os.path.dirname(path)


class Notes:
    """Finds a file's notes.

    All the commands of a machine share the user's cache. Other machines see a note if they see the file only where
    both are on one file system, so there may be a second note in the study.
    """

    def __init__(self, cache: str, study: str | None) -> None:
        self.folders = [f"{folder}/{FOLDER}" for folder in (cache, study) if folder]
        self._devices = [_device(folder) for folder in self.folders]

    def of(self, path: str) -> list[str]:
        device, notes = _device(os.path.dirname(path)), []
        for folder, own in zip(self.folders, self._devices, strict=True):
            if own == device or folder == self.folders[0]:
                name = path if own == device else f"{os.uname().nodename}:{path}"
                notes.append(f"{folder}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}")
        return notes

    def tidy(self) -> None:
        """Removes the notes of killed trials, and the folders if they are empty."""
        for folder in self.folders:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                live = 0
                for entry in entries:
                    with editing([entry.path]) as notes:
                        live += any(notes)
                    if live == _LIVE_NOTES_TO_VISIT:
                        break
                os.rmdir(folder)


def _locked(note: str, create: bool) -> int:
    for _ in range(_TRIES):
        try:
            descriptor = os.open(note, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
        except FileNotFoundError:
            if not create:
                raise
            descriptor = open_creating_parents(Path(note), os.O_RDWR)
        with contextlib.suppress(
            OSError
        ):  # Without flock, only trials that write at the same moment are missed.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with contextlib.suppress(OSError):  # The last holder may have deleted it.
            if os.path.samestat(os.fstat(descriptor), os.stat(note)):
                return descriptor
        os.close(descriptor)
    raise FileNotFoundError(note)


@contextlib.contextmanager
def _editing(note: str, create: bool) -> Iterator[list[Claim]]:
    descriptor = _locked(note, create)
    try:
        before = os.read(descriptor, os.fstat(descriptor).st_size)
        try:
            claims = [Claim(**fields) for fields in json.loads(before or b"[]")]
        except (TypeError, ValueError):  # Its writer was killed.
            claims = []
        claims = [claim for claim in claims if claim.may_be_running]
        yield claims
        with contextlib.suppress(OSError):
            if not claims:
                os.unlink(note)
            elif (after := json.dumps([vars(claim) for claim in claims]).encode()) != before:
                os.pwrite(descriptor, after.ljust(len(before)), 0)
    finally:
        with contextlib.suppress(
            OSError
        ):  # A process that was forked meanwhile has a copy of the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        with contextlib.suppress(OSError):
            os.close(descriptor)


@contextlib.contextmanager
def editing(notes: Sequence[str], *, create: bool = False) -> Iterator[list[list[Claim]]]:
    """Locks the notes, gives the claims of each, and saves changes. A note that cannot be opened is left out."""
    with contextlib.ExitStack() as stack:
        opened = []
        for note in notes:
            with contextlib.suppress(OSError):
                opened.append(stack.enter_context(_editing(note, create)))
        yield opened

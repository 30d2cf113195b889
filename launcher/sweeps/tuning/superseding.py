"""Marks the stale runs that a search has replaced, so that they are no longer ranked."""

from collections.abc import Iterable
from dataclasses import replace

from launcher.runs.folder import LOCK, earlier_record, run_folder
from launcher.runs.record import write_record
from launcher.storage.files.locks import try_lock
from launcher.sweeps.earlier_work import EarlierWork


def mark_superseded(replaced: Iterable[EarlierWork], current: Iterable[EarlierWork]) -> None:
    """A run that is `current` again loses its mark, so that the next search asks before it replaces the run."""
    for works, mark in ((replaced, "a newer search"), (current, "")):
        for work in works:
            if work.record and work.record.superseded != mark:
                _write(work, mark)


def _write(work: EarlierWork, mark: str) -> None:
    """A run that is running, or has been started again since it was read, is left alone."""
    folder = run_folder(work.place)
    if (lock := try_lock(folder / LOCK)) is None:
        return
    with lock:
        for place, read in {work.place: work.record, folder: work.latest}.items():
            if read and (record := earlier_record(place)) and record.attempt == read.attempt:
                write_record(place, replace(record, superseded=mark))

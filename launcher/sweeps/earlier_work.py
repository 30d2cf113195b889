"""What a run's folder holds, judged by the present code and data."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.runs.folder import (
    earlier_attempts,
    earlier_record,
    has_progress,
    is_resumable,
    result_of,
    run_folder,
    standing_result,
    study_of,
    true_record,
)
from launcher.runs.parent_links import parent_folder
from launcher.runs.record import SETTLED, DamagedRecord, Record
from launcher.runs.spec import Parent
from launcher.runs.stale.staleness import Staleness
from launcher.runs.stale.time_spent import seconds_spent


@dataclass(frozen=True)
class EarlierWork:
    place: Path
    """The folder of `record`."""
    state: str = "new"
    """`new`, `stale`, or the status of an attempt. An outdated attempt that has saved nothing keeps its status."""
    record: Record | None = None
    """The attempt that stands for the run."""
    latest: Record | None = None
    changes: Sequence[str] = ()
    """What has changed since `record`, and a new attempt would take in."""

    @property
    def is_current(self) -> bool:
        return self.record is not None and not self.changes

    @property
    def seconds(self) -> float:
        """How long the work has taken."""
        attempts = {self.place: self.record, run_folder(self.place): self.latest}
        return max((seconds_spent(place, record) for place, record in attempts.items() if record), default=0)


def would_resume(folder: Path, latest: Record) -> bool:
    return is_resumable(latest) and has_progress(folder)


def earlier_work(folder: Path, staleness: Staleness, parent: Parent | None = None) -> EarlierWork:
    """`parent` is the one that a new attempt would get."""
    latest = earlier_record(folder)
    latest = latest and true_record(folder, latest)
    changes = staleness.reasons_to_redo(folder, latest, parent) if latest else []
    is_current = latest is not None and not changes
    if latest and is_current and latest.status in SETTLED:
        return EarlierWork(folder, latest.status, latest, latest)
    if result := standing_result(folder, latest):
        place, record = result
        if not (since_result := staleness.reasons_to_redo(place, record, parent)):
            # A later attempt that was cut short goes on, and one that failed does not take the result's place.
            state = latest.status if latest and is_current and latest.status != "failed" else "done"
            return EarlierWork(place, state, record, latest)
        if not is_current:
            return EarlierWork(place, "stale", record, latest, since_result)
    if latest is None:
        return EarlierWork(folder)
    has_work = changes and (latest.status in (*SETTLED, "running") or would_resume(folder, latest))
    return EarlierWork(folder, "stale" if has_work else latest.status, latest, latest, changes)


def is_current_attempt(folder: Path, attempt: str, staleness: Staleness) -> bool:
    """False also if the attempt has been deleted."""
    latest = earlier_record(folder)
    if latest and latest.attempt == attempt:
        return not staleness.reasons_to_redo(folder, latest)
    for place, record in earlier_attempts(folder):
        if record.attempt == attempt:
            # Only the latest attempt is told of an acceptance.
            if latest and (latest.code, latest.parent) == (record.code, record.parent) and latest.accepted:
                place, record = folder, latest
            return not staleness.reasons_to_redo(place, record)
    return False


def study_to_redo_first(place: Path, record: Record, staleness: Staleness) -> Path | None:
    """That of the run's earliest ancestor that is stale by itself, if it has one."""
    study, seen = None, set()
    with contextlib.suppress(OSError, DamagedRecord):
        while record.parent and record.id not in seen and (result := result_of(parent_folder(place, record))):
            seen.add(record.id)
            place, record = result
            study = study_of(place) if staleness.reasons_to_redo(place, record) else study
    return study

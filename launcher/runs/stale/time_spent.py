"""How long a run has taken, which is about what it costs to do it again."""

from datetime import datetime
from pathlib import Path

from launcher.runs.folder import PREVIOUS, earlier_attempts, has_progress, is_resumable, run_folder
from launcher.runs.record import RECORD, Record
from launcher.storage.files.trees import last_write


def seconds_spent(place: Path, record: Record) -> float:
    """Of the attempt in `place`, and of the unfinished attempts that led up to it."""
    total, has_passed = _seconds_of(place, record), place == run_folder(place)
    for its_place, earlier in earlier_attempts(run_folder(place)):
        if has_passed:
            is_same_work = record.resumed or earlier.code.fingerprint == record.code.fingerprint
            # An attempt that still has its checkpoints has not handed them on.
            if not (is_same_work and is_resumable(earlier)) or has_progress(its_place):
                break
            total, record = total + _seconds_of(its_place, earlier), earlier
        has_passed |= its_place == place
    return total


def _seconds_of(place: Path, record: Record) -> float:
    if record.seconds is not None:  # Each trial of a batch has the time of the whole batch.
        return record.seconds / ((record.fusion or {}).get("size") or 1)
    if record.started is None:
        return 0
    # A killed attempt could not say how long it took. Its record may have been written again since.
    end = _time(record.ended) if record.ended else last_write(place, without=(RECORD, PREVIOUS))
    return max(end - _time(record.started), 0)


def _time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()

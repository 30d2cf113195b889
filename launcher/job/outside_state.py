"""Keeps a job from resuming, unseen, from state that an earlier attempt saved outside the run's folder.

The launcher cannot set such a file aside, since it is the user's. It counts as state if that attempt replaced it, did
not read it back, and no other run has used it. So a download or a log is not state.
"""

import os
from collections.abc import Callable
from pathlib import Path

from launcher.errors import UsageError
from launcher.job.files import audit
from launcher.job.files.audit import Access
from launcher.job.loaded_job import LoadedJob
from launcher.job.used.file_use import normal
from launcher.runs.folder import RUN_ID, earlier_attempts, earlier_record
from launcher.runs.record import Basis, Record
from launcher.runs.stale.input_files import holder
from launcher.runs.stale.staleness import Staleness
from launcher.runs.stale.stored_use import read_inputs, read_outputs
from launcher.storage.files.paths import list_names
from launcher.study.values import listing


class OutsideState:
    """If the job reads an attempt's state and `obstacles` names no change, `on_resume` gets what that attempt used."""

    def __init__(
        self,
        loaded: LoadedJob,
        folder: Path,
        obstacles: Callable[[Staleness, Path, Record], list[str]],
        on_resume: Callable[[list[Basis]], None],
    ) -> None:
        self._loaded, self._folder, self._obstacles, self._on_resume = loaded, folder, obstacles, on_resume
        self._writers: dict[str, tuple[Path, Record]] = {}
        with audit.unheard():
            for place, record in earlier_attempts(folder):
                for name in read_outputs(loaded.output_dir, record).state:
                    self._writers.setdefault(name, (place, record))

    def hear(self, access: Access, path: str, target: str) -> None:
        if not self._writers:
            return
        path = normal(target or path)
        name = self._loaded.basis.name_of(path)
        saved = holder(name, self._writers)
        if saved and access is Access.READ and os.path.isfile(path):
            staleness, (place, record) = Staleness.at_launch(self._loaded.resolved), self._writers[saved]
            if not (changes := self._obstacles(staleness, place, record)):
                self._on_resume(staleness.bases_of(place, record))
            elif not self._is_shared(saved, path):
                raise UsageError(
                    f"The job reads {path}, which an earlier attempt of this run saved before {listing(changes, 5)} "
                    f"changed. To start from the beginning, delete {path.removesuffix(name)}{saved} and any older "
                    "checkpoint. Keep such state in launcher.current_run().dir. If the file is still good, name it "
                    "with --inputs."
                )
        if saved and (saved == name or access is Access.READ):
            self._writers.pop(saved, None)

    def _is_shared(self, name: str, path: str) -> bool:
        if self._loaded.basis.is_declared(path):
            return True
        study, lists = self._loaded.output_dir, set()
        for other in (
            study / id for id in list_names(study) if RUN_ID.fullmatch(id) and id != self._folder.name
        ):
            for record in filter(
                None, (earlier_record(other), *(each for _, each in earlier_attempts(other)))
            ):
                if name in read_outputs(study, record).written:
                    return True
                lists.add(record.inputs)
        return any(holder(file, [name]) for each in lists for file in read_inputs(study, each).files)

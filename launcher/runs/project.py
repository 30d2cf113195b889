"""Finds a run's project, which may have been moved, copied or renamed since."""

import os
from dataclasses import dataclass
from pathlib import Path

from launcher.runs.record import Record
from launcher.storage.files.paths import is_remote


@dataclass(frozen=True)
class Project:
    root: Path
    then: str = ""
    now: str = ""
    """The names of a loose script's folder, with a slash. The names of its files begin with them."""

    def file(self, name: str) -> Path:
        """Where the file is that the record calls `name`."""
        return self.root / _renamed(name, self.then, self.now)

    def recorded_name(self, name: str) -> str:
        return _renamed(name, self.now, self.then)


def _renamed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def project_at(root: Path, file: Path, record: Record) -> Project:
    """The project, given where its root and the job's file are now."""
    then = Path(record.job.file or file).parent
    is_renamed = then.parent == Path(record.code.root) and file.parent.parent == root
    return Project(root, f"{then.name}/", f"{file.parent.name}/") if is_renamed else Project(root)


def project_of(folder: Path, record: Record) -> Project:
    """One that was moved or copied along with the run comes first."""
    recorded, given = Path(record.code.root), record.job.file
    if given is None or not (file := Path(given)).is_relative_to(recorded):
        return Project(recorded)
    place, real = file.relative_to(recorded), Path(os.path.realpath(str(folder)))
    for each in () if is_remote(folder) else real.parents:
        if (each / place).is_file() and (each == recorded or recorded not in real.parents):
            return Project(each)
        # Another folder's script of the same name is the job's only if the run has come from the job's folder.
        has_come = not file.exists() or (file.parent / real.relative_to(each)).exists()
        if (
            len(place.parts) == 2
            and has_come
            and (each / file.name).is_file()
            and not (each.parent / ".git").exists()
        ):
            return project_at(each.parent, each / file.name, record)
    candidates = [recorded, Path.cwd(), *Path.cwd().parents]
    return Project(next((each for each in candidates if (each / place).is_file()), recorded))

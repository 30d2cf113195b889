"""Finds a run's project, which may have been moved, copied or renamed since."""

import os
from dataclasses import dataclass
from pathlib import Path

from launcher.runs.folder import study_of
from launcher.runs.record import Record
from launcher.runs.script_folders import script_folders
from launcher.storage.files.paths import is_remote


@dataclass(frozen=True)
class Project:
    root: Path
    then: frozenset[str] = frozenset()
    now: str = ""
    """The earlier names of a loose script's folder, and the present one. The names of its files begin with them."""

    def present_name(self, name: str) -> str:
        """The path from `root` of what the record calls `name`."""
        first, slash, rest = name.partition("/")
        return self.now + slash + rest if first in self.then else name

    def file(self, name: str) -> Path:
        return self.root / self.present_name(name)


def script_folder_name(record: Record) -> str | None:
    """What the study calls the folder of the job's file, if the job's name begins with that."""
    file, (name, slash, rest) = Path(record.job.file or ""), record.job.name.partition("/")
    is_script = slash and file.parent.parent == Path(record.code.root) and file.parent.name
    # The function may be defined in the script of that name in another folder.
    is_renamed = rest.startswith(f"{file.name}:") and f"{name}/{file.name}" not in record.code.files
    return name if is_script and (name == file.parent.name or is_renamed) else None


def project_at(root: Path, file: Path, record: Record) -> Project:
    """The project, given where its root and the job's file are now."""
    then = Path(record.job.file or file)
    if then.parent.parent != Path(record.code.root) or file.parent.parent != root:
        return Project(root)
    # The folder may have had yet another name for an attempt that this one resumed, or for the acceptance.
    codes = [each.code for each in (*record.resumed, record.accepted) if each]
    names = (
        name for code in codes if f"{then.parent.name}/{then.name}" not in code.files for name in code.files
    )
    others = {name.partition("/")[0] for name in names if name.partition("/")[2] == then.name}
    return Project(root, frozenset({then.parent.name, *others}), file.parent.name)


def as_in_study(record: Record) -> Project:
    """Gives the run's files the names that they have in all of the study's runs, whatever their folder was called."""
    root, name = Path(record.code.root), script_folder_name(record)
    return project_at(root, root / name / Path(record.job.file or "").name, record) if name else Project(root)


def _around(folder: Path) -> list[Path]:
    return [] if is_remote(folder) else list(Path(os.path.realpath(str(folder))).parents)


def root_around(folder: Path, recorded: Path, place: Path) -> Path | None:
    """The root above the run that has a file at `place`: the `recorded` one, or one that was moved with the run."""
    around = _around(folder)
    return next(
        (
            each
            for each in around
            if (each / place).is_file() and (each == recorded or recorded not in around)
        ),
        None,
    )


def renamed_around(folder: Path, file: Path) -> Path | None:
    """The folder above the run that seems to be a renamed copy of the folder of `file`, without a note to say so."""
    around = _around(folder)
    for each in around:
        # Another folder's script of the same name is the job's only if the run has come from the job's folder.
        has_come = not file.exists() or (file.parent / around[0].relative_to(each) / folder.name).exists()
        if has_come and (each / file.name).is_file() and not (each.parent / ".git").exists():
            return each
    return None


def project_of(folder: Path, record: Record) -> Project:
    """One that was moved or copied along with the run comes first."""
    recorded, given = Path(record.code.root), record.job.file
    if given is None or not (file := Path(given)).is_relative_to(recorded):
        return Project(recorded)
    place, study, name = file.relative_to(recorded), study_of(folder), script_folder_name(record)
    notes = [each for each in script_folders(study) if each.study] if name else []
    own = [each for each in notes if each.name == name]
    for each in sorted(own, key=lambda each: each.dir != str(file.parent)):
        if found := each.find(study):
            return project_at(found.parent, found / file.name, record)
    root, found = (
        root_around(folder, recorded, place),
        renamed_around(folder, file) if name and not own else None,
    )
    is_nearer = found and (root is None or root in found.parents)
    if found and is_nearer and all(each.find(study) != found for each in notes):
        return project_at(found.parent, found / file.name, record)
    if root is None:
        candidates = [recorded, Path.cwd(), *Path.cwd().parents]
        root = next((each for each in candidates if (each / place).is_file()), recorded)
    return project_at(root, root / place, record)

"""What links a run to its parent, and a study to those that hold its runs' children."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.runs.code import digest
from launcher.runs.folder import CHECKPOINTS, HIDDEN, METRICS, jobs_files, study_of
from launcher.runs.record import RECORD, ParentLink, Record
from launcher.runs.spec import Parent
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import absolute, as_path, is_remote, list_names
from launcher.storage.files.trees import copy_file, file_sizes

FORMAT = 1
_CONSTANT = re.compile(rf"{CHECKPOINTS}/\d+_step[^/]+\.h5")
"""The launcher's checkpoints are replaced and never changed, so two runs can share their files."""


def _relative(source: Path, target: Path) -> str | None:
    """The way to `target` that survives a move of the two folders together."""
    is_local = not is_remote(source) and not is_remote(target)
    return os.path.relpath(os.path.realpath(target), os.path.realpath(source)) if is_local else None


def _follow(source: Path, relative: str | None, recorded: str, sign: str) -> Path:
    if relative and not is_remote(source) and (source / relative / sign).exists():
        return absolute(source / relative)
    return as_path(recorded)


def parent_link(output_dir: Path, parent: Parent) -> ParentLink:
    """The `parent` of a child's record."""
    folder = as_path(parent.dir)
    return ParentLink(parent.id, parent.attempt, str(folder), _relative(output_dir, folder), parent.code)


def parent_folder(folder: Path, record: Record) -> Path:
    """Where the parent of the run in `folder` is now."""
    assert record.parent
    return _follow(study_of(folder), record.parent.relative, record.parent.dir, RECORD)


def note_children(study: Path, output_dir: Path) -> None:
    """Tells the parents' study where to look for their children, if it can be written to."""
    path = study / HIDDEN / "children" / f"{digest(os.fsencode(output_dir))}.json"
    with contextlib.suppress(OSError):
        if not path.exists():
            link = {"format": FORMAT, "dir": str(output_dir), "relative": _relative(study, output_dir)}
            write_bytes(path, json.dumps(link).encode())


def studies_of_children(study: Path) -> Iterator[Path]:
    for name in list_names(notes := study / HIDDEN / "children"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            link = json.loads((notes / name).read_bytes())
            yield _follow(study, link["relative"], link["dir"], HIDDEN)


def take_over_progress(parent: Path, folder: Path) -> bool:
    """Copies the log, the checkpoints and the job's own files. False if there is nothing to go on from.

    No link may let the child write to what is the parent's.
    """
    names, is_local = jobs_files(parent), not is_remote(parent)
    for top in [*names, METRICS] if names else ():
        source = (parent / top).resolve() if is_local and top == CHECKPOINTS else parent / top
        for inner in file_sizes(source):
            file, name = source / inner if inner else source, f"{top}/{inner}".rstrip("/")
            if is_local and not is_remote(folder) and file.is_symlink():
                _copy_link(file, folder / name, {parent / CHECKPOINTS: folder / CHECKPOINTS, parent: folder})
            else:
                copy_file(file, folder / name, may_link=bool(_CONSTANT.fullmatch(name)))
    return bool(names)


def _copy_link(link: Path, copy: Path, copied: dict[Path, Path]) -> None:
    """A link into a folder that is copied leads into the copy. Any other, as to a data set, keeps its target."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    target = Path(os.path.realpath(link))
    for old, new in copied.items():
        if target.is_relative_to(old.resolve()):
            return copy.symlink_to(os.path.relpath(new / target.relative_to(old.resolve()), copy.parent))
    copy.symlink_to(target)

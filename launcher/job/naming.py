"""Gives a script that is in no project the name that a study has for it, although its folder has been renamed."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from launcher.job.code.locate import job_in_file, script_folder
from launcher.runs.code import digest
from launcher.runs.project import project_of, renamed_around, root_around, script_folder_name
from launcher.runs.run import Run
from launcher.runs.script_folders import ScriptFolder, script_folders
from launcher.runs.spec import Job
from launcher.storage.files.atomic import remove
from launcher.storage.files.paths import Location, as_path, list_names
from launcher.study.scan import scan


def in_study(job: Job, output_dir: Location) -> Job:
    """`job` as the study in `output_dir` names it."""
    if job.known_as or not (folder := script_folder(job)):
        return job
    job = replace(job, known_as=_name_of(folder, Path(job.file or "").name, as_path(output_dir)))
    return replace(job, name=job.as_known(job.name))


def job_name_in(run: Run, output_dir: Location) -> str:
    """The name that the job of `run` has in another study."""
    record, file = run._record, Path(run._record.job.file or "")
    if not script_folder_name(record):
        return record.job.name
    present = project_of(run.dir, record).file(f"{file.parent.name}/{file.name}")
    name = in_study(job_in_file(str(present), ""), output_dir).known_as if present.is_file() else ""
    return f"{name}/{record.job.name.partition('/')[2]}" if name else record.job.name


def note_folder(job: Job, study: Path) -> None:
    """Tells the study where the script's folder is, so that it is recognised after a move."""
    file = Path(job.under("").file or "")
    with contextlib.suppress(OSError):
        if job.known_as and file.is_file():
            seen = ScriptFolder.seen_now(job.known_as, file, study)
            if not seen.note(study).exists():
                seen.write(study)


def _name_of(folder: Path, script: str, study: Path) -> str:
    if not list_names(study):
        return folder.name
    places = {each: each.find(study, folder) for each in script_folders(study)}
    runs: Mapping[str, list[Run]] = {}
    if folder not in places.values():
        runs = _runs_by_folder(study)
        places.update(_unnoted(runs, {each.name for each in places}, study))
    likeness = {
        each: _likeness(folder, each, place, runs.get(each.name, [])) for each, place in places.items()
    }
    best = max(likeness.values(), default=0)
    same = [each for each in places if best and likeness[each] == best]
    same = [each for each in same if each.name == folder.name] or same
    if len({each.name for each in same}) != 1:
        names = itertools.chain([folder.name], (f"{folder.name}~{number}" for number in itertools.count(2)))
        return next(name for name in names if all(each.name != name for each in places))
    old, new = same[0], ScriptFolder.seen_now(same[0].name, folder / script, study)
    with contextlib.suppress(OSError):  # A study that cannot be written to is searched again the next time.
        if replace(old, script=script) != new:
            new.write(study)
        if old.dir != new.dir and places[old] in (None, folder):
            remove(old.note(study))
    return new.name


def _runs_by_folder(study: Path) -> dict[str, list[Run]]:
    """A run for each version of the code, by the name of its script's folder."""
    runs = scan(study, lambda message: None, brief=True)
    versions = {(run._record.job, run._record.code.fingerprint): run for run in runs}
    by_name = defaultdict(list)
    for run in versions.values():
        if name := script_folder_name(run._record):
            by_name[name].append(run)
    return by_name


def _unnoted(runs: Mapping[str, list[Run]], noted: set[str], study: Path) -> dict[ScriptFolder, Path | None]:
    """Notes the folders that only records name, as in a study of an earlier release. Returns where each is now."""
    places = {}
    for name in runs.keys() - noted:
        files = {Path(run._record.job.file or ""): run for run in runs[name]}
        for file, run in files.items():
            place = Path(file.parent.name, file.name)
            root = root_around(run.dir, file.parents[1], place)
            now = root / place if root else file
            found = now.parent.resolve() if os.path.isdir(now.parent) else None
            each = ScriptFolder(name, str(now.parent), now.name)
            # A folder that may have been copied with the study is noted only by a command that runs its script.
            if found and renamed_around(run.dir, now) in (None, found):
                each = ScriptFolder.seen_now(name, found / now.name, study)
            with contextlib.suppress(OSError):
                each.write(study)
            places[each] = found
    return places


def _likeness(folder: Path, known: ScriptFolder, place: Path | None, runs: list[Run]) -> int:
    """How strong the signs are that `folder` is the `known` one, which is at `place`. 0 if it is another."""
    if place == folder:
        return 4
    has_name, has_files = (
        folder.name in (known.name, Path(known.dir).name),
        any(_has_sources(folder, run, place) for run in runs),
    )
    holds_study = not known.study and any(
        renamed_around(run.dir, Path(known.dir, known.script)) == folder for run in runs
    )
    if place is None:
        return has_name + has_files + holds_study
    return int(holds_study or (has_name and has_files))


def _has_sources(folder: Path, run: Run, original: Path | None) -> bool:
    """Whether `folder` has all the run's files, as they were then or as they are in `original`."""
    own = f"{Path(run._record.job.file or '').parent.name}/"
    files = {
        name.removeprefix(own): then for name, then in run._record.code.files.items() if name.startswith(own)
    }

    def digests(place: Path, names: Iterable[str]) -> dict[str, str]:
        return {name: digest((place / name).read_bytes()) for name in names}

    try:
        found = digests(folder, files)
        return bool(files) and (
            found == files or (original is not None and found == digests(original, files))
        )
    except OSError:
        return False

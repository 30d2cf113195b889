"""Finds the runs in a folder, reading only their `run.json`, and the end of the log of those that are running."""

import contextlib
import gc
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launcher.analysis.load.values import listing
from launcher.errors import UsageError
from launcher.runs.folder import HIDDEN, LOCK, RESULTS, true_record
from launcher.runs.live import latest
from launcher.runs.record import RECORD, DamagedRecord, Record, parse_record, read_record
from launcher.runs.run import Run
from launcher.storage.files.locks import is_locked
from launcher.storage.files.paths import Location, absolute, as_path, is_remote, list_names
from launcher.storage.files.stale_handles import retrying_stale

Report = Callable[[str], None]
"""A callback that warns the user, for instance of a run that was skipped."""

_Shared = dict[tuple[Any, ...], tuple[Record, Record]]
"""One shared copy of the `job` and `code` fields, which are equal in most runs of a study."""

_ID = re.compile(r"[0-9a-f]{16}")
_PARALLEL_REQUESTS = 32
_BRIEF = (
    "id",
    "status",
    "job",
    "hparams",
    "metrics",
    "code",
    "non_finite",
    "started",
    "seconds",
    "error",
    "by_field",
    "gin_files",
    "swept",
    "attempt",
    "parent",
    "accepted",
)
_PARENT_FIELDS = {"id", "attempt", "dir", "relative"}
_OPTIONAL_FIELDS = {
    **dict.fromkeys(["error", "git", "packages", "jax", "environment", "storage", "unsaved"], dict),
    **dict.fromkeys(["non_finite", "unused", "command", "devices", "by_field", "gin_files", "swept"], list),
    **dict.fromkeys(["started", "ended", "cwd"], str),
}


def scan(output_dir: Location, report: Report, *, brief: bool = False) -> list[Run]:
    """The runs in `output_dir`, by id. A damaged one is reported and skipped.

    With `brief`, records may keep only what tables and plots use, which is a fraction of their size.
    """
    directory = absolute(output_dir)
    try:
        names = list_names(directory)
        if not names and not directory.is_dir():
            raise UsageError(
                f"{output_dir} is not a folder. Name the folder that was the runs' --output_dir."
            )
    except OSError as error:
        raise UsageError(f"cannot list {output_dir} ({error.strerror or error}).") from None
    ids = list(filter(_ID.fullmatch, names))
    if not ids and RECORD in names:
        found = [_try_reading(directory)]
    elif is_remote(directory):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            found = list(pool.map(_try_reading, [directory / name for name in ids]))
    else:
        shared: _Shared | None = {} if brief else None
        with without_collections():
            found = [_try_reading(directory / name, f"{directory}/{name}/{RECORD}", shared) for name in ids]
    if not found and not is_remote(directory):
        studies = [name for name in names if os.path.isdir(directory / name / HIDDEN / "sources")]
        if inner := listing(studies):
            report(f"{output_dir} holds no runs itself. Name one of the folders in it that do: {inner}.")
    for problem in found:
        if isinstance(problem, str):
            report(f"Skipped a run: {problem}")
    return [run for run in found if isinstance(run, Run)]


def find_run(text: str, output_dir: Location) -> Run:
    """The run that RUN names: a folder, or a unique prefix of an id under `output_dir`."""
    folder = as_path(text)
    if folder.name == RECORD:
        folder = folder.parent
    if not (folder / RECORD).exists():
        matches = [name for name in list_names(output_dir) if _ID.fullmatch(name) and name.startswith(text)]
        if len(matches) > 1:
            raise UsageError(
                f"'{text}' begins {len(matches)} ids, such as {matches[0]} and {matches[1]}. Type more of it."
            )
        if not matches:
            raise UsageError(
                f"no run '{text}': it is neither a folder with a {RECORD} nor the start of an id in {output_dir}.\n"
                "List the runs with: launcher ls DIR. If they are elsewhere, give --output_dir."
            )
        folder = as_path(output_dir) / matches[0]
    found = _try_reading(absolute(folder))
    if not isinstance(found, Run):
        raise UsageError(found or f"{folder} has no {RECORD} yet. If its run is just starting, try again.")
    return found


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses garbage collection, which would take as long as parsing the records. They hold no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _try_reading(folder: Path, local: str | None = None, shared: _Shared | None = None) -> Run | str | None:
    """The run in `folder`, a message if it is unreadable, or None if it is only just starting."""
    try:
        record = read_record(folder) if local is None else retrying_stale(lambda: _read_local_record(local))
        if record is None:
            lost = (folder / RESULTS).exists() and not is_locked(folder / LOCK) and not read_record(folder)
            return f"{folder} has results but no {RECORD}." if lost else None
        record = true_record(folder, record)
        record = _checked(record, folder) if shared is None else _brief(record, folder, shared)
        if record["status"] == "running" and (now := latest(folder)).step is not None:
            record = {**record, "step": now.step, "metrics": {**record["metrics"], **now.metrics}}
        return Run(folder, record)
    except DamagedRecord as error:
        return str(error)
    except OSError as error:
        return f"cannot read {folder / RECORD} ({error.strerror or error})."


def _read_local_record(path: str) -> Record | None:
    """`read_record` without pathlib and buffering, which cost as much as the parsing."""
    try:
        with io.FileIO(path) as file:
            return parse_record(file.readall(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _brief(record: Record, folder: Path, shared: _Shared) -> Record:
    brief = _checked({field: record.get(field) for field in _BRIEF}, folder)
    code = brief["code"]
    place = (brief["job"]["name"], code.get("fingerprint"), code.get("root"))
    brief["job"], brief["code"] = shared.setdefault(place, (brief["job"], code))
    return brief


def _is_code(code: Any) -> bool:
    has_files = type(code) is dict and type(code.get("files")) is dict
    return has_files and type(code.get("root")) is type(code.get("fingerprint")) is str


def _checked(record: Record, folder: Path) -> Record:
    """Returns `record`, or raises DamagedRecord if a field that readers rely on has the wrong type."""
    code = record["code"]
    wrong = [
        field
        for field, value in record.items()
        if field in _OPTIONAL_FIELDS and type(value) is not _OPTIONAL_FIELDS[field] and value is not None
    ]
    if type(record["job"].get("name")) is not str:
        wrong.append("job")
    if code and not _is_code(code):
        wrong.append("code")
    if (accepted := record.get("accepted")) and not (
        type(accepted) is dict and _is_code(accepted.get("code"))
    ):
        wrong.append("accepted")
    if (parent := record.get("parent")) and not (type(parent) is dict and parent.keys() >= _PARENT_FIELDS):
        wrong.append("parent")
    if wrong:
        raise DamagedRecord(f"{folder / RECORD} is damaged: its '{wrong[0]}' is of the wrong type.")
    return record

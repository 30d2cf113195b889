"""Runs a recorded configuration again in a temporary folder, and compares the two runs."""

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.analysis.reports.compare import (
    SAME_INPUTS,
    compare_inputs,
    compare_outcomes,
    compare_results,
    sections_text,
)
from launcher.analysis.reports.recover_sources import recovery
from launcher.config.hparams import Warn
from launcher.driver.parents import as_parent
from launcher.driver.request import make_request
from launcher.driver.run import run_once
from launcher.errors import UsageError
from launcher.job.attempt import Attempt
from launcher.job.code.locate import BUILT_IN, job_in_file, job_of, locate
from launcher.runs.code import digest
from launcher.runs.folder import CONFIG, OBJECTS
from launcher.runs.record import SETTLED, Record
from launcher.runs.run import Run
from launcher.runs.spec import Job, Parent, Pruning, Request, Trial
from launcher.study.result_leaves import result_leaves
from launcher.study.values import listing, printable

NOTHING_COMPARED = "The job returns and logs nothing, so nothing was compared."


@contextlib.contextmanager
def recorded_request(
    run: Run, output_dir: Path, function: Callable[..., Any] | None = None
) -> Iterator[Request]:
    """What repeats `run` with the present code. In the block, the working directory is the run's."""
    record = run._record
    job, use_recorded_cwd = (job_of(function)[0], False) if function else _find_job(run)
    cwd = record.cwd if use_recorded_cwd and record.cwd and os.path.isdir(record.cwd) else os.getcwd()
    root = record.job.root
    if use_recorded_cwd and root and root != job.root and Path(cwd).is_relative_to(root):
        # The job comes from a copy of the project, so its imports from the working directory must too.
        sys.path.append(str(job.root / Path(cwd).relative_to(root)))
    storage = record.storage or {}
    compaction: dict[str, Any] = {name: storage.get(name) for name in ("compression", "keep_bits")}
    with contextlib.chdir(cwd):
        yield make_request(job, output_dir, {"gin_files": [run.dir / CONFIG], **compaction})


def rerun(original: Run, warn: Warn) -> tuple[bool, str]:
    """Returns whether the rerun is identical, and a report. The rerun's folder is kept only if it differs."""
    _check_comparable(original)
    record, parent = original._record, as_parent(original.parent) if original.parent else None
    scratch = Path(tempfile.mkdtemp(prefix="launcher-rerun-"))
    keep = False
    try:
        with recorded_request(original, scratch) as request:
            again, error = _run_as_recorded(request, parent, record, warn)
        if isinstance(error, KeyboardInterrupt):
            raise error
        keep = True
        identical, report = _compare(original, again)
        keep = not identical
        return identical, report
    finally:
        if not keep:
            shutil.rmtree(scratch, ignore_errors=True)


def _run_as_recorded(
    request: Request, parent: Parent | None, record: Record, warn: Warn
) -> tuple[Run, BaseException | None]:
    fusion, verdict = record.fusion or {}, record.pruned

    def replay(attempt: Attempt) -> Record:
        from launcher.fuse.batch import repeat

        return repeat(attempt, fusion, warn)

    is_batched = fusion.get("way") in ("vmap", "whole job")
    options = replace(request.options, fuse=bool(fusion) and not is_batched, processes=record.processes)
    request = replace(request, options=options)
    if is_batched:
        try:
            return run_once(request, warn, parent=parent, replay=replay)
        except UsageError as error:
            warn(f"The job runs the ordinary way, since it can no longer be one program. {error}")
    trial = (
        Trial("", {}, pruning=Pruning(verdict.metric), ends_at=verdict.step)
        if verdict and verdict.metric
        else None
    )
    return run_once(request, warn, parent=parent, pruned_as=trial)


def _check_comparable(run: Run) -> None:
    """Raises if `run` cannot be compared with, before any time is spent on the rerun."""
    if run.status == "running":
        raise UsageError(f"run {run.id} is still running, so there is nothing to compare with. Wait for it.")
    if not (run.dir / CONFIG).exists():
        raise UsageError(f"{run.dir} has no {CONFIG}, so its configuration is lost.")
    try:
        with result_leaves(run):
            run.history  # noqa: B018 (reads the file, and keeps it for the comparison)
    except OSError as error:
        raise UsageError(f"run {run.id} cannot be compared with: {error}") from None


@dataclass(frozen=True)
class _Copy:
    """A file at or above the working directory that may be the job's."""

    file: Path
    project: Path
    path_matches: bool
    """False for a loose script in a folder with another name, which may be an unrelated file."""


def _copies(place: str, recorded: Path) -> Iterator[_Copy]:
    """Candidates for the job's file, from the working directory upwards. Stops at the recorded file."""
    here = Path.cwd()
    folders = [here, *here.parents]
    candidates = [_Copy(folder / inner / place, folder, True) for folder in folders for inner in ("", "src")]
    if place == f"{recorded.parent.name}/{recorded.name}" and here.name != recorded.parent.name:
        candidates.insert(2, _Copy(here / recorded.name, here, False))
    for copy in candidates:
        if copy.file == recorded:
            return
        if copy.file.is_file():
            yield copy


def _was_moved_into(run: Run, project: Path) -> bool:
    """Whether the run was made elsewhere, and then copied or moved into `project`."""
    folder = Path(os.path.realpath(str(run.dir)))
    return folder.is_relative_to(project) and not folder.is_relative_to(run._record.cwd or "/")


def _find_job(run: Run) -> tuple[Job, bool]:
    """Finds the run's job. Also returns whether to run it in the recorded working directory.

    Relative paths need that directory, unless the project has moved. A copy of the job's file near the working
    directory is preferred to the recorded file if the run was moved along with it, or if it has the recorded
    text, as recovered sources do.
    """
    recorded = run._record.job
    name, file = recorded.name, recorded.file
    if name in BUILT_IN:
        return locate(name), True
    place, _, attribute = name.rpartition(":")
    if not isinstance(file, str) or not attribute.replace(".", "_").isidentifier():
        raise UsageError(
            f"{name} is from a notebook or inside a function, so it cannot be imported. There, call\n"
            f"    launcher.run(job, gin_files=[{str(run.dir / CONFIG)!r}], output_dir='again')\n"
            "and compare the two runs with launcher diff."
        )
    module, file_exists = recorded.module, os.path.isfile(file)
    for copy in _copies(place, Path(file)):
        moved = _was_moved_into(run, copy.project)
        unchanged = digest(copy.file.read_bytes()) in run._record.code.files.values()
        if moved or unchanged or (copy.path_matches and not file_exists):
            root = copy.project if copy.path_matches else copy.project.parent
            job = replace(job_in_file(str(copy.file), attribute, module), name=name, root=str(root))
            return job, file_exists and not moved
    if file_exists:
        return job_in_file(file, attribute, module), True
    if isinstance(module, str):
        with contextlib.suppress(UsageError):  # An installed package, in another environment.
            if (job := locate(f"{module}:{attribute}")).name == name:
                return job, False
    advice = "".join(f"\n    {line}" for line in recovery(run))
    raise UsageError(
        f"cannot find {printable(name)}: {printable(file)} is gone, and the working directory has no "
        f"{printable(place)}. Run this from the project's folder"
        + (f", or from a copy of the recorded sources:{advice}" if advice else ".")
    )


def _way(run: Run) -> tuple[bool, Any]:
    return bool(run._record.fused), run._record.fusion


def _compare(original: Run, again: Run) -> tuple[bool, str]:
    results = compare_results(original, again)
    outcomes, inputs = compare_outcomes(original, again), compare_inputs(original, again)
    identical = again.status in SETTLED and not outcomes and not results.differences
    if again.status not in SETTLED:
        heading = "Failed again, with the same error." if not outcomes else "Different: the rerun failed."
    elif outcomes:
        ending = "finished" if again.status == "done" else "was pruned"
        heading = f"Different: the rerun {ending}, and the recorded run is {original.status}."
    elif results.differences:
        heading = f"Different: {len(results.differences):,} of {results.compared:,} results."
    elif results.compared:
        heading = f"Identical: every bit of {results.compared:,} result{'s' * (results.compared > 1)}."
    else:
        heading = f"Finished again. {NOTHING_COMPARED}"
    notes = []
    if unsaved := original._record.unsaved:
        notes.append(f"Not compared, since they were not saved: {listing(unsaved)}.")
    if (original.dir / OBJECTS).exists():
        notes.append(f"Not compared: the objects in {OBJECTS}.")
    if results.differences and _way(original) != _way(again):
        notes.append(
            "The rerun could not be fused as the recorded run was. Fusing can change how numbers round."
        )
    elif results.differences and not outcomes and not inputs:
        notes.append(f"{SAME_INPUTS} Look for unseeded randomness, timings, or data that has changed.")
    if again._record.job.name not in BUILT_IN:
        notes.append(f"The job was taken from {printable(str(again._record.job.file))}.")
    diff_command = shlex.join(["launcher", "diff", str(original.dir), str(again.dir)])
    sections = {
        "Outcome (recorded -> rerun)": outcomes,
        "Results (recorded -> rerun)": results.lines if again.status == original.status else [],
        **{f"{title} changed": lines for title, lines in inputs.items()},
        "To get the recorded sources back": recovery(original),
        "The rerun is kept": [] if identical else [diff_command],
    }
    return identical, "\n\n".join(filter(None, [heading, *notes, sections_text(sections)]))

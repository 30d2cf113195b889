"""Runs a recorded configuration again in a temporary folder, and compares the two runs."""

import shlex
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.analysis.reports.compare import (
    SAME_INPUTS,
    Comparison,
    compare_inputs,
    compare_outcomes,
    compare_results,
    sections_text,
)
from launcher.analysis.reports.recover_sources import recovery
from launcher.config.hparams import Warn
from launcher.driver.parents import as_parent
from launcher.driver.recorded_job import recorded_request
from launcher.driver.run import run_once
from launcher.errors import UsageError, did_you_mean
from launcher.job.attempt import Attempt
from launcher.job.code.locate import BUILT_IN
from launcher.job.naming import job_name_in
from launcher.runs.folder import CONFIG, OBJECTS, study_of
from launcher.runs.record import SETTLED, Record
from launcher.runs.run import Run
from launcher.runs.spec import Parent, Pruning, Request, Trial
from launcher.storage.files.paths import list_names
from launcher.study.result_leaves import result_leaves
from launcher.study.values import listing, printable

NOTHING_COMPARED = "There is no result or logged metric to compare."


def rerun(
    original: Run,
    warn: Warn,
    ignore: Sequence[str] = (),
    keep: Path | None = None,
    function: Callable[..., Any] | None = None,
) -> tuple[bool, str]:
    """Returns whether the rerun is identical, and a report. It is kept if it differs, or is made in `keep`."""
    _check_comparable(original)
    if keep and list_names(keep):
        raise UsageError(f"--keep: {keep} is not empty. Name a new folder.")
    record, parent = original._record, None
    if original.parent:
        parent = replace(as_parent(original.parent), job=job_name_in(original.parent, study_of(original.dir)))
    scratch, stays = keep or Path(tempfile.mkdtemp(prefix="launcher-rerun-")), bool(keep)
    try:
        with recorded_request(original, scratch, function, recovered=True) as request:
            again, error = _run_as_recorded(request, parent, record, warn, function)
        if isinstance(error, KeyboardInterrupt):
            raise error
        stays = True
        identical, report = _compare(original, again, ignore)
        stays = bool(keep) or not identical
        return identical, report
    finally:
        if not stays:
            shutil.rmtree(scratch, ignore_errors=True)


def _run_as_recorded(
    request: Request, parent: Parent | None, record: Record, warn: Warn, function: Callable[..., Any] | None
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
            return run_once(
                request, warn, function, parent=parent, may_have_run=bool(function), replay=replay
            )
        except UsageError as error:
            warn(f"The job runs the ordinary way, since it can no longer be one program. {error}")
    trial = (
        Trial("", {}, pruning=Pruning(verdict.metric), ends_at=verdict.step)
        if verdict and verdict.metric
        else None
    )
    return run_once(request, warn, function, parent=parent, may_have_run=bool(function), pruned_as=trial)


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


def _way(run: Run) -> tuple[bool, Any]:
    return bool(run._record.fused), run._record.fusion


def _result_names(*runs: Run) -> dict[str, str]:
    """The results and logged metrics, by their names in a `Comparison`."""
    names: dict[str, str] = {}
    for run in runs:
        with result_leaves(run) as leaves:
            names |= {name: name for name in leaves} | {f"{name} (logged)": name for name in run.history}
    return names


def _without(
    results: Comparison, names: dict[str, str], ignore: Sequence[str]
) -> tuple[Comparison, list[str]]:
    """Leaves out each name of `ignore` with all that is below it. Also returns what the report says about that."""
    left_out, notes = set(), []
    for given in ignore:
        found = {key for key, name in names.items() if f"{name}/".startswith(f"{given}/")}
        left_out |= found
        if not found:
            notes.append(f"--ignore: neither run has {given!r}.{did_you_mean(given, names.values())}")
    if left_out:
        notes.append(f"Ignored: {listing(sorted(left_out))}.")
    differences = {key: text for key, text in results.differences.items() if key not in left_out}
    return Comparison(results.compared - len(left_out), differences), notes


def _compare(original: Run, again: Run, ignore: Sequence[str]) -> tuple[bool, str]:
    results, notes = _without(compare_results(original, again), _result_names(original, again), ignore)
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
    if unsaved := original._record.unsaved:
        notes.append(f"Not compared, since they were not saved: {listing(unsaved)}.")
    if (original.dir / OBJECTS).exists():
        notes.append(f"Not compared: the objects in {OBJECTS}.")
    if results.differences and _way(original) != _way(again):
        notes.append(
            "The rerun could not be fused as the recorded run was. Fusing can change how numbers round."
        )
    elif results.differences and not outcomes and not inputs:
        notes.append(
            f"{SAME_INPUTS} Look for unseeded randomness, timings (--ignore), or data that has changed."
        )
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

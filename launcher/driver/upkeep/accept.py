"""Records that runs stand for the present code, although it has been edited since."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.analysis.reports.compare import source_changes
from launcher.config.secrets import Secrets
from launcher.driver.rerun import NOTHING_COMPARED, recorded_request
from launcher.errors import UsageError, say, warn
from launcher.job.reimport.in_process import loaded_here
from launcher.runs.code import OLDER_CODE, SENT, SESSION, Code, stored_source
from launcher.runs.folder import LOCK, study_of
from launcher.runs.project import project_at
from launcher.runs.record import SETTLED, Acceptance, now, read_record, write_record
from launcher.runs.run import Run
from launcher.runs.spec import Job
from launcher.runs.stale.staleness import Staleness
from launcher.storage.files.locks import try_lock
from launcher.study.named_runs import choose
from launcher.study.values import counted


def _write_acceptance(run: Run, accepted: Acceptance | None) -> None:
    """An attempt that has begun since the run was read is left alone."""
    lock = try_lock(run.dir / LOCK)
    with lock or contextlib.nullcontext():
        record = read_record(run.dir) if lock else None
        if record is None or record.attempt != run._record.attempt:
            raise UsageError(
                f"run {run.id} has been started again meanwhile. Repeat the command for the others."
            )
        write_record(run.dir, replace(record, accepted=accepted))


def _present_code(run: Run, function: Callable[..., Any] | None) -> Code:
    """What importing the job loads now, since an edit may have moved code, and the other files that the run loaded."""
    with (
        recorded_request(run, study_of(run.dir), function) as request,
        loaded_here(request, warn, function) as job,
    ):
        loaded = job.sources.code()
    project = project_at(Path(loaded.root), Path(job.job.file or ""), run._record)
    contents = {}
    for name in run._record.code.files.keys() - {OLDER_CODE, SENT, SESSION}:
        with contextlib.suppress(OSError):
            contents[name] = project.file(name).read_bytes()
    contents.update({project.recorded_name(name): text for name, text in loaded.contents.items()})
    return Code(loaded.root, contents)


def _check(runs: Sequence[Run], count: int, show: Callable[[str], None]) -> list[Run]:
    """Reruns some from all over the list, each in a process of its own."""
    ended = [run for run in runs if run.status in SETTLED]
    if not ended:
        raise UsageError("--check: none of these runs has finished, so there is nothing to compare with.")
    count = min(count, len(ended))
    chosen = [ended[index * (len(ended) - 1) // max(count - 1, 1)] for index in range(count)]
    for run in chosen:
        command = [sys.executable, "-m", "launcher", "rerun", str(run.dir)]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            report = (done.stdout or done.stderr)[-6000:].strip()
            raise UsageError(
                f"run {run.id} does not give the same again, so nothing is accepted.\n\n{report}"
            )
        if NOTHING_COMPARED in done.stdout:
            raise UsageError(f"--check: run {run.id} has no results to compare. Accept it without --check.")
        show(f"Run {run.id} gives the same again.")
    return chosen


def accept_runs(
    runs: Sequence[Run], check: int, show: Callable[[str], None], function: Callable[..., Any] | None = None
) -> int:
    job: Job | None = None
    if function:
        from launcher.job.code.locate import job_of

        job = job_of(function)[0]
        runs = [run for run in runs if run._record.job.name == job.name]
    staleness = Staleness(job)
    ended = [run for run in runs if run.status != "running"]
    edited = [run for run in ended if staleness.own_changes(run.dir, run._record)]
    present: dict[tuple[str, str], Code] = {}
    codes = []
    for run in edited:
        old = staleness.code_of(run.dir, run._record)
        if (version := (run._record.job.name, old.fingerprint)) not in present:
            new = present[version] = _present_code(run, function)
            before = {name: stored_source(study_of(run.dir), old, name) for name in old.files}
            show(
                "\n".join(
                    [
                        f"Since run {run.id}, and others of its code:",
                        *source_changes(before, new.contents, Secrets()),
                        "",
                    ]
                )
            )
        codes.append(present[version])
    checked = _check(edited, check, show) if check and edited else []
    for run, code in zip(edited, codes, strict=True):
        code.keep(study_of(run.dir))
        _write_acceptance(run, Acceptance(code.summary, now(), [each.id for each in checked]))
    show(
        f"Accepted {counted(len(edited), 'run')} for the present code."
        if edited
        else "No run's code has changed."
    )
    if orphans := sum(staleness.has_new_parent(run.dir, run._record) for run in ended):
        show(f"Still stale, since the parent was run again: {counted(orphans, 'run')}.")
    return len(edited)


def undo_runs(runs: Sequence[Run], show: Callable[[str], None]) -> int:
    accepted = [run for run in runs if run._record.accepted]
    for run in accepted:
        _write_acceptance(run, None)
    show(f"Undid the acceptance of {counted(len(accepted), 'run')}.")
    return len(accepted)


def accept(runs: Any, *, check: int = 0, undo: bool = False, job: Callable[..., Any] | None = None) -> int:
    """Records that `runs` stand for the code as it is now, and returns how many that changed.

    `runs` is a study's folder, a run's, a `Run` or several. With `check`, that many are first run again, and must
    give the same. `job` is needed for a notebook's runs: it is their function as it is now.
    """
    if type(check) is not int or check < 0:
        raise UsageError(f"check={check!r}: give the number of runs to run again.")
    chosen = choose(runs, warn).runs
    return undo_runs(chosen, say) if undo else accept_runs(chosen, check, say, job)

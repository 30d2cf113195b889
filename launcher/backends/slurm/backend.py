"""A sweep on Slurm: submits what is neither done nor queued, and follows it."""

import contextlib
import functools
import hashlib
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.backends.slurm import commands
from launcher.backends.slurm.ledger import Report, as_event, ledger_folder, read_manifest, write_manifest
from launcher.backends.slurm.options import Options, parse_options
from launcher.backends.slurm.task import run_task
from launcher.backends.source_bundle import pack, sendable
from launcher.errors import UsageError, warn
from launcher.job.process import signals
from launcher.runs.events import Finished, Notice, Started
from launcher.runs.folder import earlier_record, record_lost, writable_output_dir
from launcher.runs.spec import Setup, Trial
from launcher.storage.files.atomic import remove, write_bytes
from launcher.storage.files.locks import try_lock
from launcher.storage.files.paths import as_path, list_names
from launcher.sweeps.announce import Outcome, announce, say
from launcher.sweeps.options import SweepOptions
from launcher.sweeps.planner import SweepPlan
from launcher.sweeps.progress import Progress

_SECONDS_BETWEEN_POLLS = (0.5, 30.0)
_SECONDS_TO_COMPLETE = 10


@dataclass
class _Watched:
    """A task that is to run trials of this sweep."""

    folder: Path
    index: int
    id: str
    trials: dict[str, Trial]
    report: Report
    missed: bool = False


@contextlib.contextmanager
def _sole_submitter(ledger: Path) -> Iterator[None]:
    """Two commands that both found a trial absent from the queue would both submit it."""
    if (lock := try_lock(ledger / ".lock")) is None:
        say("Waiting for another sweep to finish submitting.")
    while lock is None:
        time.sleep(0.2)
        lock = try_lock(ledger / ".lock")
    with lock:
        yield


def _already_queued(ledger: Path, plan: SweepPlan) -> list[_Watched]:
    """The tasks of earlier commands that will run trials of `plan`, which are taken out of it."""
    names = [name for name in list_names(ledger) if (ledger / name).is_dir() and not name.startswith(".")]
    manifest = functools.cache(read_manifest)
    to_run, watched = {trial.id: trial for trial in plan.trials}, []

    def pending(name: str, index: int, report: Report) -> list[str]:
        ended = {line["id"] for line in report.read() if line["kind"] == "finished"}
        return [id for id in manifest(ledger / name)[index] if id in to_run and id not in ended]

    # A task that is completing may have been cancelled or requeued, and only its next state tells which.
    # One that stays so counts as gone, since a trial that is submitted twice still runs once.
    deadline = time.monotonic() + _SECONDS_TO_COMPLETE
    while True:
        queue = commands.queued(names)
        completing = {key for key, task in queue.items() if task.state == "COMPLETING"}
        if time.monotonic() > deadline or not any(
            pending(name, index, Report(ledger / name, index)) for name, index in completing
        ):
            break
        time.sleep(1)
    for (name, index), task in queue.items():
        report = Report(ledger / name, index)
        if (name, index) not in completing and (ids := pending(name, index, report)):
            watched.append(
                _Watched(ledger / name, index, task.id, {id: to_run.pop(id) for id in ids}, report)
            )
            plan.states.update(dict.fromkeys(ids, "queued"))
    plan.trials = list(to_run.values())
    return watched


def _drop_just_done(plan: SweepPlan, output_dir: Path) -> None:
    """A task may have ended between the planning and the look at the queue."""
    present, done = set(list_names(output_dir)), set()
    for trial in plan.trials:
        record = earlier_record(output_dir / trial.id) if trial.id in present else None
        if record and record["status"] == "done" and record.get("attempt") != trial.replaces:
            plan.states[trial.id] = "done"
            done.add(trial.id)
    plan.trials = [trial for trial in plan.trials if trial.id not in done]


def _batches(trials: list[Trial], control: SweepOptions) -> list[list[Trial]]:
    groups = [list(task.trials) for task in control.tasks(trials, 1)]
    if (size := control.trials_per_task) is None:
        return groups
    ordered = [trial for group in groups for trial in group]
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _after(job: str, options: Options) -> Options:
    """`options` for an array that waits for `job`, and still for whatever the user's own dependency names."""
    given = str(options.get("dependency", ""))
    # Slurm cannot mix "any of", which is "?", with "all of".
    alternatives = "?" in given
    return options if alternatives else {**options, "dependency": f"{given},afterany:{job}".lstrip(",")}


def _submit(
    setup: Setup, trials: list[Trial], control: SweepOptions, ledger: Path, names: list[str]
) -> list[_Watched]:
    """Adds each array's name to `names` before Slurm hears of it, so that it can always be cancelled."""
    options, batches, limit = parse_options(control.slurm), _batches(trials, control), commands.array_limit()
    packed = pack(setup, warn, timeout=control.timeout, isolate=control.isolate)
    sources = ledger / f"sources-{hashlib.sha256(packed).hexdigest()[:16]}.pickle"
    write_bytes(sources, packed)
    watched: list[_Watched] = []
    own, job = options, None
    for start in range(0, len(batches), limit):
        part = batches[start : start + limit]
        folder = ledger / f"{options.get('job_name', 'launcher')}-{uuid.uuid4().hex[:12]}"
        write_manifest(folder, part)
        if job and control.workers:  # Slurm's cap is per array, so they take turns.
            own = _after(job, options)
        function = functools.partial(run_task, folder, sources, replace(control, slurm=None))
        names.append(folder.name)
        try:
            job = commands.submit_array(
                folder, function, list(enumerate(map(sendable, part))), own, control.workers
            )
        except UsageError as error:
            if not watched:
                remove(folder)
                raise
            raise OSError(
                f"{error}\n{len(watched)} of {len(batches)} tasks are queued, and a larger --trials_per_task "
                f"makes fewer. {control.how_to_go_on}"
            ) from None
        for index, batch in enumerate(part):
            id = f"{job}_{index}" if len(part) > 1 else job
            watched.append(
                _Watched(folder, index, id, {trial.id: trial for trial in batch}, Report(folder, index))
            )
        say(f"Submitted Slurm job {job}: {len(part)} task{'s' * (len(part) > 1)}, with logs in {folder}")
    return watched


def _hear(task: _Watched, progress: Progress) -> None:
    for line in task.report.read():
        event = as_event(line, task.trials)
        if isinstance(event, Notice):
            progress.say_once(event.text)
        elif isinstance(event, Started):
            progress.started(event.id)
        elif isinstance(event, Finished):
            del task.trials[event.trial.id]
            progress.finished(event, retrying=False)


def _account(task: _Watched, output_dir: Path, progress: Progress) -> None:
    """Settles the trials of a task that has left the queue without a word about them."""
    cause = (
        f"Slurm task {task.id} was cancelled, could not start, or lost its node or its memory. "
        f"Its log is in {task.folder}"
    )
    for trial in task.trials.values():
        folder = output_dir / trial.id
        record = record_lost(folder, "killed", cause) or earlier_record(folder)
        if record and record.get("attempt") != trial.replaces:
            event = Finished.of(trial, record)
            progress.finished(replace(event, cause=event.cause or cause), retrying=False)
        else:
            progress.finished(Finished(trial, "not run", cause=cause), retrying=False)
    task.trials = {}


def _follow(watched: list[_Watched], output_dir: Path, progress: Progress, stop: Callable[[], bool]) -> None:
    start = time.monotonic()
    shortest, longest = _SECONDS_BETWEEN_POLLS
    while (watched := [task for task in watched if task.trials]) and not stop():
        # The controller serves everyone, so a long sweep asks seldom.
        time.sleep(min(max((time.monotonic() - start) / 30, shortest), longest))
        try:
            queue = commands.queued({task.folder.name for task in watched})
        except OSError as error:
            progress.say_once(f"{error}. Still trying.")
            continue
        for task in watched:
            entry = queue.get((task.folder.name, task.index))
            if entry and entry.state == "PENDING":
                progress.running.difference_update(task.trials)
            else:
                _hear(task, progress)
            # Not at once, since a network file system may be late with the task's last lines.
            if entry is None and task.missed:
                _account(task, output_dir, progress)
            task.missed = entry is None


def _cancel(names: list[str]) -> None:
    with signals.held():
        for name in reversed(names):  # A later array may be waiting for an earlier one to end.
            try:
                commands.cancel(name)
            except OSError as error:
                say(f"{error}. Cancel the jobs with: scancel --name {name}")


def sweep_on_slurm(setup: Setup, plan: SweepPlan, control: SweepOptions, said: list[str]) -> Outcome:
    output_dir, ledger = as_path(setup.output_dir), ledger_folder(setup.output_dir)
    names: list[str] = []
    try:
        with contextlib.ExitStack() as stack:
            if plan.trials and not control.dry_run:
                writable_output_dir(output_dir)
                stack.enter_context(_sole_submitter(ledger))
            watched = _already_queued(ledger, plan) if plan.trials else []
            _drop_just_done(plan, output_dir)
            announce(plan, setup.output_dir, dry_run=control.dry_run)
            if plan.trials and not control.dry_run:
                watched += _submit(setup, plan.trials, control, ledger, names)
        if control.dry_run or control.detach:
            if watched and control.detach and control.rerun != "all":  # That would submit them again.
                say("The same command without --detach waits for them.")
            return Outcome(list(plan.points), True)
        with Progress(sum(len(task.trials) for task in watched), output_dir, said=said) as progress:
            _follow(watched, output_dir, progress, lambda: control.fail_fast and progress.failed > 0)
    except KeyboardInterrupt:
        try:
            _cancel(names)
        finally:
            say(f"Interrupted, and cancelled what this command submitted. {control.how_to_go_on}")
        raise
    if unfinished := progress.total - progress.done - progress.failed:
        _cancel(names)
        say(f"--fail_fast: stopped with {unfinished} of {progress.total} unfinished.")
    return Outcome(list(plan.points), not progress.failed)

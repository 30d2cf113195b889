"""The sweep loop, the planner and the samplers, on a backend that runs nothing and starts no process."""

import hashlib
from collections import deque
from dataclasses import replace

import pytest

from launcher.backends.local import LocalBackend
from launcher.driver.request import make_request
from launcher.errors import UsageError
from launcher.runs.code import Code
from launcher.runs.events import Finished, Notice, Returned, Started, Task
from launcher.runs.record import Record, RecordedJob, write_record
from launcher.runs.spec import Job, Request, ResolvedJob
from launcher.sweeps.backend import Backend
from launcher.sweeps.loop import SweepLoop
from launcher.sweeps.options import SweepOptions
from launcher.sweeps.planner import Planner
from launcher.sweeps.progress import Progress
from launcher.sweeps.sampler import FixedSampler
from launcher.sweeps.tuning.scores import Aim
from launcher.sweeps.tuning.search import parse_search
from launcher.sweeps.tuning.search_sampler import SearchSampler


def id_of(point):
    return hashlib.sha256(repr(point).encode()).hexdigest()[:16]


def write(project, point, status):
    code = Code(str(project.path), {"job.py": (project.path / "job.py").read_bytes()}).summary
    facts = {"hparams": dict(point), "metrics": {"y": point["x"]}, "code": code}
    record = Record(id=id_of(point), status=status, attempt="first", job=RecordedJob("job.py:f"), **facts)
    write_record(project.path / "runs" / id_of(point), record)


class InMemory(Backend):
    """Ends its oldest task at each poll. `script` says by `x` how a trial ends each time, if it is not done."""

    size = 2

    def __init__(self, project, script=(), queued=()):
        self._project, self._script, self._queued = project, dict(script), dict(queued)
        self.open, self.submitted, self.most_open, self.cancelled = deque(), [], 0, False

    def adopt(self, trials):
        return {
            trial.id: self._queued[trial.point["x"]] for trial in trials if trial.point["x"] in self._queued
        }

    @property
    def room(self):
        return self.size - len(self.open)

    def submit(self, task):
        self.open.append(task)
        self.submitted += task.trials
        self.most_open = max(self.most_open, len(self.open))

    def poll(self, timeout):
        return [
            event for trial in (self.open.popleft().trials if self.open else ()) for event in self._end(trial)
        ]

    def _end(self, trial):
        ending = (self._script.get(trial.point["x"]) or ["done"]).pop(0)
        if isinstance(ending, BaseException):
            raise ending
        if ending in ("returned", "busy"):
            return [Notice("Not yet."), Returned((Task((trial,)),), busy=ending == "busy")]
        status, _, mark = ending.partition(" ")
        write(self._project, trial.point, status)
        event = Finished(trial, status, "first")
        return [Started(trial.id), replace(event, **{mark: True}) if mark else event]

    def close(self):
        self.open.clear()

    def cancel(self):
        self.cancelled = True

    @property
    def order(self):
        return [trial.point["x"] for trial in self.submitted]


@pytest.fixture
def planner(project):
    project.write("job.py", "")
    job = Job("job.py:f", "job", "f", str(project.path))
    resolved = ResolvedJob(Request(job, str(project.path / "runs")), job)

    def check(points):
        return [(id_of(point), "") for point in points]

    return lambda backend, **options: Planner(resolved, SweepOptions(**options), check, backend)


def plan(planner, xs):
    points = [{"x": x} for x in xs]
    planner.add(points, ids := planner.identify(points))
    return planner.plan(ids)


def run(planner, backend, sampler=None, **options):
    planner = planner(backend, **options)
    sampler = sampler(planner) if sampler else FixedSampler(planner, plan(planner, range(4)).trials)
    progress = Progress(sampler.trials_to_come, planner.output_dir)
    SweepLoop(sampler, backend, progress, planner.options).run()
    return progress.done, progress.failed, progress.total


def test_each_trial_is_submitted_once_and_the_backend_is_kept_full(project, planner):
    backend = InMemory(project)
    assert run(planner, backend) == (4, 0, 4)
    assert (backend.order, backend.most_open, backend.cancelled) == ([0, 1, 2, 3], 2, False)


def test_a_retry_comes_first_and_replaces_the_failed_attempt(project, planner):
    backend = InMemory(project, {0: ["failed"], 1: ["killed", "failed"]})
    assert run(planner, backend, retries=1) == (3, 1, 4)
    assert backend.order == [0, 1, 0, 1, 2, 3]
    assert [trial.replaces for trial in backend.submitted[:4]] == [None, None, "first", "first"]


@pytest.mark.parametrize("mark", ["elsewhere", "final"])
def test_a_failure_that_others_had_charge_of_is_not_retried(project, planner, mark):
    backend = InMemory(project, {0: [f"failed {mark}"]})
    assert run(planner, backend, retries=3) == (3, 1, 4) and backend.order == [0, 1, 2, 3]


def test_a_returned_trial_goes_first_and_a_busy_one_last_and_neither_uses_a_retry(project, planner, capsys):
    backend = InMemory(project, {0: ["returned", "returned"], 1: ["busy"]})
    assert run(planner, backend) == (4, 0, 4)
    assert backend.order[:3] == [0, 1, 0] and sorted(backend.order) == [0, 0, 0, 1, 1, 2, 3]
    assert capsys.readouterr().err.count("Not yet.") == 1


def test_fail_fast_cancels_after_the_last_retry(project, planner, capsys):
    backend = InMemory(project, {0: ["failed", "failed"]})
    assert run(planner, backend, retries=1, fail_fast=True) == (1, 1, 4) and backend.cancelled
    assert "stopped with 2 of 4 unfinished" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "cancels"), [(KeyboardInterrupt, True), (UsageError, True), (OSError, False)]
)
def test_an_interrupt_or_a_mistake_cancels_and_a_lost_connection_does_not(project, planner, error, cancels):
    backend = InMemory(project, {1: [error()]})
    with pytest.raises(error):
        run(planner, backend)
    assert backend.cancelled == cancels


def test_a_search_is_asked_only_when_there_is_room_and_resumes_from_the_folders(project, planner):
    def search(samples, backend):
        space = parse_search("x: uniform(0, 1)", Aim("y", False), samples=samples)
        return run(planner, backend, lambda planner: SearchSampler(planner, space, [{}]))

    first, second = InMemory(project), InMemory(project)
    assert search(3, first) == (3, 0, 3) and search(5, second) == (2, 0, 2)
    assert len({*first.order, *second.order}) == 5 and first.most_open == 2


@pytest.mark.parametrize(
    ("rerun", "expected"),
    [
        ("none", {2: True, 3: True, 4: True}),
        (None, {0: False, 2: True, 3: True, 4: True}),
        ("stale", {0: False, 2: True, 3: True, 4: True}),
        ("all", dict.fromkeys(range(5), False)),
    ],
)
def test_the_plan_runs_what_is_not_done_and_says_whether_it_resumes(project, planner, rerun, expected):
    write(project, {"x": 0}, "done")
    project.write("job.py", "edited = True")
    for x, status in {1: "done", 2: "failed", 3: "running"}.items():
        write(project, {"x": x}, status)
    planned = plan(planner(InMemory(project), rerun=rerun), [0, 1, 2, 3, 4, 4])
    assert list(planned.states.values()) == ["stale", "done", "failed", "killed", "new"]
    assert {trial.point["x"]: trial.resume for trial in planned.trials} == expected


def test_the_plan_waits_for_queued_trials_and_drops_those_just_done(project, planner):
    planned = plan(planner(InMemory(project, queued={0: "queued", 1: "done"})), range(3))
    assert list(planned.states.values()) == ["queued", "done", "new"]
    assert [trial.point["x"] for trial in planned.trials] == [0, 2]


def test_trials_that_differ_only_in_floats_share_a_batch_and_its_part_of_the_workers(project):
    project.write("job.py", "def f(act, lr: list[float]): pass")
    points = [
        {"act": "tanh", "lr": [1.0]},
        *({"act": "relu", "lr": [lr]} for lr in (1, 0.1, 0.01, 0.001)),
        *({"lr": [lr], "act": True} for lr in (0.1, 0.2)),
        {"act": True, "lr": [0.3]},
    ]
    options = SweepOptions(vmap=True)
    local = LocalBackend.for_sweep(make_request("job.py:f", "runs", {}), options, 1, pytest.fail)
    try:
        checked = local.check(points)
    finally:
        local.close()

    def batches(workers, **more):
        planner = Planner(local.resolved, replace(options, **more), local.check, local)
        planner.add(points, ids := planner.note(checked))
        tasks = planner.tasks(planner.plan(ids).trials, workers)
        assert all(task.vmap for task in tasks)
        return ["".join(str(ids.index(trial.id)) for trial in task.trials) for task in tasks]

    assert batches(2) == ["1234", "567", "0"]
    assert batches(4) == ["12", "34", "56", "7", "0"]
    assert batches(1, vmap_size=3) == ["12", "34", "567", "0"]

"""Planning, resuming and sharing sweeps."""

import os
import pty
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import launcher
from launcher.errors import UsageError

COUNTING = """
    import os, time
    import helper
    def f(x: int = 0, pause=0.0, name: str = ""):
        with open("calls", "a") as file:
            file.write(f"{x}\\n")
        time.sleep(pause)
        if os.path.exists(f"fail{x}"):
            raise ValueError(f"bad {x}")
        return {"y": x * helper.SCALE, "name": name, "pid": os.getpid()}
"""


@pytest.fixture
def job(project):
    project.write("job.py", COUNTING)
    project.write("helper.py", "SCALE = 2")
    return "job.py:f"


def calls():
    path = Path("calls")
    lines = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return sorted(map(int, lines))


def test_the_same_command_runs_only_what_is_not_done(project, job):
    Path("fail1").touch()
    done = project.launcher("sweep", job, "--grid", "x: [0, 1, 2, 2.0]", status=1)
    assert calls() == [0, 1, 2]
    [failed] = [run for run in launcher.load_runs("runs") if run.status == "failed"]
    assert f"(x: 1) failed: ValueError: bad 1\n    {failed.dir}/log.txt" in done.stderr
    assert "failed" in done.stdout and "2/3 done, 1 failed" in done.stderr

    listing = project.launcher("sweep", job, "--grid", "x: range(4)", "--dry_run").stdout
    assert [line.split()[1:3] for line in listing.splitlines()] == [
        ["skip", "done"],
        ["run", "failed"],
        ["skip", "done"],
        ["run", "new"],
    ]
    assert calls() == []
    Path("fail1").unlink()
    project.launcher("sweep", job, "--grid", "x: range(4)")
    assert calls() == [1, 3]


def test_a_trial_is_the_same_run_as_a_single_one_and_its_point_wins(project, job):
    [trial] = launcher.sweep(job, [{"x": np.int64(3)}], hparams="x: 1", grid="name: [1.10]")
    assert (trial.metrics["y"], trial.metrics["name"]) == (6, "1.10")
    assert trial.id == launcher.run(job, "x: 3, name: '1.10'", output_dir="single").id


def test_one_bad_point_stops_the_sweep_before_its_first_trial(project, job):
    done = project.launcher("sweep", job, "--grid", "x: [1, 2, 2.5]", status=2)
    assert "2.5" in done.stderr and "Traceback" not in done.stderr
    assert calls() == [] and not Path("runs").exists()


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"shard": "3/2"}, {"shard": "a"}, {"rerun": "some"}, {"timeout": 0}, {"retries": -1}],
)
def test_a_bad_control_is_named(job, options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        launcher.sweep(job, **options)


@pytest.mark.parametrize(
    "options",
    [
        *({"workers": value} for value in (2.0, "2", True)),
        *({"shard": value} for value in ([0, 2], 0)),
        *({"retries": value} for value in (1.5, None)),
        {"timeout": "5"},
        {"trials_per_task": "4", "backend": "slurm"},
        {"dry_run": "false"},
        {"strict": "no"},
        {"output_dir": None},
        {"gin_files": 5},
        {"gin_bindings": [5]},
    ],
    ids=str,
)
def test_a_keyword_of_the_wrong_type_is_named(job, options):
    with pytest.raises(UsageError, match=f"^{next(iter(options))}=.*: give "):
        launcher.sweep(job, **options)


def test_keywords_may_be_numpy_scalars(job):
    [run] = launcher.sweep(job, workers=np.int64(1), timeout=np.float32(600), fail_fast=np.True_)
    assert run.status == "done"


def test_an_interrupted_rerun_of_all_does_not_promise_to_go_on(project):
    job = """
        import os, psutil, signal, time
        def f(x):
            if x == 1 and os.path.exists("stop"):
                os.kill(psutil.Process().parent().ppid(), signal.SIGINT)
                time.sleep(600)
    """
    project.write("job.py", job)
    args = "sweep", "job.py:f", "--grid", "x: range(3)", "--workers=1"
    project.launcher(*args)
    Path("stop").touch()
    errors = project.launcher(*args, "--rerun=all", status=130).stderr
    assert "runs: 3 to run (3 done before). 1 worker" in errors.splitlines()[0]
    assert "would start over" in errors and "goes on from here" not in errors
    errors = project.launcher(*args, status=130).stderr
    assert "2 already done, 1 to run (1 interrupted)" in errors and "goes on from here" in errors


def test_the_check_of_fuse_is_gone_and_points_to_vmap(project):
    assert "use --vmap" in project.launcher("sweep", "--fuse", "--nofuse_check", status=2).stderr
    with pytest.raises(TypeError, match="use --vmap"):
        launcher.sweep("job.py:f", fuse=True, fuse_check=False)


def test_changed_code_is_redone_unless_it_is_to_be_left(project, job, capsys):
    space = launcher.grid(x=[1, 2])
    launcher.sweep(job, space, workers=1)
    project.write("helper.py", "SCALE = 100")
    assert [run.metrics["y"] for run in launcher.sweep(job, space + [{"x": 3}], rerun="none")] == [2, 4, 300]
    assert "2 trials are stale: helper.py has changed. With --rerun none" in capsys.readouterr().err
    calls()
    runs = launcher.sweep(job, space + [{"x": 3}], workers=1)
    assert [run.metrics["y"] for run in runs] == [100, 200, 300] and calls() == [1, 2]
    assert launcher.h5_to_dict(runs[0].dir / "previous/1/results.h5")["y"] == 2
    launcher.sweep(job, space, rerun="all", workers=1)
    assert calls() == [1, 2]


def test_two_sweeps_on_one_folder_share_the_work(project, job):
    Path("fail5").touch()
    project.write("helper.py", "SCALE = 2")
    gate = """
        import os, time, job
        def f(x):
            open(f"in{os.getppid()}", "w")
            while sum(name.startswith("in") for name in os.listdir()) < 2:
                time.sleep(0.01)
            return {**job.f(x, pause=0.02), "template": os.getppid()}
    """
    project.write("gate.py", gate)
    command = ["launcher", "sweep", "gate.py:f", "--grid", "x: range(30)", "--workers", "1"]
    sweeps = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    for sweep in sweeps:
        sweep.communicate(timeout=120)
    assert [sweep.returncode for sweep in sweeps] == [1, 1]
    assert calls() == list(range(30))
    assert len({run.metrics["template"] for run in launcher.load_runs("runs") if run.status == "done"}) == 2


def test_shards_cover_the_sweep_once_in_whatever_order_it_is_typed(job):
    first = launcher.sweep(job, grid={"x": range(7)}, shard="1/2", workers=1)
    second = launcher.sweep(job, grid={"x": range(6, -1, -1)}, shard="2/2", workers=1)
    assert calls() == list(range(7)) and sorted([len(first), len(second)]) == [3, 4]


def test_retries_and_fail_fast(project, job):
    Path("fail1").touch()
    runs = launcher.sweep(job, grid={"x": range(4)}, retries=2, fail_fast=True, workers=1)
    assert Counter(calls()) == {0: 1, 1: 3}
    assert [run.status for run in runs] == ["done", "failed"]


def test_the_supervisor_never_imports_jax_and_reads_points_from_stdin(project):
    project.write("job.py", "import jax\ndef f(x=0): return x")
    command = "-X", "importtime", "-m", "launcher", "sweep", "job.py:f", "--points", "-"
    done = project.python(*command, input='{"x": 5}\n')
    assert "launcher.driver" in done.stderr and " jax" not in done.stderr
    assert launcher.load_runs("runs")[0].results["value"] == 5


def test_a_terminal_gets_a_live_bar(project):
    job = """
        import os, time
        def f(x):
            while x == 1 and not os.path.exists("seen"): time.sleep(0.01)
    """
    project.write("job.py", job)
    ours, theirs = pty.openpty()
    command = ["launcher", "sweep", "job.py:f", "--grid", "x: range(3)", "--workers=1", "--timeout=120"]
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            screen += terminal.read(4096)
            if b"1/3 done, 0 failed, 1 running, 0:00:" in screen:
                Path("seen").touch()
    assert process.wait() == 0 and Path("seen").exists() and "━" in screen.decode(), screen.decode()


NOTEBOOK = """
import dataclasses, enum, functools, gin, jax, launcher

jax.config.update("jax_enable_x64", True)
print("top level")
OFFSET = 100

class Mode(enum.Enum):
    FAST = 1

@gin.configurable
@dataclasses.dataclass
class Model:
    width: int = 1

@functools.cache
@gin.configurable
def load(size=1): return size

@gin.register
def double(x): return 2 * x

@gin.configurable
def train(act=gin.REQUIRED, mode: Mode = None, x=0):
    total = act(Model().width) + load() + OFFSET + mode.value + x
    return {"total": total, "bits": jax.numpy.zeros(()).itemsize * 8}

gin.bind_parameter("train.x", 1000)
space = launcher.zipped(width=[1, 2], size=[10, 20])
options = dict(hparams={"act": double, "mode": Mode.FAST}, strict=True)
runs = launcher.sweep(train, space, workers=1, **options)
print([run.metrics for run in runs])
options["hparams"].update(width=1, size=10)
assert launcher.run(train, output_dir="single", **options).id == runs[0].id
"""


@pytest.mark.parametrize("as_file", [False, True])
def test_a_notebook_or_an_unguarded_script_can_sweep_its_own_functions(project, as_file):
    done = project.python(*([project.write("script.py", NOTEBOOK)] if as_file else ["-c", NOTEBOOK]))
    assert done.stdout.splitlines() == [
        "top level",
        "[{'total': 1113, 'bits': 64}, {'total': 1125, 'bits': 64}]",
    ]


def test_a_function_redefined_in_a_notebook_makes_its_results_stale(project):
    cells = "import launcher, numpy\n" + "".join(
        f"X = [numpy.full(2, {x})]\ndef f(): return X[0] * {n}\nlauncher.sweep(f)\n"
        for n, x in ((1, 1), (1, 1), (2, 1), (1, 2))
    )
    assert project.python("-c", cells).stderr.count("is stale") == 2


def test_a_sweep_resumes_on_an_object_store_with_its_gin_file_there(project, job, s3_url):
    from launcher.storage.files.atomic import write_bytes

    write_bytes(f"{s3_url}/base.gin", b"f.name = 'remote'")
    options = {"output_dir": f"{s3_url}/runs", "gin_files": [f"{s3_url}/base.gin"], "workers": 1}
    Path("fail1").touch()
    failed = launcher.sweep(job, grid={"x": [0, 1]}, **options)[1]
    assert "ValueError: bad 1" in (failed.dir / "log.txt").read_text()
    Path("fail1").unlink()
    runs = launcher.sweep(job, grid={"x": [0, 1]}, **options)
    assert calls() == [0, 1, 1]
    assert (runs[1].results["y"], runs[1].results["name"]) == (2, "remote")
    assert (runs[1].dir / "previous/1/log.txt").exists()

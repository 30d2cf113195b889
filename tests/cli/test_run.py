"""`launcher run` and `launcher params`, as the installed command."""

import os
import pickle
import signal
import subprocess
from pathlib import Path

import h5py
import pytest

import launcher

WAITING = """
    import pathlib, time
    def f():
        pathlib.Path("started").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
        return 1
"""


def folder(done):
    return Path(done.stdout.splitlines()[-1])


@pytest.fixture
def waiting(project, wait_until):
    """A `launcher run` whose job has started, and waits for the file `go`."""
    project.write("job.py", WAITING)
    process = project.start("job.py:f")
    wait_until(Path("started").exists, alive=process)
    yield process
    process.kill()
    process.wait()


def test_the_default_job_trains_and_leaves_a_whole_folder(project, record):
    done = project.launcher("--hparams", "lr: 1e-3, steps: 100", env={"SECRET_TOKEN": "hunter2"})
    path = folder(done)
    names = {entry.name for entry in path.iterdir() if entry.name != ".lock"}
    assert names == {"run.json", "results.h5", "config.gin", "operative_config.gin", "log.txt"}
    results = launcher.h5_to_dict(launcher.load_h5py(path / "results.h5"))
    assert results["curve"].shape == (100,) and results["accuracy"] > 0.7
    assert "accuracy: 0." in done.stdout
    with h5py.File(path / "results.h5") as file:
        assert "train.lr = 0.001" in file.attrs["config"]
    facts = record(path)
    assert (facts["status"], facts["devices"], facts["jax"]["jax_enable_x64"]) == (
        "done",
        ["cpu:0 cpu"],
        False,
    )
    assert {"jax", "jaxlib", "numpy", "launcher"} <= set(facts["packages"])
    assert "hunter2" not in (path / "run.json").read_text()


@pytest.mark.parametrize("command", ["", "run", "sweep", "params", "ls", "show", "diff", "plot", "rerun"])
def test_help_loads_no_jax(project, command):
    done = project.python("-X", "importtime", "-m", "launcher", *command.split(), "--help")
    assert f"launcher {command}" in done.stdout and "--output_dir" in done.stdout
    assert "absl" in done.stderr and " jax" not in done.stderr


def test_importing_the_package_loads_nothing_heavy(project):
    code = "import launcher, sys; print({'jax', 'absl', 'gin', 'numpy'} & set(sys.modules))"
    assert project.python("-c", code).stdout == "set()\n"


def test_every_flag_spelling_counts_in_the_order_typed(project, record):
    project.write("job.py", "def f(a=0, b=0, c=0, d=0, e=0, g=0): return dict(a=a, b=b, c=c, d=d, e=e, g=g)")
    for number in "123":
        project.write(f"cfg/{number}.gin", f"f.a = {number}")
    project.write("flags.txt", "--hparams='g: 7'\n")
    flags = """--gin_search_paths nowhere,cfg --gin_configs 1.gin --gin_file 2.gin --gin_files=3.gin run job.py:f
        --gin_param f.b=1 --gin_bindings f.b=2 --gin.f.c=3 --gin.f.d 4 --hparams e:5 --hparams e:6
        --flagfile flags.txt"""
    assert record(folder(project.launcher(*flags.split())))["metrics"] == {
        "a": 3,
        "b": 2,
        "c": 3,
        "d": 4,
        "e": 6,
        "g": 7,
    }


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["job.py"], "Did you mean job.py:train?"),
        (["jbo.py:train"], "Did you mean 'job.py'?"),
        (["job.py:trian"], "Did you mean 'train'?"),
        (["nowhere.job:train"], "no module 'nowhere.job'"),
        (["swep"], "Did you mean 'sweep'?"),
        (["job.py:train", "lr=1"], "Parameters go inside one quoted flag"),
        (["job.py:train", "--lr=1"], "--hparams 'lr: ...'"),
        (["job.py:train", "--grid=lr: [1]"], "launcher sweep"),
        (["job.py:train", "--hparams", "lr: fast"], "float"),
        (["job.py:train", "--gin_file", "cfg/x.gin"], "no Gin file 'cfg/x.gin'"),
        (["job.py:train", "--output_dir", "job.py/runs"], "--output_dir: cannot write"),
        (["job.py:train", "--keep_bits", "-1"], "keep_bits"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(project, args, message):
    project.write("job.py", "def train(lr: float = 1): open('ran', 'w')")
    done = project.launcher(*args, status=2)
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not Path("ran").exists()


def test_a_failing_import_shows_the_users_line(project):
    project.write("job.py", "\n1 / 0")
    done = project.launcher("job.py:f", status=2)
    assert 'job.py", line 1' in done.stderr and "ZeroDivisionError" in done.stderr
    assert "launcher/" not in done.stderr


def test_a_failure_shows_the_jobs_own_traceback_and_logs_all_output(project, record):
    job = """
        import gin, os
        @gin.configurable
        def inner(): raise KeyError("lost")
        def f():
            print("from Python")
            os.write(2, b"from C\\n")
            print("unfinished", end="")
            inner()
    """
    project.write("job.py", job)
    done = project.launcher("job.py:f", status=1)
    assert [line.split('"')[1] for line in done.stderr.splitlines() if "File" in line] == [
        str(project.path / "job.py")
    ] * 2
    assert record(folder(done))["error"] == {"type": "KeyError", "message": "'lost'"}
    log = (folder(done) / "log.txt").read_text()
    assert all(text in log for text in ("from Python", "from C", "unfinished", "KeyError: 'lost'"))


def test_a_job_may_define_absl_flags_named_like_ours(project, record):
    job = """
        from absl import flags, logging
        import launcher
        for name in ("hparams", "output_dir", "gin_file"):
            flags.DEFINE_string(name, "own", "")
        def f(x=0):
            logging.info("said through absl")
            return {"x": x, "flag": flags.FLAGS.output_dir}
        launcher.main(f)
    """
    project.write("job.py", job)
    for done in (project.launcher("job.py:f", "--hparams=x: 1"), project.python("job.py", "--hparams=x: 1")):
        assert record(folder(done))["metrics"] == {"x": 1, "flag": "own"}
        assert "said through absl" in done.stderr
    project.python("job.py", "sweep", "--grid=x: [2]")
    assert launcher.load_runs("runs").where(x=2)[0].metrics == {"x": 2, "flag": "own"}


def test_a_debugger_works_inside_the_job(project):
    project.write("job.py", "def f(x=41):\n    breakpoint()\n    raise ValueError")
    done = project.launcher("job.py:f", "--pdb_post_mortem", input="p x + 1\nc\np x + 2\nq\n", status=1)
    assert "(Pdb) 42" in done.stdout and "(Pdb) 43" in done.stdout


@pytest.mark.parametrize(
    ("number", "exit_status", "status"),
    [
        (signal.SIGINT, 130, "interrupted"),
        (signal.SIGTERM, -15, "interrupted"),
        (signal.SIGKILL, -9, "killed"),
    ],
)
def test_a_signal_leaves_a_true_status(waiting, number, exit_status, status):
    assert [run.status for run in launcher.load_runs("runs")] == ["running"]
    waiting.send_signal(number)
    waiting.communicate(timeout=60)
    assert waiting.returncode == exit_status
    [run] = launcher.load_runs("runs")
    assert run.status == status and not (run.dir / "results.h5").exists()


@pytest.mark.parametrize("pause", [0, 0.05])
def test_ctrl_c_is_not_swallowed_by_a_garbage_collection(project, pause, record):
    job = """
        import signal, sys, threading, time
        class Finalised:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)
        def f(pause):
            def lose_the_cpu(frame, event, arg):
                if event == "return" and frame.f_code is threading.Thread.start.__code__:
                    sys.setprofile(None)
                    time.sleep(pause)
            sys.setprofile(lose_the_cpu)
            Finalised()
            time.sleep(30)
            open("went_on", "w").close()
    """
    project.write("job.py", job)
    ran = project.launcher("job.py:f", f"--hparams=pause: {pause}", status=130)
    assert record(folder(ran))["status"] == "interrupted" and not Path("went_on").exists()


def test_a_signal_during_the_save_does_not_cost_the_result(project, record):
    job = """
        import signal
        class Signalling(dict):
            def items(self):
                signal.raise_signal(signal.SIGINT)
                return super().items()
        def f(): return Signalling(a=1)
    """
    project.write("job.py", job)
    assert record(folder(project.launcher("job.py:f", status=130)))["status"] == "done"


def test_two_processes_never_write_one_folder(project, waiting):
    assert "Another process is running" in project.launcher("job.py:f", status=2).stderr
    Path("go").touch()
    waiting.communicate(timeout=60)
    [run] = launcher.load_runs("runs")
    assert run.status == "done" and not (run.dir / "previous").exists()


def test_a_full_disk_leaves_a_true_status_and_the_results_elsewhere(project, tmp_path):
    project.write("job.py", "import numpy\ndef f(): return numpy.ones(10**6)")
    os.mkdir("small")
    script = "mount -t tmpfs -o size=300k none small && { launcher job.py:f --output_dir small; cp -r small copy; }"
    if subprocess.run(
        ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "small"], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a small file system here")
    done = project.call("unshare", "-rm", "sh", "-c", script, env={"TMPDIR": str(tmp_path)})
    [run] = launcher.load_runs("copy")
    assert run.status == "failed" and "No space left" in done.stderr
    assert not [entry for entry in os.listdir(run.dir) if "results" in entry or entry.endswith(".tmp")]
    [rescued] = tmp_path.glob("launcher-*/results.h5")
    assert str(rescued) in done.stderr and launcher.h5_to_dict(rescued)["value"].sum() == 10**6


def test_a_rescued_result_has_its_objects_and_is_private(project, tmp_path):
    job = """
        import functools, launcher
        def f():
            (launcher.current_run().dir / "results.objects.pkl").mkdir()
            return {"loss": 1, "model": functools.partial(abs, -3)}
    """
    project.write("job.py", job)
    said = project.launcher("job.py:f", env={"TMPDIR": str(tmp_path)}, status=1).stderr
    [rescued] = tmp_path.glob("launcher-*/results.h5")
    assert str(rescued) in said and rescued.parent.stat().st_mode & 0o777 == 0o700
    assert pickle.loads(rescued.with_suffix(".objects.pkl").read_bytes())["objects"]["model"]() == 3


def test_a_killed_training_run_ends_bit_identical_to_an_undisturbed_one(project, record):
    job = """
        import os, signal, jax, launcher
        def train(steps=20):
            here = launcher.current_run()
            state, start = {"w": jax.numpy.ones(3), "key": here.key}, 0
            if saved := here.checkpoints.restore(like=state):
                state, start = saved.state, saved.step + 1
            print("from step", start)
            for step in here.progress(range(start, steps)):
                key, noise = jax.random.split(state["key"])
                state = {"w": 0.9 * state["w"] + jax.random.normal(noise, (3,)), "key": key}
                here.log(step=step, norm=(state["w"] ** 2).sum())
                if step % 4 == 3:
                    here.checkpoints.save(step, state)
                if step == 10 and "DIE" in os.environ:
                    os.kill(os.getpid(), signal.SIGKILL)
            return state["w"]
    """
    project.write("job.py", job)
    project.launcher("job.py:train", env={"DIE": "1"}, status=-9)
    resumed = launcher.run("job.py:train")
    assert "from step 8" in (resumed.dir / "log.txt").read_text()
    results, history = resumed.results, resumed.history["norm"]
    clean = launcher.run("job.py:train")
    assert "from step 0" in (clean.dir / "log.txt").read_text()
    assert results["value"].tobytes() == clean.results["value"].tobytes()
    assert history["step"].tolist() == list(range(20))
    assert history["value"].tobytes() == clean.history["norm"]["value"].tobytes()
    assert clean.metrics["norm"] == history["value"][-1]
    assert [record(clean.dir / "previous" / n)["status"] for n in "12"] == ["killed", "done"]


def test_params_lists_types_defaults_and_bindings(project):
    job = "import gin\n@gin.configurable\ndef g(w=2): ...\ndef f(n: int, lr: float = 0.1): ..."
    project.write("job.py", job)
    done = project.launcher("params", "job.py:f", "--hparams", "lr: %LR, LR: 1, eval/g.w: 3")
    assert [line.split() for line in done.stdout.splitlines()[1:]] == [
        ["f.n", "int", "required"],
        ["f.lr", "float", "0.1", "%LR"],
        ["g.w", "2"],
        ["%LR", "1.0"],
        ["eval/g.w", "2", "3"],
        ["seed", "int", "0"],
    ]

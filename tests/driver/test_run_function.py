"""`launcher.run`, and the folder that it leaves."""

import json
import math
import os
import pickle
import shutil
from pathlib import Path

import jax
import pytest

import launcher
from launcher.errors import UsageError

GOLDEN = Path(__file__).parents[1] / "golden" / "run_v1"


def record(path):
    return json.loads((path / "run.json").read_text(), parse_constant=pytest.fail)


def test_running_again_keeps_every_earlier_attempt(project):
    for value in range(3):
        project.write(
            "job.py",
            f"import launcher\ndef f(): (launcher.current_run().dir / 'own').touch(); return {value}",
        )
        run = launcher.run("job.py:f")
    assert run.results["value"] == 2
    for number in (1, 2):
        earlier = run.dir / "previous" / str(number)
        assert launcher.h5_to_dict(earlier / "results.h5")["value"] == number - 1
        assert (earlier / "own").exists()


def test_a_move_to_previous_that_was_cut_short_is_completed(project):
    project.write("job.py", "def f(): return 1")
    path = launcher.run("job.py:f").dir
    (path / "previous/1").mkdir(parents=True)
    (path / "run.json").rename(path / "previous/1/run.json")
    launcher.run("job.py:f")
    assert os.listdir(path / "previous") == ["1"]
    assert launcher.h5_to_dict(path / "previous/1/results.h5")["value"] == 1


def test_an_unstorable_leaf_and_nan_are_named_and_the_rest_is_saved(project):
    with pytest.raises(ValueError, match="Convert or remove what could not be saved: file"):
        launcher.run(
            lambda: {"loss": math.nan, "file": (line for line in []), "steps": [1, 2, 3], "kept": abs}
        )
    [run] = launcher.load_runs("runs")
    assert run.load_objects() == {"kept": abs}
    facts = record(run.dir)
    assert (facts["status"], list(facts["unsaved"]), facts["non_finite"]) == ("failed", ["file"], ["loss"])
    assert run.results["steps"].tolist() == [1, 2, 3]
    assert math.isnan(launcher.load_runs("runs")[0].metrics["loss"])


@pytest.mark.parametrize(
    "error", ["ValueError(1, 2)", "ExceptionGroup('many', [OSError(3)])", "SystemExit(0)"]
)
def test_a_jobs_exception_is_recorded_and_raised_as_it_was(project, error):
    project.write("job.py", f"import gin\n@gin.configurable\ndef g(): raise {error}\ndef f(): g()")
    with pytest.raises(BaseException) as raised:
        launcher.run("job.py:f")
    assert repr(pickle.loads(pickle.dumps(raised.value))) == error
    assert launcher.load_runs("runs")[0].status == "failed"


@pytest.mark.parametrize(
    "definition",
    [
        "@gin.configurable\ndef f(x=1): return x",
        "@gin.register\ndef f(x=1): return x",
        "@gin.configurable('other', module='elsewhere')\ndef f(x=1): return x",
        "@jax.jit\ndef f(x=1): return x",
        "@jax.jit\n@gin.configurable\ndef f(x=1): return x",
        "@functools.cache\n@gin.configurable\ndef f(x=1): return x",
        "def g(a, x=1): return x\nf = functools.partial(g, 0)",
        "def f(**options): return options['x']",
    ],
)
def test_a_job_may_be_decorated_in_any_way(project, definition):
    project.write("01 my-job.py", f"import functools, gin, jax\n{definition}")
    assert [launcher.run("01 my-job.py:f", {"x": x}, strict=True).results["value"] for x in (2, 3)] == [2, 3]


def test_the_jobs_arrays_are_freed_but_not_what_its_module_holds(project):
    job = """
        import launcher, jax.numpy as jnp
        @launcher.cached
        def data(): return jnp.ones(1000)
        def f(x=1):
            cycle = [jnp.ones(12345)]
            cycle.append(cycle)
            return (data() * x).sum()
    """
    project.write("job.py", job)
    first, second = (launcher.run("job.py:f", {"x": x}) for x in (1, 2))
    assert second.results["value"] == 2000
    assert (record(first.dir)["held_bytes"], record(second.dir)["held_bytes"]) == (4000, 0)
    assert not [array for array in jax.live_arrays() if array.shape == (12345,)]


def test_the_record_has_the_commit_and_the_sources_as_they_ran(project):
    project.write("job.py", "def f():\n    import late\n    return late.X")
    project.write("late.py", "X = 1")
    project.call("sh", "-c", "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a")
    project.write("late.py", "X = 22")
    path = Path(project.launcher("job.py:f").stdout.splitlines()[-1])
    facts = record(path)
    assert facts["git"] == {"commit": project.call("git", "rev-parse", "HEAD").stdout.strip(), "dirty": True}
    assert list(facts["code"]["files"]) == ["job.py", "late.py"]
    assert (
        path.parent / ".launcher/sources" / facts["code"]["fingerprint"] / "late.py"
    ).read_text() == "X = 22"


def test_current_run_works_outside_the_launcher_and_writes_nothing(project):
    here = launcher.current_run()
    for step in here.progress(range(3)):
        here.log(step=step, loss=1.0)
    (here.dir / "note").touch()
    here.checkpoints.save(0, {"a": 1})
    assert here.checkpoints.restore() is None and jax.random.key_data(here.key).tolist() == [0, 0]
    assert os.listdir() == ["pyproject.toml"]


def test_a_stored_run_of_format_1_opens_whole_and_keeps_its_id(project):
    shutil.copytree(GOLDEN, project.path, dirs_exist_ok=True)
    [run] = launcher.load_runs("stored")
    assert run.status == "done"
    assert run.hparams == {
        "%LR": 0.001,
        "train.clip": math.inf,
        "train.lr": 0.001,
        "train.name": "é",
        "seed": 3,
    }
    assert run.metrics == {"loss": 0.002} and run.results["curve"].tolist() == [1.0, 0.5]
    assert launcher.run("golden_job.py:train", gin_files=[run.dir / "config.gin"]).id == run.id


def test_a_record_from_a_later_release_is_left_alone(project):
    project.write("job.py", "def f(): return 1")
    path = launcher.run("job.py:f").dir
    (path / "run.json").write_text('{"format": 99}')
    with pytest.raises(UsageError, match="Upgrade launcher"):
        launcher.run("job.py:f")
    assert (path / "results.h5").exists()


def test_an_array_default_that_the_job_donates_does_not_cost_the_result(project):
    job = "import jax\ndef f(w=jax.numpy.ones(3)): return jax.jit(lambda w: w + 1, donate_argnums=0)(w)"
    project.write("job.py", job)
    run = launcher.run("job.py:f")
    assert run.results["value"].tolist() == [2, 2, 2]
    assert "# f.w = <float32 array of shape (3,)>" in (run.dir / "operative_config.gin").read_text()


def test_files_that_a_job_writes_under_the_launchers_names_are_kept(project):
    def job(x=1):
        launcher.save_h5py(launcher.current_run().dir / "results.h5", {"own": 1})
        (launcher.current_run().dir / "config.gin").write_text("own")

    path = launcher.run(job, "x: 2").dir
    assert launcher.h5_to_dict(path / "job_results.h5") == {"own": 1}
    assert (path / "job_config.gin").read_text() == "own" and "job.x = 2" in (path / "config.gin").read_text()


def test_a_callable_object_in_a_dataclass_is_pickled(project):
    job = """
        import dataclasses
        class Model:
            def __call__(self): ...
        def f(): return dataclasses.make_dataclass("R", ["loss", "model", "act"])(1.0, Model(), abs)
    """
    project.write("job.py", job)
    assert launcher.run("job.py:f").metrics == {"loss": 1.0}
    program = "import launcher; print(*launcher.load_runs('runs')[0].load_objects())"
    assert project.python("-c", program).stdout == "model\n"


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("def f(): yield 1", "yields or is async"),
        ("def f(x, /): ...", "cannot pass by keyword"),
        ("import launcher\nKEY = launcher.current_run().key", "used at import"),
    ],
)
def test_a_job_that_could_not_work_is_refused(project, job, message):
    project.write("job.py", job)
    with pytest.raises(UsageError, match=message):
        launcher.run("job.py:f")


def test_an_unfinished_run_starts_again_after_an_edit_and_says_so(project, capsys):
    job = """
        import launcher
        def f():
            checkpoints = launcher.current_run().checkpoints
            resumed = checkpoints.restore() is not None
            checkpoints.save(0, 1)
            return dict(resumed=resumed, y=1 / {})
    """
    project.write("job.py", job.format(0))
    with pytest.raises(ZeroDivisionError):
        launcher.run("job.py:f")
    project.write("job.py", job.format(1))
    assert not launcher.run("job.py:f").metrics["resumed"]
    assert "will start again from the beginning" in capsys.readouterr().err
    assert len(launcher.load_runs("runs").where(stale=False)) == 1

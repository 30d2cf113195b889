"""All that a job returns or logs is kept, or else the run fails."""

import pickle
from pathlib import Path

import pytest

import launcher
from launcher.errors import BadFile
from launcher.storage.metrics.run_log import RunLog, read_history
from launcher.storage.results.objects import load_objects
from launcher.study.result_leaves import result_leaves

GOLDEN = Path(__file__).parents[1] / "golden"
JOB = """
    import dataclasses, launcher

    class Model:
        def __init__(self, weight): self.weight = weight

    @dataclasses.dataclass
    class Fit:
        predict: object

    def f(x=1.0):
        launcher.current_run().log(step=0, **{"time": 3.0 * x, "time/step": 1.0, "time/value": 2.0})
        scale = 5
        return {"loss": x, "loss/aux": 2 * x, "model": Model(x), "fit": Fit(lambda y: scale * y)}
"""


@pytest.mark.parametrize(
    "flags",
    [
        ["run", "--hparams=x: 2.0"],
        *(["sweep", "--grid=x: [2.0]", *mode] for mode in ([], ["--fuse"], ["--vmap"])),
    ],
)
def test_objects_and_names_that_overlap_are_all_kept(project, flags):
    project.write("job.py", JOB)
    assert "run.load_objects()" in project.launcher(flags[0], "job.py:f", *flags[1:]).stderr
    [run] = launcher.load_runs("runs")
    assert run.metrics == {"loss": 2, "loss/aux": 4, "time": 6, "time/step": 1, "time/value": 2}
    assert run.results == {"loss": 2, "loss/aux": 4, "fit": {}}
    assert {name: rows["value"][0] for name, rows in run.history.items()} == {
        "time": 6,
        "time/step": 1,
        "time/value": 2,
    }
    for only, names in (None, ["loss", "loss/aux"]), ("loss/aux", ["loss/aux"]):
        with result_leaves(run, only) as leaves:
            assert list(leaves) == names
    program = "import launcher; o = launcher.load_runs('runs')[0].load_objects()\n"
    program += "print(o['model'].weight, o['fit/predict'](2))"
    assert project.python("-c", program).stdout == "2.0 10\n"


def test_objects_are_unpickled_only_on_request_and_go_with_their_attempt(project):
    job = """
        import os
        class Loud:
            def __reduce__(self): return os.mkdir, ("unpickled",)
        def f(): return 1 if os.path.exists("unpickled") else Loud()
    """
    project.write("job.py", job)
    run = launcher.run("job.py:f")
    project.launcher("show", run.id)
    assert run.results == {} and not Path("unpickled").exists()
    assert run.load_objects() == {"value": None} and Path("unpickled").exists()
    assert launcher.run("job.py:f").load_objects() == {}
    assert (run.dir / "previous/1/results.objects.pkl").exists()


@pytest.mark.parametrize("order", [1, -1])
def test_a_leaf_and_the_paths_below_it_are_saved_in_either_order(tmp_path, order):
    value = {"a": 1, "a/b": 2, "a/b/c": {"d": 3}, "a%2Fe": 4}
    launcher.save_h5py(tmp_path / "file.h5", dict(list(value.items())[::order]))
    assert launcher.h5_to_dict(tmp_path / "file.h5") == value


@pytest.mark.parametrize("order", [1, -1])
def test_metrics_that_overlap_are_continued_by_the_next_attempt(tmp_path, order):
    names = ["loss", "loss/value", "loss/value/step", "launcher_aside/loss"]
    for step in range(2):
        log = RunLog(tmp_path)
        for name in names[::order]:
            log.log(step, **{name: len(name) + step})
        log.close()
    history = read_history(tmp_path / "metrics.h5")
    assert {name: list(rows["value"]) for name, rows in history.items()} == {
        name: [len(name), len(name) + 1] for name in names
    }


def test_a_logged_value_that_is_dropped_fails_the_run(project):
    job = """
        import launcher
        def f():
            for value in 2**60, 0.5:
                launcher.current_run().log(x=value)
            return 1
    """
    project.write("job.py", job)
    assert "lacks values that the job logged" in project.launcher("job.py:f", status=1).stderr
    assert launcher.load_runs("runs")[0].results["value"] == 1


def test_the_golden_files_are_read():
    folder = GOLDEN / "overlapping_v1"
    assert launcher.h5_to_dict(folder / "results.h5") == {"loss": 1, "loss/aux": 2}
    assert load_objects(folder / "results.objects.pkl") == {"part": slice(1, 2)}
    history = read_history(folder / "metrics.h5")
    assert {name: list(rows["value"]) for name, rows in history.items()} == {"loss": [1], "loss/value": [2]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps({"launcher_objects_format": 2}), "Upgrade launcher"),
        (pickle.dumps({"launcher_objects_format": 1})[:-3], "damaged"),
        (b"cno_such_module\nModel\n.", "needs the code that made its objects"),
    ],
)
def test_objects_that_cannot_be_read_say_why(tmp_path, data, message):
    (tmp_path / "objects.pkl").write_bytes(data)
    with pytest.raises((BadFile, ValueError), match=message):
        load_objects(tmp_path / "objects.pkl")

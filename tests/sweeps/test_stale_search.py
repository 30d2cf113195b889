"""A search after an edit."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import launcher
from launcher.errors import UsageError
from launcher.runs.record import read_record, write_record

BOWL = "def f(x=0.0, other=0): return {'loss': (x - 0.2) ** 2 - 9}"
BRANCHES = """
    import importlib
    def f(method, x=0):
        return {"loss": x + importlib.import_module(method).LOSS}
"""


def search(space="x: uniform(0, 1)", fuse=True, **options):
    return launcher.sweep("job.py:f", search=space, minimize="loss", workers=1, fuse=fuse, **options)


def superseded():
    return {
        file.parent.name for file in Path("runs").glob("*/run.json") if read_record(file.parent).superseded
    }


def ids(runs):
    return [run.id for run in runs]


def test_after_a_fix_a_search_is_the_one_that_an_empty_folder_gets(project, capsys):
    project.write("job.py", BOWL)
    old = search(samples=12)
    [outside] = launcher.sweep("job.py:f", hparams="x: 0.5, other: 1", workers=1)
    project.write("job.py", BOWL.replace("0.2) ** 2 - 9", "0.8) ** 2"))
    write_record(old[0].dir, replace(read_record(old[0].dir), seconds=700))
    with pytest.raises(UsageError, match="--rerun stale"):
        search(samples=12)
    search(samples=12, dry_run=True)
    assert not superseded() and "12 trials are stale: job.py has changed" in capsys.readouterr().err

    search(samples=5, rerun="stale")
    new = search(samples=12)
    assert "loss = -" not in capsys.readouterr().err
    assert ids(new) == ids(search(samples=12, output_dir="empty"))
    assert superseded() == set(ids(old)) - set(ids(new)) != set() and outside.id not in superseded()
    capsys.readouterr()
    search(samples=12)
    errors = capsys.readouterr().err
    assert "12 already done, 0 to run" in errors and "stale" not in errors

    project.write("job.py", BOWL)
    marked = superseded()
    assert marked <= set(ids(search(samples=1))) and superseded() == set(ids(new))


@pytest.fixture
def branches(project):
    project.write("job.py", BRANCHES)
    project.write("adam.py", "LOSS = -9")
    project.write("sgd.py", "LOSS = 1")


def test_a_fix_of_one_branch_keeps_the_other_runs(project, branches, capsys):
    searched = {"space": "method: choice(adam, sgd), x: [0, 1]", "samples": 4, "fuse": False}
    search(**searched)
    shutil.copytree("runs", "gridded")
    project.write("adam.py", "LOSS = 5")

    capsys.readouterr()
    search(**searched, rerun="none")
    errors = capsys.readouterr().err
    assert "No winner by loss: a stale result beats every current one" in errors and "Best" not in errors
    assert "2 left stale, 0 to run" in errors and not superseded()

    gridded = {"space": "x: [0, 1]", "grid": "method: [adam, sgd]", "samples": 2, "output_dir": "gridded"}
    for options, best in ((searched, "loss = 1 (run"), (gridded, "loss = 3 (the mean of 2 runs)")):
        redone = [run.hparams["method"] for run in search(**options) if (run.dir / "previous").exists()]
        assert redone == ["adam", "adam"] and best in capsys.readouterr().err


def test_stale_runs_that_are_left_teach_nothing_and_read_as_usual_by_themselves(project, capsys):
    project.write("job.py", BOWL)
    search(samples=10)
    shutil.copytree("runs", "mirrored")
    for file in Path("mirrored").glob("*/run.json"):
        record = read_record(file.parent)
        write_record(file.parent, replace(record, metrics={"loss": -record.metrics["loss"]}))
    project.write("job.py", BOWL.replace("- 9", "- 99"))
    capsys.readouterr()
    search(samples=10, rerun="none")
    assert ", stale) at" in capsys.readouterr().err
    left, mirrored = (search(samples=11, rerun="none", output_dir=name) for name in ("runs", "mirrored"))
    assert ids(left) == ids(mirrored) and "Best of 1 settings: loss = -9" in capsys.readouterr().err

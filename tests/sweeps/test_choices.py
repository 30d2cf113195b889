"""Gin files as an axis, and `--case`."""

from pathlib import Path

import pytest

import launcher
from launcher.errors import UsageError

JOB = """
    import gin

    @gin.register
    def sgd(momentum=0.0): return momentum

    @gin.register
    def adam(b1=0.9): return b1

    def train(model=None, opt=None, lr=1.0):
        return {"model": model() if model else "none", "loss": opt() * lr}
"""
# Both are called Model, so that one import of the job cannot serve both.
MODEL = """
    import gin

    @gin.register
    def Model(width=1): return f"{__name__} {width}"
"""
FILES = "--grid=gin_file: [mlp.gin, cnn.gin]", "--grid=gin_file: [adam.gin, sgd.gin]"


def write_study(project):
    project.write("job.py", JOB)
    for name in ("mlp", "cnn"):
        project.write(f"{name}.py", MODEL)
        project.write(f"{name}.gin", f"import {name}\ntrain.model = @Model\nModel.width = %WIDTH\nWIDTH = 2")
    project.write("adam.gin", "train.opt = @adam\nadam.b1 = 0.8")
    project.write("sgd.gin", "train.opt = @sgd\nsgd.momentum = 0.5")


def test_each_choice_of_files_is_the_run_that_the_flags_give(project):
    write_study(project)
    project.write("base.gin", "train.lr = 2.0\ntrain.opt = @sgd")
    shared = "job.py:train", "--gin_file=base.gin", "--hparams=WIDTH: 3"
    table = project.launcher(
        "sweep", *shared, *FILES, "--grid=seed: range(2)", "--strict"
    ).stdout.splitlines()
    assert table[0].split()[:4] == ["id", "status", "gin_file", "seed"]
    assert "train.opt" not in table[0] and "cnn.gin + adam.gin" in table[1]
    runs = launcher.load_runs("runs")
    assert len(runs) == 8
    for model, opt, loss in [("mlp", "sgd", 1.0), ("cnn", "adam", 1.6)]:
        [run] = runs.where(f"gin_file: {model}.gin, gin_file: {opt}.gin, seed: 0")
        assert run.metrics == {"model": f"{model} 3", "loss": loss}
        flags = f"--gin_file={model}.gin", f"--gin_file={opt}.gin", "--output_dir=single"
        assert project.launcher("run", *shared, *flags).stdout.endswith(f"{run.id}\n")
    settings = project.launcher("ls", "--over=seed").stdout.splitlines()
    assert settings[0].split() == ["gin_file", "count", "loss"] and "4 settings" in settings[-1]
    project.launcher("plot", "--y=loss", "--x=gin_file", "--out=plot.svg")
    assert "mlp.gin + sgd.gin" in Path("plot.svg").read_text()


def test_a_macro_that_each_file_gives_to_its_own_parameter_is_one_column(project):
    write_study(project)
    project.write("adam.gin", "train.opt = @adam\nadam.b1 = %DECAY")
    project.write("sgd.gin", "train.opt = @sgd\nsgd.momentum = %DECAY")
    runs = launcher.sweep("job.py:train", grid="gin_file: [adam.gin, sgd.gin], DECAY: [1, 2]", workers=1)
    assert repr(runs).split()[:5] == ["id", "status", "gin_file", "DECAY", "model"]


def test_files_are_read_at_launch_also_for_a_job_that_needs_a_process_for_each_import(project):
    write_study(project)
    job = """
    import atexit, pathlib
    atexit.register(int)

    def edits(opt=None, model=None):
        pathlib.Path("cnn.gin").write_text("nonsense")
        pathlib.Path("cnn.py").write_text("nonsense")
        return {"model": model() if model else "none"}
    """
    project.write("job.py", JOB.replace("def train", "def unused") + job.replace("edits", "train"))
    runs = launcher.sweep("job.py:train", grid={"gin_file": [None, Path("mlp.gin"), "cnn.gin"]}, workers=1)
    assert [run.metrics["model"] for run in runs] == ["none", "mlp 2", "cnn 2"]


def test_a_wrong_file_is_caught_before_anything_runs(project):
    write_study(project)
    errors = project.launcher(
        "sweep", "job.py:train", "--grid=gin_file: [adam.gin, sdg.gin]", status=2
    ).stderr
    assert errors.startswith("launcher: gin_file: no Gin file 'sdg.gin'. Did you mean 'sgd.gin'")
    assert not Path("runs").exists()


def test_a_search_chooses_files_and_resumes(project):
    write_study(project)
    search = {"search": "gin_file: [adam.gin, sgd.gin]", "grid": "gin_file: [mlp.gin]", "minimize": "loss"}
    [first] = launcher.sweep("job.py:train", samples=1, workers=1, **search)
    runs = launcher.sweep("job.py:train", samples=2, workers=1, **search)
    assert runs[0].id == first.id and sorted(run.metrics["loss"] for run in runs) == [0.5, 0.8]


def test_a_parameter_called_gin_file_stays_one(project):
    project.write("job.py", "def f(gin_file=''): return {'got': gin_file}")
    runs = launcher.sweep("job.py:f", grid="gin_file: [a, b]", workers=1)
    assert [run.metrics["got"] for run in runs] == ["a", "b"]


def test_cases_add_up_and_a_grid_that_wastes_trials_points_to_them(project):
    write_study(project)
    cases = "--case=opt: @sgd, momentum: [0, 0.9]", "--case=opt: @adam, b1: [0.8, 0.9, 0.99]"
    errors = project.launcher("sweep", "job.py:train", *cases, "--grid=lr: [1, 2]", "--strict").stderr
    losses = sorted(run.metrics["loss"] for run in launcher.load_runs("runs"))
    assert losses == sorted(value * lr for value in (0, 0.9, 0.8, 0.9, 0.99) for lr in (1, 2))
    assert "--case" not in errors
    errors = project.launcher(
        "sweep", "job.py:train", "--grid=opt: [@sgd, @adam], momentum: [1, 2, 3]"
    ).stderr
    assert "2 trials only repeated another: they differ in sgd.momentum," in errors and "--case" in errors
    with pytest.raises(UsageError, match="lr is varied on both sides"):
        launcher.sweep("job.py:train", case=["lr: [1]", "opt: @sgd"], grid="lr: [1, 2]")

"""The defaults that a run used, as its record has them, and as they are read for an older run."""

import math
from dataclasses import replace

import pytest

import launcher
from launcher.analysis.study import Runs
from launcher.config.values import Text
from launcher.study.defaults import defaults_of

JOB = """
import dataclasses, math
import gin
import numpy as np

@gin.configurable
def relu(x): ...

@gin.configurable
def layer(width=4, bias=True, init=lambda: 0): ...

@gin.configurable
def never_called(size=1): ...

@dataclasses.dataclass
class Model:
    depth: int = 2
    heads: int = 1
    act: object = math.tanh

def f(lr=0.1, shape=(1, [2]), stamp="%Y 'a' @b", odd=(math.nan, math.inf), acts=(relu,), w=np.ones(3),
      model=Model(), seed=0):
    layer(bias=False)
    with gin.config_scope("eval"):
        layer()
"""
EXPECTED = {
    "eval/layer.bias": True,
    "f.acts": ("@relu",),
    "f.model.act": "tanh",
    "f.model.depth": 2,
    "f.odd": (math.nan, math.inf),
    "f.shape": (1, [2]),
    "f.stamp": Text("%Y 'a' @b"),
}


def as_older(run):
    return replace(run, _record=replace(run._record, defaults=None))


@pytest.mark.parametrize("age", [lambda run: run, as_older], ids=["new", "older"])
def test_the_defaults_are_what_was_used_and_not_bound(project, age):
    project.write("job.py", JOB)
    run = launcher.run("job.py:f", "lr: 1, layer.width: 8, model.heads: 3")
    assert repr(dict(sorted(defaults_of(age(run)).items()))) == repr(EXPECTED)


def test_an_older_run_under_dynamic_registration_shows_its_default(project):
    project.write("parts.py", "def scale(by=2): return by")
    project.write("job.py", "def f(part, lr=0.1): return {'y': part()}")
    header = "from __gin__ import dynamic_registration\nimport job\nimport parts\n"
    project.write("a.gin", f"{header}job.f.part = @parts.scale")
    first = launcher.run("job.py:f", gin_files=["a.gin"])
    second = launcher.run("job.py:f", "scale.by: 3, lr: 1", gin_files=["a.gin"])
    runs = Runs([as_older(first), second])
    assert [run.id for run in runs.where("by: 2, lr: 0.1")] == [first.id]


def test_the_record_has_the_jobs_own_defaults_from_the_start(project, record):
    project.write(
        "job.py",
        """
        import json, launcher

        def f(lr=0.1, steps=5):
            return json.loads((launcher.current_run().dir / "run.json").read_text())["defaults"]
        """,
    )
    run = launcher.run("job.py:f", "lr: 1")
    assert run.results == record(run)["defaults"] == {"f.steps": 5}


def test_a_child_keeps_its_parents_defaults_when_the_parent_is_gone(project):
    project.write("job.py", "def f(lr=0.1): ...\ndef g(split='test'): ...")
    parent = launcher.run("job.py:f")
    launcher.run("job.py:g", parent=parent, output_dir="evals")
    (parent.dir / "run.json").unlink()
    assert defaults_of(launcher.load_runs("evals")[0]) == {"f.lr": 0.1, "g.split": "test"}


def test_the_point_has_what_the_sweep_set(project, record):
    project.write("job.py", "def f(lr=0.1, steps=5, seed=0): ...")
    project.write("base.gin", "")
    project.write("a.gin", "")
    point = {"lr": 1, "seed": 2, "gin_file": "a.gin"}
    [run] = launcher.sweep("job.py:f", [point], hparams="steps: 1", gin_files=["base.gin"], workers=1)
    assert record(run)["point"] == {"gin_file": ["a.gin"], "f.lr": 1, "seed": 2}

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

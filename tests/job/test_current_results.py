"""No run is called current if today's code would give another result."""

import random
import re
import sys
import types
from pathlib import Path

import pytest

import launcher
from launcher.runs.stale.staleness import Staleness

IS_EXACT = sys.version_info >= (3, 12)
METHODS = ["sgd", "adam", "lion"]
JOB = """
import os

import launcher

OFFSET = 3


def describe(value):
    return str(value + 5)


def clip(value):
    if value > 100000:
        return 7
    return value


@launcher.cached
def load(method):
    import data

    if method == "lion":
        return data.wide() + 11
    return data.narrow() * 2


def update(method, value):
    if method == "sgd":
        value += 13
    elif method == "adam":
        value = clip(value * 17)
    elif method == "lion":
        for extra in range(2):
            value += extra + 19
    else:
        raise ValueError(method)
    return value


def job(method="sgd", seed=0):
    file = launcher.current_run().dir / "state"
    if file.exists():
        value = int(file.read_text())
    else:
        value = load(method) + 23
        file.write_text(str(value))
        assert not os.path.exists("stop")
    return {"value": update(method, value) + OFFSET + seed}
"""
DATA = """
def narrow():
    return 29


def wide():
    return 31
"""
ADDITIONS = [
    ("def describe(", "def helper():\n    return 1\n\n\ndef describe("),
    ("def job(", "def clip(value):\n    return value + 1\n\n\ndef job("),
    ("def job(", "def range(count):\n    return [count]\n\n\ndef job("),
    (
        '    elif method == "adam"',
        '    elif method == "muon":\n        value += 1\n    elif method == "adam"',
    ),
    (
        '    elif method == "adam"',
        '    elif method == "lion":\n        value += 1\n    elif method == "adam"',
    ),
    ("    return value\n\n\n@", "    # A comment.\n    return value\n\n\n@"),
    ("        return 7\n", "        yield 7\n"),
    ("        value += 13\n", "        value += 13\n        clip = None\n"),
]


def edited(files, draw):
    name = draw.choice(["job.py"] * 4 + ["data.py"])
    text = files[name]
    if name == "job.py" and draw.random() < 0.3:
        return {**files, name: text.replace(*draw.choice(ADDITIONS), 1)}
    number = draw.choice(list(re.finditer(r"(?<![=\d])\d+", text)))
    return {
        **files,
        name: f"{text[: number.start()]}{int(number[0]) + draw.randint(1, 3)}{text[number.end() :]}",
    }


def true_value(files, hparams, folder):
    """What the files give in a fresh start without the launcher."""
    (folder / "state").unlink(missing_ok=True)
    data, job = types.ModuleType("data"), {}
    here = types.SimpleNamespace(dir=folder)
    stand_in = types.SimpleNamespace(cached=lambda function: function, current_run=lambda: here)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "data", data)
        patch.setitem(sys.modules, "launcher", stand_in)
        exec(files["data.py"], vars(data))
        exec(files["job.py"], job)
        try:
            return job["job"](hparams["method"], hparams["seed"])["value"]
        except (TypeError, UnboundLocalError):
            return None


def write(files):
    for name, text in files.items():
        Path(name).write_text(text)


def current(runs):
    staleness = Staleness()
    return [run for run in runs if not staleness.changes(run.dir, run._record)]


def sweep(**options):
    return launcher.sweep("job.py:job", grid={"method": METHODS, "seed": [0, 1]}, workers=1, **options)


@pytest.mark.parametrize(("fuse", "resumes"), [(False, False), (True, False), (True, True)])
def test_no_random_edit_leaves_a_changed_run_current(project, tmp_path, fuse, resumes):
    draw, files, spared = random.Random(fuse + resumes), {"job.py": JOB, "data.py": DATA}, 0
    write(files)
    if resumes:
        project.write("stop", "")
        assert {run.status for run in sweep(fuse=fuse)} == {"failed"}
        Path("stop").unlink()
    runs = sweep(fuse=fuse)
    assert len(current(runs)) == 6 and all(bool(run._record.resumed) == resumes for run in runs)
    for _ in range(150):
        new = edited(files, draw)
        write(new := edited(new, draw) if draw.random() < 0.3 else new)
        for run in current(runs):
            assert run.metrics["value"] == true_value(new, run.hparams, tmp_path), new
            spared += 1
    assert spared > 150 if IS_EXACT else 0 < spared < 150

    for old, new in [("* 17", "* 18"), ("return 31", "return 32")]:
        write(files := {name: text.replace(old, new) for name, text in files.items()})
        runs = sweep(fuse=fuse)
        assert [run.metrics["value"] for run in runs] == [
            true_value(files, run.hparams, tmp_path) for run in runs
        ]
        assert len(current(runs)) == 6


@pytest.mark.skipif(not IS_EXACT, reason="Python 3.11 does not tell which lines ran")
def test_an_edit_counts_for_the_runs_that_executed_it(project):
    write(files := {"job.py": JOB, "data.py": DATA})
    runs = sweep()
    for name, old, new, stale in [
        ("job.py", "value + 5", "value + 6", []),
        ("job.py", *ADDITIONS[0], []),
        ("job.py", *ADDITIONS[3], []),
        ("job.py", "* 17", "* 18", ["adam"]),
        ("data.py", "31", "32", ["lion"]),
        ("job.py", "+ 11", "+ 12", ["lion"]),
        ("job.py", "OFFSET = 3", "OFFSET = 4", METHODS),
    ]:
        write(files | {name: files[name].replace(old, new)})
        assert {run.hparams["method"] for run in runs if run not in current([run])} == set(stale), new


@pytest.mark.skipif(not IS_EXACT, reason="Python 3.11 does not tell which lines ran")
def test_a_batch_has_the_lines_of_its_trace_and_of_its_callbacks(project):
    text = """
import jax

def double(x):
    return x * 2

def unused(x):
    return x * 3

def job(lr=0.1):
    return {"x": jax.pure_callback(double, jax.ShapeDtypeStruct((), "float32"), lr + 4, vmap_method="sequential")}
"""
    write({"job.py": text})
    runs = launcher.sweep("job.py:job", grid="lr: [0.1, 0.2]", vmap=True, workers=1)
    for old, count in [("* 3", 2), ("* 2", 0), ("+ 4", 0)]:
        write({"job.py": text.replace(old, "- 5")})
        assert len(current(runs)) == count


@pytest.mark.parametrize(
    "start", ["os.system('true')", "subprocess.run('true')", "sys.modules['numba'] = sys"]
)
def test_any_edit_counts_if_code_may_have_run_elsewhere(project, start):
    text = f"import os, subprocess, sys\ndef unused():\n    return 1\ndef job():\n    {start}\n    return 0\n"
    write({"job.py": text})
    project.launcher("run", "job.py:job")
    write({"job.py": text.replace("return 1", "return 2")})
    assert current(launcher.load_runs("runs")) == []


def test_a_sweep_redoes_what_was_launched_with_other_jax_settings(project):
    write({"job.py": "import os\ndef job(x=0):\n    return {'wide': 'JAX_ENABLE_X64' in os.environ}"})
    attempts = []
    for value in ("1", "true", None, "0"):
        project.launcher("sweep", "job.py:job", "--grid=x: [0]", env=value and {"JAX_ENABLE_X64": value})
        attempts.append(launcher.load_runs("runs")[0]._record.attempt)
    assert attempts[0] == attempts[1] != attempts[2] == attempts[3]

import json
import shlex
import shutil
from pathlib import Path

import pytest

JOB = """
import numpy as np
import launcher

def train(scale: float = 1.0, seed: int = 0):
    offset = float(open("data.txt").read())
    launcher.current_run().log(step=3, size=scale)
    return {"loss": scale + offset, "draws": np.random.normal(size=4), "name": "a"}
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (path := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    return path


def record_run(project, *flags, job=JOB, status=0):
    project.write("train.py", job)
    project.write("data.txt", "1")
    done = project.launcher("run", "train.py:train", *flags, status=status)
    return Path(done.stdout.splitlines()[-1])


def snapshot(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")
    }


def amend(run, **fields):
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | fields))


def test_an_identical_rerun_from_any_folder_leaves_no_trace(project, scratch, tmp_path):
    run = record_run(project, "--hparams=scale: 2, seed: 5", "--keep_bits=7")
    before = snapshot(run.parent)
    done = project.launcher("rerun", run.name[:6], "--output_dir", run.parent, cwd=tmp_path)
    assert done.stdout.startswith("Identical: every bit of 4 results.")
    assert snapshot(run.parent) == before
    assert not list(scratch.iterdir())


def test_a_difference_is_measured_and_explained_and_the_old_code_comes_back(project, scratch):
    run = record_run(project)
    amend(run, packages={"numpy": "0.1"}, fused=True)
    project.write("train.py", JOB.replace("scale + offset", "scale + offset / 2"))
    lines = [line.strip() for line in project.launcher("rerun", run, status=1).stdout.splitlines()]
    assert lines[0] == "Different: 1 of 4 results."
    assert {"loss: 2.0 -> 1.5, by 0.5 (relative 0.25)", "train.py: changed"} <= set(lines)
    assert any(line.startswith("numpy: 0.1 -> ") for line in lines)
    assert any("could not be fused as the recorded run was" in line for line in lines)

    assert "loss: 2.0 -> 1.5" in project.call(*shlex.split(lines[-1])).stdout
    copy = shlex.split(next(line for line in lines if line.startswith("cp ")))
    project.call(*copy)
    assert (project.path / copy[-1] / "train.py").read_text() == JOB.lstrip("\n")


def test_inside_the_recovered_sources_they_are_what_runs_with_the_original_data(project, scratch):
    project.write("data.txt", "1")
    project.write("lib/sizes.py", "SIZE = 1")
    project.write(
        "jobs/a.py", "from lib.sizes import SIZE\ndef job(): return SIZE * int(open('data.txt').read())"
    )
    run = Path(project.launcher("run", "jobs/a.py:job").stdout.splitlines()[-1])
    project.write("lib/sizes.py", "SIZE = 22")
    (kept,) = (run.parent / ".launcher/sources").glob("*/jobs")
    text = project.launcher("rerun", run, cwd=shutil.copytree(kept.parent, project.path / "old")).stdout
    assert text.startswith("Identical") and "Code changed" not in text


def test_a_copied_project_reruns_its_own_code_and_a_stranger_of_that_name_does_not(
    project, scratch, tmp_path
):
    run = record_run(project)
    copy = shutil.copytree(project.path, tmp_path / "copy")
    (copy / "train.py").write_text(JOB.replace("scale + offset", "scale - offset"))
    assert "loss: 2.0 -> 0.0" in project.launcher("rerun", run.name, cwd=copy, status=1).stdout
    assert f"taken from {project.path / 'train.py'}." in project.launcher("rerun", run, cwd=copy).stdout


def test_changed_jax_settings_are_named_and_so_is_the_lack_of_any_cause(project, scratch):
    run = record_run(project)
    project.write("data.txt", "2")
    assert "Inputs changed\n  data.txt" in project.launcher("rerun", run, status=1).stdout
    text = project.launcher("rerun", run, env={"JAX_ENABLE_X64": "1"}, status=1).stdout
    assert "JAX settings changed\n  JAX_ENABLE_X64: (none) -> 1" in text
    run = record_run(project, job="import os\ndef train(): return os.getpid()")
    assert "Look for unseeded randomness" in project.launcher("rerun", run, status=1).stdout


def test_a_failure_is_never_identical(project, scratch):
    job = "def train():\n    open('needed')\n    return 1"
    run = record_run(project, job=job, status=1)
    assert "Failed again, with the same error" in project.launcher("rerun", run, status=1).stdout
    project.write("needed", "")
    assert "the recorded run is failed" in project.launcher("rerun", run, status=1).stdout


def test_a_moved_project_is_found_around_the_run_or_from_the_working_directory(project, scratch, tmp_path):
    name = record_run(project).name
    moved = shutil.move(project.path, tmp_path / "moved")
    assert project.launcher("rerun", moved / "runs" / name, cwd=scratch).stdout.startswith("Identical")
    apart = shutil.move(moved / "runs", tmp_path / "apart") / name
    lost = project.launcher("rerun", apart, cwd=scratch, status=2)
    assert "cannot find train.py:train" in lost.stderr and "cp -R" in lost.stderr
    assert project.launcher("rerun", apart, cwd=moved).stdout.startswith("Identical")


def test_ignored_names_are_left_out_and_a_rerun_can_be_kept(project, scratch):
    job = """
        import os, launcher
        def train():
            launcher.current_run().log(pace=os.getpid())
            return {"loss": 1, "time": {"fit": os.getpid()}, "times": 2, "AP@[.5,.95]": os.getpid()}
    """
    run = record_run(project, job=job)
    text = project.launcher("rerun", run, "--ignore=time,AP@[.5,.95],pase", status=1).stdout
    assert text.startswith("Different: 1 of 3 results.") and "Did you mean 'pace'?" in text
    flags = "--ignore=time,AP@[.5,.95],pace", "--keep=again"
    assert project.launcher("rerun", run, *flags).stdout.startswith("Identical: every bit of 2 results.")
    assert (project.path / "again" / run.name / "results.h5").exists()
    assert "is not empty" in project.launcher("rerun", run, *flags, status=2).stderr


def test_what_cannot_be_rerun_is_refused_before_the_job_starts(project, scratch):
    run = record_run(project)
    amend(run, job={"name": "__main__:train", "file": None})
    assert "from a notebook" in project.launcher("rerun", run, status=2).stderr
    (run / "results.h5").write_bytes(b"junk")
    assert "cannot be compared with" in project.launcher("rerun", run, status=2).stderr
    assert not list(scratch.iterdir())

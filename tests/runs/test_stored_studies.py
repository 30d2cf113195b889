"""Studies that earlier releases wrote. `release_1` is from commit 6b01b48, and `release_2` from effc0dd."""

import json
import math
import shutil
from pathlib import Path

import pytest

import launcher

GOLDEN = Path(__file__).parents[1] / "golden"
RELEASES = ["release_1", "release_2"]


@pytest.fixture(params=RELEASES)
def release(request, project):
    shutil.copytree(GOLDEN / request.param, project.path, dirs_exist_ok=True)
    return request.param


def listed(project, *args):
    done = project.launcher("ls", "--format=json", *args)
    assert not done.stderr
    return json.loads(done.stdout)


def stored_files(study):
    return {file: file.read_bytes() for file in Path(study).glob("[!.]*/**/*") if file.is_file()}


def test_a_study_opens_whole(project, release):
    rows = listed(project, "runs", "--sort=lr")
    assert [(row["status"], row["lr"], row["steps"], row["rate"], row["loss"]) for row in rows] == [
        ("done", 0.25, 3, 0.75, 0.140625),
        ("done", 0.5, 2, 0.5, 0.25),
        ("done", 1.0, 2, 0.5, 0.5),
    ]
    assert not any(row["stale"] for row in rows)
    if release != "release_1":  # It could not bind a field.
        assert [row["model.width"] for row in rows] == [16, 8, 8]

    [run] = launcher.load_runs("runs").where(lr=1.0, steps=2)
    assert (run.id, run.hparams["lr"], run.results["size"]) == ("2bcdbccea3e8b4e6", 1.0, 16)
    assert list(run.history["loss"]["value"]) == [1.0, 0.5]
    shown = {" ".join(line.split()) for line in project.launcher("show", run.dir).stdout.splitlines()}
    assert {"status done", "train.lr = 1.0", "decay.floor = 0.125 # default", "host host"} <= shown


def test_runs_of_a_whole_job_and_of_a_notebook_open(project, release, record):
    runs = launcher.load_runs("fused")
    assert {run.hparams["x"]: run.results["y"] for run in runs} == pytest.approx(
        {x: 2 * math.sin(x) for x in (0.5, 1.0, 1.5, 2.0)}
    )
    [whole] = runs.where(x=1.0)
    shown = " ".join(project.launcher("show", whole.dir).stdout.split())
    assert record(whole)["fused"] and f"fused {'yes' if release == 'release_1' else 'whole job'}" in shown
    assert [(row["x"], row["value"]) for row in listed(project, "notebook")] == [(3, 10)]
    assert launcher.load_runs("notebook")[0].results["value"] == 10


@pytest.mark.parametrize(
    ("study", "command", "count"),
    [
        ("runs", ["launcher", "sweep", "job.py:train", "--grid=lr: [0.5, 1.0]"], 2),
        (
            "fused",
            ["launcher", "sweep", "job.py:wave", "--grid=x: [0.5, 1.0, 1.5, 2.0]", "--output_dir=fused"],
            4,
        ),
        ("notebook", ["python", "-c", (GOLDEN / "release_1/notebook.py").read_text()], 1),
    ],
    ids=["runs", "fused", "notebook"],
)
def test_a_sweep_finds_the_finished_runs_by_their_ids_and_skips_them(project, release, study, command, count):
    before = stored_files(study)
    if (release, study) == ("release_1", "notebook"):  # Nothing shows that its code is the present one.
        assert "1 to run (1 stale)" in project.call(*command).stderr
        return
    assert f"{count} already done" in project.call(*command).stderr
    assert stored_files(study) == before


def test_a_run_that_bound_a_field_keeps_its_id(project):
    shutil.copytree(GOLDEN / "release_2", project.path, dirs_exist_ok=True)
    run = launcher.run("job.py:train", "model.width: 16, decay.rate: 0.75, steps: 3")
    assert run.id == "27e4907d856e410c" and (run.dir / "previous/1/results.h5").exists()


def test_checkpoints_that_a_hidden_cache_has_tainted_are_not_resumed(project):
    shutil.copytree(GOLDEN / "release_1", project.path, dirs_exist_ok=True)
    [tainted] = launcher.load_runs("tainted").where("error: HiddenCache")
    assert (tainted.hparams["by"], tainted.checkpoints.restore().state) == (3.0, {"by": 2.0})
    runs = launcher.sweep("job.py:remembers", grid="scale.by: [2.0, 3.0]", output_dir="tainted", workers=1)
    assert [(run.status, run.metrics["by"]) for run in runs] == [("done", 2.0), ("done", 3.0)]
    assert list((tainted.dir / "previous/1/checkpoints").iterdir())


def test_format_3_needs_only_its_records_for_a_table(project):
    shutil.copytree(GOLDEN / "study_v3", project.path, dirs_exist_ok=True)
    for file in Path("runs").glob("*/*.gin"):
        file.unlink()
    rows = listed(project, "runs", "--sort=lr")
    assert [(row["id"], row["lr"], row["steps"], row["rate"], row["model.width"]) for row in rows] == [
        ("cedfc34edd51c05f", 0.25, 3, 0.5, 8),
        ("7bda361cf74a9ce9", 0.5, 2, 0.75, 16),
    ]


def test_a_default_that_has_changed_since_an_earlier_release_gets_a_column(project, release):
    project.write("job.py", Path("job.py").read_text().replace("floor=0.125", "floor=0.0"))
    launcher.run("job.py:train", "lr: 2.0")
    rows = sorted(listed(project, "runs"), key=lambda row: row["lr"])
    assert [row["floor"] for row in rows] == [0.125, 0.125, 0.125, 0.0]
    assert not {"clip", "name", "shape", "model.depth"} & rows[0].keys()


def test_an_accepted_run_of_an_earlier_release_keeps_its_defaults(project, release):
    before = listed(project, "runs")
    project.write("job.py", Path("job.py").read_text() + "EDITED = 1\n")
    assert launcher.accept("runs") == 3
    assert listed(project, "runs") == before


@pytest.mark.parametrize(
    ("name", "old", "new", "stale"),
    [
        ("job.py", "+= 2", "+= 3", ["b"]),
        ("job.py", "    return", "    elif method == 'c':\n        value += 3\n    return", []),
        ("data.txt", "5", "6", ["a", "b"]),
        ("images/2.txt", "", "x", ["a", "b"]),
        ("log.txt", "a", "c", []),
    ],
)
def test_the_lists_of_lines_and_inputs_of_format_1_are_read(project, name, old, new, stale):
    shutil.copytree(GOLDEN / "used_v1", project.path, dirs_exist_ok=True)
    file = Path(name)
    file.write_text((file.read_text() if old else "").replace(old, new))
    assert sorted(run.hparams["method"] for run in launcher.load_runs("runs").where(stale=True)) == stale

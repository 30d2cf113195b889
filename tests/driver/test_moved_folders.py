"""A script that is in no project keeps its runs when its folder is renamed, and never gets another folder's."""

import json
import os
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.runs.script_folders import ScriptFolder, birth, script_folders
from launcher.runs.stale.staleness import Staleness

TRAIN = """
import launcher
from sizes import size

def train(epochs=1):
    here = launcher.current_run()
    saved = here.checkpoints.restore()
    here.checkpoints.save(epochs, 0.5)
    return {"size": size(), "resumed": bool(saved)}
"""
SIZES = "import gin\n@gin.configurable\ndef size(width=1):\n    return width * %d\n"


@pytest.fixture(autouse=True)
def top(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(folder, factor=1):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "train.py").write_text(TRAIN)
    Path(folder, "sizes.py").write_text(SIZES % factor)


def run(folder, study, **keywords):
    return launcher.run(f"{folder}/train.py:train", "size.width: 2", output_dir=study, **keywords)


def forget_folders(study):
    """Makes the study one of a release that took no notes."""
    shutil.rmtree(Path(study, ".launcher/folders"))


def stale(study):
    return [run.id for run in launcher.load_runs(study).where(stale=True)]


def copy_and_delete(old, new):
    """As a move to another disk does."""
    shutil.copytree(old, new)
    shutil.rmtree(old)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("transfer", [os.renames, shutil.copytree, copy_and_delete])
def test_a_folder_that_holds_its_study_keeps_its_ids_also_after_an_edit(transfer, is_old):
    write("paper")
    first = run("paper", "paper/runs")
    if is_old:
        forget_folders("paper/runs")
    for factor, (old, new) in enumerate([("paper", "second"), ("second", "deep/third")], 2):
        transfer(old, new)
        assert not stale(f"{new}/runs")
        write(new, factor)
        assert stale(f"{new}/runs") == [first.id]
        again = run(new, f"{new}/runs")
        assert (again.id, again.metrics["size"]) == (first.id, 2 * factor) and not stale(f"{new}/runs")


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("transfer", [os.renames, copy_and_delete])
def test_a_folder_with_the_same_sources_finds_its_runs_in_a_shared_study(transfer, is_old):
    write("a", 1), write("b", 2)
    ids = [run(folder, "runs").id for folder in "ab"]
    if is_old:
        forget_folders("runs")
    transfer("a", "far/c"), transfer("b", "far/a")
    assert [run(folder, "runs").id for folder in ("far/c", "far/a")] == ids
    write("far/c", 3)
    assert stale("runs") == ids[:1] and run("far/c", "runs").id == ids[0]


def test_a_folder_that_is_renamed_and_edited_at_once_is_known_by_its_inode(top):
    if not birth(top):
        pytest.skip("this file system does not tell when a folder was made")
    write("a")
    first = run("a", "runs")
    os.rename("a", "b")
    write("b", 2), write("a", 3)
    assert run("a", "runs").id != first.id and stale("runs") == [first.id]
    os.renames("b", "far/c")
    assert run("far/c", "runs").id == first.id


@pytest.mark.parametrize("is_old", [False, True])
def test_a_new_folder_does_not_get_the_runs_of_a_deleted_one_or_of_its_original(is_old):
    write("a", 1)
    first = run("a", "runs")
    if is_old:
        forget_folders("runs")
    shutil.copytree("a", "copy")
    copied = run("copy", "runs")
    shutil.rmtree("a"), write("b", 2)
    assert len({first.id, copied.id, run("b", "runs").id}) == 3 and not stale("runs")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_study_inside_one_folder_does_not_give_it_the_runs_of_another(is_old):
    write("a", 1), write("b", 2)
    ids = [run(folder, "a/runs").id for folder in "ab"]
    if is_old:
        forget_folders("a/runs")
    os.rename("b", "c")
    assert run("a", "a/runs").id == ids[0] and not stale("a/runs")
    assert run("c", "a/runs").id == ids[1]


def test_a_study_that_is_moved_alone_stays_its_scripts():
    write("a", 1), write("b", 2)
    first = run("a", "a/runs")
    os.rename("a/runs", "b/runs")
    assert not stale("b/runs") and run("b", "b/runs").id != first.id == run("a", "b/runs").id


def test_two_folders_of_one_name_stay_apart_unless_one_is_a_copy():
    write("x/src", 1), write("y/src", 2), write("z/src", 1)
    x, y, z = (run(f"{name}/src", "runs") for name in "xyz")
    assert x.id == z.id != y.id == run("y/src", "runs").id
    assert y._record.job.name == "src~2/train.py:train" and not stale("runs")


def test_runs_from_before_and_after_a_renaming_have_one_version_only_if_their_sources_are_equal():
    write("a", 1)
    run("a", "a/runs")
    os.rename("a", "b")
    launcher.run("b/train.py:train", "epochs: 2", output_dir="b/runs")
    write("b", 2)
    launcher.run("b/train.py:train", "epochs: 3", output_dir="b/runs")
    write("b", 3)
    staleness = Staleness()
    runs = sorted(launcher.load_runs("b/runs"), key=lambda run: run._record.started)
    first, second, third = (staleness.version(run.dir, run._record) for run in runs)
    assert "" != first == second != third


def test_data_still_counts_after_an_acceptance_a_resumption_and_several_moves():
    Path("a").mkdir()
    Path("a/data.txt").write_text("1")
    Path("a/train.py").write_text(
        "import pathlib, launcher\n"
        "def train():\n"
        "    if not (state := launcher.current_run().dir / 'state').exists():\n"
        "        state.write_text(pathlib.Path(__file__).with_name('data.txt').read_text())\n"
        "        raise KeyboardInterrupt\n"
        "    return int(state.read_text())\n"
    )
    with pytest.raises(KeyboardInterrupt):
        launcher.run("a/train.py:train", output_dir="a/runs")
    os.renames("a", "far/b")
    Path("far/b/data.txt").write_text("01")
    assert launcher.accept("far/b/runs") == 1
    os.rename("far/b", "c")
    done = launcher.run("c/train.py:train", output_dir="c/runs")
    os.rename("c", "d")
    assert not stale("d/runs")
    Path("d/data.txt").write_text("222")
    assert stale("d/runs") == [done.id]


def test_the_commands_work_in_a_renamed_folder(project):
    Path("pyproject.toml").unlink()
    write("paper")
    sweep = "sweep", "train.py:train", "--grid=size.width: [2, 3]", "--workers=1"
    project.launcher(*sweep, cwd="paper")
    first = run("paper", "paper/runs")
    child = launcher.run("paper/train.py:train", "epochs: 2", output_dir="paper/before", parent=first)
    os.rename("paper", "final")
    assert "2 already done" in project.launcher(*sweep, cwd="final").stderr
    parent = f"final/runs/{first.id}"
    for study in ("final/before", "final/after"):
        again = launcher.run("final/train.py:train", "epochs: 2", output_dir=study, parent=parent)
        assert again.metrics["resumed"] and (again.id == child.id) == (study == "final/before")
    assert project.launcher("rerun", again.dir).stdout.startswith("Identical")


def test_a_command_that_runs_nothing_makes_no_study(project):
    Path("pyproject.toml").unlink()
    write(".")
    with pytest.raises(ValueError, match="no parameter"):
        launcher.run("train.py:train", "epoks: 1")
    assert not Path("runs").exists()


def test_the_stored_note_is_read_and_a_damaged_one_is_replaced(top):
    (notes := top / "runs/.launcher/folders").mkdir(parents=True)
    golden = Path(shutil.copy(Path(__file__).parents[1] / "golden/folder_v1.json", notes))
    stored = ScriptFolder(
        "paper", "/home/me/final", "train.py", "/home/me/final/runs", "12 1700000000.000000001"
    )
    assert script_folders(top / "runs") == [stored]
    write("a")
    first = run("a", "runs")
    for note in notes.iterdir():
        note.write_text("{")
    os.rename("a", "b")
    assert run("b", "runs").id == first.id
    golden.write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="Upgrade launcher"):
        run("b", "runs")

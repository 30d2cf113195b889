import math
import os
import shutil
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import pytest

from launcher import Checkpoints, load_pytree
from launcher.errors import BadFile, UsageError
from launcher.storage.checkpoints import ReadOnlyCheckpoints
from launcher.storage.files.paths import list_names

GOLDEN = Path(__file__).parents[1] / "golden" / "run_v1" / "checkpoints"


def saved(directory, metrics, **options):
    checkpoints = Checkpoints(directory, **options)
    for step, metric in enumerate(metrics):
        checkpoints.save(step, {"w": np.full(100, step)}, metric=metric)
    return checkpoints


def steps(directory):
    return [int(name.split("step")[1].split("_")[0].removesuffix(".h5")) for name in list_names(directory)]


def file_of(directory, step):
    [file] = directory.glob(f"*_step{step}[_.]*")
    return file


def test_with_nothing_saved_there_is_nothing_to_restore_and_no_folder(tmp_path):
    checkpoints = Checkpoints(tmp_path / "absent")
    assert [checkpoints.restore(which) for which in ("latest", "best", 3)] == [None] * 3
    assert os.listdir(tmp_path) == []


def test_a_checkpoint_gives_back_what_was_saved_and_is_a_pytree_file(tmp_path):
    Checkpoints(tmp_path).save(
        jnp.int32(7), {"w": jnp.ones(2)}, jnp.float32(0.5), metadata={"epoch": (1, "a")}
    )
    found = Checkpoints(tmp_path).restore(like={"w": jnp.zeros(2)})
    assert (found.step, found.metric, found.metadata) == (7, 0.5, {"epoch": (1, "a")})
    assert (type(found.step), type(found.metric)) == (int, float)
    assert found.state["w"].tolist() == load_pytree(file_of(tmp_path, 7))["w"].tolist() == [1, 1]


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_the_last_few_and_the_best_are_kept_and_nan_is_never_best(tmp_path, mode, best):
    metrics = [math.nan, 0.5, -1e-20, -1e-20, math.inf, None, math.nan, 3]
    saved(tmp_path, metrics, keep=2, mode=mode)
    assert steps(tmp_path) == [best, 6, 7]
    reopened = Checkpoints(tmp_path, mode=mode)
    assert [reopened.restore(which).state["w"][0] for which in ("best", "latest", 6)] == [best, 7, 6]


def test_without_a_mode_both_ends_are_kept_and_restore_chooses(tmp_path):
    checkpoints = saved(tmp_path, [0.5, 0.1, 0.95, 0.8, 0.7, None], keep=1)
    assert steps(tmp_path) == [1, 2, 5]
    assert [checkpoints.restore("best", mode=mode).step for mode in (None, "min", "max")] == [1, 1, 2]
    checkpoints.save(6, 0, metric=0.6, mode="max")
    checkpoints.save(7, 0)
    assert checkpoints.restore("best").step == 2


def test_saving_a_step_again_replaces_it_and_an_earlier_step_becomes_the_latest(tmp_path):
    checkpoints = saved(tmp_path, [3, 1, 2, 4])
    checkpoints.save(1, "again", metric=5)
    assert steps(tmp_path) == [2, 3, 1]
    assert (checkpoints.restore().state, checkpoints.restore("best").step) == ("again", 2)


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    for name in ("notes.txt", "1_step1.h5.bak", "1_step1_minimal.h5"):
        (tmp_path / name).touch()
    assert saved(tmp_path, [None] * 3, keep=1).restore().step == 2
    assert len(os.listdir(tmp_path)) == 4


def truncate(file):
    file.write_bytes(file.read_bytes()[:-10])


def flip_a_weight(file):
    with h5py.File(file, "r+") as opened:
        opened["arrays/0"][50] = -1


@pytest.mark.parametrize("damage", [truncate, flip_a_weight])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_only_for_resuming(tmp_path, damage):
    checkpoints = saved(tmp_path, [3, 2, 1], keep=2)
    damage(file_of(tmp_path, 2))
    with pytest.warns(UserWarning, match=r"step2.*Restored step 1 instead"):
        assert checkpoints.restore().state["w"].tolist() == [1] * 100
    for reader, which in ((checkpoints, "best"), (ReadOnlyCheckpoints(tmp_path), "latest")):
        with pytest.raises(BadFile, match=r"step2.*restore a step among \[0, 1\]"):
            reader.restore(which)
    with pytest.raises(BadFile, match="step2"):
        checkpoints.restore(2)
    checkpoints.save(3, {"w": np.ones(100)}, metric=9)
    assert steps(tmp_path) == [1, 3]


def test_when_all_are_damaged_the_job_does_not_silently_start_afresh(tmp_path):
    checkpoints = saved(tmp_path, [None, None])
    for file in tmp_path.iterdir():
        truncate(file)
    with pytest.raises(BadFile, match=r"No checkpoint could be restored.*step1.*step0"):
        checkpoints.restore()


def test_a_wrong_template_or_a_newer_format_is_not_taken_for_damage(tmp_path):
    checkpoints = saved(tmp_path, [None])
    checkpoints.save(1, {"w": np.ones(3, int)})
    with pytest.raises(UsageError, match=r"\(3,\).*\(100,\)"):
        checkpoints.restore(like={"w": np.ones(100, int)})
    with h5py.File(file_of(tmp_path, 1), "r+") as file:
        file.attrs["launcher_pytree_format"] = 2
    with pytest.raises(UsageError, match="newer launcher"):
        checkpoints.restore()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda folder: Checkpoints(folder, keep=0), "keep must be at least 1"),
        (lambda folder: Checkpoints(folder, mode="best"), "'min' or 'max'"),
        (lambda folder: Checkpoints(folder).restore("last"), "'latest', 'best' or a step"),
        (lambda folder: Checkpoints(folder).restore(5), r"no checkpoint of step 5.*\[0, 1\]"),
        (lambda folder: Checkpoints(folder).restore("best"), "none has a metric"),
        (lambda folder: Checkpoints(folder, mode="max").restore("best"), "ranked with mode='min'"),
        (lambda folder: Checkpoints(folder, 1, "max").save(2, 0, metric=1), "ranked with mode='min'"),
        (lambda folder: Checkpoints(folder).restore("best", mode="max"), "ranked with mode='min'"),
        (lambda folder: Checkpoints(folder).restore("best", mode="high"), "'min' or 'max'"),
        (lambda folder: Checkpoints(folder).save({"w": 1}, 2), "step must be an integer"),
        (lambda folder: Checkpoints(folder).save(2.5, 0), "step must be an integer"),
        (lambda folder: Checkpoints(folder).save(2, 0, metric=np.ones(2)), "one real number"),
        (lambda folder: Checkpoints(folder, keep=1).save(2, object()), "Cannot save"),
    ],
)
def test_a_mistake_is_explained_and_loses_nothing(tmp_path, mistake, message):
    saved(tmp_path, [math.nan, None], mode="min")
    with pytest.raises(UsageError, match=message):
        mistake(tmp_path)
    assert steps(tmp_path) == [0, 1]


def test_the_golden_checkpoint_still_loads(tmp_path):
    found = Checkpoints(shutil.copytree(GOLDEN, tmp_path / "copy")).restore("best")
    assert (found.step, found.state["w"].tolist(), found.metric, found.metadata) == (1, [1, 2], 0.5, {"a": 1})


def test_a_save_without_a_mode_goes_on_from_the_names_of_both_formats(tmp_path):
    first = Checkpoints(shutil.copytree(GOLDEN, tmp_path / "first"), keep=1)
    first.save(2, 0, metric=0.75)
    assert first.restore("best").step == 1
    second = Checkpoints(shutil.copytree(GOLDEN.parents[1] / "checkpoints_v2", tmp_path / "second"), keep=1)
    second.save(3, 3, metric=0.5)
    assert [second.restore("best", mode=mode).state for mode in ("min", "max")] == [0, 1]


def test_checkpoints_on_an_object_store(s3_url):
    assert Checkpoints(s3_url).restore() is None
    saved(s3_url, [2, 1e20, 1, 3, 4], keep=1, mode="max")
    assert steps(s3_url) == [1, 4]
    reopened = Checkpoints(s3_url, mode="max")
    assert [reopened.restore(which).state["w"][0] for which in ("best", "latest")] == [1, 4]

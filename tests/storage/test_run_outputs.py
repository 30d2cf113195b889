import contextlib
import os
import shutil
import threading
import time
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from launcher import Checkpoints, H5Logger, delete_device_buffers, h5_to_dict
from launcher.errors import UsageError
from launcher.storage.files.paths import as_path
from launcher.storage.metrics import recorder
from launcher.storage.metrics.run_log import read_history
from launcher.storage.run_outputs import RunOutputs

GOLDEN = Path(__file__).parents[1] / "golden" / "run_v1"


def series(folder):
    history = read_history(folder / "metrics.h5")
    return {
        name: list(zip(*(rows[part].tolist() for part in ("step", "value")), strict=True))
        for name, rows in history.items()
    }


def test_metrics_keep_their_own_steps_and_close_gives_the_last_scalars(tmp_path):
    outputs = RunOutputs(tmp_path)
    for step in range(4):
        outputs.log(step=jnp.int32(10 * step), loss=jnp.float32(step), curve=[step, 0])
        if step % 2:
            outputs.log(eval={"phase": f"p{step}", "step": step, "value": True}, **{"loss/held_out": 0.5})
    last = outputs.close()
    assert last == {"loss": 3.0, "eval/phase": "p3", "eval/step": 3, "eval/value": True, "loss/held_out": 0.5}
    assert list(map(type, last.values())) == [float, str, int, bool, float]
    assert series(tmp_path) == {
        "loss": [(0, 0), (10, 1), (20, 2), (30, 3)],
        "curve": [(10 * step, [step, 0]) for step in range(4)],
        "eval/phase": [(0, "p1"), (1, "p3")],
        "eval/step": [(0, 1), (1, 3)],
        "eval/value": [(0, True), (1, True)],
        "loss/held_out": [(0, 0.5), (1, 0.5)],
    }
    assert h5_to_dict(tmp_path / "metrics.h5")["curve"]["value"].shape == (4, 2)


def test_an_unused_log_costs_no_import_file_or_thread(project):
    code = """if True:
        import pathlib, sys, threading
        from launcher.storage.run_outputs import RunOutputs
        from launcher.storage.metrics.run_log import read_history
        outputs = RunOutputs(pathlib.Path("run"))
        assert threading.active_count() == 1 and outputs.close() == {}
        assert not {"numpy", "h5py", "jax"} & set(sys.modules)
        assert read_history("run/metrics.h5") == {} and not pathlib.Path("run").exists()
        outputs = RunOutputs(pathlib.Path("run"))
        outputs.log(x=1)
        outputs.checkpoints.save(0, [1])
        assert outputs.close() == {"x": 1} and threading.active_count() == 1
        assert read_history("run/metrics.h5")["x"]["value"] == [1] and "jax" not in sys.modules
    """
    project.python("-c", code)


def test_without_a_folder_everything_works_and_nothing_is_written(project):
    outputs = RunOutputs(None)
    outputs.log(step=0, loss=jnp.float32(2))
    outputs.checkpoints.save(0, {"w": 1}, metric=2)
    assert outputs.checkpoints.restore() is None
    assert outputs.close() == {"loss": 2}
    assert os.listdir() == ["pyproject.toml"]


def test_rows_reach_the_file_while_the_job_is_quiet(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "FLUSH_SECONDS", 0.02)
    outputs = RunOutputs(tmp_path)
    outputs.log(loss=1.5)
    deadline = time.monotonic() + 60
    while not series(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert series(tmp_path) == {"loss": [(0, 1.5)]}
    outputs.close()


@pytest.fixture(scope="module")
def slow():
    """Returns its argument, after enough work that JAX hands it to another thread."""

    @jax.jit
    def slow(x):
        busy = jax.lax.fori_loop(0, 200, lambda _, y: jnp.sin(y), jnp.full(20_000, x, "f4"))
        return jnp.where(busy.max() > 5, 0, x)

    return slow


def test_logging_does_not_wait_for_the_device_and_survives_donation(tmp_path, slow):
    outputs = RunOutputs(tmp_path)
    donate = jax.jit(lambda x: x + 1, donate_argnums=0)
    overtook = []
    # On a loaded machine the device may get there first, which says nothing either way.
    while len(overtook) < 20 and not any(overtook):
        value = slow(jnp.int32(len(overtook)))
        outputs.log(step=value, x=value)
        overtook.append(not value.is_ready())
        donate(value)
        assert value.is_deleted()
    outputs.close()
    assert any(overtook)
    assert series(tmp_path) == {"x": [(step, step) for step in range(len(overtook))]}


def test_logged_values_survive_a_cleanup_context(tmp_path, slow):
    outputs = RunOutputs(tmp_path)
    with delete_device_buffers():
        outputs.log(x=jnp.int32(1).block_until_ready())
        outputs.log(x=slow(jnp.int32(2)))
    assert outputs.close() == {"x": 2}
    assert series(tmp_path) == {"x": [(0, 1), (1, 2)]}


def test_a_value_whose_computation_fails_never_stops_the_log(tmp_path, slow):
    def fail(x):
        raise ArithmeticError("on the device")

    outputs = RunOutputs(tmp_path)
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # If the failure is already known.
        outputs.log(x=jax.jit(lambda x: jax.pure_callback(fail, x, x))(slow(jnp.int32(1))))
    outputs.log(x=2)
    assert outputs.close() == {"x": 2}
    assert series(tmp_path) == {"x": [(0, 2)]}


def test_a_mistake_is_raised_by_the_call_that_makes_it(tmp_path, slow):
    outputs = RunOutputs(tmp_path)
    outputs.log(x=slow(jnp.int32(1)))
    with pytest.raises(UsageError, match=r"'x' with shape \(2,\)"):
        outputs.log(y=1, x=jnp.ones(2))
    with pytest.raises(UsageError, match="tracer"):
        jax.jit(lambda x: outputs.log(x=x))(1)
    for step in ("3", [1, 2], float("nan"), True, {"loss": 1.0}):
        with pytest.raises(UsageError, match="step must be one finite number"):
            outputs.log(step, x=1)
    outputs.close()
    assert series(tmp_path) == {"x": [(0, 1)]}


def test_threads_can_log_at_once(tmp_path):
    outputs = RunOutputs(tmp_path)
    threads = [threading.Thread(target=lambda: [outputs.log(x=1) for _ in range(200)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    outputs.close()
    assert series(tmp_path) == {"x": [(step, 1) for step in range(600)]}


def test_a_failed_write_warns_and_is_tried_again(tmp_path, caplog):
    outputs = RunOutputs(tmp_path / "run")
    outputs.log(x=1)
    (tmp_path / "run").touch()
    Checkpoints(tmp_path / "elsewhere").save(0, 0)
    assert "Could not write" in caplog.text
    (tmp_path / "run").unlink()
    outputs.log(x=2)
    outputs.close()
    assert series(tmp_path / "run") == {"x": [(0, 1), (1, 2)]}


def train(folder, *, style, explicit, stop=None, flushed=True):
    """A job that saves every fourth step. If it stops, `folder` is left as a kill would leave it."""
    outputs = RunOutputs(folder)
    checkpoints = outputs.checkpoints
    if style == "own checkpoints":
        checkpoints = Checkpoints(folder / "checkpoints", mode="max")

    def log(step, **values):
        outputs.log(step if explicit else None, **values)

    if style == "logs before restoring":
        log(-1, score=0)
    found = None if style == "never restores" else checkpoints.restore()
    if style == "logs after restoring":
        log(-1, score=0)
    start = 0 if found is None else found.step + (style != "repeats the step")
    for step in range(start, 12):
        if step == stop:
            break
        if style in ("logs after saving", "repeats the step") and step % 4 == 3:
            checkpoints.save(step, step, metric=step % 5)
        log(step, loss=step * 2, tag=f"s{step}")
        if style == "many rows a step":
            log(step // 3, epoch=step)
        if step % 3 == 0:
            log(step, score=step)
        if style not in ("logs after saving", "repeats the step") and step % 4 == 3:
            checkpoints.save(step, step, metric=step % 5)
    if stop is None:
        log(12, score=checkpoints.restore("best").state)
    elif not flushed:
        shutil.copytree(folder, folder.with_name("killed"))
        outputs.close()
        shutil.rmtree(folder)
        folder.with_name("killed").rename(folder)
    return outputs.close()


BOTH = ["plain", "own checkpoints", "never restores", "logs before restoring", "repeats the step"]
EXPLICIT = ["logs after saving", "logs after restoring", "many rows a step"]


@pytest.mark.parametrize(
    ("style", "explicit"), [(style, True) for style in BOTH + EXPLICIT] + [(style, False) for style in BOTH]
)
@pytest.mark.parametrize("flushed", [True, False])
def test_a_resumed_log_equals_an_undisturbed_one(tmp_path, monkeypatch, style, explicit, flushed):
    monkeypatch.setattr(recorder, "FLUSH_SECONDS", 600)
    expected = train(tmp_path / "calm", style=style, explicit=explicit)
    (tmp_path / "run").mkdir()
    for stop in (2, 7, 11):
        train(tmp_path / "run", style=style, explicit=explicit, stop=stop, flushed=flushed)
    assert train(tmp_path / "run", style=style, explicit=explicit) == expected
    assert series(tmp_path / "run") == series(tmp_path / "calm")
    assert [step for step, _ in series(tmp_path / "run")["loss"]] == list(range(12))


def run_script(folder, script, stop=None):
    """Does each ("log", step, value) and ("save", step). Before the index `stop`, it is as if killed.

    A resume goes on after the last save, and after any ("late", step, value) that was logged behind it.
    """
    outputs = RunOutputs(folder)
    found = outputs.checkpoints.restore()
    for index in range(found.state if found else 0, len(script) if stop is None else stop):
        action, step, *value = script[index]
        if action == "save":
            is_late = script[index + 1 :] and script[index + 1][0] == "late"
            outputs.checkpoints.save(step, index + 1 + bool(is_late))
        else:
            outputs.log(step, x=value[0])
    if stop is None:
        return outputs.close()
    killed = folder.with_name("killed")
    shutil.copytree(folder, killed) if folder.exists() else killed.mkdir()
    outputs.close()
    shutil.rmtree(folder, ignore_errors=True)
    return killed.rename(folder)


def epochs(steps, value=lambda epoch, step: 10 * epoch + step, late=False):
    script = []
    for epoch, some in enumerate(steps):
        rows = [("log", step, value(epoch, step)) for step in some]
        save = ("save", epoch)
        script += [*rows[:-1], save, ("late", *rows[-1][1:])] if late else [*rows, save]
    return script


SCRIPTS = {
    "steps restart": epochs([range(3)] * 3),
    "steps restart and the value is constant": epochs([range(3)] * 2, lambda epoch, step: 1),
    "epochs grow": epochs([range(1), range(2), range(3)]),
    "one row an epoch": epochs([[0]] * 3),
    "some steps of each epoch": epochs([[0, 2, 4], [1, 3], [3], [0, 5]]),
    "steps fall": epochs([[9, 8], [7, 6]]),
    "steps restart and the last is logged after saving": epochs([range(3)] * 3, late=True),
    "saves the epoch and then logs": epochs([range(3), range(3, 6)], late=True),
    "saves the next step and then logs": [row for i in range(4) for row in [("save", i + 1), ("late", i, i)]],
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_kill_anywhere_leaves_the_same_log_however_steps_are_counted(tmp_path, monkeypatch, name):
    monkeypatch.setattr(recorder, "FLUSH_SECONDS", 600)
    script = SCRIPTS[name]
    rows = [tuple(row) for action, *row in script if action != "save"]
    for stop in range(1, len(script) + 1):
        if stop < len(script) and script[stop][0] == "late":
            continue  # The job itself would never log that row.
        folder = tmp_path / str(stop)
        run_script(folder, script, stop)
        assert run_script(folder, script) == {"x": rows[-1][1]}
        assert series(folder) == {"x": rows}, stop


@pytest.mark.parametrize(
    "resumed",
    [
        [("log", 0, 99)],  # The score of the restored state, logged as if it were the initial one.
        [("log", 2, 99)],
        [("log", 2, 99), ("save", 2)],
        [("log", 1, 99), ("log", 2, 99)],
    ],
)
def test_a_covered_step_that_is_logged_again_keeps_its_first_value(tmp_path, resumed):
    first = [("log", 0, 0), ("log", 1, 1), ("log", 2, 2), ("save", 2), ("log", 3, 3), ("log", 4, 4)]
    run_script(tmp_path, first)
    run_script(tmp_path, first[:4] + resumed + first[4:])
    assert series(tmp_path) == {"x": [(step, step) for step in range(5)]}


def test_the_log_follows_a_fallback_to_an_earlier_checkpoint(tmp_path):
    train(tmp_path / "calm", style="plain", explicit=False)
    train(tmp_path / "run", style="plain", explicit=False, stop=10)
    max((tmp_path / "run" / "checkpoints").iterdir()).write_bytes(b"")
    with pytest.warns(UserWarning, match="Restored step 3"):
        train(tmp_path / "run", style="plain", explicit=False)
    assert series(tmp_path / "run") == series(tmp_path / "calm")


def test_a_job_that_resumes_by_its_own_means_keeps_the_earlier_steps(tmp_path):
    for attempt, steps in enumerate([range(5), range(3, 4)]):
        outputs = RunOutputs(tmp_path)
        for step in steps:
            outputs.log(step, x=attempt, reshaped=np.zeros(attempt + 1))
        outputs.close()
    assert series(tmp_path) == {"x": [(0, 0), (1, 0), (2, 0), (3, 1)], "reshaped": [(3, [0, 0])]}
    assert RunOutputs(tmp_path).close() == {"x": 1}


def test_another_runs_checkpoint_does_not_move_the_log(tmp_path):
    train(tmp_path / "pretrained", style="plain", explicit=False)
    train(tmp_path / "run", style="plain", explicit=False, stop=2)
    outputs = RunOutputs(tmp_path / "run")
    Checkpoints(tmp_path / "pretrained" / "checkpoints").restore()
    outputs.log(loss=9)
    outputs.close()
    assert series(tmp_path / "run")["loss"] == [(0, 9)]


def test_a_file_that_is_not_a_log_stays_until_the_job_logs_and_is_then_kept(tmp_path, caplog):
    H5Logger(tmp_path / "metrics.h5").append_and_write(own=1)
    with pytest.raises(UsageError, match=r"metrics\.h5 is not a run's log"):
        series(tmp_path)
    assert RunOutputs(tmp_path).close() == {}
    assert os.listdir(tmp_path) == ["metrics.h5"]
    outputs = RunOutputs(tmp_path)
    outputs.log(x=1)
    outputs.close()
    assert "kept as .old" in caplog.text
    assert (series(tmp_path), h5_to_dict(tmp_path / "metrics.h5.old")) == ({"x": [(0, 1)]}, {"own": 1})


def test_the_golden_run_resumes_and_a_newer_log_is_refused(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / GOLDEN.name)
    assert series(folder) == {"loss": [(0, 1.0), (1, 0.5), (2, 0.25)], "eval/phase": [(0, "warm")]}
    outputs = RunOutputs(folder)
    outputs.checkpoints.restore()
    outputs.log(loss=0.125)
    outputs.close()
    assert series(folder)["loss"] == [(0, 1.0), (1, 0.5), (2, 0.125)]
    with h5py.File(folder / "metrics.h5", "r+") as file:
        file.attrs.update(launcher_log_format=3, launcher_plain_format=3)
    for read in (read_history, h5_to_dict):
        with pytest.raises(UsageError, match="has format 3"):
            read(folder / "metrics.h5")


def test_resuming_on_an_object_store(s3_url, tmp_path):
    folder = as_path(s3_url)
    assert series(folder) == {}
    train(folder, style="plain", explicit=False, stop=6)
    assert train(folder, style="plain", explicit=False) == train(tmp_path, style="plain", explicit=False)
    assert series(folder) == series(tmp_path)

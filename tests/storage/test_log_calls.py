"""The time and the call of each logged row."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import launcher
from launcher.errors import UsageError
from launcher.job.current import RunContext, running
from launcher.storage.metrics import clock
from launcher.storage.metrics.pairing import partners, positions
from launcher.storage.metrics.run_log import read_history
from launcher.storage.run_outputs import RunOutputs

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def now(monkeypatch):
    """The log's clock, which the test moves."""
    now = SimpleNamespace(seconds=1000.0)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def stamped(folder):
    return read_history(folder / "metrics.h5", stamps=True)


def logged(folder, rows):
    outputs = RunOutputs(folder)
    for row in rows:
        outputs.log(**row)
    outputs.close()
    return stamped(folder)


def attempt(folder, now, until, *, own_start=None):
    """A job that takes 5 seconds to start and 1 for each step, and saves half a second after step 2."""
    now.seconds += 500
    outputs = RunOutputs(folder)
    now.seconds += 5
    saved = outputs.checkpoints.restore() if own_start is None else None
    for step in range(saved.step + 1 if saved else own_start or 0, until):
        now.seconds += 1
        outputs.log(step=step, loss=1.0)
        if step == 2:
            now.seconds += 0.5
            outputs.checkpoints.save(step, {})
    outputs.checkpoints.restore()  # As to evaluate it, which must not turn the clock back.
    outputs.log(end=1)
    outputs.close()
    return stamped(folder)


def test_time_goes_on_from_the_checkpoint_in_a_resumed_run_and_in_a_child(tmp_path, now):
    assert attempt(tmp_path / "run", now, 5)["loss"]["time"].tolist() == [6, 7, 8, 9.5, 10.5]
    shutil.copytree(tmp_path / "run", tmp_path / "child")
    for name in ("run", "child"):
        log = attempt(tmp_path / name, now, 6)
        assert log["loss"]["time"].tolist() == [6, 7, 8, 9.5, 10.5, 11.5]
        assert log["end"]["time"].tolist() == [11.5]
        assert (np.diff(log["loss"]["call"]) > 0).all()


def test_a_job_that_resumes_by_itself_goes_on_from_its_last_kept_row(tmp_path, now):
    attempt(tmp_path, now, 2)
    assert attempt(tmp_path, now, 2, own_start=1)["loss"]["time"].tolist() == [6, 12]
    assert attempt(tmp_path, now, 2, own_start=0)["loss"]["time"].tolist() == [6, 7]


def test_rows_after_an_old_log_have_no_time(tmp_path):
    folder = shutil.copytree(GOLDEN / "run_v1", tmp_path / "run_v1")
    outputs = RunOutputs(folder)
    outputs.checkpoints.restore()
    outputs.log(loss=0.125, new=1)
    outputs.close()
    log = stamped(folder)
    assert np.isnan([*log["loss"]["time"], *log["new"]["time"]]).all()
    assert partners(log["new"], log["loss"]).tolist() == [2]


def test_a_row_has_the_time_at_which_the_device_had_its_values(tmp_path, now, monkeypatch):
    """Neither that of the call, which is earlier, nor that of the write, which is later."""
    go, timed = threading.Event(), threading.Event()

    class Pending:
        shape, dtype = (), np.dtype(float)

        def is_ready(self):
            return go.is_set()

        def is_deleted(self):
            return False

    monkeypatch.setattr("launcher.storage.metrics.recorder._copy", lambda name, value: value)
    monkeypatch.setattr("launcher.storage.metrics.recorder.to_host", lambda name, value: np.array(1.0))
    outputs = RunOutputs(tmp_path)
    outputs.log(loss=Pending())
    read = outputs.clock.read
    monkeypatch.setattr(outputs.clock, "read", lambda: (read(), timed.set())[0])
    now.seconds += 3
    go.set()
    assert timed.wait(60)
    outputs._recorder._untimed.put(None)
    outputs._recorder._timer.join()
    now.seconds += 100
    outputs.close()
    assert stamped(tmp_path)["loss"]["time"].tolist() == [3]


def test_compiling_is_left_out_of_the_time(tmp_path, now):
    compiled = [7.0]
    outputs = RunOutputs(tmp_path)
    outputs.clock.start(lambda: compiled[0])
    now.seconds, compiled[0] = now.seconds + 10, 15.0
    outputs.log(loss=1)
    outputs.close()
    assert stamped(tmp_path)["loss"]["time"].tolist() == [2]


def test_log_takes_a_dict_also_inside_a_scan(tmp_path):
    here, outputs = launcher.current_run(), RunOutputs(tmp_path)
    with running(RunContext(tmp_path, 0, outputs)):
        here.log({"a/b": 1, "row": 2})
        here.log({"a/b": 2}, 10, row=3)
        here.log({"a/b": 3, "step": 2000}, step=int("2000"))
        here.log(3000, a={"b": 4})
        for wrong in (lambda: here.log({"row": 1}, row=2), lambda: here.log(1, step=2, row=1)):
            with pytest.raises(UsageError, match="two values for"):
                wrong()
        jax.lax.scan(lambda _, i: (None, here.log({"x": i, "y": 2 * i}, step=i)), None, jnp.arange(3))
    outputs.close()
    log = stamped(tmp_path)
    assert (log["a/b"]["step"].tolist(), log["row"]["value"].tolist()) == ([0, 10, 2000, 3000], [2, 3])
    assert log["x"]["call"].tolist() == log["y"]["call"].tolist() == [4, 5, 6]
    assert (np.diff(log["x"]["time"]) >= 0).all()


@pytest.mark.parametrize(
    ("rows", "paired", "placed"),
    [
        ([{"x": 1}, {"x": 2, "y": 0}, {"x": 3}, {"x": 4, "y": 0}], [1, 3], [2, 4]),
        ([{"y": 0}, {"x": 1}, {"y": 0}, {"x": 2}], [0, 1], [1, 2]),
        ([{"x": 1}, {"y": 0}, {"x": 2}, {"y": 0}], [0, 1], [1, 2]),
        ([{"x": 1}, {"x": 2}, {"y": 0}, {"x": 3}, {"x": 4}, {"y": 0}], [-1, -1], [2, 4]),
        (
            [{"step": 0, "x": 1}, {"step": 2, "x": 3}, {"step": 1, "y": 0}, {"step": 0, "y": 0}],
            [-1, 0],
            [2, 1],
        ),
        ([{"step": i % 2, name: i} for i in range(4) for name in "yx"], [0, 1, 2, 3], [0, 1, 2, 3]),
        ([{"step": 0, "x": 1}, {"step": 0, "y": 0}, {"step": 0, "x": 2, "y": 0}], [0, 1], [1, 2]),
    ],
)
def test_values_belong_together_by_call_and_then_by_the_steps_that_were_given(tmp_path, rows, paired, placed):
    log = logged(tmp_path, rows)
    assert partners(log["y"], log["x"]).tolist() == paired
    assert positions(log["y"], log["x"]).tolist() == placed


def test_the_golden_log_has_its_stamps_and_history_shows_only_steps_and_values():
    log = read_history(path := GOLDEN / "log_v2.h5", stamps=True)
    assert {part: rows.tolist() for part, rows in log["acc"].items()} == {
        "step": [0, 1],
        "value": [0.5, 0.75],
        "call": [1, 3],
        "time": [2, 4],
        "has_step": [False, False],
    }
    assert positions(log["acc"], log["samples"]).tolist() == [64, 128]
    for read in (read_history, launcher.h5_to_dict):
        assert {name: list(parts) for name, parts in read(path).items()} == dict.fromkeys(
            log, ["step", "value"]
        )

"""Fused sweeps on several workers and devices, and with crashes and interrupts."""

import signal
from pathlib import Path

import numpy as np
import pytest

import launcher

JOB = """
    import ctypes, os, time

    def host(x):
        if x == 2:
            ctypes.string_at(0)
        if x == 5:
            raise ValueError("five")
        while x == 8 and not os.path.exists("go"):
            with open("minutes", "a") as file:
                file.write(".")
            time.sleep(0.01)
        return np.float32(2 * x)

    def f(x: float):
        return {"y": kernel.bind(x)}
"""


def is_whole(record):
    return (record["fusion"] or {}).get("way") == "whole job"


@pytest.fixture
def records(record):
    """Reads the records of JOB's runs, by their x."""
    return lambda: {each["hparams"]["f.x"]: each for each in map(record, launcher.load_runs("runs"))}


def test_a_crash_an_error_or_a_timeout_in_the_program_costs_only_the_guilty_trial(project, records, kernel):
    project.write_job_to_fuse("job.py", kernel(JOB))
    grid = "--grid=x: [0, 2, 5, 8, 9, 10, 11]"
    flags = "--fuse", "--nofuse_check", "--workers=1", "--timeout=600"
    project.launcher_with_fast_clock("sweep", "job.py:f", grid, *flags, status=1)
    found = records()
    assert {x: record["status"] for x, record in found.items() if record["status"] != "done"} == {
        2: "killed",
        5: "failed",
        8: "killed",
    }
    assert "SIGSEGV" in found[2]["error"]["message"] and "--timeout" in found[8]["error"]["message"]
    assert "five" in Path("runs", found[5]["id"], "log.txt").read_text()
    assert all(found[x]["metrics"] == {"y": 2 * x} for x in (0, 9, 10, 11))
    assert any(map(is_whole, found.values()))


def test_ctrl_c_keeps_the_finished_trials_and_the_same_command_goes_on(project, records, wait_until, kernel):
    project.write_job_to_fuse("job.py", kernel(JOB))
    command = "sweep", "job.py:f", "--grid=x: range(6, 13)", "--fuse", "--workers=1"
    sweep = project.start(*command)
    try:
        wait_until(lambda: Path("minutes").exists() and records()[7]["status"] == "done", alive=sweep)
    finally:
        sweep.send_signal(signal.SIGINT)
        sweep.communicate(timeout=60)
    assert sweep.returncode == 130
    before = records()
    statuses = {x: record["status"] for x, record in before.items()}
    assert statuses == {6: "done", 7: "done", 8: "interrupted", 12: "done"}

    Path("go").touch()
    project.launcher(*command)
    after = records()
    assert all(after[x] == before[x] for x in (6, 7, 12))
    assert {x: record["metrics"]["y"] for x, record in after.items()} == {x: 2 * x for x in range(6, 13)}
    assert is_whole(before[7])


def test_files_that_failed_attempts_left_do_not_prevent_fusing(project, record):
    job = """
        import os, gin, jax, launcher

        @gin.configurable
        def start(scale=1.0): return jax.numpy.ones(2) * scale

        def f():
            if os.path.exists("bug"):
                (launcher.current_run().dir / "notes.txt").touch()
                raise ValueError
            return start()
    """
    project.write_job_to_fuse("job.py", job)
    command = "sweep", "job.py:f", "--grid=scale: [1.0, 2.0, 3.0, 4.0]", "--workers=1"
    Path("bug").touch()
    project.launcher(*command, status=1)
    Path("bug").unlink()
    project.launcher(*command, "--fuse")
    assert sum(is_whole(record(run)) for run in launcher.load_runs("runs")) == 2


def test_a_group_is_spread_over_workers_and_four_devices(project, monkeypatch, record):
    job = """
        import jax
        def f(x=1.0, seed=0):
            return {"y": jax.lax.fori_loop(0, jax.numpy.add(seed, 1), lambda _, y: y * x, jax.numpy.ones(3))}
    """
    project.write_job_to_fuse("job.py", job)
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
    space = launcher.grid(x=[0.5, 1.5, 2.5, 3.5], seed=range(3))
    runs = launcher.sweep("job.py:f", space, fuse=True, workers=2)
    for run in runs:
        np.testing.assert_allclose(run.results["y"], [run.hparams["f.x"] ** (run.hparams["seed"] + 1)] * 3)
    fused = [record(run) for run in runs if is_whole(record(run))]
    assert len(runs) == 12 and len(fused) >= 6
    assert len({each["pid"] for each in fused}) == 2
    assert all(len(each["devices"]) == 4 for each in fused)


def test_a_job_that_dies_when_traced_or_has_nothing_to_gain_runs_trial_by_trial(project):
    job = """
        import os, time
        import jax, numpy as np

        def long_computation(x):
            time.sleep(0.8)
            return np.asarray(x)

        @jax.jit
        def compute(x):
            return jax.pure_callback(long_computation, jax.ShapeDtypeStruct((), "float32"), x)

        def f(how, x: float):
            if how == "dies":
                return x if type(x) is float else os._exit(3)
            return compute(x)
    """
    project.write("job.py", job)
    grid = "--grid=how: [dies, computes], x: range(4)"
    done = project.launcher("sweep", "job.py:f", grid, "--fuse", "--workers=1")
    assert "being compiled its process exited with status 3" in done.stderr
    assert "too long to gain from being one program" in done.stderr
    runs = launcher.load_runs("runs")
    assert len(runs) == 8 and all(run.metrics == {"value": run.hparams["f.x"]} for run in runs)

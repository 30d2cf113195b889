"""Fused sweeps on several workers and devices, and with crashes and interrupts."""

import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np

import launcher

JOB = """
    import ctypes, os, time
    import jax, numpy as np
    from launcher.fuse import runner

    runner._SECONDS_OF_A_LONG_TRIAL *= 100  # A busy machine must not make a trial count as long.

    def host(x):
        if x == 2:
            ctypes.string_at(0)
        if x == 5:
            raise ValueError("five")
        while x == 8 and not os.path.exists("go"):
            open("waiting", "w").close()
            time.sleep(0.05)
        return np.float32(2 * x)

    def f(x: float):
        return {"y": jax.pure_callback(host, jax.ShapeDtypeStruct((), "float32"), x)}
"""


def records():
    found = (json.loads(file.read_text()) for file in Path("runs").glob("*/run.json"))
    return {record["hparams"]["f.x"]: record for record in found}


def test_a_crash_an_error_or_a_timeout_in_the_program_costs_only_the_guilty_trial(project):
    project.write("job.py", JOB)
    grid = "--grid=x: [0, 2, 5, 8, 9, 10, 11]"
    project.launcher(
        "sweep", "job.py:f", grid, "--fuse", "--nofuse_check", "--workers=1", "--timeout=5", status=1
    )
    found = records()
    assert {x: record["status"] for x, record in found.items() if record["status"] != "done"} == {
        2: "killed",
        5: "failed",
        8: "killed",
    }
    assert "SIGSEGV" in found[2]["error"]["message"] and "--timeout" in found[8]["error"]["message"]
    assert "five" in Path("runs", found[5]["id"], "log.txt").read_text()
    assert all(found[x]["metrics"] == {"y": 2 * x} for x in (0, 9, 10, 11))
    assert any(record["fused"] for record in found.values())


def test_ctrl_c_keeps_the_finished_trials_and_the_same_command_goes_on(project):
    project.write("job.py", JOB)
    command = ["launcher", "sweep", "job.py:f", "--grid=x: range(6, 13)", "--fuse", "--workers=1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as sweep:
        try:
            while not Path("waiting").exists() or records()[7]["status"] != "done":
                assert sweep.poll() is None
                time.sleep(0.02)
        finally:
            sweep.send_signal(signal.SIGINT)
    assert sweep.returncode == 130
    before = records()
    statuses = {x: record["status"] for x, record in before.items()}
    assert statuses == {6: "done", 7: "done", 8: "interrupted", 12: "done"}

    Path("go").touch()
    project.call(*command)
    after = records()
    assert all(after[x] == before[x] for x in (6, 7, 12))
    assert {x: record["metrics"]["y"] for x, record in after.items()} == {x: 2 * x for x in range(6, 13)}
    assert after[8]["fused"]


def test_files_that_failed_attempts_left_do_not_prevent_fusing(project):
    job = """
        import os, gin, jax, launcher
        from launcher.fuse import runner

        runner._SECONDS_OF_A_LONG_TRIAL *= 100

        @gin.configurable
        def start(scale=1.0): return jax.numpy.ones(2) * scale

        def f():
            if os.path.exists("bug"):
                (launcher.current_run().dir / "notes.txt").touch()
                raise ValueError
            return start()
    """
    project.write("job.py", job)
    command = "sweep", "job.py:f", "--grid=scale: [1.0, 2.0, 3.0, 4.0]", "--workers=1"
    Path("bug").touch()
    project.launcher(*command, status=1)
    Path("bug").unlink()
    project.launcher(*command, "--fuse")
    assert sum(json.loads(file.read_text())["fused"] for file in Path("runs").glob("*/run.json")) == 3


def test_a_group_is_spread_over_workers_and_four_devices(project, monkeypatch):
    job = """
        import jax
        from launcher.fuse import runner
        runner._SECONDS_OF_A_LONG_TRIAL *= 100  # A busy machine must not make a trial count as long.
        def f(x=1.0, seed=0):
            return {"y": jax.lax.fori_loop(0, seed + 1, lambda _, y: y * x, jax.numpy.ones(3))}
    """
    project.write("job.py", job)
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
    space = launcher.grid(x=[0.5, 1.5, 2.5, 3.5], seed=range(3))
    runs = launcher.sweep("job.py:f", space, fuse=True, workers=2)
    for run in runs:
        np.testing.assert_allclose(run.results["y"], [run.hparams["f.x"] ** (run.hparams["seed"] + 1)] * 3)
    found = [json.loads((run.dir / "run.json").read_text()) for run in runs]
    fused = [record for record in found if record["fused"]]
    assert len(found) == 12 and len(fused) >= 8
    assert len({record["pid"] for record in fused}) == 2
    assert all(len(record["devices"]) == 4 for record in fused)


def test_a_job_that_dies_when_traced_or_has_nothing_to_gain_runs_the_ordinary_way(project):
    job = """
        import os, time
        import jax, numpy as np

        def long_computation(x):
            time.sleep(2)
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
    grid = "--grid=how: [dies, computes], x: range(3)"
    done = project.launcher("sweep", "job.py:f", grid, "--fuse", "--workers=1")
    assert "while fusing them its process exited with status 3" in done.stderr
    assert "nearly all their time is arithmetic" in done.stderr
    runs = launcher.load_runs("runs")
    assert len(runs) == 6 and all(run.metrics == {"value": run.hparams["f.x"]} for run in runs)

"""`--vmap` from the command to the run folders, on several workers and devices, and with crashes and interrupts."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import launcher

JOB = """
    import ctypes, os, time, jax, numpy as np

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
        return {"y": jax.pure_callback(host, jax.ShapeDtypeStruct((), "float32"), x, vmap_method="sequential")}
"""


@pytest.fixture
def records(record):
    """Reads the records of JOB's runs, by their x."""
    return lambda: {each["hparams"]["f.x"]: each for each in map(record, launcher.load_runs("runs"))}


def test_a_crash_an_error_or_a_timeout_in_a_batch_costs_only_the_guilty_trial(project, records):
    project.write("job.py", JOB)
    flags = "--grid=x: [0, 2, 5, 8, 9, 10]", "--vmap", "--vmap_size=2", "--workers=1", "--timeout=600"
    project.launcher_with_fast_clock("sweep", "job.py:f", *flags, status=1)
    found = records()
    failures = {x: record["status"] for x, record in found.items() if record["status"] != "done"}
    assert failures == {2: "killed", 5: "failed", 8: "killed"}
    assert "SIGSEGV" in found[2]["error"]["message"] and "--timeout" in found[8]["error"]["message"]
    assert "five" in Path("runs", found[5]["id"], "log.txt").read_text()
    assert all(found[x]["metrics"] == {"y": 2 * x} for x in (0, 9, 10))


def test_a_batch_that_is_refused_while_it_runs_is_not_halved(project, records):
    log = "lambda y: launcher.current_run().log(y=y)"
    project.write("job.py", f"import jax, launcher\ndef f(x: float):\n    jax.debug.callback({log}, x)")
    project.launcher("sweep", "job.py:f", "--grid=x: range(4)", "--vmap", "--workers=1", status=1)
    found = records().values()
    assert [each["fusion"]["size"] for each in found if "in a callback" in each["error"]["message"]] == [
        4
    ] * 4


def test_ctrl_c_keeps_the_finished_batches_and_the_same_command_goes_on(project, records, wait_until):
    project.write("job.py", JOB)
    command = "sweep", "job.py:f", "--grid=x: range(6, 12)", "--vmap", "--vmap_size=2", "--workers=1"
    sweep = project.start(*command)
    try:
        wait_until(Path("minutes").exists, alive=sweep)
    finally:
        sweep.send_signal(signal.SIGINT)
        sweep.communicate(timeout=60)
    assert sweep.returncode == 130
    before = records()
    statuses = {x: record["status"] for x, record in before.items()}
    assert statuses == {6: "done", 7: "done", 8: "interrupted", 9: "interrupted"}

    Path("go").touch()
    project.launcher(*command)
    after = records()
    assert all(after[x] == before[x] for x in (6, 7))
    assert {x: record["metrics"]["y"] for x, record in after.items()} == {x: 2 * x for x in range(6, 12)}


DESCENT = """
    import jax, jax.numpy as jnp, launcher

    def f(lr=0.1, beta=0.9, width=2, seed=0):
        print("tracing")
        def step(w, index):
            launcher.current_run().log(step=index, norm=w @ w)
            return w - lr * (1 - beta) * w, None
        w, _ = jax.lax.scan(step, jax.random.normal(launcher.current_run().key, (width,)), jnp.arange(5))
        return {"w": w, "loss": (lr - 0.3) ** 2, "lr": lr}
"""


def test_batches_give_the_folders_of_an_ordinary_sweep_and_rerun_repeats_them(project, monkeypatch, record):
    project.write("job.py", DESCENT)
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    space = launcher.grid(width=[2, 3], lr=[0.5, 1.5, 2.5], seed=range(2))
    runs = launcher.sweep("job.py:f", space, vmap=True, workers=2)
    assert len({record(run)["pid"] for run in runs}) == 2
    assert {(record(run)["fusion"]["size"], record(run)["fusion"]["devices"]) for run in runs} == {(6, 2)}
    for ordinary in launcher.sweep("job.py:f", list(space)[1::5], "ordinary"):
        [run] = [each for each in runs if each.id == ordinary.id]
        np.testing.assert_allclose(run.results["w"], ordinary.results["w"], rtol=1e-5)
        np.testing.assert_allclose(run.history["norm"]["value"], ordinary.history["norm"]["value"], rtol=1e-5)
        assert run.metrics["lr"] == ordinary.metrics["lr"] and list(run.history["norm"]["step"]) == [
            0,
            1,
            2,
            3,
            4,
        ]
        assert {file.name for file in run.dir.iterdir()} == {file.name for file in ordinary.dir.iterdir()}
        for name in ("config.gin", "operative_config.gin", "log.txt"):
            assert (run.dir / name).read_text() == (ordinary.dir / name).read_text()
    assert project.launcher("rerun", runs[4].dir).stdout.splitlines()[0].startswith("Identical")


def test_a_search_asks_for_a_batch_of_settings_at_a_time(project, record):
    project.write("job.py", DESCENT)
    search = {"search": "lr: uniform(0, 1)", "minimize": "loss", "samples": 12, "grid": "seed: [0, 1]"}
    runs = launcher.sweep("job.py:f", **search, vmap=True, vmap_size=8, workers=1)
    assert [record(run)["fusion"]["size"] for run in runs] == [8] * 24
    assert len({record(run)["pid"] for run in runs}) == 3


@pytest.mark.parametrize(
    "flags", [["--grid=how: [b]"], ["--grid=how: [a, b]"], ["--grid=how: [b]", "--dry_run"]]
)
def test_a_job_that_cannot_be_traced_stops_the_sweep_before_any_trial(project, flags):
    project.write("job.py", "def f(how, lr=0.1):\n    return lr if how == 'a' else float(lr)")
    done = project.launcher(
        "sweep", "job.py:f", *flags, "--grid=lr: [0.1, 0.2]", "--vmap", "--workers=1", status=2
    )
    assert "job.py:2" in done.stderr and "--fuse" in done.stderr
    assert not list(project.path.glob("runs/*/run.json"))


def test_a_batch_is_as_large_as_memory_allows_and_is_halved_when_that_runs_out(project, record):
    job = """
        import jax, jax.numpy as jnp
        from launcher.job.process import cgroups
        cgroups.memory = lambda: (5 * 2**20, 0)

        def host(x):
            if x.size > 2:
                raise MemoryError("Out of memory")
            return x

        def f(how, x=1.0):
            if how == "large":
                return jnp.full(2**18, x)
            return jax.pure_callback(host, jax.ShapeDtypeStruct((), "float32"), x, vmap_method="expand_dims")
    """
    project.write("job.py", job)
    runs = launcher.sweep(
        "job.py:f", grid="how: [large, fails], x: [1.5, 2.5, 3.5, 4.5]", vmap=True, workers=1
    )
    assert [(run.status, record(run)["fusion"]["size"]) for run in runs] == [("done", 2)] * 8
    assert [(run.dir / "previous").exists() for run in runs] == [False] * 4 + [True] * 4


def test_rerun_repeats_a_whole_job_run_of_an_earlier_release(project):
    shutil.copytree(Path(__file__).parents[1] / "golden/release_2", project.path, dirs_exist_ok=True)
    whole = [run for run in launcher.load_runs("fused") if run._record.fusion["way"] == "whole job"]
    assert project.launcher("rerun", whole[0].dir).stdout.startswith("Identical")


def test_a_row_without_a_finite_step_fails_its_own_trial(project):
    project.write(
        "job.py", "import launcher\ndef f(x: float):\n    launcher.current_run().log(step=1 / x, y=x)"
    )
    runs = launcher.sweep("job.py:f", grid={"x": [0.0, 1.0]}, vmap=True, workers=1)
    assert [run.status for run in runs] == ["failed", "done"] and "finite" in runs[0]._record.error.message

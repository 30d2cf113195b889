"""Trials that run as ordinary Python and share their compiled programs."""

import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

import launcher
from launcher.jax_compat import reuse, sharing
from launcher.jax_compat.lifting import lift

# Keeps these tests on one xdist worker, since each worker would otherwise run the two sweeps again.
pytestmark = pytest.mark.xdist_group("sharing")

# With 0, 1 and 0.5, which a program often holds anyway, and 0.001, which Adam does.
POINTS = [{"x": 0.3, "n": 5, "seed": 7}, {"x": 0.001, "n": 1, "seed": 0}, {"x": 0.5, "n": 2, "seed": 1}]
SHARED = [
    "linen",
    "with_nnx",
    "with_equinox",
    "equinox_loop",
    "control_flow_at_top_level",
    "rules_and_solvers",
    "sharded",
    "explicitly_sharded",
    "on_the_second_device",
    "donates_what_it_closes_over",
    "changes_what_it_closes_over",
    "in_64_bits",
    "in_bfloat16",
    "ints_and_keys",
    "callbacks",
    "frees_all_arrays",
    "frees_what_the_backend_lists",
]
UNSHARED = ["mutable_array", "mistaken"]
TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}


@pytest.fixture(scope="module")
def cases_project(new_project):
    project = new_project()
    project.write("job.py", Path(__file__).with_name("sharing_cases.py").read_text())
    return project


@pytest.fixture(scope="module")
def sweep(cases_project, sweep_cases):
    points = dict.fromkeys([*UNSHARED, *SHARED], POINTS)
    return lambda name, *flags, env: sweep_cases(cases_project, name, points, *flags, status=1, env=env)


@pytest.fixture(scope="module")
def fused(sweep):
    """Without the persistent cache, so that only what the worker keeps can spare a compilation."""
    return sweep("fused", "--fuse", env={**TWO_DEVICES, "JAX_ENABLE_COMPILATION_CACHE": "false"})


@pytest.fixture(scope="module")
def ordinary(sweep):
    return sweep("ordinary", env=TWO_DEVICES)


@pytest.mark.parametrize("case", [*SHARED, *UNSHARED])
def test_a_trial_gives_the_ordinary_run_to_rounding(fused, ordinary, case):
    fused.assert_same_runs(ordinary, case, rtol=2e-5, atol=1e-6)
    assert {run["status"] for run in fused.runs(case).values()} == {
        "failed" if case == "mistaken" else "done"
    }


@pytest.mark.parametrize("case", SHARED)
def test_nothing_is_compiled_after_the_first_trial(fused, ordinary, case):
    first, *later = (run["compiled"]["programs"] for run in fused.runs(case).values())
    assert first > 0 and later == [0, 0]
    if case != "callbacks":
        assert all(run["compiled"]["programs"] > 0 for run in ordinary.runs(case).values())


def test_one_line_says_which_way_and_an_unfused_sweep_says_once_what_it_would_save(fused, ordinary):
    assert [line for line in fused.stderr.splitlines() if "--fuse" in line] == [
        "--fuse: each trial runs the job's Python, and they share its compiled programs."
    ]
    assert ordinary.stderr.count("of their time compiling") == ordinary.stderr.count("--fuse would save") == 1


def test_rerun_repeats_a_workers_later_trial_bit_for_bit(cases_project, fused):
    *_, id = fused.runs("linen")
    done = cases_project.launcher("rerun", fused.folder / id, env=TWO_DEVICES)
    assert "Identical" in done.stdout


JOB = """
    def f(x=1.0):
        import jax  # Only now, as a job does that sets variables first.

        # XLA simplifies arithmetic with constants, which then rounds differently.
        return {"y": jax.jit(lambda y: y * x * 0.7 / x)(jax.numpy.arange(1.0, 100.0))}
"""


def test_run_and_isolate_share_through_the_persistent_cache(project, record, tmp_path):
    project.write("job.py", JOB)
    cache = {"env": {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    project.launcher("run", "job.py:f", "--hparams=x: 3.3", "--fuse", "--output_dir=first", **cache)
    [first] = launcher.load_runs("first")
    assert record(first)["compiled"]["programs"] > 0
    project.launcher("run", "job.py:f", "--hparams=x: 7.7", "--fuse", **cache)
    project.launcher("sweep", "job.py:f", "--grid=x: [1.1, 2.2]", "--fuse", "--isolate", **cache)
    runs = launcher.load_runs("runs")
    assert len({record(run)["pid"] for run in runs}) == 3
    for run in runs:
        assert (record(run)["compiled"]["programs"], record(run)["fusion"]) == (0, {"way": "shared programs"})
        expected = np.arange(1, 100, dtype="float32") * 0.7
        np.testing.assert_allclose(run.results["y"], expected, rtol=1e-6)
    assert "Identical" in project.launcher("rerun", first.dir).stdout


def test_a_search_compiles_once(project, record):
    project.write("job.py", "import jax\ndef f(x=1.0): return {'y': jax.jit(lambda y: (y - x) ** 2)(0.3)}")
    search = "--search=x: uniform(0, 1)", "--minimize=y", "--samples=4"
    project.launcher(
        "sweep", "job.py:f", *search, "--fuse", "--workers=1", env={"JAX_ENABLE_COMPILATION_CACHE": "0"}
    )
    assert sorted(record(run)["compiled"]["programs"] for run in launcher.load_runs("runs")) == [0, 0, 0, 1]


def scale(x=3.3):
    return {"y": jax.jit(lambda y: y * x * 0.7 / x)(jax.numpy.arange(1.0, 100.0))}


def test_a_fused_run_in_the_program_leaves_later_runs_ordinary(project):
    backend = type(jax.devices()[0].client)
    before = dict(jax.config.values), backend.live_arrays
    ordinary = launcher.run(scale, output_dir="before").results["y"]
    assert not np.array_equal(launcher.run(scale, fuse=True).results["y"], ordinary)
    np.testing.assert_array_equal(launcher.run(scale, output_dir="after").results["y"], ordinary)
    assert (dict(jax.config.values), backend.live_arrays) == before


def test_later_calls_take_jaxs_fast_path(monkeypatch):
    calls, call = [], reuse.Reuse._call
    monkeypatch.setattr(
        reuse.Reuse, "_call", lambda *args, **params: calls.append(1) or call(*args, **params)
    )
    with sharing.for_one_run(pytest.fail):
        table, y = np.arange(3.0), jax.device_put(np.ones(3))
        step = jax.jit(lambda y: y * 0.5 + table)
        for _ in range(10):
            y = step(y)
    assert len(calls) == 1
    np.testing.assert_allclose(y, 2 * table + (1 - 2 * table) / 1024)


def test_work_that_a_program_does_twice_uses_the_same_arguments():
    def once(y):
        return jax.nn.relu(y * 0.3).sum()

    counts = [
        len(lift(jax.make_jaxpr(function)(np.ones(2))).constants[0])
        for function in (once, lambda y: once(y) + once(y), lambda y: once(y) + once(-y))
    ]
    assert counts == [2, 2, 4]


def test_on_a_jax_that_it_does_not_know_it_says_so_once_and_runs_the_ordinary_way(
    project, site_packages, record
):
    later_release = """
        import jax._src.pjit as pjit
        call = pjit._pjit_call_impl_python
        pjit._pjit_call_impl_python = lambda *args, new=None, **params: call(*args, **params)
    """
    (site_packages / "sitecustomize.py").write_text(textwrap.dedent(later_release))
    project.write("job.py", JOB)
    done = project.launcher(
        "sweep", "job.py:f", "--grid=x: [1.1, 2.2, 3.3, 4.4, 5.5]", "--fuse", "--workers=1"
    )
    [line] = [line for line in done.stderr.splitlines() if "--fuse" in line]
    assert f"does not know JAX {jax.__version__}, so the job runs the ordinary way" in line
    assert [record(run)["fused"] for run in launcher.load_runs("runs")] == [False] * 5

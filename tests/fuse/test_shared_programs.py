"""Trials that run as ordinary Python and share their compiled programs."""

import functools
import math
import re
import textwrap
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax._src import pjit
from jax._src.interpreters.partial_eval import dce_jaxpr

import launcher
from launcher.jax_compat import reuse, sharing
from launcher.jax_compat.lifting import lift

# Keeps these tests on one xdist worker, since each worker would otherwise run the two sweeps again.
pytestmark = pytest.mark.xdist_group("sharing")

# With the seeds 0 and 1, with 0.5 and 2, which a program often holds anyway, and with 0.001, which Adam does.
POINTS = [{"x": 0.3, "n": 5, "seed": 7}, {"x": 0.001, "n": 4, "seed": 0}, {"x": 0.5, "n": 2, "seed": 1}]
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
    "seeds_inside_jit",
    "work_on_constants",
    "work_on_constants_under_a_mesh",
]
UNSHARED = ["mutable_array", "mistaken", "work_on_constants_in_shard_map"]
TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}


@pytest.fixture(scope="module")
def cases_project(new_project):
    project = new_project()
    project.write("job.py", Path(__file__).with_name("sharing_cases.py").read_text())
    return project


@pytest.fixture(scope="module")
def sweep(cases_project, sweep_cases):
    points = dict.fromkeys([*UNSHARED, *SHARED, "resends_nothing"], POINTS)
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


def test_a_closed_over_array_is_sent_to_the_devices_once(fused, ordinary):
    runs = fused.runs("resends_nothing")
    assert [run["metrics"]["largest_sent"] for run in runs.values()] == [1, 1, 1]
    assert [run["compiled"]["programs"] for run in runs.values()][1:] == [0, 0]
    for id in runs:
        np.testing.assert_allclose(fused.datasets(id)["y"][0], ordinary.datasets(id)["y"][0], rtol=2e-5)


def test_costly_work_on_constants_that_cannot_be_hoisted_is_compiled_the_ordinary_way(fused):
    _, *later = (run["compiled"]["programs"] for run in fused.runs("work_on_constants_in_shard_map").values())
    assert later == [1, 1]


def test_no_rewrite_fails(fused):
    assert "cannot be shared" not in fused.stderr and "does not know" not in fused.stderr


def test_an_unfused_sweep_says_once_what_it_would_save(ordinary):
    assert (
        ordinary.stderr.count("of their time starting and compiling")
        == ordinary.stderr.count("--fuse would save")
        == 1
    )


def test_rerun_repeats_a_workers_later_trial_bit_for_bit(cases_project, fused):
    *_, id = fused.runs("linen")
    done = cases_project.launcher("rerun", fused.folder / id, env=TWO_DEVICES)
    assert "Identical" in done.stdout


JOB = """
    import numpy as np

    def f(x=1.0):
        import jax  # Only now, as a job does that sets variables first.

        # XLA multiplies by the reciprocals of a constant array, which rounds differently.
        return {"y": jax.jit(lambda y: y / np.linspace(1, x, 99))(jax.numpy.arange(1.0, 100.0))}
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
        assert (record(run)["compiled"]["programs"], record(run)["fused"]) == (0, True)
        expected = np.arange(1, 100) / np.linspace(1, record(run)["hparams"]["f.x"], 99)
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
    return {"y": jax.jit(lambda y: y / np.linspace(1, x, 99))(jax.numpy.arange(1.0, 100.0))}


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
        return jax.nn.relu(y * 0.3 + 0.7).sum()

    counts = [
        len(lift(jax.make_jaxpr(function)(np.ones(2))).constants[0])
        for function in (once, lambda y: once(y) + once(y), lambda y: once(y) + once(-y))
    ]
    assert counts == [2, 2, 4]


@pytest.fixture
def executables(monkeypatch):
    """The name and the executable of each program that is called for the first time."""
    found, call = [], pjit._pjit_call_impl_python

    @functools.wraps(call)
    def watched(*args, **params):
        result = call(*args, **params)
        found.append((params["name"], result[1]))
        return result

    monkeypatch.setattr(pjit, "_pjit_call_impl_python", watched)
    return found


def operations(executable):
    """How many operations of each kind make a large array in the optimised program."""
    found = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", executable.as_text())
    return Counter(
        kind
        for shape, kind in found
        if math.prod(map(int, shape.split(","))) >= 256
        and kind not in ("parameter", "constant", "get-tuple-element", "bitcast")
    )


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def embedding_gradient(rate, seed):
    def loss(table, tokens):
        return lax.scan(lambda h, token: (jnp.tanh(h + table[token]), None), jnp.zeros(8), tokens)[0].sum()

    return lambda table, tokens: table - rate * jax.grad(loss)(table, tokens), normal(100, 8), np.arange(5)


def stacked_layers(rate, seed):
    def loss(weights):
        return lax.fori_loop(0, 6, lambda i, h: jax.nn.relu(h @ weights[i]), jnp.full(8, rate)).sum()

    return jax.grad(loss), normal(6, 8, 8)


def gram_matrix(rate, seed):
    data = jnp.asarray(normal(50, 16, seed=seed))
    return lambda w: rate * (data.T @ data @ w), normal(16)


def gram_matrix_in_a_scan(rate, seed):
    step, start = gram_matrix(rate, seed)
    return lambda w: lax.scan(lambda w, _: (step(w), None), w, length=2)[0], start


def closed_over_ones(rate, seed):
    mask = np.ones(300, "float32")
    return lambda y: y * mask + rate, normal(300)


def cheap_power(rate, seed):
    return jax.value_and_grad(lambda y: (y**3.0).sum() + rate), normal(300)


@pytest.mark.parametrize(
    "make",
    [embedding_gradient, stacked_layers, gram_matrix, gram_matrix_in_a_scan, closed_over_ones, cheap_power],
)
def test_a_shared_step_does_no_more_work_on_large_arrays_than_a_plain_one(executables, make):
    def call(rate, seed):
        step, *arguments = make(rate, seed)
        return jax.jit(step)(*arguments), executables[-1][1]

    expected, plain = call(0.03, 2)
    with sharing.for_one_run(pytest.fail):
        (_, first), (got, second) = call(0.07, 1), call(0.03, 2)
    assert second is first is not plain
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, expected)
    extra = operations(second) - operations(plain)
    del extra["broadcast"]  # Of a lifted scalar, inside the loop that uses it.
    assert not extra


@pytest.mark.parametrize(
    "function",
    [
        lambda i: lax.div(i, 7) + lax.rem(i, 5),
        lambda i: jnp.clip(i >> 3, 2, 9),
        lambda i: i[(i[0] + 5) % 8],
        lambda i: i.at[3].set(i[0]),
        lambda i: jax.nn.relu(i.astype(float)),
        lambda i: lax.while_loop(lambda y: y[0] < 9, lambda y: y + 1, i),
        lambda i: jax.jit(lambda by: lax.scan(lambda y, _: (lax.div(y, by), None), i, length=2)[0])(7),
    ],
)
def test_the_constants_that_xla_matches_on_stay_in_the_program(function):
    lifted = lift(jax.make_jaxpr(function)(np.arange(8)))
    _, used = dce_jaxpr(lifted.program.jaxpr, [True])
    assert used == [False] * len(lifted.constants) + [True]


@pytest.mark.parametrize("divide", [jnp.floor_divide, jnp.remainder])
def test_an_integer_divisor_is_a_constant_in_the_compiled_program(executables, divide):
    numbers = np.arange(-20, 20)
    with sharing.for_one_run(pytest.fail):
        got = jax.jit(lambda i: divide(i, 7))(numbers)
    assert "s32[] constant(7)" in executables[-1][1].as_text()
    np.testing.assert_array_equal(got, divide(numbers, 7))


@pytest.mark.parametrize("divisor", [lambda: 1.7, lambda: jnp.maximum(1.7, 0.3)], ids=["given", "computed"])
def test_a_float_divisor_becomes_a_factor_and_rounds_as_in_a_plain_step(executables, divisor):
    expected = jax.jit(lambda y: y / divisor())(normal(300))
    with sharing.for_one_run(pytest.fail):
        got = jax.jit(lambda y: y / divisor())(normal(300))
    assert "divide" not in operations(executables[-1][1])
    np.testing.assert_array_equal(got, expected)


def test_zero_and_one_each_cost_one_more_program_and_a_seed_never_does(executables):
    def call(number):
        return jax.jit(lambda y: y * float(number))(np.float32(3)), executables[-1][1]

    def draw(seed, key):
        return jax.random.bits(jax.random.key(seed)) ^ jax.random.bits(jax.random.fold_in(key, seed))

    key = jax.random.key(9)
    expected = [draw(seed, key) for seed in range(3)]
    with sharing.for_one_run(pytest.fail):
        results, programs = zip(*map(call, [5, 0, 1, 7, 0, 1]), strict=True)
        assert results == (15, 0, 3, 21, 0, 3)
        assert [programs.index(program) for program in programs] == [0, 1, 2, 0, 1, 2]
        executables.clear()
        assert [jax.jit(functools.partial(draw, seed))(key) for seed in range(3)] == expected
        assert len({executable for name, executable in executables if name == "draw"}) == 1


def test_work_on_constants_is_done_once_for_all_calls_and_uses(executables):
    data = jnp.asarray(normal(50, 16))

    def step(w):
        return data.T @ data @ w + jnp.sin(w) @ (data.T @ data)

    with sharing.for_one_run(pytest.fail):
        jitted = jax.jit(step)
        for _ in range(3):
            jitted(normal(16))
    [prelude] = [executable for name, executable in executables if name == "constants_of_step"]
    assert [aval.shape for aval in prelude.out_avals] == [(16, 16)]


def test_an_array_that_xla_would_not_store_is_not_hoisted():
    points = jnp.asarray(normal(40))
    assert lift(jax.make_jaxpr(lambda y: y * jnp.exp(points[:, None] - points))(1.0)).prelude is None


def test_a_nan_in_hoisted_work_that_no_result_takes_is_not_an_error():
    data = jnp.asarray(normal(300))
    with sharing.for_one_run(pytest.fail), jax.debug_nans(True):
        got = jax.jit(lambda y: jnp.where(y > 0, jnp.sqrt(data), 0))(data)
    np.testing.assert_allclose(got, np.sqrt(np.maximum(data, 0)), rtol=1e-6)


def test_a_long_chain_of_work_on_constants_is_lifted():
    def chain(y):
        return y + functools.reduce(lambda total, _: lax.add(total, 0.25), range(2000), 0.5)

    lifted = lift(jax.make_jaxpr(chain)(1.0))
    assert sorted(lifted.constants[0]) == [0.25] * 2000 + [0.5]


def test_one_constant_can_fill_arrays_of_several_shapes():
    short, long = np.ones(300, "float32"), np.ones(400, "float32")
    with sharing.for_one_run(pytest.fail):
        assert jax.jit(lambda y: (y * short).sum() + (y * long).sum())(2.0) == 1400


def test_a_closed_over_array_of_zeros_keeps_their_signs():
    zeros = np.array([0.0, -0.0, 0.0] * 100, "float32")
    with sharing.for_one_run(pytest.fail):
        got = jax.jit(lambda y: y / zeros)(np.ones(300))
    np.testing.assert_array_equal(got, [np.inf, -np.inf, np.inf] * 100)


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
    [line] = [line for line in done.stderr.splitlines() if "does not know" in line]
    assert f"does not know JAX {jax.__version__}, so the job runs the ordinary way" in line
    assert [record(run)["fused"] for run in launcher.load_runs("runs")] == [False] * 5

"""Fused sweeps beside the same sweeps unfused. All the cases share one worker, as a sweep's groups do."""

import json
import os
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest

JOB = """
import copy, dataclasses, functools, logging, math, random, time

import gin, jax, numpy as np, optax
from jax import numpy as jnp

import launcher
from launcher.fuse import runner

runner._SECONDS_OF_A_LONG_TRIAL *= 100  # A busy machine must not make a trial count as long.

def job(case, x=1.0, n=2, flag=None, many=None, seed=0):
    return globals()[case](x=x, n=n, flag=flag, many=many, seed=seed)

def floats_and_seeds(x, seed, **_):
    key = launcher.current_run().key
    for _ in launcher.current_run().progress(range(2)):
        x = x * 2
    return {"z": x * jax.random.key_data(key).astype(float), "key": jax.random.key(seed), "seed": seed}

def shape(x, n, **_):
    return jax.lax.scan(lambda total, _: (total + x, total), jnp.zeros(n), length=n)

@functools.partial(jax.jit, static_argnums=1)
def repeat(x, n):
    return jnp.full(n, x)

def static_argument(x, n, **_):
    return repeat(x, n)

def shape_through_an_array(x, n, **_):
    return x * jnp.ones(int(jnp.abs(n)))

@gin.configurable
def optimiser(rate=0.1, decay=0.9):
    return optax.sgd(rate, momentum=decay)

@jax.jit
def descend(params):
    updates, _ = optimiser().update(params, optimiser().init(params))
    return optax.apply_updates(params, updates)

def nested(**_):
    return descend(jnp.ones(2))

def branch(x, **_):
    if x <= 0:
        raise ValueError(f"x must be positive, not {x}")
    return jnp.sin(x) if x > 1 else jnp.cos(x)

def asks_isinstance(x, **_):
    return jnp.sin(x) if isinstance(x, float) else jnp.cos(x)

def asks_type(x, **_):
    return jnp.sin(x) if type(x) is float else jnp.cos(x)

def reads_the_clock(x, **_):
    return {"time": time.time(), "y": jnp.sin(x)}

def differentiates_a_loop(x, n, **_):
    return jax.grad(lambda z: jax.lax.fori_loop(0, n, lambda _, y: y * z, 1.0))(x)

def swallows_errors(x, **_):
    try:
        return {"result": float(jnp.sin(x))}
    except Exception:
        return {"result": 0.0}

@dataclasses.dataclass
class Outcome:
    name: str
    value: jax.Array

class Model(dict):
    def __init__(self, weights):
        super().__init__(weights=weights)

    def __deepcopy__(self, memo):  # Without the memo, as in flax.nnx.
        return Model(copy.deepcopy(self["weights"]))

def python_numbers(x, n, **_):
    return {
        "x": x, "rest": 1 - x, "large": n * 10**12, "high": x > 0.5, "root": x / np.sqrt(2), "listed": [x, x / 3],
        "narrow": jnp.ones(2, jnp.bfloat16) * x, "tiny": jnp.sin(1 - x), "outcome": Outcome("text", jnp.sin(n)),
        "array": jnp.asarray(x), "low": ~jnp.asarray(x > 0.5), "awaited": jnp.sin(x).block_until_ready(),
        "model": Model(jnp.sin(x)), "parts": divmod(n, 2),
    }

def inside_containers(many, **_):
    return jnp.sin(many["rates"][1]) + many["rates"][0] * many["count"]

def kinds(x, flag, **_):
    return {"y": jnp.sin(x), "flag": repr(flag)}

def large_ints(n, **_):
    return jnp.sin(n)

def one_nan(x, **_):
    return jnp.log(x)

def prints(x, **_):
    print(f"x is {x:.2f}", [x])
    logging.warning("or %s", x)
    return jnp.sin(x)

def prints_an_array(x, **_):
    print(f"{jnp.sin(x):.2f}")

def prints_when_compiled(x, **_):
    jax.debug.print("{}", jnp.sin(x))

def names_itself(x, n, **_):
    print(name := f"n={n}")
    return {"name": name, "y": jnp.sin(x)}

def writes_files(x, **_):
    with open(f"wrote-{x}", "w"):
        return jnp.sin(x)

def host_randomness(x, **_):
    return jnp.sin(x) + np.random.normal() + random.random()

def host_randomness_alone(**_):
    return jnp.sin(np.random.normal())

def untraceable(x, **_):
    return float(jnp.sin(x))

def host_arithmetic(x, **_):
    return math.sqrt(x)

def logs(x, **_):
    launcher.current_run().log(y=x)

def long_loop(x, **_):
    y = jnp.sin(x)
    for _ in range(5000):
        y = jax.lax.neg(y)
    return y

def looks_at_its_data(x, **_):
    return x * jnp.ones(int(jnp.abs(-2)))

@functools.cache
def dataset():
    return jnp.ones(2) + 1

def cached_data(x, **_):
    return x * dataset()

DATA = {}

def global_data(x, **_):
    if not DATA:
        DATA["ones"] = jnp.ones(2)
    return x * DATA["ones"]

def remembering(function):
    memory = []

    def remembered():
        if not memory:
            memory.append(function())
        return memory[0]

    return remembered

@gin.configurable
def scale(by=1.0):
    return by

remembered_scale = remembering(scale)

def hidden_cache(x, **_):
    return jnp.sin(x) * remembered_scale()

remembered_count = remembering(lambda: int(scale()))

def cache_filled_by_a_failed_trace(x, n, **_):
    return remembered_count() * x * jnp.ones(int(jnp.abs(n)))

def binds_in_gin(x, **_):
    gin.bind_parameter("scale.by", 2 * x)
    return jnp.sin(scale())

def prints_the_config(x, **_):
    print(gin.operative_config_str())
    return jnp.sin(x)

def compares_in_numpy(x, **_):
    return jnp.sum(np.array([0.5 + 1e-12]) <= x)

def turns_on_64_bits(x, **_):
    with jax.enable_x64(True):
        return jnp.sin(x)

def noise(_):
    return np.float32(np.random.normal())

def draws_in_a_callback(x, **_):
    return jax.pure_callback(noise, jax.ShapeDtypeStruct((), "float32"), x)

def chaotic_and_unseeded(x, **_):
    return chaotic(x * np.random.default_rng().uniform())

def chaotic_in_the_seed(seed, **_):
    return chaotic(jnp.sin(seed))

def chaotic(x, **_):
    # Compiled as a whole, the division by a constant becomes a product, which rounds differently.
    start = jnp.asarray(x) * jnp.arange(1, 33) / jnp.full(32, 99.7)
    return jax.lax.fori_loop(0, 100, logistic, start)

def logistic(_, y):
    return 3.9 * y * (1 - y)
"""

XS = [0.25, 0.5, 0.75]


def grid(**axes):
    points = [{}]
    for name, values in axes.items():
        points = [{**point, name: value} for point in points for value in values]
    return points


# The points of each case, and how many groups they make. One trial of a group runs the ordinary way.
FUSED = {
    "floats_and_seeds": (grid(x=[0.1, 3.0], seed=[0, 2**32 - 1]), 1),
    "shape": (grid(x=XS, n=[2, 3]), 2),
    "static_argument": (grid(x=XS, n=[2, 3]), 2),
    "shape_through_an_array": (grid(x=XS, n=[2, 3]), 2),
    "differentiates_a_loop": (grid(x=XS, n=[2, 3]), 2),
    "nested": ([{"RATE": x, "optimiser.decay": 1 - x} for x in XS], 1),
    "branch": (grid(x=[*XS, 2.0, 3.0, 4.0]), 2),
    "asks_isinstance": (grid(x=XS), 1),
    "python_numbers": ([{"x": 0.1, "n": 1}, {"x": 1 - 1e-9, "n": 2}, {"x": 0.3, "n": 3}], 1),
    "inside_containers": ([{"many": {"rates": [1.5, x], "count": n}} for n, x in enumerate(XS)], 1),
    "kinds": (grid(x=XS, flag=[None, True, 1, 1.0]), 4),
    "one_nan": (grid(x=[1.0, -1.0, 2.0, 3.0]), 1),
    "prints": (grid(x=XS), 1),
    "names_itself": (grid(x=XS, n=[2, 3]), 2),
    "host_randomness": (grid(x=XS, seed=[1, 2]), 2),
    "looks_at_its_data": (grid(x=XS), 1),
    "cached_data": (grid(x=XS), 1),
    "cache_filled_by_a_failed_trace": (grid(x=XS, n=[2, 3], **{"scale.by": [2.0, 3.0]}), 4),
}
# What the message says, and the line that it quotes.
REFUSED = {
    "asks_type": ("differed from its ordinary run: 'value' has other values", "def job("),
    "reads_the_clock": ("'time' has other values", "def job("),
    "swallows_errors": ("'result' has other values", "def job("),
    "prints_an_array": ("prints an array", "{jnp.sin(x):.2f}"),
    "prints_when_compiled": ("from compiled code", "jax.debug.print("),
    "writes_files": ("needs job.x as a plain number", "with open("),
    "host_randomness_alone": ("global generator, and too few", "def job("),
    "untraceable": ("needs the value of a traced array", "return float(jnp.sin(x))"),
    "host_arithmetic": ("needs job.x as a plain number", "return math.sqrt(x)"),
    "logs": ("current_run().log", "launcher.current_run().log(y=x)"),
    "binds_in_gin": ("binds a traced value in Gin itself", "def job("),
    "prints_the_config": ("needs job.x as a plain number", "print(gin.operative_config_str())"),
    "compares_in_numpy": ("needs job.x as a plain number", "1e-12]) <= x"),
    "turns_on_64_bits": ("turns on 64 bits", "return jnp.sin(x)"),
    "draws_in_a_callback": ("a callback draws from", "def job("),
    "long_loop": ("would unroll", "y = jax.lax.neg(y)"),
}
POINTS = {
    **{case: points for case, (points, _) in FUSED.items()},
    **{case: grid(seed=[1, 2, 3]) if "randomness" in case else grid(x=XS) for case in REFUSED},
    "large_ints": grid(n=[1, 2, 3, 2**40]),
    "global_data": grid(x=[*XS, 2.0]),
    # The last, which would be the check trial, has the first's value and so would find nothing wrong.
    "hidden_cache": [{"x": x, "scale.by": by} for x, by in [(0.1, 1.5), (0.2, 2.5), (0.3, 2.5), (0.4, 1.5)]],
    "chaotic": grid(x=[0.3, 0.7, 1.1]),
    "chaotic_in_the_seed": grid(seed=[1, 2, 3]),
    "chaotic_and_unseeded": grid(x=XS),
}
POINTS["branch"] = [{"x": -1.0}, *POINTS["branch"]]
NOT_COMPARED = ("chaotic_and_unseeded",)


@dataclass
class Sweep:
    folder: Path
    stderr: str

    def runs(self, case):
        records = {file.parent: json.loads(file.read_text()) for file in self.folder.glob("*/run.json")}
        return {
            folder.name: record
            for folder, record in sorted(records.items())
            if record["hparams"]["job.case"] == case
        }

    def fused(self, case):
        return sum(record["fused"] for record in self.runs(case).values())

    def datasets(self, id):
        found = {}

        def note(name, item):
            if isinstance(item, h5py.Dataset):
                found[name] = np.asarray(item[()]), dict(item.attrs)

        with h5py.File(self.folder / id / "results.h5") as file:
            file.visititems(note)
        return found


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    project = tmp_path_factory.mktemp("fusing")
    (project / "pyproject.toml").touch()
    (project / "job.py").write_text(textwrap.dedent(JOB))
    command = "launcher sweep job.py:job --points points.jsonl --workers 1".split()  # noqa: SIM905
    command += ["--gin_param=optimiser.rate = %RATE", "--gin_param=RATE = 1.0"]
    done = {}
    for name, flags in {"fused": ["--fuse"], "ordinary": []}.items():
        cases = [case for case in POINTS if flags or case not in NOT_COMPARED]
        points = [{"case": case, **point} for case in cases for point in POINTS[case]]
        (project / "points.jsonl").write_text("\n".join(map(json.dumps, points)))
        result = subprocess.run(
            [*command, "--output_dir", name, *flags], cwd=project, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 1, result.stderr  # Two of the trials are meant to fail.
        done[name] = Sweep(project / name, result.stderr)
        if name == "fused":
            written = sorted(file for file in os.listdir(project) if file.startswith("wrote-"))
    return done["fused"], done["ordinary"], written


def assert_same_runs(fused, ordinary, case):
    runs = fused.runs(case)
    assert len(runs) == len(POINTS[case]) and runs.keys() == ordinary.runs(case).keys()
    for id, expected in ordinary.runs(case).items():
        for field in ("status", "error", "hparams", "seed", "non_finite", "unused", "unsaved", "code", "jax"):
            assert runs[id][field] == expected[field], (case, field)
        assert list(runs[id]["metrics"]) == list(expected["metrics"])
        assert sorted(os.listdir(fused.folder / id)) == sorted(os.listdir(ordinary.folder / id))
        for name in ("config.gin", "operative_config.gin", "log.txt")[: 2 if expected["error"] else 3]:
            assert (fused.folder / id / name).read_text() == (ordinary.folder / id / name).read_text(), case
        if expected["error"]:
            continue
        got, wanted = fused.datasets(id), ordinary.datasets(id)
        assert got.keys() == wanted.keys()
        for name, (array, attrs) in wanted.items():
            assert (got[name][0].dtype, got[name][1]) == (array.dtype, attrs), (case, name)
            if name == "time":
                continue
            if array.dtype == np.float32:
                np.testing.assert_allclose(got[name][0], array, rtol=1e-6, err_msg=case)
            else:
                np.testing.assert_array_equal(got[name][0], array, err_msg=case)


def test_what_can_be_traced_is_fused_and_the_same_runs_come_out(sweeps, subtests):
    """One test for all cases, since each of xdist's workers would otherwise repeat the sweeps."""
    fused, ordinary, written = sweeps
    for case, (points, groups) in FUSED.items():
        with subtests.test(case):
            assert_same_runs(fused, ordinary, case)
            assert fused.fused(case) == len(points) - groups
            assert ordinary.fused(case) == 0

    messages = fused.stderr.split("--fuse: ")
    for case, (reason, line) in REFUSED.items():
        with subtests.test(case):
            assert_same_runs(fused, ordinary, case)
            assert fused.fused(case) == 0
            assert sum(reason in text and "job.py:" in text and line in text for text in messages) == 1
    assert written == [f"wrote-{x}" for x in XS]

    with subtests.test("an int beyond 32 bits fails as it does unfused, and alone"):
        assert_same_runs(fused, ordinary, "large_ints")
        assert fused.fused("large_ints") == 2
    with subtests.test("a global that the trace fills does not reach the check"):
        assert_same_runs(fused, ordinary, "global_data")
        assert fused.fused("global_data") == 3
    with subtests.test("a swept value that the job's own cache has kept is not compiled in"):
        for record in fused.runs("hidden_cache").values():
            expected = np.sin(record["hparams"]["job.x"]) * record["hparams"]["scale.by"]
            assert record["metrics"]["value"] == pytest.approx(expected)
    for case in ("chaotic", "chaotic_in_the_seed"):
        with subtests.test("rounding that a chaotic job blows up passes the check, with a word", case=case):
            assert fused.fused(case) == 2
            values = [
                [sweep.datasets(id)["value"][0] for id in sweep.runs(case)] for sweep in (fused, ordinary)
            ]
            assert np.abs(np.subtract(*values)).max() > 0.1
            assert "rounding shows in the result" in fused.stderr
    with subtests.test("chaos does not excuse an unseeded generator"):
        assert fused.fused("chaotic_and_unseeded") == 0

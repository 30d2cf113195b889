"""`@launcher.cached`."""

import dataclasses
import functools
import random
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import launcher
from launcher.errors import UsageError

JOB = """
    import dataclasses, gin, jax, jax.numpy as jnp, launcher, numpy as np

    @dataclasses.dataclass
    class Data:
        host: np.ndarray
        device: jax.Array
        names: list
        def total(self): return self.host.sum() + self.device.sum() + np.float32(len(self.names))

    @gin.configurable
    @launcher.cached
    def load(split, size=1):
        with open("loads", "a") as file:
            file.write(f"{split}{size} ")
        return Data(np.ones(size, "float32"), jnp.ones(size), [])

    def f(x=0.0):
        with launcher.delete_device_buffers():
            data = load("a")
        assert isinstance(data, Data) and not data.host.flags.writeable
        data.names.append("changed")
        return data.total() + x
"""


@pytest.mark.parametrize("way", ["file", "notebook", "fused", "in process"])
def test_a_value_is_made_once_for_its_arguments_and_no_trial_can_change_it(project, record, way):
    project.write("job.py", JOB)
    job = "f" if way == "notebook" else "'job.py:f'"
    program = textwrap.dedent(JOB) if way == "notebook" else "import launcher\n"
    program += "space = launcher.grid(size=[2, 3]) * launcher.grid(x=[0.0, 10.0, 20.0])\n"
    if way == "in process":
        program += f"runs = [launcher.run({job}, point, strict=True) for point in space]\n"
    else:
        options = "workers=1, fuse=True" if way == "fused" else "workers=2"
        program += f"runs = launcher.sweep({job}, space, strict=True, {options})\n"
    done = project.python("-c", program + "print([run.metrics['value'] for run in runs])")
    assert done.stdout == "[5.0, 15.0, 25.0, 7.0, 17.0, 27.0]\n", done.stderr
    assert sorted(Path("loads").read_text().split()) == ["a2", "a3"]
    runs = launcher.load_runs("runs")
    assert any(record(run)["fused"] for run in runs) == (way == "fused")
    for run in runs:
        assert f"load.size = {run.hparams['size']}" in (run.dir / "operative_config.gin").read_text()


@dataclasses.dataclass
class Options:
    size: int


def scaled(by):
    return lambda x: by * x


def cycle_to(level):
    outer = [inner := []]
    inner.append((outer, inner)[level])
    return outer


def distinct_arguments():
    return [
        *(1, 1.0, True, "1", b"1", None, [1], (1,), {"a": 1}, {"a": 2}, Path("1"), Options(1), Options(2)),
        *(
            np.ones(2),
            np.ones((1, 2)),
            np.ones(2, "float32"),
            np.zeros(2),
            np.ones((2, 2))[::-1],
            np.float32(1),
        ),
        *(jnp.ones(2), jnp.ones(2, "bfloat16"), jax.random.key(0), jax.random.key(1), jax.random.PRNGKey(0)),
        *(scaled(1), scaled(2), functools.partial(scaled, 1), np.sin, jnp.sin, jnp.cos, jax.nn.relu, Options),
        *(jax.jit(scaled(1)), jax.jit(scaled(2)), jax.jit(scaled(2), static_argnums=0)),
        *(
            jnp.asarray(1.0),
            jnp.float32(1),
            jax.random.key(0, impl="rbg"),
            jax.random.key(0, impl="unsafe_rbg"),
        ),
        *(functools.cache(scaled(1)), functools.cache(scaled(2)), lambda a, b: a, lambda b, a: b),
        *(optax.constant_schedule(1), optax.constant_schedule(1.0), Options(1).__eq__, Options(2).__eq__),
        *(cycle_to(0), cycle_to(1), {"a", "b"}, {"a", "c"}, np.ones(0), np.ones(2, "M8[s]")),
    ]


CALLS = []


def test_arguments_are_compared_by_type_and_value():
    @launcher.cached
    def number(argument, extra=0):
        CALLS.append(None)
        return len(CALLS)

    first = [number(argument) for argument in distinct_arguments()]
    assert len(set(first)) == len(first)
    assert [number(extra=0, argument=argument) for argument in distinct_arguments()] == first


def test_what_a_function_captures_and_jaxs_precision_are_part_of_the_key(project):
    def job():
        makers = [launcher.cached(scaled(by)) for by in (1, 2)]
        ones = launcher.cached(lambda: jnp.ones(1))
        with jax.enable_x64():
            wide = ones()
        assert [make(1) for make in makers] == [1, 2] and (wide.itemsize, ones().itemsize) == (8, 4)

    assert launcher.run(job).status == "done"


def test_arrays_cannot_be_changed_through_the_result_or_the_original():
    get = launcher.cached(lambda: {"part": ORIGINAL[::2], "text": np.array([["a"]], object)})
    with pytest.raises(ValueError, match="read-only"):
        get()["part"][0] = 5
    with pytest.raises(ValueError, match="WRITEABLE"):
        get()["part"].flags.writeable = True
    ORIGINAL[0] = 5
    get()["text"][0, 0] = "b"
    assert get()["part"].tolist() == [0, 0] and get()["text"][0, 0] == "a"
    assert np.shares_memory(get()["part"], get()["part"])


ORIGINAL = np.zeros(4)
GENERATOR = np.random.default_rng(0)


def test_a_donated_array_is_made_again_and_one_made_under_jit_is_real():
    ones = launcher.cached(lambda: jnp.ones(2))
    assert jax.jit(lambda: ones().sum())() == 2
    jax.jit(lambda w: w + 1, donate_argnums=0)(donated := ones())
    assert donated.is_deleted() and ones().tolist() == [1, 1]


@gin.configurable
def cached_tests_width(n=0):
    return n


def swallowing():
    try:
        return cached_tests_width()
    except ValueError:
        return 0


def in_a_pool():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(cached_tests_width).result()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: cached_tests_width(), "bindings of cached_tests_width.*@gin.configurable above"),
        (lambda: gin.query_parameter("cached_tests_width.n"), "bindings of cached_tests_width"),
        (swallowing, "bindings of"),
        (in_a_pool, "bindings of"),
        (lambda: launcher.current_run().key, r"current_run\(\).key.*as an argument"),
        (lambda: np.random.rand(), "generator of NumPy.*default_rng"),
        (lambda: random.seed(5), "generator of random"),
        (lambda: GENERATOR.normal(), "the global generator GENERATOR"),
        (lambda rng=np.random.default_rng(0): rng.normal(), "must not change its arguments"),  # noqa: B008
        (lambda: jax.new_ref(jnp.ones(1)), "jax.Ref"),
        (lambda: iter(x for x in "a"), "cannot keep what .* returned.*iterators outside"),
    ],
)
def test_what_the_key_does_not_cover_is_refused_with_the_remedy(project, body, message):
    get = launcher.cached(body)
    with pytest.raises(UsageError, match=message):
        launcher.run(lambda: get())
    with pytest.raises(UsageError, match=message):
        get()


def test_the_wrong_order_of_decorators_and_a_traced_argument_are_refused():
    with pytest.raises(UsageError, match="put @gin.configurable above"):
        launcher.cached(cached_tests_width)
    with pytest.raises(UsageError, match="from outside any jit"):
        jax.jit(launcher.cached(lambda x: x))(1.0)


def deleted():
    (array := jnp.ones(2)).delete()
    return array


@pytest.mark.parametrize(
    "make", [threading.Lock, deleted, lambda: functools.reduce(lambda inner, _: [inner], range(5000), [])]
)
def test_an_argument_that_cannot_be_compared_is_refused(make):
    with pytest.raises(UsageError, match="cannot compare the arguments.*Pass plain values"):
        launcher.cached(lambda x: 0)(make())


def test_a_notebooks_objects_are_the_same_arguments_in_every_process(project):
    program = """if True:
        import dataclasses, enum, typing, flax.linen as nn, launcher

        class Split(enum.Enum):
            TRAIN = 1
        class Size(typing.NamedTuple):
            rows: int
        @dataclasses.dataclass(frozen=True)
        class Options:
            names: frozenset = frozenset("abcdef")
        class Model(nn.Module):
            width: int = 1

        @launcher.cached
        def load(*arguments):
            with open("loads", "a") as file:
                file.write("x")
            return Size(3), Split.TRAIN

        def f(x):
            size, split = load(Split.TRAIN, Size(1), Options(), Model)
            return type(size) is Size and split is Split.TRAIN

        print([run.metrics["value"] for run in launcher.sweep(f, grid={"x": [0, 1]})])
    """
    assert project.python("-c", program).stdout == "[True, True]\n"
    assert Path("loads").read_text() == "x"


def test_a_sweep_computes_a_value_at_import_once_and_leaves_no_files(project, tmp_path):
    job = """
        import launcher, numpy as np
        @launcher.cached
        def load():
            with open("loads", "a") as file:
                file.write("x")
            return np.ones(10**6)
        DATA = load()
        def f(x): return DATA.sum() + x
    """
    project.write("job.py", job)
    (temporary := tmp_path / "temporary").mkdir()
    flags = "--grid=x: [0, 1, 2]", "--workers=2"
    project.launcher("sweep", "job.py:f", *flags, env={"TMPDIR": str(temporary)})
    assert sorted(run.metrics["value"] - 10**6 for run in launcher.load_runs("runs")) == [0, 1, 2]
    assert Path("loads").read_text() == "x" and not list(temporary.glob("launcher-cached-*"))


def test_memory_is_bounded_and_the_value_in_use_stays(project):
    job = """
        import launcher, numpy as np
        from launcher.job import cached
        cached.MOST_BYTES, cached.MOST_UNUSED_BYTES = 55_000, 25_000

        @launcher.cached
        def load(name):
            with open("loads", "a") as file:
                file.write(name)
            return np.zeros(10_000, "int8")

        def f(names):
            for name in names:
                load(name)
    """
    project.write("job.py", job)
    runs = "for names in 'ab ac ad ae adb 12345612'.split(): launcher.run('job.py:f', {'names': names})"
    project.python("-c", f"import launcher\n{runs}")
    assert Path("loads").read_text() == "abcde" + "b" + "12345612"


def test_an_edit_between_runs_in_one_process_drops_the_values(project):
    job = """
        import launcher
        def helper(): return {}
        @launcher.cached
        def load(): return helper()
        def f(): return load()
    """
    for value in (1, 2):
        project.write("job.py", job.format(value))
        assert launcher.run("job.py:f").results["value"] == value


@pytest.mark.parametrize(("decorator", "count"), [("", 1), ("@launcher.cached", 0)])
def test_a_slow_import_gets_the_advice_once(project, capsys, decorator, count):
    job = f"import launcher, time\n{decorator}\ndef load(): time.sleep(0.5)\nload()\ndef f(x): pass"
    project.write("job.py", job)
    launcher.sweep("job.py:f", grid={"x": range(4)}, workers=1)
    assert capsys.readouterr().err.count("@launcher.cached") == count

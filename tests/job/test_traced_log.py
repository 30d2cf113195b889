"""`current_run().log` in code that JAX traces."""

import contextlib
import json

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import launcher
from launcher.errors import UsageError
from launcher.job.current import RunContext, running
from launcher.storage.metrics.run_log import before_checkpoint, read_history
from launcher.storage.run_outputs import RunOutputs

log = launcher.current_run().log


@contextlib.contextmanager
def run_in(folder):
    folder.mkdir(exist_ok=True)
    with contextlib.closing(RunOutputs(folder)) as outputs, running(RunContext(folder, 0, outputs)):
        yield


def rows(folder):
    history = read_history(folder / "metrics.h5")
    return {
        name: list(zip(each["step"].tolist(), each["value"].tolist(), strict=True))
        for name, each in history.items()
    }


def loop(body, count):
    lax.scan(lambda _, i: (None, body(i)), None, jnp.arange(count))


@jax.jit
def slow_then_log(x):
    big = lax.fori_loop(0, 20, lambda _, a: jnp.tanh(a @ a), jnp.ones((300, 300)) * x)
    log(x=x + 0 * big[0, 0])


def test_rows_of_control_flow_and_of_python_keep_the_programs_order(tmp_path):
    @jax.jit
    def job(x):
        log(x=x)
        loop(lambda i: lax.cond(i % 2 == 0, lambda: log(x=10 + i), lambda: None), 4)
        lax.while_loop(lambda i: i < 2, lambda i: (log(x=20 + i), i + 1)[1], 0)
        log(x=30)

    with run_in(tmp_path):
        log(x=0)
        job(1)
        slow_then_log(40.0)
        log(x=50)
    assert rows(tmp_path) == {"x": list(enumerate([0, 1, 10, 12, 20, 21, 30, 40, 50]))}


def test_traced_values_are_stored_as_concrete_ones_are(tmp_path):
    def job(i, x):
        narrow, key = x.astype(jnp.bfloat16), jax.random.key(i)
        log(i, a={"b": x, "c": None}, pair=[x, 2 * x], narrow=narrow, key=key, rate=0.1, big=2**40, word="é")
        log(7, flag=x > 0, table=np.eye(2))

    for name, function in {"plain": job, "jitted": jax.jit(job)}.items():
        with run_in(tmp_path / name):
            function(jnp.int32(3), jnp.float32(0.5))
    plain, jitted = (read_history(tmp_path / name / "metrics.h5") for name in ("plain", "jitted"))
    assert list(jitted) == list(plain) and len(plain) == 9
    for name in plain:
        for part in ("step", "value"):
            np.testing.assert_array_equal(jitted[name][part], plain[name][part], strict=True)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_a_differentiated_function_logs_each_row_once(tmp_path, outer, inner):
    def step(y, i):
        log(y=y)
        log(i, constant=1)
        return y * y, None

    def loss(x):
        log(x=x)
        return lax.scan(inner(step), x, jnp.arange(2))[0]

    with run_in(tmp_path):
        assert outer(jax.grad(loss))(2.0) == 32
    assert rows(tmp_path) == {"x": [(0, 2)], "y": [(0, 2), (1, 4)], "constant": [(0, 1), (1, 1)]}


def test_under_vmap_a_batched_value_is_a_vector_in_one_row(tmp_path):
    def job(x, start):
        loop(lambda i: lax.cond(i > 0, lambda: log(start + i, x=x * i, same=i), lambda: None), 3)

    with run_in(tmp_path):
        jax.vmap(job)(jnp.array([1, 2]), jnp.array([10, 10]))
        jax.vmap(jax.vmap(lambda x: log(grid=x)), 1)(jnp.arange(4).reshape(2, 2))
    assert rows(tmp_path) == {
        "x": [(11, [1, 2]), (12, [2, 4])],
        "same": [(11, 1), (12, 2)],
        "grid": [(0, [[0, 2], [1, 3]])],
    }


def test_a_cached_function_logs_to_the_run_in_progress_even_if_that_fails(tmp_path):
    slow_then_log(1.0)
    with pytest.raises(ZeroDivisionError), run_in(tmp_path / "a"):
        slow_then_log(2.0)
        raise ZeroDivisionError
    with run_in(tmp_path / "b"):
        slow_then_log(3.0)
    assert (rows(tmp_path / "a"), rows(tmp_path / "b")) == ({"x": [(0, 2)]}, {"x": [(0, 3)]})


def test_a_checkpoint_covers_the_rows_that_are_still_being_computed(tmp_path):
    with run_in(tmp_path):
        slow_then_log(1.0)
        assert before_checkpoint(0)[tmp_path.name]["x"] == 1


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda x: (log(x=x), log(x=x[0])), r"'x' with shape \(\)"),
        (lambda x: log(x, x=1), "step must be one finite number"),
        (jax.vmap(lambda x: log(x, x=1)), "step must be one finite number"),
        (lambda x: log(x=[x, x[0]]), "do not make one array"),
    ],
)
def test_a_mistake_fails_its_run_and_not_the_next(tmp_path, job, message):
    with pytest.raises(UsageError, match=message), run_in(tmp_path / "a"):
        jax.jit(job)(jnp.arange(2))
    with run_in(tmp_path / "b"):
        slow_then_log(3.0)
    assert rows(tmp_path / "b") == {"x": [(0, 3)]}


def test_logging_does_not_import_jax(project):
    code = "import launcher, sys; launcher.current_run().log(x=1); print('jax' in sys.modules)"
    assert project.python("-c", code).stdout == "False\n"


def test_on_several_devices_a_row_is_logged_once_and_shard_map_is_refused(project):
    project.write(
        "job.py",
        """
        import jax, launcher, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        def job():
            log, mesh = launcher.current_run().log, Mesh(np.array(jax.devices()), "x")
            x = jax.device_put(np.arange(4), NamedSharding(mesh, P("x")))
            jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda i, _: log(i, x=x + i), None))(x)
            jax.shard_map(lambda x: log(x=x), mesh=mesh, in_specs=P("x"), out_specs=None)(x)
        """,
    )
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    done = project.launcher("run", "job.py:job", "--output_dir=out", env=env, status=1)
    assert "inside shard_map" in done.stderr
    [record] = project.path.glob("out/*/run.json")
    assert rows(record.parent) == {"x": [(0, [0, 1, 2, 3]), (1, [1, 2, 3, 4])]}


def test_pruning_ends_a_compiled_loop_and_fused_trials_keep_their_own_rows(project):
    project.write(
        "job.py",
        """
        import jax, launcher

        def job(rate=1.0):
            def step(i, _):
                launcher.current_run().log(i, loss=jax.numpy.sqrt(rate - i), rate=rate)

            jax.lax.fori_loop(0, 10**9 if rate < 3 else 3, step, None)
        """,
    )
    project.launcher(
        *("sweep", "job.py:job", "--grid=rate: [4.1, 1.5, 9.1]", "--output_dir=out", "--workers=1", "--fuse"),
        *("--minimize=loss", "--prune", "--prune_after=2"),
    )
    records = {file.parent: json.loads(file.read_text()) for file in project.path.glob("out/*/run.json")}
    assert sorted(record["status"] for record in records.values()) == ["done", "done", "pruned"]
    for folder, record in records.items():
        rate = record["hparams"]["job.rate"]
        assert rows(folder)["rate"] == [(0, rate), (1, rate), (2, rate)]
        assert "Traceback" not in (folder / "log.txt").read_text()

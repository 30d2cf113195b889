"""The jobs of test_vmap_program.py."""

import collections
import contextlib
import dataclasses
import math
import random
import threading

import gin
import jax
import jax.experimental
import ml_collections
import numpy as np
import optax
from jax import lax
from jax import numpy as jnp

import launcher

run = launcher.current_run()


def arithmetic(x=1.0, y=0.5, seed=0):
    narrow = jnp.ones(2, jnp.bfloat16) * x
    return {"product": jnp.sin(x * y), "rest": jnp.ones(2) * (1 - x), "narrow": narrow, "log": jnp.log(x)}


def keys(seed=0):
    for _ in run.progress(range(2)):
        key = jax.random.fold_in(run.key, 1)
    return {
        "key": key,
        "next": jax.random.key(seed + 1),
        "raw": jax.random.PRNGKey(seed),
        "seed": seed,
        "digit": jnp.ones(1) * (seed % 10),
        "stopping": run.stopping,
    }


@gin.configurable
def optimiser(rate=0.1, decay=0.9):
    return optax.sgd(rate, momentum=decay)


@jax.jit
def descend(params):
    updates, _ = optimiser().update(params, optimiser().init(params))
    return optax.apply_updates(params, updates)


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float = 0.1
    width: int = 2


SETTINGS = Settings()
CONFIG = ml_collections.ConfigDict({"inner": {"rate": 0.1}})
CONFIG.twice = CONFIG.inner.get_ref("rate") * 2
FROZEN = ml_collections.FrozenConfigDict({"inner": {"rate": 0.1}})


def bound_anywhere(many=None, settings=SETTINGS, config=CONFIG, frozen=FROZEN):
    rates = [many["rates"][1] * many["count"], settings.rate, config.twice, frozen.inner.rate]
    return jnp.array(rates), descend(jnp.ones(settings.width))


@dataclasses.dataclass
class Outcome:
    name: str
    value: jax.Array


Pair = collections.namedtuple("Pair", "first second")


def containers(x=1.0):
    print("starting")
    plain = {"z": 2**40, "a": 0.1, "table": np.eye(2), "fixed": jnp.ones(2)}
    return {"x": x, "listed": [x, 3], "outcome": Outcome("text", jnp.sin(x)), "pair": Pair(plain, jnp.cos(x))}


def models(x=1.0, seed=0):
    import equinox
    from flax import nnx
    from flax.training.train_state import TrainState

    state = TrainState.create(apply_fn=jax.jit(jnp.sin), params={"w": jnp.ones(2)}, tx=optax.adam(x))
    return {
        "nnx": nnx.Linear(2, 2, rngs=nnx.Rngs(jax.random.key(seed))),
        "equinox": equinox.nn.MLP(2, 2, 2, 1, key=run.key),
        "state": state.apply_gradients(grads=state.params),
    }


def logs_from_scan(x=1.0):
    def loss(w):
        run.log(inside=w)
        return (w - 1) ** 2

    @jax.jit
    def step(w, i):
        value, slope = jax.value_and_grad(jax.checkpoint(loss))(w)
        run.log(i, train={"loss": value, "narrow": value.astype(jnp.bfloat16)}, rate=0.1, phase="train")
        jax.vmap(lambda j: run.log(i + 0 * j, vector=j * w))(jnp.arange(2))
        return w - x * slope, w

    run.log(inside=7)
    return lax.scan(step, jnp.float32(0), jnp.arange(4))


def logs_in_branches(x=1.0):
    def goes_on(i):
        run.log(tested=i)
        return i < x

    def step(i):
        lax.cond(i + 1 > x / 2, lambda: run.log(i, late=i * x), lambda: run.log(early=1))
        lax.fori_loop(0, 2, lambda j, _: run.log(inner=j), None)
        return i + 1

    lax.switch(jnp.int32(x), [lambda: run.log(branch="a"), lambda: run.log(branch="b"), lambda: None])
    return lax.while_loop(goes_on, step, 0)


def logs_in_a_vmapped_loop(x=1.0):
    def count(start):
        return lax.while_loop(lambda i: i < x, lambda i: (run.log(i=i), i + 1)[1], start)

    return jax.vmap(count)(jnp.arange(2))


def logs_for_long(x=1.0):
    total = lax.fori_loop(0, 3, lambda i, total: (run.log(i, y=i * x), total + i)[1], 0)
    jax.debug.callback(lambda _: WAIT[0](), total)


WAIT = []
DATA = np.random.default_rng(0).normal(size=(500, 500)).astype("float32")


def closes_over_data(x=1.0):
    step = jax.jit(lambda w: jnp.tanh(DATA @ w))
    return lax.fori_loop(0, 2, lambda _, w: step(w), DATA[0] * x)[:2] / 100


def needs_memory(x=1.0):
    return jnp.sin(jnp.arange(2.0**20) * x)


def needs_too_much(x=1.0, n=1):
    run.log(y=x)
    return jnp.full((n, n), x)


def shards_itself(x=1.0):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    by_row = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    total = lax.with_sharding_constraint(jnp.arange(4.0) * x, by_row).sum()
    run.log(total=total)
    return total


def chaotic(x=1.0, n=2, seed=0):
    start = (jnp.sin(x) * jax.random.uniform(run.key, (7,)) / n) ** 2
    return lax.fori_loop(0, 100, lambda i, y: 3.9 * y * (1 - y), start)


def shuffles_in_place(x=1.0):
    order, narrow, wide = np.arange(300), np.arange(300, dtype=np.float32), np.arange(300.0)
    generator, times, epochs = np.random.default_rng(0), jax.jit(jnp.multiply), []
    for _ in range(3):
        for array in order, narrow, wide:
            generator.shuffle(array)
        _, scanned = lax.scan(lambda total, item: (total, x * item * narrow[:1]), 0, wide)
        uses = (
            jnp.arange(300.0)[order],
            times(x, narrow[:2]),
            times(x, wide),
            jnp.array(narrow),
            jnp.array(wide),
        )
        epochs.append(
            jax.block_until_ready(x * jnp.concatenate([*uses, jax.device_put(order), scanned[:, 0]]))
        )
    return jnp.stack(epochs)


def prints(x=1.0):
    lax.while_loop(lambda i: i < x, lambda i: (jax.debug.print("{} of {x}", i, x=x), i + 1)[1], 0)
    jax.debug.callback(lambda key: print(jax.random.key_data(key)), jax.random.key(jnp.int32(x)))


def draws(x=1.0, seed=0):
    return jnp.sin(x) + np.random.normal() + random.random()


def branches(x=1.0):
    return jnp.sin(x) if x > 1 else jnp.cos(x)


def uses_math(x=1.0):
    return math.sqrt(x)


def fails(x=1.0):
    return {}["missing"]


def uses_its_folder(x=1.0):
    with contextlib.suppress(Exception):
        (run.dir / "note.txt").write_text("lost")


def saves_checkpoints(x=1.0):
    run.checkpoints.save(0, x)


def prunes(x=1.0):
    run.prune()


def returns_text(x=1.0):
    return Outcome(f"rate {x}", x)


def returns_a_key_of_text(x=1.0):
    return {f"loss at {x}": 1}


def logs_text(x=1.0):
    run.log(note=str(x))


def logs_two_shapes(x=1.0):
    run.log(y=x)
    run.log(y=[x, x])


def logs_from_a_thread(x=1.0):
    def log():
        with contextlib.suppress(Exception):
            run.log(y=1)

    (thread := threading.Thread(target=log)).start()
    thread.join()


def logs_from_a_callback(x=1.0):
    jax.debug.callback(lambda y: run.log(y=y), x)


class Locked:
    def __init__(self, value):
        self.value = value

    def __reduce_ex__(self, protocol):
        raise TypeError("no copies")


def returns_what_cannot_be_copied(x=1.0):
    return Locked(x)


def uses_rbg(x=1.0):
    return jax.random.normal(jax.random.key(jnp.int32(x), impl="rbg"))


def turns_on_64_bits(x=1.0):
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        return jnp.ones(2) * x

"""The job of test_fusing.py. Its parameter `case` names the function below that a trial runs."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import multiprocessing
import numbers
import random
import time

import gin
import jax
import numpy as np
import optax
from jax import numpy as jnp

import launcher


def job(case, x=1.0, n=2, flag=None, many=None, seed=0):
    return globals()[case](x=x, n=n, flag=flag, many=many, seed=seed)


def floats_and_seeds(x, seed, **_):
    key = launcher.current_run().key
    for _ in launcher.current_run().progress(range(2)):
        x = jnp.multiply(x, 2)
    return {"z": x * jax.random.key_data(key).astype(float), "key": jax.random.key(seed), "seed": seed}


def shape(x, n, **_):
    return jax.lax.scan(lambda total, _: (total + x, total), jnp.zeros(n), length=n)


@functools.partial(jax.jit, static_argnums=1)
def repeat(x, n):
    return jnp.full(n, x)


def static_argument(x, n, **_):
    return repeat(x, n)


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


def asks_for_a_number(x, **_):
    return jnp.sin(x) if isinstance(x, numbers.Real) else jnp.cos(x)


def asks_the_type(x, **_):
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


def swallows_what_the_ends_do_not_show(x, **_):
    y = jnp.sin(x)
    with contextlib.suppress(Exception):
        if jnp.equal(x, 0.5):
            y = -y
    return y


def looks_up_a_number(x, **_):
    try:
        return {0.5: 2.0}[x] * jnp.sin(x)
    except (KeyError, TypeError):
        return jnp.sin(x)


def looks_for_nans(x, **_):
    with jax.debug_nans(True):
        return jnp.sqrt(jnp.where(jnp.equal(x, 0.5), -1.0, 1.0)) > 0


OPEN_FILE = open("lines.txt", "a", buffering=1)  # noqa: SIM115


def writes_to_an_open_file(x, **_):
    print(jnp.cos(x), file=OPEN_FILE)


def prints_in_a_function_traced_before(x, **_):
    jax.jit(jax.debug.print, static_argnums=0)("{}", jnp.ones(2) * x)


@dataclasses.dataclass
class Outcome:
    name: str
    value: jax.Array


class Model(dict):
    def __init__(self, weights):
        super().__init__(weights=weights)

    def __deepcopy__(self, memo):  # Without the memo, as in flax.nnx.
        return Model(copy.deepcopy(self["weights"]))


def returns_containers(x, n, **_):
    return {
        "x": x,
        "listed": [x, -x, n],
        "narrow": jnp.ones(2, jnp.bfloat16) * x,
        "outcome": Outcome("text", jnp.sin(n)),
    }


def returns_a_model(x, **_):
    return Model(jnp.sin(x))


def python_numbers(x, n, **_):
    return {
        "rest": 1 - x,
        "large": n * 10**12,
        "high": x > 0.5,
        "tiny": jnp.sin(1 - x),
        "parts": divmod(n, 2),
    }


def numpy_precision(x, **_):
    return jnp.ones(3) / (1 - x ** np.arange(1.0, 4.0))


def is_true(x, **_):
    """Only the trials between the ends take the first branch."""
    return jnp.sin(x) if (x == 0.5) is True else jnp.cos(x)


def negative_power(n, **_):
    return jnp.arange(1, 4) ** n


def inside_containers(many, **_):
    return jnp.sin(many["rates"][1]) + jnp.multiply(many["rates"][0], many["count"])


def kinds(x, flag, **_):
    return {"y": jnp.sin(x), "flag": repr(flag)}


def large_ints(seed, **_):
    return jax.random.key(seed)


def one_nan(x, **_):
    return jnp.log(x)


def prints(x, **_):
    print(f"x is {x:.2f}", [x])
    return jnp.sin(x)


def warns(x, **_):
    logging.warning("no number here")
    return jnp.sin(x)


def prints_an_array(x, **_):
    print(f"{jnp.sin(x):.2f}")


def prints_a_word(x, **_):
    print("starting")
    return jnp.sin(x)


def prints_when_compiled(x, **_):
    jax.debug.print("{}", jnp.sin(x))


def writes_files(x, **_):
    with open("wrote.txt", "a") as file:
        file.write(f"{jnp.sin(x)}\n")


def starts_a_process(x, **_):
    child = multiprocessing.get_context("spawn").Process(target=int)
    child.start()
    child.join()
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
    return remembered_count() * (x * jnp.ones(int(jnp.abs(n))))


def binds_in_gin(x, **_):
    gin.bind_parameter("scale.by", jnp.exp(x))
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
    return chaotic(jnp.sin(x) * np.random.default_rng().uniform())


def chaotic(x, **_):
    # Compiled as a whole, the division by a constant becomes a product, which rounds differently.
    start = x * jnp.arange(1, 33) / jnp.full(32, 99.7)
    return jax.lax.fori_loop(0, 100, logistic, start)


def logistic(_, y):
    return 3.9 * y * (1 - y)

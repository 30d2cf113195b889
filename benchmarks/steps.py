"""What a jitted step costs with shared programs, against its plain cost. CPU time, on two CPU devices."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", JAX_ENABLE_COMPILATION_CACHE="false")

import jax
import numpy as np
import optax
from harness import print_table
from jax import lax
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.jax_compat.reuse import Reuse

LIMIT = 1.2
BATCH_SECONDS = 0.02
STEPS = {}
"""Each takes a rate and a seed, and gives a function to jit and its arguments."""


def step(make):
    STEPS[make.__name__] = make
    return make


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def integers(seed, high, *shape):
    return np.random.default_rng(seed).integers(high, size=shape, dtype="int32")


def descent(loss, lr):
    return lambda params, *batch: jax.tree.map(
        lambda param, grad: param - lr * grad, params, jax.grad(loss)(params, *batch)
    )


def by_rows(array):
    return jax.device_put(array, NamedSharding(Mesh(np.array(jax.devices()), "d"), PartitionSpec("d")))


@step
def embedding_rnn(lr, seed):
    def loss(table, tokens):
        return lax.scan(lambda h, token: (jnp.tanh(h + table[token]), None), jnp.zeros((8, 128)), tokens)[
            0
        ].sum()

    return descent(loss, lr), normal(0, 5000, 128), integers(1, 5000, 200, 8)


@step
def stacked_layers(lr, seed):
    def loss(weights, x):
        return lax.fori_loop(0, 24, lambda i, h: jax.nn.relu(h @ weights[i]), x).mean()

    return descent(loss, lr), normal(0, 24, 128, 128) / 8, normal(1, 16, 128)


@step
def scatter_on_a_graph(lr, seed):
    senders, receivers = integers(seed, 2000, 2, 20_000)

    def loss(nodes):
        return jnp.square(jax.ops.segment_sum(nodes[senders], receivers, 2000).at[3].set(0.5)).mean()

    return descent(loss, lr), normal(0, 2000, 32)


@step
def convolution(lr, seed):
    def loss(kernels, x):
        for kernel in kernels:
            x = lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x.mean()

    return descent(loss, lr), [normal(0, 3, 3, 3, 16), normal(1, 3, 3, 16, 16)], normal(2, 8, 32, 32, 3)


@step
def causal_attention(lr, seed):
    def loss(weights, x):
        query, key, value = (jnp.einsum("btd,dhk->bthk", x, each) for each in weights)
        return jax.nn.gelu(jax.nn.dot_product_attention(query, key, value, is_causal=True)).mean()

    return descent(loss, lr), normal(0, 3, 64, 4, 16) / 8, normal(1, 4, 128, 64)


@step
def layer_norm(lr, seed):
    def loss(scale, x):
        for _ in range(3):
            x = jax.nn.gelu(jax.nn.standardize(x, epsilon=1e-5) * scale)
        return jnp.mean(x**2.0)

    return descent(loss, lr), normal(0, 256), normal(1, 512, 256)


@step
def integer_division(lr, seed):
    return lambda i: (i // 7 + i % 13 + (i >> 3)) * lr, integers(0, 10**6, 500_000)


@step
def float_division(lr, seed):
    def run(x):
        return lax.fori_loop(0, 100, lambda _, y: ((y / 3 + lr) / 1.7 + x) / (1 + lr), x)

    return run, normal(0, 4096)


@step
def gram_matrix(lr, seed):
    data, targets = jnp.asarray(normal(seed, 2000, 64)), jnp.asarray(normal(seed + 1, 2000))
    return lambda w: w - lr * (data.T @ data @ w - data.T @ targets), normal(0, 64)


@step
def gram_matrix_in_a_scan(lr, seed):
    data = jnp.asarray(normal(seed, 1000, 64))

    def body(w, _):
        centred = data - data.mean(axis=0)
        return w - lr / 1000 * (centred.T @ centred @ w), None

    return lambda w: lax.scan(body, w, length=50)[0], normal(0, 64)


@step
def kernel_of_closed_over_points(lr, seed):
    points = jnp.asarray(normal(seed, 300, 4))
    return lambda w: jnp.exp(-lr * jnp.square(points[:, None] - points).sum(axis=-1)) @ w, normal(0, 300)


@step
def minibatch_of_closed_over_data(lr, seed):
    images = jnp.asarray(integers(seed, 256, 2000, 256).astype("uint8"))

    def loss(w, key):
        return jnp.tanh((images / 255)[jax.random.randint(key, (128,), 0, 2000)] @ w).mean()

    return descent(loss, lr), normal(0, 256, 32) / 16, jax.random.key(0)


@step
def callback(lr, seed):
    data = jnp.asarray(normal(seed, 512, 256))

    def run(w):
        jax.debug.callback(lambda _: None, w[0, 0])
        return w - lr * data.T @ jnp.tanh(data @ w)

    return run, normal(0, 256, 8)


@step
def two_devices(lr, seed):
    features = normal(seed, 256, 256) / 16
    loss = lambda w, x: jnp.square(jnp.tanh(x @ features) @ w).mean()  # noqa: E731
    return descent(loss, lr), normal(0, 256, 64), by_rows(normal(1, 512, 256))


@step
def two_devices_and_a_callback(lr, seed):
    data = jnp.asarray(normal(seed, 2000, 1000))

    def run(x):
        jax.debug.callback(lambda _: None, x[0])
        return x + lr * data[x[0].astype(int), :8]

    return run, by_rows(np.zeros(8, "float32"))


@step
def shard_map(lr, seed):
    x, spec = by_rows(normal(0, 512, 256)), PartitionSpec("d")

    def local(x):
        rows = jnp.arange(x.size).reshape(x.shape) // 7
        return jax.nn.relu(x) * lr + lax.pmean(x, "d") * (rows + lax.axis_index("d")) % 5

    return jax.shard_map(local, mesh=x.sharding.mesh, in_specs=spec, out_specs=spec), x


@step
def sort_and_top_k(lr, seed):
    def loss(x):
        return lax.top_k(x, 8)[0].sum() + jnp.sort(x[:8] * lr)[:, ::2].sum() + jnp.cumsum(x, axis=1).max()

    return descent(loss, lr), normal(0, 64, 512)


@step
def while_loop(lr, seed):
    def body(state):
        i, x = state
        return i + 1, x.at[i % 64].add(lr * jnp.sin(x[(i + 5) % 64]))

    return lambda x: lax.while_loop(lambda state: state[0] < 5000, body, (0, x)), normal(0, 64)


@step
def scan_of_scalars(lr, seed):
    def lorenz(state, _):
        x, y, z = state
        dt = jnp.sqrt(lr) / 100
        return (x + dt * 10 * (y - x), y + dt * (x * (28 - z) - y), z + dt * (x * y - 8 / 3 * z)), x

    return lambda start: lax.scan(lorenz, tuple(start), length=20_000), normal(0, 3)


@step
def cond_in_a_scan(lr, seed):
    def body(w, i):
        return lax.cond(i % 10 == 3, lambda: jnp.tanh(w @ w) * lr, lambda: w.at[i].mul(0.9)), None

    return lambda w: lax.scan(body, w, jnp.arange(128))[0], normal(0, 128, 128)


@step
def dropout_and_noise(lr, seed):
    def run(x, count):
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed), count))
        kept = jnp.where(jax.random.bernoulli(first, 1 - lr, x.shape), x / (1 - lr), 0)
        return kept + lr * jax.random.normal(second, x.shape)

    return run, normal(0, 256, 256), 3


@step
def metropolis(lr, seed):
    key = jax.random.key(seed)

    def move(x, key):
        first, second = jax.random.split(key)
        proposal = x + lr * jax.random.normal(first, x.shape)
        accept = jnp.log(jax.random.uniform(second)) < 0.5 * (x @ x - proposal @ proposal)
        return jnp.where(accept, proposal, x), accept

    return lambda x: lax.scan(move, x, jax.random.split(key, 500)), normal(0, 8)


@step
def optax_update(lr, seed):
    schedule = optax.warmup_cosine_decay_schedule(0, lr, 100, 1000)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=lr / 7))
    params = [normal(layer, 128, 128) for layer in range(8)]

    def run(params, state, grads):
        updates, state = optimiser.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return run, params, optimiser.init(params), params


@step
def rematerialised_layers(lr, seed):
    def loss(weights, x):
        layer = jax.checkpoint(lambda h, w: (h + jax.nn.silu(h @ w) / 3, None))
        return optax.softmax_cross_entropy_with_integer_labels(lax.scan(layer, x, weights)[0], labels).mean()

    labels = integers(seed, 128, 64)
    return descent(loss, lr), normal(0, 8, 128, 128) / 12, normal(1, 64, 128)


@step
def tiny(lr, seed):
    return lambda w: w - lr * jnp.tanh(w) + 0.01, normal(0, 8)


def fail(error: Exception) -> None:
    raise error


@contextlib.contextmanager
def shared(reuse: Reuse) -> Iterator[None]:
    """Unlike a fused run this clears no cache, so that the two ways can take turns."""
    reuse.install()
    try:
        yield
    finally:
        reuse.remove()


def prepared(name: str, lr: float, seed: int) -> Callable[[], object]:
    function, *arguments = STEPS[name](lr, seed)
    jitted, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(jitted(*arguments))


def seconds_a_call(call: Callable[[], object], calls: int) -> float:
    start = time.process_time()
    for _ in range(calls):
        call()
    return (time.process_time() - start) / calls


def measure(name: str, rounds: int, compilations: list[str]) -> tuple[float, float, int]:
    """The least seconds of a plain and of a shared call, and how many programs a second trial compiled."""
    reuse, plain, fused = Reuse(fail), prepared(name, 0.03, 11), prepared(name, 0.03, 11)
    expected = plain()
    with shared(reuse):
        got = fused()
        compilations.clear()
        prepared(name, 0.07, 12)()
        compiled = len(compilations)
    if name != "scan_of_scalars":  # It is chaotic, so a difference in rounding grows.
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), got, expected)
    calls = max(1, round(BATCH_SECONDS / seconds_a_call(plain, 3)))
    times = []
    for _ in range(rounds):
        before = seconds_a_call(plain, calls)
        with shared(reuse):
            times.append((before, seconds_a_call(fused, calls)))
    return *np.min(times, axis=0), compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="two steps, to check that this runs")
    options = parser.parse_args()
    names = options.steps or (["gram_matrix", "tiny"] if options.quick else list(STEPS))
    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compilations.append(event) if "backend_compile" in event else None
    )
    missed = []

    def row(name: str) -> tuple[object, ...]:
        plain, fused, compiled = measure(name, 2 if options.quick else 40, compilations)
        if compiled or (fused > LIMIT * plain and not options.quick):
            missed.append(name)
        return name, f"{plain * 1e6:,.0f}", f"{fused * 1e6:,.0f}", f"{fused / plain:.2f}", compiled

    print_table(
        ("step", "µs plain", "µs shared", "ratio", "compiled for a second rate and seed"), map(row, names)
    )
    if missed:
        sys.exit(f"Over {LIMIT} times the plain cost, or compiled again: {', '.join(missed)}")


if __name__ == "__main__":
    main()

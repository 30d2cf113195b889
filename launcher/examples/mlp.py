"""A multilayer perceptron that learns to classify clusters of points.

Nothing here turns an array into a Python number, so `--vmap` can run the whole job as one program.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

FEATURES = 16
CLASSES = 4
CLUSTERS_PER_CLASS = 4
EXAMPLES = 2048

Params = list[dict[str, jax.Array]]
Dataset = tuple[jax.Array, jax.Array]


def train(
    lr: float = 3e-3, steps: int = 300, width: int = 64, depth: int = 2, batch_size: int = 128, seed: int = 0
) -> dict:
    """Trains with Adam. Returns the test loss and accuracy, each step's training loss, and the parameters.

    Args:
        lr: The learning rate.
        steps: The number of updates.
        width: The units in each hidden layer.
        depth: The number of hidden layers. With 0 the model is linear.
        batch_size: The examples in each update.
        seed: Decides the initial parameters. The data is always the same.
    """
    if min(steps, depth) < 0 or min(width, batch_size) < 1:
        raise ValueError(
            "steps and depth must be at least 0, and width and batch_size at least 1, "
            f"but {steps=}, {depth=}, {width=} and {batch_size=}."
        )
    sizes = (FEATURES, *[width] * depth, CLASSES)
    return fit(jax.random.key(seed), lr, *make_data(), sizes=sizes, steps=steps, batch_size=batch_size)


def make_data() -> list[tuple[np.ndarray, np.ndarray]]:
    """A training and a test set. Each class is several overlapping clusters, so no plane separates them."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES * CLUSTERS_PER_CLASS, FEATURES))
    clusters = rng.integers(len(centres), size=(2, EXAMPLES))
    points = (centres[clusters] + rng.normal(size=(2, EXAMPLES, FEATURES))) / np.sqrt(2)
    return list(zip(points.astype(np.float32), clusters % CLASSES, strict=True))


def initialise(key: jax.Array, sizes: tuple[int, ...]) -> Params:
    # One draw for all layers, because each call of the generator is slow to compile.
    shapes = list(itertools.pairwise(sizes))
    ends = np.cumsum([inputs * outputs for inputs, outputs in shapes])
    draws = jnp.split(jax.random.uniform(key, (ends[-1],), minval=-1), ends[:-1])
    return [
        {"w": draw.reshape(inputs, outputs) * (3 / inputs) ** 0.5, "b": jnp.zeros(outputs)}
        for draw, (inputs, outputs) in zip(draws, shapes, strict=True)
    ]


def loss_and_accuracy(params: Params, x: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    logits = x @ params[-1]["w"] + params[-1]["b"]
    log_likelihoods = jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES), axis=-1)
    return -log_likelihoods.mean(), jnp.mean(logits.argmax(-1) == labels)


def adam(params: Params, moments: tuple, grads: Params, lr: float, step: jax.Array) -> tuple[Params, tuple]:
    """One update. `step` counts from 1."""
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
    square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, moments[1], grads)
    size = lr * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    params = jax.tree.map(lambda p, m, v: p - size * m / (jnp.sqrt(v) + 1e-8), params, mean, square)
    return params, (mean, square)


# The key and the learning rate are arguments, so a sweep over them compiles once in each worker.
@functools.partial(jax.jit, static_argnames=("sizes", "steps", "batch_size"))
def fit(
    key: jax.Array,
    lr: float,
    train_set: Dataset,
    test_set: Dataset,
    sizes: tuple[int, ...],
    steps: int,
    batch_size: int,
) -> dict:
    x, labels = train_set

    def update(state: tuple, step: jax.Array) -> tuple[tuple, jax.Array]:
        params, moments = state
        rows = (step * batch_size + jnp.arange(batch_size)) % len(x)  # The data is in random order.
        (loss, _), grads = jax.value_and_grad(loss_and_accuracy, has_aux=True)(params, x[rows], labels[rows])
        return adam(params, moments, grads, lr, step), loss

    params = initialise(key, sizes)
    zeros = jax.tree.map(jnp.zeros_like, params)
    (params, _), curve = jax.lax.scan(update, (params, (zeros, zeros)), jnp.arange(1, steps + 1))
    loss, accuracy = loss_and_accuracy(params, *test_set)
    return {"loss": loss, "accuracy": accuracy, "curve": curve, "params": params}

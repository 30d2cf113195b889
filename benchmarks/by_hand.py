"""Two jobs, ported by hand to compile once. Takes a module's name, and its function's arguments as JSON."""

import json
import sys
from pathlib import Path

import jax
import numpy as np


def sweep_job(lr: list[float], seed: list[int], batch_size: int) -> None:
    """Every batch is dispatched at once, so that one batch is saved while the next is computed."""
    from bare import save
    from sweep_job import train

    compiled = jax.jit(jax.vmap(lambda rate, seed: train(lr=rate, seed=seed)))
    rates, seeds = (axis.reshape(-1, batch_size) for axis in np.meshgrid(np.float32(lr), np.int32(seed)))
    for number, batch in enumerate(list(map(compiled, rates, seeds))):
        leaves, tree = jax.tree.flatten(jax.device_get(batch))
        for index, trial in enumerate(zip(*leaves, strict=True)):
            save(Path(f"runs/{number}_{index}"), tree.unflatten(trial))


def loop_job(lr: list[float], steps: int = 100) -> list[list[float]]:
    """The rate is part of the optimiser's state, and the model and optimiser are made once. Nothing is saved."""
    import optax
    from loop_job import Classifier, TrainState, step

    decay = optax.cosine_decay_schedule(1.0, steps)
    optimizer = optax.inject_hyperparams(
        lambda peak: optax.adamw(lambda count: peak * decay(count), weight_decay=1e-4)
    )(peak=0.0)
    model, curves = Classifier(), []
    init, apply = jax.jit(model.init), model.apply
    for rate in lr:
        rng, params = np.random.default_rng(0), init(jax.random.key(0), np.zeros((1, 8), "int32"))
        state, curve = TrainState.create(apply_fn=apply, params=params, tx=optimizer), []
        state.opt_state.hyperparams["peak"] = jax.numpy.float32(rate)
        for _ in range(steps):
            tokens = rng.integers(16, size=(16, 8))
            state, loss = step(state, tokens, (tokens == 3).any(axis=1).astype("int32"))
            curve.append(loss.item())
        curves.append(curve)
    return curves


if __name__ == "__main__":
    {"sweep_job": sweep_job, "loop_job": loop_job}[sys.argv[1]](**json.loads(sys.argv[2]))

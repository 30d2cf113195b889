"""The two jobs, ported by hand to compile once. Takes a module's name and its grid as JSON, and saves nothing."""

import json
import sys

import jax
import numpy as np


def sweep_job(lr: list[float], seed: list[int]) -> list[dict]:
    from sweep_job import train

    compiled = jax.jit(lambda rate, key: train(lr=rate, seed=key))
    return [jax.device_get(compiled(rate, key)) for rate in lr for key in seed]


def loop_job(lr: list[float], steps: int = 100) -> list[list[float]]:
    """The rate is part of the optimiser's state, and the model and optimiser are made once."""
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

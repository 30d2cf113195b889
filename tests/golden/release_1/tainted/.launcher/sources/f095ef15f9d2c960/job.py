import dataclasses

import gin

import launcher


@dataclasses.dataclass(frozen=True)
class Model:
    width: int = 8
    depth: int = 2


@gin.configurable
def decay(rate=0.5, floor=0.125):
    return max(rate, floor)


def train(lr=0.25, steps=2, shape=(2, 3), name="%d", clip=float("inf"), model=Model(), seed=0):
    for step in range(steps):
        launcher.current_run().log(loss=lr * decay() ** step)
    return {"size": model.width * model.depth}


def wave(x=0.0, gain=2.0):
    import jax.numpy as jnp

    return {"y": gain * jnp.sin(x)}


@gin.configurable
def scale(by=1.0):
    return by


def remembers():
    if not hasattr(dataclasses, "remembered"):  # A cache inside an installed module.
        dataclasses.remembered = scale()
    checkpoints = launcher.current_run().checkpoints
    saved = checkpoints.restore()
    state = saved.state if saved else {"by": dataclasses.remembered}
    checkpoints.save(1, state)
    return state

"""A Flax classifier of scikit-learn's digits, as its author would write it."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import launcher

EPOCHS, BATCH = 100, 64


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(10)(x)


def log(epoch, loss):
    launcher.current_run().log(step=epoch, val={"loss": loss})


def train(lr=1e-3, decay=1e-4, b1=0.9, noise=0.1, seed=0, report=log):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    images, labels = (images[order] / 16).astype("float32"), labels[order]
    (val_x, x), (val_y, y) = np.split(images, [517]), np.split(labels, [517])
    key, generator, net = jax.random.key(seed), np.random.default_rng(seed), Net()
    optimizer = optax.adamw(lr, b1=b1, weight_decay=decay)
    state = TrainState.create(apply_fn=net.apply, params=net.init(key, x[:1]), tx=optimizer)

    def loss_of(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()

    @jax.jit
    def step(state, key, x, y):
        x = x + noise * jax.random.normal(jax.random.fold_in(key, state.step), x.shape)
        return state.apply_gradients(grads=jax.grad(loss_of)(state.params, x, y))

    @jax.jit
    def evaluate(params):
        return loss_of(params, val_x, val_y), (net.apply(params, val_x).argmax(-1) == val_y).mean()

    for epoch in range(1, EPOCHS + 1):
        for rows in generator.permutation(len(x)).reshape(-1, BATCH):
            state = step(state, key, x[rows], y[rows])
        loss, accuracy = evaluate(state.params)
        report(epoch, float(loss))
    return {"loss": float(loss), "accuracy": float(accuracy)}

"""A reinforcement-learning job in pure JAX: REINFORCE on a cart-pole, which logs from inside its `scan`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_CART_MASS, _POLE_MASS, _HALF_LENGTH, _GRAVITY, _FORCE, _SECONDS = 1.0, 0.1, 0.5, 9.8, 10.0, 0.02
_MOST_POSITION, _MOST_ANGLE = 2.4, 0.21


def move(state: jax.Array, pushes_right: jax.Array) -> jax.Array:
    """One Euler step of the position, its speed, the angle and its speed."""
    _, speed, angle, spin = state.T
    mass, sin, cos = _CART_MASS + _POLE_MASS, jnp.sin(angle), jnp.cos(angle)
    push = (jnp.where(pushes_right, _FORCE, -_FORCE) + _POLE_MASS * _HALF_LENGTH * spin**2 * sin) / mass
    turn = (_GRAVITY * sin - cos * push) / (_HALF_LENGTH * (4 / 3 - _POLE_MASS * cos**2 / mass))
    pull = push - _POLE_MASS * _HALF_LENGTH * turn * cos / mass
    return state + _SECONDS * jnp.stack([speed, pull, spin, turn], axis=-1)


def logit(params: dict, states: jax.Array) -> jax.Array:
    return jnp.tanh(states @ params["w1"] + params["b1"]) @ params["w2"]


def play(params: dict, key: jax.Array, episodes: int, horizon: int) -> tuple:
    """The states, actions and rewards of some episodes, with time as the first axis."""
    start_key, action_key = jax.random.split(key)

    def step(carry, noise):
        state, is_up = carry
        action = noise < logit(params, state)
        moved = jnp.where(is_up[:, None], move(state, action), state)
        stays_up = is_up & (abs(moved[:, 0]) < _MOST_POSITION) & (abs(moved[:, 2]) < _MOST_ANGLE)
        return (moved, stays_up), (state, action, is_up.astype(float))

    start = jax.random.uniform(start_key, (episodes, 4), minval=-0.05, maxval=0.05)
    noise = jax.random.logistic(action_key, (horizon, episodes))
    return jax.lax.scan(step, (start, jnp.ones(episodes, bool)), noise)[1]


def learn(log: Callable, lr: float, gamma: float, updates: int, seed: int) -> dict:
    init_key, key = jax.random.split(jax.random.key(seed))
    params = {"w1": jax.random.normal(init_key, (4, 16)), "b1": jnp.zeros(16), "w2": jnp.zeros(16)}

    def loss(params, states, actions, rewards):
        _, returns = jax.lax.scan(
            lambda later, now: (now + gamma * later,) * 2, 0 * rewards[0], rewards, reverse=True
        )
        advantages = (returns - returns.mean(axis=1, keepdims=True)) / (returns.std() + 1e-6)
        log_chances = jax.nn.log_sigmoid(jnp.where(actions, 1, -1) * logit(params, states))
        return -jnp.sum(rewards * advantages * log_chances) / rewards.sum()

    def update(params, index):
        states, actions, rewards = play(params, jax.random.fold_in(key, index), episodes=8, horizon=100)
        value, grads = jax.value_and_grad(loss)(params, states, actions, rewards)
        score = rewards.sum(axis=0).mean()
        log(index, score=score, loss=value)
        return jax.tree.map(lambda p, g: p - lr * g, params, grads), score

    params, scores = jax.lax.scan(update, params, jnp.arange(updates))
    return {"score": scores[-10:].mean(), "params": params}


def train(lr: float = 0.3, gamma: float = 0.99, updates: int = 500, seed: int = 0) -> dict:
    import launcher

    return learn(launcher.current_run().log, lr, gamma, updates, seed)

"""The job of test_shared_programs.py: scripts in the styles that people write. `case` names the one to run."""

import functools
from unittest import mock

import equinox as eqx
import equinox.internal as eqxi
import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax import P
from jax import numpy as jnp
from jax._src.interpreters import pxla
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding

import launcher


def job(case, x=1.0, n=2, seed=0):
    print(f"x is {x:.3f}")
    return globals()[case](x=x, n=n, seed=seed)


def data(seed):
    inputs = np.random.default_rng(seed).normal(size=(8, 3)).astype("float32")
    return inputs, inputs.sum(axis=1, keepdims=True)


@jax.jit
def linen_step(state, inputs, targets):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((state.apply_fn(p, inputs) - targets) ** 2))(
        state.params
    )
    return state.apply_gradients(grads=grads), loss


def linen(x, n, seed):
    model, (inputs, targets) = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(1)]), data(seed)
    optimiser = optax.adam(optax.cosine_decay_schedule(x, 10 * n))
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(seed), inputs), tx=optimiser
    )
    for step in range(3):
        state, loss = linen_step(state, inputs, targets)
        launcher.current_run().log(step=step, loss=loss.item())
        launcher.current_run().checkpoints.save(step, state.params)
    return {"loss": float(loss)}


def with_nnx(x, seed, **_):
    model, (inputs, targets) = nnx.Linear(3, 1, rngs=nnx.Rngs(seed)), data(seed)
    optimiser = nnx.Optimizer(model, optax.sgd(x / 10, 0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(inputs) - targets) ** 2))(model)
        optimiser.update(model, grads)
        return loss

    return [float(step(model, optimiser)) for _ in range(3)]


def with_equinox(x, seed, **_):
    model, (inputs, targets) = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(seed)), data(seed)

    @eqx.filter_jit
    def step(model, rate):
        error = lambda model: jnp.mean((jax.vmap(model)(inputs) - targets) ** 2)  # noqa: E731
        loss, grads = eqx.filter_value_and_grad(error)(model)
        loss = eqx.error_if(loss, jnp.isnan(loss), "diverged")
        return eqx.apply_updates(model, jax.tree.map(lambda grad: -rate * grad, grads)), loss

    for _ in range(3):
        model, loss = step(model, x / 10)
    return loss


def equinox_loop(x, **_):
    """The loop inside Diffrax's solvers."""

    def end(start):
        def body(state):
            count, y, kept = state
            return count + 1, y * x, kept.at[count].set(y)

        state, options = (0, start, jnp.zeros(4)), {"max_steps": 4, "kind": "checkpointed"}
        return eqxi.while_loop(lambda s: s[0] < 3, body, state, buffers=lambda s: s[2], **options)[2].sum()

    return jax.jit(jax.vmap(jax.grad(end)))(jnp.ones(2))


def control_flow_at_top_level(x, n, seed):
    table, one = data(seed)[0][:, 0], jnp.ones(8)
    return {
        "scan": jax.lax.scan(lambda y, z: (y * x + table, z + n), one, one),
        "cond": jax.lax.cond(one[0] > x, lambda: table * x, lambda: table + n),
        "while": jax.lax.while_loop(lambda y: y[0] < 10 * n + x, lambda y: y + x + 1 + table**2, one),
        "switch": jax.lax.switch(n % 3, [lambda: x, lambda: 2.5 + x, lambda: -x]),
    }


def rules_and_solvers(x, seed, **_):
    table = data(seed)[0][:, 0]

    @jax.custom_vjp
    def clipped(y):
        return y * x

    clipped.defvjp(lambda y: (y * x, None), lambda _, grad: (jnp.clip(grad, -x, x),))

    def loss(y):
        y = jax.checkpoint(lambda y: jnp.sin(y * x) + table, policy=lambda *_, **__: False)(clipped(y))
        return jax.scipy.sparse.linalg.cg(lambda v: (1 + x) * v + table**2 * v, jax.nn.relu(y))[0].sum()

    return jax.jit(lambda y: (clipped(y), jax.value_and_grad(loss)(y)))(jnp.ones(8))


def repeated(function, y):
    """The later calls take JAX's fast path."""
    for _ in range(3):
        y = function(y)
    return y


def sharded(x, seed, **_):
    mesh, table = jax.make_mesh((2,), ("i",), axis_types=(AxisType.Auto,)), data(seed)[0][:, 0]
    inner = jax.jit(lambda y: y * table[:4])
    step = jax.shard_map(
        lambda y: inner(y) * x + jax.lax.psum(y, "i") / 3, mesh=mesh, in_specs=P("i"), out_specs=P("i")
    )
    start = jax.device_put(np.ones(8, "float32"), NamedSharding(mesh, P("i")))
    return repeated(jax.jit(lambda y: step(y) + table + start), start)


def explicitly_sharded(x, seed, **_):
    with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(AxisType.Explicit,))):
        table = jax.device_put(data(seed)[0][:, 0], P("i"))
        return repeated(jax.jit(lambda y: jnp.tanh(y * x + table)), table)


def on_the_second_device(x, seed, **_):
    table = jax.device_put(data(seed)[0], jax.devices()[0])
    result = repeated(jax.jit(lambda y: y * x + table), jax.device_put(data(0)[0], jax.devices()[1]))
    return {"y": result, "device": result.device.id}


def donates_what_it_closes_over(x, seed, **_):
    start = jnp.asarray(data(seed)[0]) + 1
    return repeated(jax.jit(lambda y: y * x + start, donate_argnums=0), start)


def changes_what_it_closes_over(x, seed, **_):
    table = np.random.default_rng(seed).normal(size=128).astype("float32")
    step = jax.jit(lambda y: y * x + table)
    first = step(jnp.ones(128)).block_until_ready()
    table[:] = 0
    return step(first)


def frees_all_arrays(x, **_):
    step = jax.jit(lambda y: y * x + 3)
    with launcher.delete_device_buffers():
        step(jnp.ones(2))
    for array in jax.live_arrays():
        array.delete()
    return step(jnp.ones(2))


def frees_what_the_backend_lists(x, **_):
    step, backend = jax.jit(lambda y: jnp.sinh(y * x) + 4), jax.devices()[0].client
    for listing in (backend.live_arrays, backend.live_buffers):
        repeated(step, jnp.ones(2)).block_until_ready()
        for array in listing():
            array.delete()
    return step(jnp.ones(2))


def in_64_bits(x, n, **_):
    with jax.enable_x64(True):
        return repeated(jax.jit(lambda y: y * (x + 1e-12) + (n + 2**40)), jnp.ones(2))


def in_bfloat16(x, **_):
    return repeated(jax.jit(lambda y: y * x), jnp.ones(2, jnp.bfloat16))


def ints_and_keys(x, n, seed):
    key = jax.random.key(seed)

    @jax.jit
    def step(y):
        noise = jax.random.normal(key, (4,)) + jax.random.uniform(jax.random.key(seed + 5), (4,))
        return y * x + noise + (jnp.arange(4) + n) % 3 + 1j * x

    return repeated(step, jnp.ones(4, "complex64"))


def callbacks(x, **_):
    heard = []

    def stepper(name, scale):
        @jax.jit
        def step(y):
            jax.debug.callback(lambda y: heard.append(f"{name} of {x}: {y:.3f}"), y, ordered=True)
            jax.debug.print("at {y:.3f}", y=y * x, ordered=True)
            return io_callback(lambda y: np.asarray(y) + np.float32(scale), y, y)

        return step

    # Two that share an executable, called in turn.
    first, second, y = stepper("first", x), stepper("second", 2 * x), jnp.float32(1)
    y = first(second(first(y)))
    pure = jax.jit(lambda y: jax.pure_callback(functools.partial(np.multiply, np.float32(x)), y, y))
    y = repeated(pure, y)
    jax.effects_barrier()
    return {"y": y, "heard": heard}


def seeds_inside_jit(x, seed, **_):
    raw = jax.random.PRNGKey(seed)

    @jax.jit
    def step(y):
        count = y.argmax()
        keys = (
            jax.random.fold_in(jax.random.fold_in(raw, count), seed),
            jax.random.split(jax.random.key(seed), 300)[count],
            jax.random.key(seed + 2 + count),
        )
        return x * y + sum(jax.random.randint(key, (4,), 0, 7) for key in keys)

    return repeated(step, jnp.ones(4))


def table_of(seed):
    return jnp.asarray(np.random.default_rng(seed).normal(size=(100, 4)).astype("float32") / 10)


def work_on_constants(x, seed, **_):
    table, ones = table_of(seed), np.ones((100, 4), "float32")

    def gram():
        centred = table - table.mean(axis=0)
        return x * centred.T @ centred

    @jax.jit
    def step(y):
        _ = y * table.max()  # JAX drops this, and the argument with it.
        y = jax.lax.scan(lambda y, _: (gram() @ y + (ones * y).mean(axis=0), None), y, length=2)[0]
        y = jax.lax.cond(y[0] > 0, lambda: y + jnp.sort(table, axis=0)[3], lambda: y - table.sum())
        y = jax.lax.while_loop(lambda y: y[0] < table.max(), lambda y: y + jnp.abs(table).sum(axis=0), y)
        return jax.grad(jax.checkpoint(lambda y: jnp.sin(gram() @ y).sum()))(y)

    return {"y": repeated(step, jnp.ones(4)), "constant": jax.jit(gram)()}


def work_on_constants_under_a_mesh(x, seed, **_):
    results = []
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(kind,))):
            table = jax.device_put(table_of(seed), P("i"))
            step = jax.jit(lambda y, table=table: x * y + jnp.exp(table).sum(axis=0) + jnp.tanh(table))
            results.append(repeated(step, table))
    return results


def work_on_constants_in_shard_map(x, seed, **_):
    mesh, table = jax.make_mesh((2,), ("i",), axis_types=(AxisType.Auto,)), table_of(seed)
    step = jax.shard_map(lambda y: x * table.T @ table @ y, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    return repeated(jax.jit(step), jax.device_put(np.ones(8, "float32"), NamedSharding(mesh, P("i"))))


def resends_nothing(x, seed, **_):
    """JAX has no fast path for a program with effects, and so asks for the constants in every call."""
    mesh, table = jax.make_mesh((2,), ("i",), axis_types=(AxisType.Auto,)), table_of(seed)

    @jax.jit
    def step(y):
        jax.debug.callback(lambda _: None, y[0])
        return y * x + table[y[0].astype(int)]

    y = step(step(jax.device_put(np.ones(4, "float32"), NamedSharding(mesh, P("i")))))
    with mock.patch.object(pxla, "batched_device_put", wraps=pxla.batched_device_put) as put:
        y = repeated(step, y).block_until_ready()
        jax.effects_barrier()
    # The callback's operand is one element.
    return {"y": y, "largest_sent": max(call.args[0].size for call in put.call_args_list)}


def mutable_array(x, **_):
    total = jax.new_ref(jnp.ones(2))

    @jax.jit
    def add():
        total[...] += x

    add(), add()
    return total[...]


def mistaken(x, **_):
    first, second = (jax.device_put(1.0, device) for device in jax.devices())
    return jax.jit(lambda left, right: left * x + right)(first, second)

"""Logging from code that JAX traces, as an operation that calls the host. Importing this imports JAX.

None of JAX's own callbacks will do. `vmap` makes a `debug.callback` one call for each element, `checkpoint` repeats
it, and an ordered one cannot run on several devices. An `io_callback` is refused by `grad`, and by `vmap` of a `cond`.

As with those, `grad` moves a row out of a `scan` if neither its step nor any of its values depends on the loop.
"""

import functools
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from launcher.errors import UsageError
from launcher.storage.metrics.rows import bad_step, flatten, step_to_host, to_host

NAME = "launcher_log"
Layout = tuple[tuple[str | None, str | bytes], ...]
"""The name of each value of a row, or None for the step, with `_ARRAY`, `_FLOAT` or the pickled value itself."""
_ARRAY = "array"
_FLOAT = "float"
"""A Python float, as two 32-bit operands. So it keeps every digit, and `--fuse` can still share the program."""


class EndComputation(BaseException):
    """Raised by a receiver to end the computation that called it, without a traceback in the job's output."""


def _effect_of(callback: Callable[[], Any]) -> Any:
    [effect] = jax.make_jaxpr(callback)().effects
    return effect


_IO_EFFECT = _effect_of(lambda: io_callback(print, None, ordered=True))
_DEBUG_EFFECT = _effect_of(lambda: jax.debug.callback(print, ordered=True))
# JAX decides by an effect's class where it may occur, so this one is allowed wherever either of the two is.
EFFECT = type("LogEffect", (type(_DEBUG_EFFECT), type(_IO_EFFECT)), {"__str__": lambda _: "Log"})()


def host_call(name: str, receive: Callable[..., None], *, broadcasts: bool) -> Primitive:
    """An operation that calls `receive(operands, can_end, **params)`, in the order of the program.

    `vmap` puts its axis first in the operands that have it, or with `broadcasts` in all of them.
    `can_end` says whether `receive` may raise. On several devices it may not, since the others would wait forever.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    def call_now(*operands: Any, **params: Any) -> list[Any]:
        jax.effects_barrier()
        receive(list(map(np.array, operands)), True, **params)
        return []

    def batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
        spreads = broadcasts and any(dim is not None for dim in dims)
        moved = (
            batching.bdim_at_front(operand, dim, axis.size) if spreads or dim is not None else operand
            for operand, dim in zip(operands, dims, strict=True)
        )
        return primitive.bind(*moved, **params), []

    def lower(context: Any, *operands: Any, **params: Any) -> list[Any]:
        can_end = getattr(context.module_context.axis_context, "num_devices", None) == 1

        def on_host(*arrays: Any) -> Any:
            try:
                receive(list(map(np.array, arrays)), can_end, **params)
            except EndComputation:
                return np.zeros(1, bool)  # JAX prints any exception, but fails quietly on a wrong shape.
            return np.False_

        def call(*arrays: Any) -> list[Any]:
            io_callback(on_host, jax.ShapeDtypeStruct((), bool), *arrays, ordered=True)
            return []

        token = mlir.TokenSet({_IO_EFFECT: context.tokens_in.get(EFFECT)})
        inner = context.replace(tokens_in=token, tokens_out=None)
        mlir.lower_fun(call)(inner, *operands)
        token = mlir.TokenSet({EFFECT: inner.tokens_out.get(_IO_EFFECT)})
        context.set_tokens_out(context.tokens_in.update_tokens(token))
        return []

    primitive.def_impl(call_now)
    primitive.def_effectful_abstract_eval(lambda *_, **params: ([], {EFFECT}))
    ad.primitive_jvps[primitive] = lambda primals, _, **params: (primitive.bind(*primals, **params), [])
    ad.primitive_transposes[primitive] = lambda _, *operands, **params: [None] * len(operands)
    batching.fancy_primitive_batchers[primitive] = batch
    # As for JAX's own callbacks, each of which needs a channel of its own on a TPU. JAX 0.6 has no such cache.
    has_cache = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    options: dict[str, Any] = {"cacheable": False} if has_cache else {}
    mlir.register_lowering(primitive, lower, **options)
    return primitive


def _holds_tracer(value: Any) -> bool:
    return (
        any(map(_holds_tracer, value)) if type(value) in (list, tuple) else isinstance(value, jax.core.Tracer)
    )


def _as_array(name: str, value: Any) -> Any:
    try:
        array = jax.numpy.asarray(value)
    except (TypeError, ValueError):
        raise UsageError(
            f"Cannot log {name!r}: its items do not make one array; log them under separate names."
        ) from None
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _packed(step: Any, values: Mapping[str, Any]) -> tuple[Layout, list[Any]]:
    row: dict[Any, Any] = flatten(values)
    if isinstance(step, jax.Array):
        if step.shape or not any(
            jax.dtypes.issubdtype(step.dtype, kind) for kind in (np.integer, np.floating)
        ):
            raise bad_step(step)
        row[None] = step
    elif step is not None:
        row[None] = step_to_host(step)
    layout: list[tuple[str | None, str | bytes]] = []
    operands: list[Any] = []
    for name, value in row.items():
        if isinstance(value, jax.Array) or _holds_tracer(value):
            layout.append((name, _ARRAY))
            operands.append(_as_array(name, value))
        elif type(value) is float:
            layout.append((name, _FLOAT))
            operands.extend(np.array([value]).view(np.uint32))
        else:
            layout.append((name, pickle.dumps(to_host(name, value))))
    return tuple(layout), operands


_unpickled = functools.lru_cache(1024)(pickle.loads)


def unpacked(
    layout: Layout, operands: Sequence[np.ndarray], batch: tuple[int, ...] = ()
) -> Iterator[tuple[Any, np.ndarray]]:
    """The names and values of a row. `batch` is the shape that every operand begins with."""
    rest = iter(operands)
    for name, form in layout:
        if isinstance(form, bytes):
            yield name, np.broadcast_to(value := _unpickled(form), batch + value.shape)
        elif form == _FLOAT:
            yield name, np.stack([next(rest), next(rest)], axis=-1).view(np.float64)[..., 0]
        else:
            yield name, next(rest)


Receiver = Callable[[Any, dict[str, np.ndarray], bool], None]
"""Gets the step, the values, and whether it may raise."""


@functools.cache
def _log_primitive(receiver: Receiver) -> Primitive:
    def receive(operands: Sequence[np.ndarray], can_end: bool, layout: Layout) -> None:
        row = dict(unpacked(layout, operands))
        step = row.pop(None, None)
        if step is not None and step.ndim and len(steps := np.unique(step)) == 1:
            step = steps[0]  # Under `vmap`, each element has often counted the same steps.
        receiver(step, row, can_end)

    return host_call(NAME, receive, broadcasts=False)


def stage(receiver: Receiver, step: Any, values: Mapping[str, Any]) -> None:
    """Adds to the program that is being traced an operation that gives this row to `receiver`."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise UsageError(
            "current_run().log is called inside shard_map or pmap, where each device would add a row of its own. "
            "Return the values, and log them outside it."
        )
    layout, operands = _packed(step, values)
    _log_primitive(receiver).bind(*operands, layout=layout)

"""A key that is equal for traced programs that do the same. Importing this imports JAX."""

import enum
from collections.abc import Hashable
from types import FunctionType
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import Mesh

from launcher.jax_compat.callbacks import CALL_BACK

_SIMPLE = {type(None), bool, int, str, bytes, object, type(CALL_BACK)}  # A bare `object` is a marker.


class _Opaque(Exception):
    """A parameter that only its identity tells from another, or that would keep the job's objects alive."""


def _key(value: Any) -> Any:
    """With the type, since Python finds 1, 1.0 and True equal, and 0.0 and -0.0 too."""
    kind = type(value)
    if kind in _SIMPLE:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(_key, value)
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _program_key(value)
    if (
        isinstance(value, float | complex | np.generic | np.ndarray)
        and (array := np.asarray(value)).size < 100
    ):
        return kind, array.dtype, array.shape, array.tobytes()
    if isinstance(value, np.dtype | enum.Enum | Mesh) or (
        isinstance(value, type) and issubclass(value, np.generic)
    ):
        return value
    if kind is FunctionType and value.__module__.startswith("jax.") and not value.__closure__:
        return value
    if kind is frozenset:
        return frozenset(map(_key, value))
    if (
        kind.__module__.partition(".")[0] in ("jax", "jaxlib")
        and isinstance(value, Hashable)
        and not callable(value)
    ):
        return kind, value
    raise _Opaque


def _program_key(program: Any) -> Hashable:
    body = getattr(program, "jaxpr", program)
    numbers = {variable: ~place for place, variable in enumerate([*body.constvars, *body.invars])}
    parts: list[Any] = [_key(getattr(program, "consts", ())), tuple(variable.aval for variable in numbers)]

    def named(atom: Any) -> Hashable:
        return (atom.aval, _key(np.asarray(atom.val))) if type(atom) is Literal else numbers[atom]

    for equation in body.eqns:
        params = equation.params
        parts += equation.primitive, equation.ctx, tuple(map(named, equation.invars))
        parts += tuple(params), tuple(map(_key, params.values())), frozenset(equation.effects)
        for variable in equation.outvars:
            numbers[variable] = len(parts)
            parts.append(variable.aval)
    return *parts, tuple(map(named, body.outvars))


def fingerprint(program: Any) -> Hashable | None:
    """None if the program holds something that cannot be compared."""
    try:
        return _program_key(program)
    except _Opaque:
        return None

"""A lifted constant as JAX sees it: an argument that is on no device yet. Importing this imports JAX.

So a constant never decides where a program runs, and each device is sent it once, however often JAX asks.
"""

from collections.abc import Sequence
from typing import Any

import jax

from launcher.jax_compat.internals import hidden, private

_shard_args = private("interpreters.pxla.shard_args")
_REUSE = private("lib.xla_client.ArrayCopySemantics.REUSE_INPUT")


class PlacedConstant:
    def __init__(self, value: Any) -> None:
        """`value` is an array of NumPy or JAX that nothing else holds."""
        self.aval = jax.core.ShapedArray(value.shape, value.dtype)
        self._value = hidden(value) if isinstance(value, jax.Array) else value
        self._placed: dict[Any, Any] = {}

    def on(self, sharding: Any) -> Any:
        if (array := self._placed.get(sharding)) is None:
            with jax.transfer_guard("allow"):
                [array] = _shard_args([sharding], [None], [_REUSE], [self._value])
            self._placed[sharding] = hidden(array)
            if array.is_fully_addressable:
                self._value = array  # Frees the first copy.
        return array


def _place(constants: Sequence[PlacedConstant], shardings: Sequence[Any], *_: Any) -> list[Any]:
    return list(map(PlacedConstant.on, constants, shardings))


private("core.pytype_aval_mappings")[PlacedConstant] = lambda constant: constant.aval
private("dtypes.register_canonicalize_value_handler")(PlacedConstant, lambda constant: constant)
private("interpreters.pxla.shard_arg_handlers")[PlacedConstant] = _place

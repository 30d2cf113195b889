"""Runs each program that JAX is about to compile with its constants as arguments. Importing this imports JAX.

JAX keeps an executable for as long as the traced program that it came from. So this keeps the first rewritten program
of each kind, and hands that to JAX in place of the later ones.
"""

import inspect
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax

from launcher.jax_compat import callbacks, internals
from launcher.jax_compat.constants import CannotLift, is_key
from launcher.jax_compat.fingerprint import fingerprint
from launcher.jax_compat.internals import UnsupportedJax, private
from launcher.jax_compat.lifting import Lifted, lift
from launcher.jax_compat.placement import PlacedConstant
from launcher.jax_compat.subprograms import Params, with_more_inputs, without_inputs

_MOST_PROGRAMS = 1024
_UNUSED = False
"""Holds the place of a constant that JAX has dropped from a program."""
_LISTINGS = ("live_arrays", "live_buffers")
_PARAMETERS = {
    "args",
    "jaxpr",
    "in_shardings",
    "out_shardings",
    "in_layouts",
    "out_layouts",
    "donated_invars",
}
_PARAMETERS |= {"ctx_mesh", "name", "keep_unused", "inline", "compiler_options_kvs"}


@dataclass(frozen=True)
class _Call:
    """What stands in for one traced program."""

    program: Any
    constants: list[PlacedConstant]
    callbacks: list[Any]
    placed: weakref.WeakKeyDictionary[Any, list[Any]] = field(default_factory=weakref.WeakKeyDictionary)
    """For each executable, the constants where it takes them."""


def _without_constants(listing: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
    """Some jobs free memory by deleting all that a backend lists. The launcher's own count still needs all of it."""

    def method(backend: Any) -> list[Any]:
        arrays = listing(backend)
        return arrays if sys._getframe(1).f_globals is vars(internals) else internals.visible(arrays)

    return method


class Reuse:
    """Stands in for the function through which JAX compiles and makes a program's first call."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._ordinary = private("pjit._pjit_call_impl_python")
        fast_path = inspect.signature(private("pjit._get_fastpath_data")).parameters
        if set(inspect.signature(self._ordinary).parameters) != _PARAMETERS or "const_args" not in fast_path:
            raise UnsupportedJax(
                f"JAX {jax.__version__} calls its programs in a way that launcher does not know."
            )
        backend = private("lib.xla_client.Client")
        wrappers = [
            (private("pjit"), "_pjit_call_impl_python", lambda _: self._call),
            *((backend, name, _without_constants) for name in _LISTINGS),
            *((owner, name, callbacks.without_the_number) for owner, name in callbacks.RUNNERS),
        ]
        self._patches = [
            (owner, name, original, wrap(original))
            for owner, name, wrap in wrappers
            if (original := vars(owner).get(name))
        ]
        self._first_of_kind: OrderedDict[Hashable, Any] = OrderedDict()
        self._lifted: weakref.WeakKeyDictionary[Any, _Call | None] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.callbacks: dict[int, Any] = {}
        """Those of the programs called so far, which may still be running when the job has let go of them."""

    def install(self) -> None:
        for owner, name, _, replacement in self._patches:
            setattr(owner, name, replacement)

    def remove(self) -> None:
        for owner, name, original, _ in self._patches:
            setattr(owner, name, original)

    def _shared(self, program: Any) -> Any:
        if (key := fingerprint(program)) is None:
            return program  # It is lowered again, and found in the persistent cache.
        with self._lock:
            program = self._first_of_kind[key] = self._first_of_kind.pop(key, program)
            if len(self._first_of_kind) > _MOST_PROGRAMS:
                self._first_of_kind.popitem(last=False)
        return program

    def _hoisted(self, prelude: Lifted, params: Params, own: dict[int, PlacedConstant]) -> list[Any]:
        call = self._prepared(prelude, params, own)
        count, name = len(call.program.out_avals), f"constants_of_{params['name']}"
        params = with_more_inputs({**without_inputs(params, count), "name": name}, len(call.constants))
        # A NaN is the job's mistake only if it reaches a result.
        with jax.debug_nans(False), jax.debug_infs(False):
            results, *_ = self._ordinary(*call.constants, jaxpr=call.program, **params)
        return [result._base_array if is_key(result) else result for result in results]

    def _prepared(self, lifted: Lifted, params: Params, own: dict[int, PlacedConstant]) -> _Call:
        """`own` lets a program and its prelude use one copy of an array."""
        hoisted = self._hoisted(lifted.prelude, params, own) if lifted.prelude else []
        constants = [
            PlacedConstant(hoisted[value])
            if isinstance(value, int)
            else own.setdefault(id(value), PlacedConstant(value))
            for value in lifted.constants
        ]
        return _Call(self._shared(lifted.program), constants, lifted.callbacks)

    def _lift(self, program: Any, params: Params) -> _Call | None:
        try:
            with jax.transfer_guard("allow"):
                return self._prepared(lift(program, params["ctx_mesh"].abstract_mesh), params, {})
        except CannotLift:
            return None
        except Exception as error:
            self._on_failure(error)
            return None

    def _call(self, *args: Any, jaxpr: Any, **params: Any) -> Any:
        if jaxpr not in self._lifted:
            self._lifted[jaxpr] = self._lift(jaxpr, params)
        if (call := self._lifted[jaxpr]) is None:
            return self._ordinary(*args, jaxpr=jaxpr, **params)
        if call.callbacks:
            self.callbacks[id(call.callbacks)] = call.callbacks
        try:
            outputs, compiled, profiler, jaxs_own = self._ordinary(
                *call.constants, *args, jaxpr=call.program, **with_more_inputs(params, len(call.constants))
            )
        except (jax.errors.JaxRuntimeError, private("api_util.InternalFloatingPointError")):
            raise
        except Exception as error:
            failure = error
        else:
            # JAX's fast path passes these first in every later call.
            return outputs, compiled, profiler, [*jaxs_own, *_placed(call, compiled, len(jaxs_own))]
        # If the mistake is the job's, this raises it in the job's own terms.
        result = self._ordinary(*args, jaxpr=jaxpr, **params)
        self._lifted[jaxpr] = None
        self._on_failure(failure)
        return result


def _placed(call: _Call, compiled: Any, start: int) -> list[Any]:
    """The constants on the devices where `compiled` takes them."""
    if not call.constants:
        return []
    if (found := call.placed.get(compiled)) is not None:
        return found
    shardings = dict(zip(sorted(compiled._kept_var_idx), compiled._in_shardings, strict=True))
    placed = []
    for index, constant in enumerate(call.constants, start):
        if index in shardings:
            placed.append(array := constant.on(shardings[index]))
            array._launcher_callbacks = call.callbacks
        else:
            placed.append(_UNUSED)
    call.placed[compiled] = placed
    return placed

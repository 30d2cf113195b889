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
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from launcher.jax_compat import internals
from launcher.jax_compat.fingerprint import fingerprint
from launcher.jax_compat.internals import UnsupportedJax, private
from launcher.jax_compat.lifting import CannotLift, Lifted, lift
from launcher.jax_compat.subprograms import with_more_inputs

_MOST_PROGRAMS = 1024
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


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _own_copy(value: Any) -> Any:
    """The job may go on to change, donate or delete its array, and where that lies must not decide where this runs."""
    if _is_key(value):
        return jax.random.wrap_key_data(
            _own_copy(jax.random.key_data(value)), impl=jax.random.key_impl(value)
        )
    return internals.hidden(jax.device_put(np.array(value)))


def _without_constants(listing: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
    """Some jobs free memory by deleting all that a backend lists. The launcher's own count still needs all of it."""

    def method(backend: Any) -> list[Any]:
        arrays = listing(backend)
        return arrays if sys._getframe(1).f_globals is vars(internals) else internals.visible(arrays)

    return method


class Reuse:
    """Stands in for the function through which JAX compiles and makes a program's first call."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._pjit, self._on_failure = private("pjit"), on_failure
        self._ordinary = private("pjit._pjit_call_impl_python")
        fast_path = inspect.signature(private("pjit._get_fastpath_data")).parameters
        if set(inspect.signature(self._ordinary).parameters) != _PARAMETERS or "const_args" not in fast_path:
            raise UnsupportedJax(
                f"JAX {jax.__version__} calls its programs in a way that launcher does not know."
            )
        self._backend = private("lib.xla_client.Client")
        self._listings = {name: found for name, found in vars(self._backend).items() if name in _LISTINGS}
        self._first_of_kind: OrderedDict[Hashable, Any] = OrderedDict()
        self._lifted: weakref.WeakKeyDictionary[Any, Lifted | None] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.callbacks: dict[int, Any] = {}
        """Those of the programs called so far, which may still be running when the job has let go of them."""

    def install(self) -> None:
        self._pjit._pjit_call_impl_python = self._call
        for name, listing in self._listings.items():
            setattr(self._backend, name, _without_constants(listing))

    def remove(self) -> None:
        self._pjit._pjit_call_impl_python = self._ordinary
        for name, listing in self._listings.items():
            setattr(self._backend, name, listing)

    def _shared(self, program: Any) -> Any:
        if (key := fingerprint(program)) is None:
            return program  # It is lowered again, and found in the persistent cache.
        with self._lock:
            program = self._first_of_kind[key] = self._first_of_kind.pop(key, program)
            if len(self._first_of_kind) > _MOST_PROGRAMS:
                self._first_of_kind.popitem(last=False)
        return program

    def _lift(self, program: Any) -> Lifted | None:
        try:
            with jax.transfer_guard("allow"):
                lifted = lift(program)
                constants = list(map(_own_copy, lifted.constants))
            return replace(lifted, program=self._shared(lifted.program), constants=constants)
        except CannotLift:
            return None
        except Exception as error:
            self._on_failure(error)
            return None

    def _call(self, *args: Any, jaxpr: Any, **params: Any) -> Any:
        if jaxpr not in self._lifted:
            self._lifted[jaxpr] = self._lift(jaxpr)
        if (lifted := self._lifted[jaxpr]) is None:
            return self._ordinary(*args, jaxpr=jaxpr, **params)
        constants = lifted.constants
        if lifted.callbacks:
            self.callbacks[id(lifted.callbacks)] = lifted.callbacks
        try:
            with jax.transfer_guard_device_to_device("allow"):
                outputs, compiled, profiler, jaxs_own = self._ordinary(
                    *constants, *args, jaxpr=lifted.program, **with_more_inputs(params, len(constants))
                )
        except (jax.errors.JaxRuntimeError, private("api_util.InternalFloatingPointError")):
            raise
        except Exception as error:
            failure = error
        else:
            # JAX's fast path passes these first in every later call.
            return outputs, compiled, profiler, [*jaxs_own, *self._placed(lifted, compiled, len(jaxs_own))]
        # If the mistake is the job's, this raises it in the job's own terms.
        result = self._ordinary(*args, jaxpr=jaxpr, **params)
        self._lifted[jaxpr] = None
        self._on_failure(failure)
        return result

    def _placed(self, lifted: Lifted, compiled: Any, start: int) -> list[Any]:
        """The constants on the devices where `compiled` takes them."""
        placed = list(lifted.constants)
        shardings = dict(zip(sorted(compiled._kept_var_idx), compiled._in_shardings, strict=True))
        for index, array in enumerate(placed):
            sharding = shardings.get(start + index, array.sharding)
            if sharding.device_set != array.sharding.device_set:
                with jax.transfer_guard("allow"):
                    placed[index] = internals.hidden(jax.device_put(array, sharding))
        placed = [array._base_array if _is_key(array) else array for array in placed]
        for array in placed:
            array._launcher_callbacks = lifted.callbacks
        return placed

"""Frees the device memory that a block of code, or a job, leaves behind.

Nothing here imports JAX or starts its backend: the code inside may want to configure it first, or not use it.
"""

import contextlib
import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from launcher.jax_compat import internals
from launcher.job.process import reachability
from launcher.storage.metrics.run_log import fetch_logged_arrays

_failed_effects: list[str] = []


class BufferIdSet:
    """A set of JAX arrays, compared by identity. Being in it does not keep an array alive."""

    def __init__(self, arrays: Any = ()) -> None:
        # Weak values, because the id of a freed array is given to the next one.
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.add(list(arrays) if isinstance(arrays, Iterator) else arrays)

    def add(self, arrays: Any) -> None:
        """Adds an array, or every array inside a pytree or another object."""
        self._arrays.update((id(array), array) for array in _arrays_in(arrays))

    def __contains__(self, array: Any) -> bool:
        parts = _arrays_in(array)
        return bool(parts) and all(id(part) in self._arrays for part in parts)

    def __len__(self) -> int:
        return len(self._arrays)


@contextlib.contextmanager
def delete_device_buffers() -> Iterator[BufferIdSet]:
    """On exit, also after an exception, deletes the JAX arrays that were made inside.

    Arrays from before, those given to the yielded set's `add` or kept by `cached`, and their aliases survive:

        with delete_device_buffers() as keep:
            params, activations = train()
            keep.add(params)
    """
    internals.require_arrays()
    keep = _snapshot()
    try:
        yield keep
    finally:
        internals.require_arrays()  # The block may have imported JAX.
        _finish_effects()
        fetch_logged_arrays()
        if cached := sys.modules.get("launcher.job.cached"):
            keep.add(cached.kept_arrays())
        _delete(_new_ids(keep))


class JobBuffers:
    """The arrays made since a job began, of which only those that no later job can reach may be deleted."""

    def __init__(self, user_modules: Callable[[], Iterable[ModuleType]]) -> None:
        self._user_modules = user_modules
        self._before = _snapshot()
        self._abandoned: BufferIdSet | None = None

    def spare_held(self) -> int:
        """Keeps the new arrays that modules, caches or the caller still hold from deletion, and returns their bytes."""
        _finish_effects()
        abandoned = self._find_abandoned()
        self._abandoned = _snapshot(only=abandoned)
        held = _new_ids(self._before) - abandoned
        if not held:
            return 0
        live = internals.live_arrays()
        old = _memory_of(array for array in live if id(array) in self._before._arrays)
        new = _memory_of(array for array in live if id(array) in held)
        return sum(size for address, size in new.items() if address not in old)

    def _find_abandoned(self) -> set[int]:
        """Frees new arrays that are garbage, and returns the ids of those that only tracebacks hold.

        Each step is slower than the one before, and most jobs need none of them.
        """
        if not _new_ids(self._before):
            return set()
        gc.collect(1)
        new = _new_ids(self._before)
        if not new or reachability.held_by_modules(new, self._user_modules()) == new:
            return set()
        gc.collect()
        new = _new_ids(self._before)
        return reachability.held_only_by_tracebacks(new) if new else set()

    def _delete_abandoned(self) -> None:
        _delete(self._find_abandoned() if self._abandoned is None else set(self._abandoned._arrays))


@contextlib.contextmanager
def job_buffers(user_modules: Callable[[], Iterable[ModuleType]]) -> Iterator[JobBuffers]:
    """The launcher's cleanup around a job. No array that a later job could meet is ever deleted.

    `user_modules` says where to look first for the holders of an array; what is spared does not depend on it.
    """
    buffers = JobBuffers(user_modules)
    interrupted = False
    try:
        yield buffers
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        raise
    finally:
        # A queued computation may have no address until it runs, and Ctrl-C must not wait for that.
        if not interrupted or all(map(_is_ready, internals.live_arrays())):
            buffers._delete_abandoned()


def live_bytes() -> int:
    return sum(array.nbytes for array in internals.all_arrays())


def _snapshot(only: set[int] | None = None) -> BufferIdSet:
    arrays = BufferIdSet()
    live = internals.live_arrays()
    arrays._arrays.update((id(array), array) for array in live if only is None or id(array) in only)
    return arrays


def _new_ids(before: BufferIdSet) -> set[int]:
    return set(map(id, internals.live_arrays())).difference(before._arrays)


def _arrays_in(value: Any) -> list[Any]:
    """The arrays that own the memory of `value`.

    Following references, and not only pytree nodes, also opens typed keys, `jax.Ref`s and plain objects.
    """
    if (kind := internals.array_type()) is None:
        return []
    parts = [value] if type(value) is kind else reachability.reachable([value])
    return [part for part in parts if type(part) is kind]


def _finish_effects() -> None:
    """Waits for callbacks and debug prints. JAX orders them with arrays that it would otherwise use again."""
    if (jax := sys.modules.get("jax")) is None:
        return
    try:
        jax.effects_barrier()
    except Exception as error:
        internals.forget_failed_effects()
        logging.getLogger("launcher").warning("A JAX computation with side effects failed: %s", error)
        _failed_effects.append(f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}")


def failed_effects() -> list[str]:
    """Waits for callbacks, and gives the errors of those that have failed since the last call."""
    _finish_effects()
    return [_failed_effects.pop(0) for _ in range(len(_failed_effects))]


def _is_ready(array: Any) -> bool:
    try:
        return array.is_ready()
    except RuntimeError:
        return True


def _memory_of(arrays: Iterable[Any]) -> dict[int, int]:
    """The size of each shard by its address. Address 0 stands for all that JAX will not give."""
    sizes = {}
    for array in arrays:
        try:
            shards = [array] if len(array.sharding.device_set) == 1 else internals.shards(array)
            sizes.update({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards})
        except (RuntimeError, ValueError):  # The result of a failed computation has no address.
            sizes[0] = 0
    return sizes


def _delete(ids: set[int]) -> None:
    """Deletes the arrays with these ids, except those that share memory with an array that stays."""
    if not ids:
        return
    live = internals.live_arrays()
    in_use = set(_memory_of(array for array in live if id(array) not in ids))
    doomed = [(array, _memory_of([array])) for array in live if id(array) in ids]
    # If one shard of an array must stay, the whole array does, and so do the aliases of its other shards.
    while shared := [memory for _, memory in doomed if not in_use.isdisjoint(memory)]:
        doomed = [(array, memory) for array, memory in doomed if in_use.isdisjoint(memory)]
        in_use.update(*shared)
    for array, _ in doomed:
        array.delete()

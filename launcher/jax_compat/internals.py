"""JAX's state, read without importing JAX or starting its backend: a job may want to configure it first."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

_hidden: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class UnsupportedJax(Exception):
    """The installed JAX lacks a private name that the launcher uses."""


def is_imported() -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and not getattr(jax.__spec__, "_initializing", False)


def private(path: str) -> Any:
    """The object at `jax._src.<path>`. JAX must be imported."""
    found = sys.modules["jax"]
    try:
        for name in ("_src", *path.split(".")):
            module = getattr(found, "__name__", "")
            found = sys.modules.get(f"{module}.{name}") or getattr(found, name)
    except AttributeError:
        raise UnsupportedJax(
            f"JAX {sys.modules['jax'].__version__} has no jax._src.{path}, which launcher needs. "
            "Upgrade launcher, or install an earlier JAX."
        ) from None
    return found


def has_started() -> bool:
    return is_imported() and private("xla_bridge.backends_are_initialized")()


def all_arrays() -> list[Any]:
    """The arrays of every platform. `jax.live_arrays` lists those of one, and starts the backends."""
    backends = private("xla_bridge.backends")().values() if has_started() else ()
    return [array for backend in backends for array in backend.live_arrays()]


def hidden(array: Any) -> Any:
    """Marks an array as part of a compiled program, which no cleanup may delete."""
    owner = getattr(array, "_base_array", array)
    for part in (owner, *shards(owner)) if len(owner.sharding.device_set) > 1 else (owner,):
        _hidden[id(part)] = part
    return array


def visible(arrays: list[Any]) -> list[Any]:
    return [array for array in arrays if id(array) not in _hidden] if _hidden else arrays


def live_arrays() -> list[Any]:
    return visible(all_arrays())


def array_type() -> type | None:
    """The type of the arrays that own device memory."""
    return private("array.ArrayImpl") if is_imported() else None


def shards(array: Any) -> list[Any]:
    """Unlike `addressable_shards`, this makes no new arrays."""
    private("array.ArrayImpl._arrays")
    return array._arrays


def is_tracing() -> bool:
    return is_imported() and not private("core.trace_state_clean")()


def is_distributed() -> bool:
    return is_imported() and coordinator() is not None


def coordinator() -> Any:
    """The client of `jax.distributed`'s coordination service, or None. JAX must be imported."""
    return private("distributed.global_state.client")


def mesh() -> Any:
    """What `jax.set_mesh` has set, or None."""
    found = private("mesh.get_concrete_mesh")() if is_imported() else None
    return None if found is None or found.empty else found


def set_mesh(new: Any) -> None:
    jax = sys.modules["jax"]
    (getattr(jax, "set_mesh", None) or jax.sharding.set_mesh)(new)  # JAX 0.6 has only the second.


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Lets the block compute on any devices. Under a mesh, JAX refuses arrays that are on others."""
    with contextlib.ExitStack() as stack:
        if (before := mesh()) is not None:
            set_mesh(None)
            stack.callback(set_mesh, before)
        yield


def forget_failed_effects() -> None:
    """JAX keeps a failed effect's token, and would raise its error again from every later ordered effect."""
    private("dispatch.runtime_tokens.clear")()

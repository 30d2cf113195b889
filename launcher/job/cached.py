"""`@launcher.cached`: a costly value that outlives the trial which made it.

A value is kept as a pickle with its arrays beside it, and each call unpickles it. So a caller can change its
containers and objects freely, these are instances of the present trial's classes, and only the arrays are shared.
"""

import contextlib
import functools
import hashlib
import inspect
import io
import pickle
import random
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import cloudpickle
import numpy as np

from launcher.config import registry
from launcher.config.active import watching_reads
from launcher.config.children.parent import watching_new_children
from launcher.errors import UsageError, warn
from launcher.job.code.locate import captured_values
from launcher.job.code.provenance import NUMERIC_SETTINGS
from launcher.job.code.user_files import describe_code, is_user_file, lookup
from launcher.job.current import watching_use
from launcher.job.process import cgroups
from launcher.seeds import generator_states

P = ParamSpec("P")
T = TypeVar("T")

MOST_BYTES = cgroups.memory()[0] // 2
MOST_UNUSED_BYTES = 2**29
"""Of values that the latest run did not use."""


@dataclass
class _Entry:
    name: str
    pickled: bytes
    arrays: list[Any]
    size: int
    used: bool = True
    """Whether the present run has asked for it."""


_entries: OrderedDict[bytes, _Entry] = OrderedDict()
"""The least recently used comes first."""
_lock = threading.RLock()
_open_sessions: list[None] = []


def _is_tracer(value: Any) -> bool:
    return "jax" in sys.modules and issubclass(type(value), sys.modules["jax"].core.Tracer)


def _is_jax_array(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _is_numpy_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def _has_name(value: Any) -> bool:
    return lookup(sys.modules.get(value.__module__), value.__qualname__) is value


def _is_in_library(function: Any) -> bool:
    return _has_name(function) and not is_user_file(function.__code__.co_filename)


def _stand_in(*parts: Any) -> None:
    """Named in a pickle where an array or a function was left out."""


class _KeyPickler(pickle.Pickler):
    """Spells arguments alike in every trial. Its output is hashed and never loaded."""

    def __init__(self, digest: Any) -> None:
        super().__init__(type("Hashing", (), {"write": staticmethod(digest.update)})(), protocol=5)
        self._functions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if _is_tracer(value):
            raise TypeError("it holds a traced array")
        if _is_jax_array(value):
            jax = sys.modules["jax"]
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            data = np.asarray(jax.random.key_data(value) if is_key else value)
            return _stand_in, (str(jax.typeof(value)), getattr(value, "weak_type", False), data)
        if _is_numpy_array(value):
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return _stand_in, (str(value.dtype), value.shape, hashlib.sha256(data).digest())  # type: ignore[arg-type]
        if isinstance(value, ModuleType):
            return _stand_in, (value.__name__,)
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return cloudpickle.Pickler(io.BytesIO()).reducer_override(value)
        if type(value) is FunctionType and not _is_in_library(value):
            if inner := registry.undecorated(value):  # Gin's wrapper closes over all of Gin's state.
                return _stand_in, ("configurable", inner)
            # As state, since a function may be among the values that it has captured.
            place = value.__module__, value.__qualname__, describe_code(value.__code__)
            return _stand_in, place, captured_values(value)
        return NotImplemented


class _ValuePickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.arrays: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if _is_tracer(value):
            raise TypeError("it holds a traced array")
        if type(value) is getattr(sys.modules.get("jax"), "Ref", None):
            raise TypeError("it holds a jax.Ref, which a trial could change")
        if _is_numpy_array(value) or _is_jax_array(value):
            self.arrays.append(value)
            return _stand_in, (len(self.arrays) - 1,)
        if isinstance(value, type) and _has_name(value):
            return NotImplemented  # By name, also for a notebook's class.
        return super().reducer_override(value)


class _ValueUnpickler(pickle.Unpickler):
    def __init__(self, entry: _Entry) -> None:
        super().__init__(io.BytesIO(entry.pickled))
        self._arrays = entry.arrays

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _stand_in.__name__):
            return super().find_class(module, name)
        arrays = self._arrays
        # Unlike the array itself, a view cannot be made writable again.
        return lambda index: arrays[index].view() if isinstance(arrays[index], np.ndarray) else arrays[index]


def _is_mapped(array: Any) -> bool:
    return type(array) is np.memmap and array.mode == "r" and not array.flags.writeable


def _read_only(array: Any) -> Any:
    """A copy, since the function may have returned an array that the job still holds."""
    if isinstance(array, np.ndarray) and not _is_mapped(array):
        array = np.array(array)
        array.flags.writeable = False
    return array


def _entry_for(name: str, value: Any) -> _Entry:
    pickler = _ValuePickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception as error:
        raise UsageError(
            f"@launcher.cached cannot keep what {name} returned: {error}. Return arrays, and containers or objects "
            "that can be pickled. Open files and make iterators outside it."
        ) from None
    arrays = [_read_only(array) for array in pickler.arrays]
    size = file.tell() + sum(array.nbytes for array in arrays if not _is_mapped(array))
    return _Entry(name, file.getvalue(), arrays, size)


def _key(name: str, function: Callable[..., Any], arguments: Any) -> bytes:
    jax = sys.modules.get("jax")
    settings = jax.config.values if jax else {}
    digest = hashlib.sha256(repr([settings.get(setting) for setting in NUMERIC_SETTINGS]).encode())
    try:
        _KeyPickler(digest).dump((function, arguments))
    except Exception as error:
        raise UsageError(
            f"@launcher.cached cannot compare the arguments of {name}, or the variables that it captures: {error}. "
            "Pass plain values, such as a path and numbers, from outside any jit."
        ) from None
    return digest.digest()


def _generator_states(function: Callable[..., Any]) -> dict[str, bytes]:
    """Of the libraries' generators, and of those among the globals of the function's module."""
    states = {f"of {library}": state for library, state in generator_states().items()}
    for name, value in list(getattr(inspect.unwrap(function), "__globals__", {}).items()):
        if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
            states[name] = pickle.dumps(value)
    return states


@contextlib.contextmanager
def _independent_of_the_run(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Refuses what the key does not cover, also if the function catches the error."""
    others, errors = set(threading.enumerate()) - {threading.current_thread()}, []

    def refuse(what: str, remedy: str) -> None:
        if threading.current_thread() not in others:
            errors.append(UsageError(f"{name} is @launcher.cached, so it must not {what}. {remedy}"))
            raise errors[0]

    def on_read(scope: str, selector: str, asker: FrameType | None) -> None:
        what = f"%{scope}" if selector == registry.MACRO else selector.rpartition(".")[2]
        refuse(
            f"read the bindings of {what}: later trials would get this trial's value",
            f"Make the value an argument of {name}, and put @gin.configurable above @launcher.cached to bind it.",
        )

    def on_use(attribute: str) -> None:
        refuse(
            f"use current_run().{attribute}: later trials would get what this trial made",
            "Pass what it needs as an argument, or use the run outside it.",
        )

    states, jax = _generator_states(function), sys.modules.get("jax")
    # Called while JAX traces, it must still make real arrays.
    untraced = jax.core.eval_context() if jax else contextlib.nullcontext()
    with watching_reads(on_read), watching_new_children(on_read), watching_use(on_use), untraced:
        yield
    if errors:
        raise errors[0]
    for generator, state in _generator_states(function).items():
        if states.get(generator, state) != state:
            refuse(
                f"seed or draw from the global generator {generator}: later trials would skip that",
                "Pass a seed as an argument, and draw from np.random.default_rng(seed) or jax.random.key(seed).",
            )


def _trim(most_bytes: int, among: list[bytes]) -> None:
    excess = sum(_entries[key].size for key in among) - most_bytes
    for key in among:
        if excess > 0:
            excess -= _entries.pop(key).size


def _call(function: Callable[..., T], name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> T:
    try:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        given: Any = bound.args, sorted(bound.kwargs.items())
    except (TypeError, ValueError):  # The call itself will say what is wrong, if anything is.
        given = arguments, sorted(keywords.items())
    key = _key(name, function, given)
    entry = _entries.get(key)
    # The job may have donated an array.
    if entry is None or any(not isinstance(each, np.ndarray) and each.is_deleted() for each in entry.arrays):
        with _independent_of_the_run(name, function):
            entry = _entry_for(name, function(*arguments, **keywords))
        if _key(name, function, given) != key:
            raise UsageError(
                f"{name} is @launcher.cached, so it must not change its arguments or what it captures: later trials "
                "would skip that. Return what it finds, and pass a seed in place of a generator."
            )
        if entry.size > MOST_BYTES:
            warn(
                f"{name} returned more than half of this machine's memory, so @launcher.cached does not keep it."
            )
            return _ValueUnpickler(entry).load()
    with _lock:
        _entries[key], entry.used = entry, True
        _entries.move_to_end(key)
        _trim(MOST_BYTES, list(_entries))
    return _ValueUnpickler(entry).load()


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps what `function` returns from one trial to the next, once for each set of arguments.

        @gin.configurable
        @launcher.cached
        def load(path, size=1000): ...

    The result must depend on the arguments alone. Its arrays are shared and read-only; the rest is copied.
    """
    if not callable(function):
        raise UsageError(
            f"launcher.cached takes a function, not {function!r:.80}. Write @launcher.cached above it."
        )
    name = getattr(function, "__qualname__", None) or f"{function!r:.80}"
    inner = inspect.unwrap(function, stop=lambda layer: registry.undecorated(layer) is not None)
    if registry.undecorated(inner):
        raise UsageError(
            f"{name}: put @gin.configurable above @launcher.cached, so that the bindings are part of the key."
        )
    if not _open_sessions:  # A notebook's cell was run again, perhaps because a helper has changed.
        forget(name)

    @functools.wraps(function)
    def cached_function(*arguments: P.args, **keywords: P.kwargs) -> T:
        return _call(function, name, arguments, keywords)

    with contextlib.suppress(TypeError, ValueError):  # Gin does not look through `__wrapped__` for it.
        cached_function.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return cached_function


def forget(name: str | None = None) -> None:
    """Drops the values of the function with this name, or all."""
    with _lock:
        for key in [key for key, entry in _entries.items() if name in (None, entry.name)]:
            del _entries[key]


@contextlib.contextmanager
def shared_by_imports() -> Iterator[None]:
    """Inside, a function that is defined again keeps its values."""
    _open_sessions.append(None)
    try:
        yield
    finally:
        _open_sessions.pop()


def end_run() -> None:
    with _lock:
        _trim(MOST_UNUSED_BYTES, [key for key, entry in _entries.items() if not entry.used])
        for entry in _entries.values():
            entry.used = False


def kept_arrays() -> list[Any]:
    return [array for entry in list(_entries.values()) for array in entry.arrays]


def kept_bytes() -> int:
    return sum(entry.size for entry in list(_entries.values()))

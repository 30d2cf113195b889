"""Fingerprints what a job without a file takes along to the workers: its code, and all that it reaches.

Pickle's own bytes would not do, since they hold addresses, line numbers and the order of sets.
"""

import dis
import enum
import hashlib
import inspect
import json
import sys
import textwrap
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import gin
import numpy as np

from launcher.config import registry
from launcher.job.code.user_files import CACHE_TYPE, describe_code, is_user_file, lookup, module_file
from launcher.runs.code import meaning

_ATOMS = (type(None), bool, int, float, complex, str, range, type(...))
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__firstlineno__",
    "__static_attributes__",
    "__slotnames__",
    "_abc_impl",
    "_value2member_map_",
}


def _code(code: CodeType) -> str:
    """By its text where there is one, so that comments and docstrings do not count."""
    try:
        if code.co_name != "<lambda>":
            return meaning(textwrap.dedent(inspect.getsource(code)).encode())
    except (OSError, TypeError, SyntaxError):
        pass
    return describe_code(code)


def _is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    is_named = isinstance(module, str) and isinstance(name, str) and module != "__main__"
    return is_named and lookup(sys.modules.get(str(module)), str(name)) is value


def _global_names(code: CodeType) -> Iterator[str]:
    """Not all of `co_names`: `state.step` has nothing to do with a global called `step`."""
    yield from (
        each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "_NAME"))
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _name_in_library(value: Any) -> str | None:
    """For a library's own object, such as `os.environ` or NumPy's global generator, which differs in each process."""
    module = sys.modules.get(type(value).__module__)
    if (file := module_file(module)) is None or is_user_file(file):
        return None
    return next((name for name, each in vars(module).items() if each is value), None)


class _Describer:
    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        self._seen = {}
        try:
            return self._text(value) if type(value) not in _ATOMS else _hashed(repr(value).encode())
        except RecursionError:
            return type(value).__name__

    def _text(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            parts = self._parts(value)
            texts = map(self._text, parts)
            text = ",".join(sorted(texts) if isinstance(parts, set | frozenset) else texts)
            self._seen[id(value)] = value, _hashed(f"{type(value).__name__}({text})".encode(errors="replace"))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset):
            return value
        if kind in (bytes, bytearray):
            return [_hashed(value)]
        if issubclass(kind, ModuleType):
            return [vars(value).get("__name__")]
        if value is gin.REQUIRED or (callable(value) and _is_importable(value)):
            return [getattr(value, "__module__", None), getattr(value, "__qualname__", None)]
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            members = {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}
            return [value.__qualname__, value.__bases__, members]
        if isinstance(value, enum.Enum):
            return [kind, value.name, value.value]
        if isinstance(value, property):
            return [value.fget, value.fset, value.fdel]
        if kind in (dict, MappingProxyType):
            return list(value.items())
        if kind in (np.ndarray, np.memmap) or isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):
            return _array(value)
        if kind is TypeVar:
            return [value.__name__]
        if kind is weakref.WeakKeyDictionary or kind.__name__ == "FlaxId":  # A cache, or a serial number.
            return []
        if kind in (staticmethod, classmethod, CACHE_TYPE) or kind.__name__ == "PjitFunction":
            return [value.__wrapped__]
        if name := _name_in_library(value):
            return [kind, name]
        return _reduced(value)

    def _function(self, function: FunctionType) -> list[Any]:
        if inner := registry.undecorated(function):
            return [inner]
        code, cells = function.__code__, []
        for cell in function.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:
                cells.append(None)
        captured = [function.__defaults__, function.__kwdefaults__, cells]
        if not is_user_file(code.co_filename):  # A library's code is not fingerprinted anywhere.
            # Optax's cosine schedule turns its number of steps into a float when it is first called.
            cells[:] = (int(each) if type(each) is float and each.is_integer() else each for each in cells)
            return [function.__globals__.get("__name__"), code.co_qualname, *captured]
        module = function.__globals__.get("__name__")
        for name in _global_names(code):
            if name in function.__globals__ and name != "__file__":
                self.globals.setdefault(
                    name if module == "__main__" else f"{module}.{name}", function.__globals__[name]
                )
        return [_code(code), *captured, vars(function)]


def _hashed(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _array(value: Any) -> list[Any]:
    try:
        is_key = str(value.dtype).startswith("key<")
        array = np.asarray(sys.modules["jax"].random.key_data(value) if is_key else value)
    except Exception:  # Deleted, or on a device that NumPy cannot read.
        return [value.shape, str(value.dtype)]
    content = array.tolist() if array.dtype.hasobject else _hashed(array.tobytes())
    return [value.shape, str(value.dtype), content]


def _reduced(value: Any) -> list[Any]:
    """What pickle would send."""
    try:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    except Exception:
        return [type(value), getattr(value, "__wrapped__", None)]


def sent_with(function: Callable[..., Any]) -> str:
    """JSON with a digest for the job, for each global that it uses, and for each configurable that has no file."""
    describer = _Describer()
    roots = {getattr(function, "__name__", "the job"): function}
    for selector in registry.selectors():
        if getattr(wrapped := registry.configurable(selector).wrapped, "__module__", "") == "__main__":
            roots.setdefault(f"@{selector.rpartition('.')[2]}", wrapped)
    roots.update(
        {f"%{name}": value for name, value in registry.constants().items() if name != "gin.REQUIRED"}
    )
    digests = {name: describer.digest(value) for name, value in roots.items()}
    while names := sorted(describer.globals.keys() - digests.keys()):
        digests.update({name: describer.digest(describer.globals[name]) for name in names})
    return json.dumps(digests, sort_keys=True)

"""Describes what a job without a file takes along to the workers: its code, and all that it reaches."""

import contextlib
import inspect
import json
import sys
import textwrap
import tokenize
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from launcher.config import registry
from launcher.job.code.fingerprint import ATOMS, ObjectHasher, array_parts, cell_values
from launcher.job.code.user_files import describe_code, global_names, is_importable, is_user_file, module_file
from launcher.runs.code import meaning


@dataclass(frozen=True)
class Sent:
    digests: str
    """JSON with a digest for the job, for each global that it uses, and for each configurable that has no file."""
    text: str
    """The notebook's functions and data among these, for people to read."""


def _source(code: CodeType) -> str | None:
    with contextlib.suppress(OSError, TypeError, SyntaxError, tokenize.TokenError):
        return textwrap.dedent(inspect.getsource(code))
    return None


def _name_in_library(value: Any) -> str | None:
    """For a library's own object, such as `os.environ` or NumPy's global generator, which differs in each process."""
    module = sys.modules.get(type(value).__module__)
    if (file := module_file(module)) is None or is_user_file(file):
        return None
    return next((name for name, each in vars(module).items() if each is value), None)


class _JobHasher(ObjectHasher):
    """Also notes the globals that functions use. It passes over what cannot be read, and what changes by itself.

    A job must run whatever it refers to, and its runs must not turn stale because the notebook was restarted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.globals: dict[str, Any] = {}
        self.sources: list[str] = []

    def digest(self, value: Any) -> str:
        try:
            return super().digest(value)
        except RecursionError:
            return type(value).__name__

    def _back_reference(self) -> str:
        return "itself"

    def _counts_by_name(self, value: Any) -> bool:
        return is_importable(value)  # The record has the file.

    def _function(self, function: FunctionType) -> list[Any]:
        code, module, cells = function.__code__, function.__globals__.get("__name__"), cell_values(function)
        defaults = [function.__defaults__, function.__kwdefaults__]
        if not is_user_file(code.co_filename):  # A library's code is not fingerprinted anywhere.
            # Optax's cosine schedule turns its number of steps into a float when it is first called.
            cells = [int(each) if type(each) is float and each.is_integer() else each for each in cells]
            return [module, code.co_qualname, *defaults, cells]
        for name in global_names(code):
            if name in function.__globals__ and name != "__file__":
                self.globals.setdefault(
                    name if module == "__main__" else f"{module}.{name}", function.__globals__[name]
                )
        source = _source(code)
        if module == "__main__":
            self.sources.append(source or f"{describe_code(code)}\n")
        # By its text, so that comments and docstrings do not count. A lambda's text is the whole line around it.
        body = meaning(source.encode()) if source and code.co_name != "<lambda>" else describe_code(code)
        return [body, *defaults, cells, vars(function)]

    def _array(self, value: Any) -> list[Any]:
        try:
            return array_parts(value)
        except Exception:  # Deleted, or on a device that NumPy cannot read.
            return [value.shape, str(value.dtype)]

    def _object(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is weakref.WeakKeyDictionary or kind.__name__ == "FlaxId":  # A cache, or a serial number.
            return []
        if kind.__name__ == "PjitFunction":
            return [value.__wrapped__]
        if name := _name_in_library(value):
            return [kind, name]
        try:
            return super()._object(value)
        except Exception:
            return [kind, getattr(value, "__wrapped__", None)]

    def _named_object(self, value: Any, name: str) -> list[Any]:
        return [name]


def sent_with(function: Callable[..., Any]) -> Sent:
    hasher = _JobHasher()
    roots = {getattr(function, "__name__", "the job"): function}
    for selector in registry.selectors():
        if getattr(wrapped := registry.configurable(selector).wrapped, "__module__", "") == "__main__":
            roots.setdefault(f"@{selector.rpartition('.')[2]}", wrapped)
    roots.update(
        {f"%{name}": value for name, value in registry.constants().items() if name != "gin.REQUIRED"}
    )
    digests = {name: hasher.digest(value) for name, value in roots.items()}
    while names := sorted(hasher.globals.keys() - digests.keys()):
        digests.update({name: hasher.digest(hasher.globals[name]) for name in names})
    data = [
        f"{name} = {repr(value) if type(value) in ATOMS else f'<{type(value).__name__} {digests[name]}>'}\n"
        for name, value in hasher.globals.items()
        if not callable(value) and not isinstance(value, ModuleType)
    ]
    return Sent(json.dumps(digests, sort_keys=True), "\n".join([*dict.fromkeys(hasher.sources), *data]))

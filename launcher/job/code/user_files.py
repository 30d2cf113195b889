"""Tells the user's files from libraries', and describes a notebook's code, which has no file, as text."""

import dataclasses
import enum
import functools
import inspect
import os
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import launcher
from launcher.runs.code import digest

PACKAGE = os.path.dirname(os.path.realpath(launcher.__file__)) + os.sep
CACHE_TYPE = type(functools.cache(print))
_NOT_USERS = (PACKAGE, os.path.realpath(sysconfig.get_path("stdlib")) + os.sep)


def site_folder(file: str) -> str | None:
    """The `site-packages` that holds `file`, if it is part of an installed package."""
    for name in ("site-packages", "dist-packages"):
        head, found, _ = file.rpartition(f"{os.sep}{name}{os.sep}")
        if found:
            return head + found[:-1]
    return None


@functools.cache
def is_user_file(file: str) -> bool:
    return not (
        file.startswith("<frozen") or site_folder(file) or os.path.realpath(file).startswith(_NOT_USERS)
    )


def module_file(module: Any) -> str | None:
    # Lazy modules import what they stand for at the first touch of an attribute.
    if not issubclass(type(module), ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) and os.path.isabs(file) else None


def place(file: str, root: str) -> str:
    """The path of `file` from the project's root, or its absolute path if it lies outside."""
    path = Path(os.path.realpath(file))
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def lookup(owner: Any, attribute: str) -> Any:
    for part in attribute.split("."):
        owner = getattr(owner, part, None)
    return owner


def code_names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in code_names(inner))]


def _describe_constant(item: Any) -> Any:
    if isinstance(item, CodeType):
        return describe_code(item)
    return sorted(map(repr, item)) if type(item) is frozenset else item


def describe_code(code: CodeType) -> str:
    """Stands for the text of a function whose source is gone."""
    constants = [_describe_constant(item) for item in code.co_consts]
    return f"# {code.co_name} {code.co_code.hex()} {code.co_names} {constants!r}"


def describe_data(value: Any, depth: int = 0) -> str | None:
    """Text that changes when the data `value` does. None for anything else, such as a function or a module."""
    if value is None or isinstance(value, bool | int | float | str | enum.Enum | os.PathLike):
        return repr(value)
    if isinstance(value, type) or depth > 8:
        return None
    if hasattr(type(value), "dtype") and hasattr(value, "shape"):
        import numpy as np

        try:
            return f"<array {value.shape} {value.dtype} {digest(np.asarray(value).tobytes())}>"
        except (RuntimeError, TypeError):  # Deleted, or a typed key.
            return repr(value)
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {describe_data(item, depth + 1)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(str(describe_data(item, depth + 1)) for item in value)}]"
    return None


def session_text(function: Callable[..., Any]) -> str:
    """The text of a function from a notebook, and of the notebook's functions and data that it uses."""
    parts: dict[Any, str] = {}

    def visit(name: str, value: Any) -> None:
        if (text := describe_data(value)) is not None:
            parts[name] = f"{name} = {text}\n"
        elif inspect.isclass(value) and value.__module__ == "__main__" and value not in parts:
            parts[value] = ""
            for member in vars(value).values():
                if callable(member):
                    visit(name, member)
        elif callable(value) and inspect.isfunction(inner := inspect.unwrap(value)):
            if inner.__module__ != "__main__" or inner in parts:
                return
            try:
                parts[inner] = inspect.getsource(inner)
            except (OSError, TypeError):
                parts[inner] = f"{describe_code(inner.__code__)} {inner.__defaults__!r}\n"
            for used in code_names(inner.__code__):
                if used in inner.__globals__:
                    visit(used, inner.__globals__[used])

    visit("", function)
    return "\n".join(filter(None, parts.values()))

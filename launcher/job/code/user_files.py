"""Tells the user's files from libraries', and looks into modules and code objects."""

import dis
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import launcher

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


def is_importable(value: Any) -> bool:
    """Whether another process finds `value` by its module and its name."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    is_named = isinstance(module, str) and isinstance(name, str) and module != "__main__"
    return is_named and lookup(sys.modules.get(str(module)), str(name)) is value


def code_names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in code_names(inner))]


def global_names(code: CodeType, operations: tuple[str, ...] = ("_GLOBAL", "_NAME")) -> Iterator[str]:
    """Not all of `co_names`: `state.step` has nothing to do with a global called `step`."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname.endswith(operations))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant, operations)


def _describe_constant(item: Any) -> Any:
    if isinstance(item, CodeType):
        return describe_code(item)
    return sorted(map(repr, item)) if type(item) is frozenset else item


def describe_code(code: CodeType) -> str:
    """Stands for the text of a function whose source is gone. The ids of a lambda's runs hash it."""
    constants = [_describe_constant(item) for item in code.co_consts]
    return f"# {code.co_name} {code.co_code.hex()} {code.co_names} {constants!r}"

"""Finds code that reads a bound field from the parameter's default object, which never has the bound value."""

import ast
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from launcher.config.objects.default_source import tree_of

Path = tuple[Any, ...]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def _chain(node: ast.AST) -> Path | None:
    """For `a.b['c']`, the three names."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (start := _chain(node.value)):
        return (*start, node.attr)
    if (
        isinstance(node, ast.Subscript)
        and isinstance(node.slice, ast.Constant)
        and (start := _chain(node.value))
    ):
        return (*start, node.slice.value)
    return None


def _reads(node: ast.AST, local: frozenset[str] | None = None) -> Iterator[tuple[int, Path]]:
    """The line and the chain of each read from a global inside a function. `local` is None outside functions."""
    if isinstance(node, _FUNCTIONS):
        inner = list(ast.walk(node))
        assigned = (
            each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        )
        local = frozenset(
            [*(local or ()), *assigned, *(each.arg for each in inner if isinstance(each, ast.arg))]
        )
    elif isinstance(node, ast.expr) and (chain := _chain(node)):
        if local is not None and chain[0] not in local and isinstance(getattr(node, "ctx", None), ast.Load):
            yield node.lineno, chain
        return
    for child in ast.iter_child_nodes(node):
        yield from _reads(child, local)


def global_reads(default: Any, home: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    """The place and the field of each read from `default`, in `home`, the job's globals, and the modules beside it."""
    folder = (home.get("__file__") or "").rpartition("/")[0]
    spaces = (getattr(module, "__dict__", None) or {} for module in list(sys.modules.values()))
    near = [
        names
        for names in spaces
        if folder
        and (file := str(names.get("__file__"))).startswith(f"{folder}/")
        and "-packages/" not in file[len(folder) :]
    ]
    holders = [names for names in near if any(value is default for value in list(names.values()))]
    for names in near if holders else ():
        reachable = [names, *(vars(each) for each in list(names.values()) if type(each) is ModuleType)]
        if not any(each is holder for each in reachable for holder in holders):
            continue
        for line, chain in _reads(tree_of(names["__file__"])):
            holder, rest = names.get(chain[0]), chain[1:]
            while isinstance(holder, ModuleType) and rest:
                holder, rest = vars(holder).get(rest[0]), rest[1:]
            if holder is default and rest:
                yield f"{names['__file__']}, line {line}", rest

"""Reads in the source whether a default object was given a field, since the object itself does not tell.

`Plan()` and `Plan(warmup=100)` are equal if `__post_init__` computes a warm-up of 100.
"""

import ast
import contextlib
import inspect
import linecache
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any


def tree_of(file: str) -> ast.Module:
    """Empty if there is no source. A sweep's workers and a notebook have their text in `linecache`."""
    linecache.checkcache(file)
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def files_holding(*objects: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The file and the globals of each module that has one of `objects` under its own name."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", None) or {}
        if names.get("__file__") and any(names.get(each.__name__) is each for each in objects if each):
            yield names["__file__"], names


def _name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _argument(call: ast.Call, name: str, parameters: Sequence[str]) -> ast.AST | None:
    """What `call` passes for `name`. If it unpacks arguments, which may hold that, it is the call itself."""
    given = dict(zip(parameters, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
    if any(isinstance(each, ast.Starred) for each in call.args):
        return call
    return given.get(name) or (call if None in given else None)


@dataclass(frozen=True)
class DefaultSource:
    """Where a default object is written: as the default of a function's parameter, at `path` inside it."""

    function: Any
    parameter: str
    path: tuple[Any, ...] = ()

    def inner(self, name: Any) -> "DefaultSource":
        return DefaultSource(self.function, self.parameter, (*self.path, name))

    def _expression(self) -> ast.AST | None:
        """What the function's signature has for the object."""
        code, found = self.function.__code__, None
        for node in ast.walk(tree_of(code.co_filename)):
            if (
                isinstance(node, ast.FunctionDef)
                and node.name == code.co_name
                and (node.decorator_list[0] if node.decorator_list else node).lineno == code.co_firstlineno
            ):
                pairs = [
                    *zip(reversed(node.args.args), reversed(node.args.defaults), strict=False),
                    *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
                ]
                found = next((value for name, value in pairs if name.arg == self.parameter), None)
        for name in self.path:
            found = next((each.value for each in getattr(found, "keywords", ()) if each.arg == name), None)
        return found

    def _arguments(self, kind: type, name: str, parameters: Sequence[str]) -> Iterator[ast.AST | None]:
        """What each place that may have made the object gives for the field."""
        files = {self.function.__code__.co_filename}
        files.update(file for file, _ in files_holding(kind, sys.modules.get(kind.__module__)))
        if not hasattr(sys.modules.get(kind.__module__), "__file__"):  # The cells of a notebook.
            files.update(file for file, entry in list(linecache.cache.items()) if entry[1:2] == (None,))
        for node in (node for file in files for node in ast.walk(tree_of(file))):
            if isinstance(node, ast.Call) and _name(node.func) == kind.__name__:
                yield _argument(node, name, parameters)
            elif isinstance(node, ast.Call) and _name(node.func) == "replace":
                yield from (each.value for each in node.keywords if each.arg == name)
            elif (
                isinstance(node, ast.keyword) and _name(node.value) == kind.__name__
            ):  # As a default_factory.
                yield None
            elif isinstance(node, ast.Assign):
                targets = (each for each in node.targets if isinstance(each, ast.Attribute))
                yield from (
                    node.value for each in targets if each.attr == name and _name(each.value) != "self"
                )

    def spells(self, instance: Any, name: str, parameters: Sequence[str]) -> bool | None:
        """Whether the field was given the value that it has. None if the source leaves that open."""
        if not inspect.isfunction(self.function):
            return None

        def gives_value(argument: ast.AST | None, names: dict[str, Any]) -> bool | None:
            with contextlib.suppress(ValueError, TypeError):
                if isinstance(argument, ast.Name) and argument.id in names:
                    return bool(names[argument.id] == getattr(instance, name))
                return argument is not None and bool(ast.literal_eval(argument) == getattr(instance, name))
            return None

        call = self._expression()
        if isinstance(call, ast.Call) and _name(call.func) == type(instance).__name__:
            return gives_value(_argument(call, name, parameters), self.function.__globals__)
        answers = {gives_value(each, {}) for each in self._arguments(type(instance), name, parameters)}
        return answers.pop() if len(answers) == 1 else None

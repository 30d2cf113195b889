"""Finds the globals that a job's code names, to tell whether a worker has the values that its caller has."""

import inspect
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any

from launcher.config import registry
from launcher.job.code.user_files import code_names, global_names, is_user_file, module_file
from launcher.runs.code import digest

_SCALARS = (bool, int, float, str, type(None))


@dataclass
class NamedGlobals:
    """What the job's code names, with the user's functions, classes and configurables that it leads to."""

    globals: dict[str, Any] = field(default_factory=dict)
    """By `file:name`. A cluster has its copy of the files elsewhere, so only the launching machine compares them."""
    names: set[str] = field(default_factory=set)
    """Those of attributes too."""
    functions: set[tuple[str, str]] = field(default_factory=set)
    """The file and the qualified name of each."""

    def digests(self) -> dict[str, str]:
        """Of the globals that hold plain data, which may be a secret."""
        plain = {key: setting(value) for key, value in self.globals.items() if not key.endswith("__")}
        return {key: digest(ascii(value).encode()) for key, value in plain.items() if value is not ...}


def _functions_in(value: Any) -> list[FunctionType]:
    """The user's functions that `value` is, wraps or has as methods."""
    members = vars(value).values() if issubclass(type(value), type) else [value]
    members = [each.__func__ if type(each) in (staticmethod, classmethod) else each for each in members]
    wrapped = (inspect.getattr_static(each, "__wrapped__", None) for each in members)
    inner = [function for each in wrapped if each is not None for function in _functions_in(each)]
    own = [each for each in members if type(each) is FunctionType and is_user_file(each.__code__.co_filename)]
    return own + inner


def named_by(job: Callable[..., Any]) -> NamedGlobals:
    named, seen, assigned = NamedGlobals(), set[FunctionType](), set[str]()
    waiting = [job, *(registry.configurable(selector).wrapped for selector in registry.selectors())]
    while waiting:
        for function in set(_functions_in(waiting.pop())) - seen:
            seen.add(function)
            code, file = function.__code__, os.path.realpath(function.__code__.co_filename)
            named.functions.add((file, code.co_qualname))
            named.names.update(names := code_names(code))
            assigned |= {f"{file}:{name}" for name in global_names(code, ("STORE_GLOBAL",))}
            own = function.__globals__
            found = {f"{file}:{name}": own[name] for name in global_names(code) if name in own}
            for module in list(found.values()):
                if (home := module_file(module)) and is_user_file(home):
                    home, own = os.path.realpath(home), vars(module)
                    found |= {f"{home}:{name}": own[name] for name in names if name in own}
            named.globals |= found
            waiting += found.values()
    # What the job assigns itself is its own state, such as a note that it has set up its logger.
    named.globals = {key: value for key, value in named.globals.items() if key not in assigned}
    return named


def setting(value: Any, depth: int = 4) -> Any:
    """A value of plain data in a form that can be compared across processes. `...` stands for anything else."""
    kind = type(value)
    if kind in _SCALARS:  # A script can be started by any of the paths that lead to it.
        return (
            os.path.realpath(value)
            if kind is str and value.startswith("/") and value.isprintable()
            else value
        )
    if kind in (Namespace, SimpleNamespace) or "__dataclass_fields__" in vars(kind):
        value, kind = getattr(value, "__dict__", {}), dict
    # A container that starts empty is a cache or a log. A long one is data.
    if kind not in (dict, list, tuple) or not depth or not 0 < len(value) <= 1000:
        return ...
    if kind is dict:
        return sorted((key, setting(item, depth - 1)) for key, item in value.items() if type(key) is str)
    return [setting(item, depth - 1) for item in value]

"""Copies config objects, and finds the arguments with which one was made."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any


def is_config_dict(kind: Any) -> bool:
    library = sys.modules.get("ml_collections")
    return library is not None and isinstance(kind, type) and issubclass(kind, library.ConfigDict)


def is_config_class(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(kind) or is_config_dict(kind)


def copied(value: Any) -> Any:
    """A copy of all the config objects and containers in `value` that can be changed. Nothing is constructed."""
    kind = type(value)
    if is_config_dict(kind):
        return copy.deepcopy(value)  # Only this keeps its references between fields.
    if kind is dict:
        return {key: copied(item) for key, item in value.items()}
    if kind in (list, set):
        return kind(map(copied, value))
    if kind is tuple or (isinstance(value, tuple) and is_config_class(kind)):
        items = list(map(copied, value))
        return value if all(a is b for a, b in zip(items, value, strict=True)) else tuple.__new__(kind, items)
    if not is_config_class(kind):
        return value
    old = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    new = {name: twin for name, item in old.items() if (twin := copied(item)) is not item}
    if not new and (kind.__dataclass_params__.frozen or kind.__setattr__ is not object.__setattr__):
        return value
    result = copy.copy(value)
    for name, twin in new.items():
        object.__setattr__(result, name, twin)
    return result


def _parts(value: Any) -> Any:
    if type(value) is FunctionType:
        return [value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value) if each.init]
    if isinstance(value, Mapping):
        return list(value.items())
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    one, other = _parts(one), _parts(other)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other)


def _only_stores(kind: type, parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Whether the constructor is the generated one, which keeps its arguments as they are."""
    if not dataclasses.is_dataclass(kind):
        return True
    names = {each.name for each in dataclasses.fields(kind) if each.init}
    is_generated = inspect.unwrap(kind.__init__).__code__.co_filename.startswith("<")
    return is_generated and names == set(parameters) and not hasattr(kind, "__post_init__")


def arguments_of(instance: Any, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any] | None:
    """Arguments with which the class makes `instance` again, or None if none are found.

    A field that `__post_init__` computes is left out, so that it is computed again from the new values.
    """
    kind = type(instance)
    arguments = {name: getattr(instance, name) for name in parameters if hasattr(instance, name)}
    if _only_stores(kind, parameters):
        return arguments

    def gives_instance(candidate: dict[str, Any]) -> bool:
        try:
            return _is_same(kind(**copied(candidate)), instance)
        except Exception:
            return False

    required = {
        name: arguments[name] for name in arguments if parameters[name].default is inspect.Parameter.empty
    }
    try:
        plain = kind(**copied(required))
        differing = {
            name: item for name, item in arguments.items() if not _is_same(item, getattr(plain, name))
        }
    except Exception:
        differing = arguments
    if not differing:
        return required
    arguments = required | differing
    is_found = gives_instance(arguments)
    for name in [name for name in differing if name not in required]:
        if gives_instance(fewer := {other: item for other, item in arguments.items() if other != name}):
            arguments, is_found = fewer, True
    return arguments if is_found else None

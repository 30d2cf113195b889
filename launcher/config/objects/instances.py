"""Copies config objects, and finds the arguments with which one was made."""

import copy
import dataclasses
import functools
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


def copied(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """A copy of the config objects and containers in `value` that can be changed. All else is shared.

    Nothing is constructed. As in `copy.deepcopy`, `memo` keeps two references to one object together.
    """
    kind, memo = type(value), {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if is_config_dict(kind):
        _copy_leaves(value, memo)
        return copy.deepcopy(value, memo)  # Only this keeps its references between fields.
    result: Any
    if kind is dict:
        result = memo[id(value)] = {}
        result.update((key, copied(item, memo)) for key, item in value.items())
    elif kind is list:
        result = memo[id(value)] = []
        result.extend(copied(item, memo) for item in value)
    elif kind is set:
        result = memo[id(value)] = set(value)
    elif kind is tuple or (isinstance(value, tuple) and is_config_class(kind)):
        items = [copied(item, memo) for item in value]
        is_same = all(a is b for a, b in zip(items, value, strict=True))
        result = value if is_same else tuple.__new__(kind, items)
    elif is_config_class(kind):
        is_frozen = kind.__dataclass_params__.frozen or kind.__setattr__ is not object.__setattr__
        result = memo[id(value)] = value if is_frozen else copy.copy(value)
        old = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        new = {name: twin for name, item in old.items() if (twin := copied(item, memo)) is not item}
        if new and is_frozen:
            result = memo[id(value)] = copy.copy(value)
        for name, twin in new.items():
            object.__setattr__(result, name, twin)
    else:
        result = value
    return result


def _copy_leaves(config: Any, memo: dict[int, Any]) -> None:
    """Enters in `memo` what stands for each value of a ConfigDict, since `deepcopy` fails on a lock or a module."""
    for item in config.values(preserve_field_references=True):
        if is_config_dict(type(item)):
            _copy_leaves(item, memo)
        elif not isinstance(item, sys.modules["ml_collections"].FieldReference):
            memo[id(item)] = copied(item, memo)


def _parts(value: Any) -> Any:
    if type(value) is FunctionType:
        return [value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value) if each.init]
    if isinstance(value, Mapping):
        return list(value.items())
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    one, other = _parts(one), _parts(other)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    try:
        return bool(one == other) or bool(one != one and other != other)
    except (TypeError, ValueError):  # Such as a table, which compares cell by cell.
        return False


def _keeps_arguments(kind: type, parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Whether the constructor's parameters are the fields, with no `InitVar` among them."""
    if not dataclasses.is_dataclass(kind):
        return True
    return {each.name for each in dataclasses.fields(kind) if each.init} >= set(parameters)


def _only_stores(kind: type) -> bool:
    """Whether the constructor is the generated one, which keeps its arguments as they are."""
    if not dataclasses.is_dataclass(kind):
        return True
    is_generated = inspect.unwrap(kind.__init__).__code__.co_filename.startswith("<")
    return is_generated and not hasattr(kind, "__post_init__")


def attributes_of(instance: Any) -> dict[str, Any]:
    """The instance's own, without those that a `cached_property` has stored."""
    kind = type(instance)
    names = getattr(instance, "__dict__", None) or getattr(kind, "__slots__", ())
    return {
        name: getattr(instance, name, None)
        for name in names
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _attributes(instance: Any) -> dict[str, Any]:
    return {name: item for name, item in attributes_of(instance).items() if not name.startswith("_")}


def is_made_with(instance: Any, arguments: dict[str, Any]) -> bool:
    try:
        return is_same(type(instance)(**copied(arguments)), instance)
    except Exception:
        return False


def arguments_of(instance: Any, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any] | None:
    """Arguments with which the class makes `instance` again, or None if none are found.

    A field that `__post_init__` computes is left out, so that it is computed again from the new values.
    """
    kind, attributes = type(instance), _attributes(instance)
    is_kept = _keeps_arguments(kind, parameters)
    arguments = {name: getattr(instance, name) for name in parameters if hasattr(instance, name)}
    if not (is_kept and _only_stores(kind)):
        if (fewest := _fewest_arguments(instance, arguments, parameters)) is None:
            return None
        arguments = fewest
    if not (others := attributes.keys() - parameters.keys()):
        return arguments
    # They may have been assigned later. And they are all that shows of an argument that is not kept.
    try:
        made = _attributes(kind(**copied(arguments)))
        is_made = all(name in made and (is_kept or is_same(made[name], attributes[name])) for name in others)
    except Exception:
        return None
    return arguments if is_made else None


def _fewest_arguments(
    instance: Any, arguments: dict[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any] | None:
    kind = type(instance)
    required = {
        name: arguments[name] for name in arguments if parameters[name].default is inspect.Parameter.empty
    }
    try:
        plain = kind(**copied(required))
        differing = {
            name: item for name, item in arguments.items() if not is_same(item, getattr(plain, name))
        }
    except Exception:
        differing = arguments
    if not differing:
        return required
    arguments = required | differing
    is_found = is_made_with(instance, arguments)
    for name in [name for name in differing if name not in required]:
        if is_made_with(
            instance, fewer := {other: item for other, item in arguments.items() if other != name}
        ):
            arguments, is_found = fewer, True
    return arguments if is_found else None

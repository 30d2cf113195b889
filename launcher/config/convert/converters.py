"""A converter for each kind of annotation.

Each takes the value, which may be `Typed`, then its `raw_value`, then the annotation.
"""

import os
import sys
from collections import abc
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from enum import Enum, Flag
from functools import reduce
from operator import or_
from pathlib import Path, PurePath
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from launcher.config.convert.annotations import alternatives, unwrap
from launcher.config.text.scalars import read_number, read_scalar
from launcher.config.values import Macro, Reference, Typed

SCALARS = (int, float, str, bool, NoneType)
_ITERABLES = (abc.Collection, abc.Iterable)
_SEQUENCES = (abc.Sequence, *_ITERABLES)
_CONTAINERS: dict[Any, Any] = {
    list: list,
    abc.MutableSequence: list,
    tuple: tuple,
    set: set,
    abc.Set: set,
    abc.MutableSet: set,
    frozenset: frozenset,
}


class WrongType(Exception):
    """Raised with three arguments: the value, the type that it does not fit, and advice for the user."""


def raw_value(value: Any) -> Any:
    """`value` unwrapped from `Typed` or a NumPy type. The items of a container may still be `Typed`."""
    raw = value.value if type(value) is Typed else value
    if type(raw) in SCALARS:
        return raw
    numpy = sys.modules.get("numpy")
    return raw.tolist() if numpy and isinstance(raw, numpy.generic | numpy.ndarray) else raw


def plain_data(value: Any) -> Any:
    """`value` without `Typed` wrappers and NumPy types, at any depth."""
    raw = raw_value(value)
    if type(raw) in (list, tuple, set, frozenset):
        return type(raw)(map(plain_data, raw))
    return {raw_value(key): plain_data(item) for key, item in raw.items()} if type(raw) is dict else raw


def _stored(value: Any) -> Any:
    """`value` as a Gin file holds it."""
    raw = raw_value(value)
    if isinstance(raw, PurePath | Enum):
        return raw.name if isinstance(raw, Enum) else str(raw)
    if type(raw) in (list, tuple, set, frozenset):
        return (tuple if type(raw) is tuple else list)(map(_stored, raw))
    return {_stored(key): _stored(item) for key, item in raw.items()} if type(raw) is dict else raw


def is_array(annotation: Any) -> bool:
    return "numpy" in sys.modules and annotation is sys.modules["numpy"].ndarray


def is_sequence(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in _SEQUENCES


def to_type(value: Any, annotation: Any) -> Any:
    """Converts `value` to `annotation`, or raises `WrongType`. A type with no converter accepts any value."""
    raw = raw_value(value)
    if (type(raw) is annotation and annotation in SCALARS) or type(raw) in (Reference, Macro):
        return raw
    members: Any = alternatives(annotation)
    if NoneType in members:
        if raw is None:
            return None
        members = [member for member in members if member is not NoneType] or members
    if len(members) > 1:
        return _to_union(value, members, annotation)
    if type(raw) is str and (get_origin(members[0]) or members[0]) is abc.Callable:
        advice = f" To name a configurable, write @{raw.lstrip('@')} without quotes."
        raise WrongType(value, annotation, advice)
    converter = _converter(members[0])
    return converter(value, raw, members[0]) if converter else plain_data(value)


def _converter(annotation: Any) -> abc.Callable[[Any, Any, Any], Any] | None:
    origin = annotation if type(annotation) is type else get_origin(annotation) or annotation
    if origin is Literal:
        return _to_literal
    if not isinstance(origin, type):
        return None
    if origin in _CONVERTERS:
        return _CONVERTERS[origin]
    if issubclass(origin, Enum):
        return _to_enum
    if issubclass(origin, PurePath):
        return _to_path
    return _to_array if is_array(origin) else None


def _to_union(value: Any, members: list[Any], annotation: Any) -> Any:
    """Picks a member of a union: a matching Literal or Enum, then the value's own type, then by `_rank`.

    The choice is made on the value as config.gin stores it, so that a rerun picks the same member.
    """
    stored, fitting, takes_anything = _stored(value), [], False
    candidate = stored if isinstance(raw_value(value), PurePath | Enum) else value
    for member in sorted(members, key=_rank):
        converter = _converter(member)
        takes_anything = takes_anything or converter is None
        with suppress(WrongType):
            if converter:
                result = converter(candidate, raw_value(candidate), member)
                # A list is stored just like a set or an array, but that must not count as an exact match.
                is_list = isinstance(result, set | frozenset) or converter is _to_array
                is_same = not is_list and repr(_stored(result)) == repr(stored)
                if is_same or _rank(member) == 0:
                    return result
                fitting.append((converter, result))
    if fitting and not (takes_anything and fitting[0][0] in (_to_str, _to_path)):
        return fitting[0][1]
    if takes_anything:
        return plain_data(value)
    raise WrongType(value, annotation, "")


def _rank(member: Any) -> int:
    """The order in which a union's members are tried: those that change a value least come first."""
    converter = _converter(member)
    if converter is _to_container and _CONTAINERS.get(get_origin(member) or member) in (set, frozenset):
        return 2  # A set loses order and repeats.
    return _RANKS.get(converter, 1)


def _number(value: Any, raw: Any, annotation: Any) -> Any:
    if getattr(raw, "shape", None) == ():  # A JAX scalar.
        raw = raw.item()
    number = read_number(raw.strip()) if isinstance(raw, str) else raw
    if isinstance(number, bool) or not isinstance(number, int | float):
        is_arithmetic = isinstance(raw, str) and raw[:1].isdigit() and any(sign in raw for sign in "*/+^")
        raise WrongType(
            value, annotation, " Arithmetic is not evaluated: type the result." if is_arithmetic else ""
        )
    return number


def _to_int(value: Any, raw: Any, annotation: Any) -> int:
    number = _number(value, raw, annotation)
    if isinstance(number, int):
        return int(number)
    # Use the typed digits and not the float, since int(1e23) != 10**23.
    try:
        exact = Decimal(raw if isinstance(raw, str) else value.text if type(value) is Typed else repr(number))
    except InvalidOperation:
        exact = Decimal(repr(number))
    if not exact.is_finite() or exact != exact.to_integral_value():
        raise WrongType(value, annotation, "")
    return int(exact)


def _to_float(value: Any, raw: Any, annotation: Any) -> float:
    try:
        return float(_number(value, raw, annotation))
    except OverflowError:
        raise WrongType(value, annotation, " It is too large.") from None


def _to_complex(value: Any, raw: Any, annotation: Any) -> complex:
    if isinstance(raw, str | complex):
        with suppress(ValueError):
            return complex(raw.replace(" ", "") if isinstance(raw, str) else raw)
    return complex(_to_float(value, raw, annotation))


def _to_bool(value: Any, raw: Any, annotation: Any) -> bool:
    meaning = read_scalar(raw) if isinstance(raw, str) else raw
    if not isinstance(meaning, int) or meaning not in (0, 1):
        raise WrongType(value, annotation, " Write true or false.")
    return bool(meaning)


def _to_none(value: Any, raw: Any, annotation: Any) -> None:
    if raw is not None:
        raise WrongType(value, annotation, "")


def _to_str(value: Any, raw: Any, annotation: Any) -> str:
    if isinstance(raw, str):
        return str.__str__(raw)
    if type(value) is Typed and isinstance(raw, int | float):
        return value.text
    if type(raw) is int or isinstance(raw, PurePath):
        return str(raw)
    raise WrongType(value, annotation, " If it is text, quote it.")


def _to_path(value: Any, raw: Any, annotation: Any) -> PurePath:
    text = _to_str(value, raw, annotation)
    is_pathlib = isinstance(annotation, type) and issubclass(annotation, PurePath)
    path = annotation(text) if is_pathlib else Path(text)
    if not text:
        raise WrongType(value, annotation, " Write . for the working directory.")
    if "://" in text and "://" not in str(path):
        advice = " pathlib would mangle a URL: annotate with str or etils.epath.Path."
        raise WrongType(value, annotation, advice)
    return path


def _equal(given: Any, option: Any) -> bool:
    return isinstance(given, bool) == isinstance(option, bool) and (given == option) is True


def _to_literal(value: Any, raw: Any, annotation: Any) -> Any:
    options = get_args(annotation)
    for form in (raw, value.text) if type(value) is Typed else (raw,):
        for option in options:
            if _equal(form, option) or (isinstance(option, Enum) and _equal(form, option.name)):
                return option
    raise WrongType(value, annotation, "")


def _to_enum(value: Any, raw: Any, annotation: Any) -> Enum:
    if isinstance(raw, annotation):
        return raw
    members = annotation.__members__
    text = raw if isinstance(raw, str) else value.text if type(value) is Typed else ""
    names = [name.strip().removeprefix(f"{annotation.__name__}.") for name in text.split("|")]
    if all(name in members for name in names) and (len(names) == 1 or issubclass(annotation, Flag)):
        return reduce(or_, (members[name] for name in names))
    plain = plain_data(value)
    for form in (plain, tuple(plain) if type(plain) is list else text or plain):
        for member in members.values():
            if _equal(form, member.value):
                return member
    if len(alike := {member for name, member in members.items() if name.lower() == text.lower()}) == 1:
        return alike.pop()
    raise WrongType(value, annotation, f" Choose from {', '.join(members)}.")


def _to_container(value: Any, raw: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in _ITERABLES and isinstance(raw, abc.Iterable) and not isinstance(raw, list | tuple | str):
        return plain_data(value)  # A dataset or a generator, which must not be consumed here.
    if not isinstance(raw, list | tuple | set | frozenset | range):
        raise WrongType(value, annotation, " A list needs brackets, as in [64] or [64, 64].")
    items = sorted(raw, key=repr) if isinstance(raw, set | frozenset) else raw
    if origin is tuple and hasattr(annotation, "__args__") and ... not in arguments:
        if len(items) != len(arguments):
            raise WrongType(value, annotation, f" Its length is {len(items)} and must be {len(arguments)}.")
        return tuple(map(to_type, items, arguments))
    converted = [to_type(item, arguments[0] if arguments else Any) for item in items]
    try:
        return _CONTAINERS.get(origin, tuple if isinstance(raw, tuple) else list)(converted)
    except TypeError:
        raise WrongType(value, annotation, " A set cannot hold lists or dicts.") from None


def _to_mapping(value: Any, raw: Any, annotation: Any) -> dict[Any, Any] | None:
    if raw is None:  # Libraries such as t5x take None for a dict without annotating it so.
        return None
    if not isinstance(raw, abc.Mapping):
        raise WrongType(value, annotation, " A dict needs braces, as in {a: 1}.")
    key_type, item_type = (*get_args(annotation), Any, Any)[:2]
    converted = {to_type(key, key_type): to_type(item, item_type) for key, item in raw.items()}
    if len(converted) < len(raw):
        raise WrongType(value, annotation, " Two of its keys mean the same.")
    return converted


def _to_array(value: Any, raw: Any, annotation: Any) -> Any:
    """Builds the array from a list, even if given an array, so that a rerun from config.gin gets the same dtype."""
    import numpy as np

    plain = plain_data(value)
    leaves = _leaves(plain)
    if any(type(leaf) in (Reference, Macro) for leaf in leaves):
        return plain
    dtype = unwrap(next(iter(get_args((*get_args(annotation), None, None)[1])), None))
    is_fixed = dtype in np.sctypeDict.values()
    with suppress(ValueError, TypeError, OverflowError):
        array = np.array(plain, dtype if is_fixed else None)
        # Every value must survive exactly, except for rounding to a float dtype that the annotation names.
        rounds = is_fixed and array.dtype.kind in "fc"
        if array.dtype.kind in ("biufcU" if array.ndim else "biufc") and all(
            _equal(leaf, item) or (type(leaf) in (int, float, complex) and (rounds or leaf != leaf))
            for leaf, item in zip(leaves, array.ravel().tolist(), strict=True)
        ):
            return array
    raise WrongType(
        value, annotation, " An array needs rows of equal length, and numbers that fit its dtype."
    )


def _leaves(plain: Any) -> list[Any]:
    return [leaf for item in plain for leaf in _leaves(item)] if type(plain) in (list, tuple) else [plain]


_CONVERTERS: dict[Any, abc.Callable[[Any, Any, Any], Any]] = {
    int: _to_int,
    float: _to_float,
    complex: _to_complex,
    bool: _to_bool,
    str: _to_str,
    NoneType: _to_none,
    os.PathLike: _to_path,
    **dict.fromkeys([*_CONTAINERS, *_SEQUENCES], _to_container),
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], _to_mapping),
}
_RANKS: dict[Any, int] = {
    _to_literal: 0,
    _to_enum: 0,
    _to_complex: 2,
    _to_bool: 3,
    _to_array: 4,
    _to_str: 5,
    _to_path: 6,
}

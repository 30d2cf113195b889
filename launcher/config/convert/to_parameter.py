"""Converts a value to the type of its parameter.

With an annotation, a value that does not fit is an error. Without one, the value takes the type of the default
if that loses nothing. Text is refused for a number or a bool, a bool for text, and what names no member of an enum.
"""

import inspect
import reprlib
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import NoneType
from typing import Any

from launcher.config.convert.annotations import alternatives, describe
from launcher.config.convert.converters import (
    SCALARS,
    WrongType,
    is_array,
    is_sequence,
    plain_data,
    raw_value,
    to_type,
)
from launcher.config.values import Macro, Reference, Typed
from launcher.errors import UsageError

_EMPTY: Any = inspect.Parameter.empty
_BOOLS = ("true", "false")


def convert(value: Any, *, key: str, annotation: Any = _EMPTY, default: Any = _EMPTY) -> Any:
    """What the job receives for `value`, with no `Typed` left. References and macros pass through."""
    raw = value.value if type(value) is Typed else value
    kind = type(raw)
    if annotation is _EMPTY:
        if kind in SCALARS and (kind is type(default) or default is _EMPTY or default is None):
            return raw
        return _like_default(value, default, key)
    if kind in SCALARS and (kind is annotation or alternatives(annotation) in ((kind,), (kind, NoneType))):
        return raw
    if raw is None and default is None:
        return None
    if kind is list and type(default) is tuple and any(map(is_sequence, alternatives(annotation))):
        value = Typed(tuple(raw), value.text, value.where) if type(value) is Typed else tuple(raw)
    try:
        return to_type(value, annotation)
    except WrongType as error:
        part, expected, advice = error.args
        inside = "" if part is value else f", in which {_show(part)} is not {describe(expected)}"
        where = _where(part) or _where(value)
        raise UsageError(
            f"{key}: expected {describe(annotation)}, but got {_show(value)}{inside}.{advice}{where}"
        ) from None


def _where(value: Any) -> str:
    return value.where if type(value) is Typed else ""


def _show(value: Any) -> str:
    is_spelled = type(value) is Typed and len(value.text) <= 80 and "\n" not in value.text
    return value.text if is_spelled else reprlib.repr(plain_data(value))


def _like_default(value: Any, default: Any, key: str) -> Any:
    raw, default = raw_value(value), raw_value(default) if getattr(default, "shape", None) == () else default
    kind = type(default)
    if raw is None or type(raw) in (Reference, Macro):
        return raw
    if kind in (list, tuple) and type(raw) in (list, tuple):
        if len(set(map(type, default))) == 1:
            default = [default[0]] * len(raw)
        guides = default if len(default) == len(raw) else [_EMPTY] * len(raw)
        return kind(_like_default(item, guide, key) for item, guide in zip(raw, guides, strict=True))
    if kind is dict and type(raw) is dict:
        return {raw_value(k): _like_default(v, default.get(k, _EMPTY), key) for k, v in raw.items()}
    if (
        kind is str
        and type(value) is Typed
        and value.text.lower() in _BOOLS
        and default.lower() not in _BOOLS
    ):
        raise UsageError(
            f"{key}: {value.text} would become text, like the default {default!r}, and any text is true. Quote it if "
            f"it is text, or annotate the parameter as bool | str.{value.where}"
        )
    with suppress(WrongType):
        if _is_lossless(value, raw, default):
            return to_type(value, kind)
    if isinstance(raw, str) and kind in (int, float, complex, bool) or isinstance(default, Enum):
        raise UsageError(
            f"{key}: expected {describe(kind)}, like the default {default!r}, but got {_show(value)}."
            f"{_advice(value, kind)} If it takes both, annotate it as {describe(kind)} | {describe(type(raw))}."
            f"{_where(value)}"
        )
    return plain_data(value)


def _advice(value: Any, kind: type) -> str:
    try:
        to_type(value, kind)
    except WrongType as error:
        return error.args[2]
    return " Leave out the quotes."


def _is_lossless(value: Any, raw: Any, default: Any) -> bool:
    """Whether converting `raw` to the type of `default`, if that works at all, keeps its meaning."""
    kind = type(default)
    if kind is int and type(raw) is float and abs(raw) < 1000:
        # JAX treats 2.0 and 2 differently, so a small float stays a float unless it was typed like 1e2.
        return type(value) is Typed and "e" in value.text.lower()
    if kind in (int, float, complex) and type(raw) in (int, float):
        return abs(raw) <= 2**53
    if kind is str:
        return type(value) is Typed or isinstance(raw, PurePath)
    if kind in (set, frozenset):
        return type(raw) in (list, tuple, set, frozenset)
    if kind is bool:
        return type(raw) is int
    if kind is complex:
        return type(raw) is str
    return isinstance(default, PurePath | Enum) or (is_array(kind) and type(raw) in (list, tuple))

"""Parses comma-separated values, such as `1,0.5,a`, for a user's own flag."""

import argparse
from collections.abc import Callable
from typing import Any

from absl import flags

from launcher.errors import UsageError

_Type = Callable[[str], Any]
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


class _BadTuple(UsageError, argparse.ArgumentTypeError):
    """Has both bases because absl shows only the message of a ValueError, and argparse only of its own error."""


class _TupleParser(flags.ArgumentParser, flags.ArgumentSerializer):
    def __init__(self, *, types: tuple[_Type, ...], rest: _Type | None) -> None:
        self._types, self._rest = types, rest

    def parse(self, argument: Any) -> tuple[Any, ...]:
        if isinstance(argument, str):
            items = [item.strip() for item in argument.split(",")] if argument.strip() else []
        elif isinstance(argument, tuple | list):  # absl parses a flag's default too.
            items = list(argument)
        else:
            raise _BadTuple(f"Expected text or a tuple like '{self.flag_type()}', not {argument!r}.")
        types = self._types + (() if self._rest is None else (self._rest,) * (len(items) - len(self._types)))
        if len(items) != len(types):
            raise _BadTuple(f"Expected '{self.flag_type()}', but {argument!r} has {len(items)} item(s).")
        return tuple(
            _convert(kind, item, argument) if isinstance(item, str) else item
            for kind, item in zip(types, items, strict=True)
        )

    __call__ = parse

    def serialize(self, value: Any) -> str:
        return ",".join(map(str, value))

    def flag_type(self) -> str:
        rest = [] if self._rest is None else [f"{_name(self._rest)}..."]
        return ",".join([*map(_name, self._types), *rest])


def make_typed_tuple(*types: _Type, rest: _Type | None = None) -> _TupleParser:
    """A parser of comma-separated text: `make_typed_tuple(int, float, str)('1,0.5,a') == (1, 0.5, 'a')`.

    It serves as argparse's `type`, and as absl's parser and serializer. `bool` reads `False` as false.

    Args:
        types: What converts each of the first items.
        rest: What converts any further items. Without it there must be none.
    """
    for kind in types if rest is None else (*types, rest):
        if not callable(kind):
            raise UsageError(f"make_typed_tuple takes types such as int, one per argument, not {kind!r}.")
    return _TupleParser(types=types, rest=rest)


def _convert(kind: _Type, item: str, whole: Any) -> Any:
    try:
        return _BOOLEANS[item.lower()] if kind is bool else kind(item)
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        hint = "Write true or false." if kind is bool else f"({error})"
        raise _BadTuple(f"Cannot read {item!r} in {whole!r} as {_name(kind)}. {hint}") from None


def _name(kind: _Type) -> str:
    return getattr(kind, "__name__", "value")

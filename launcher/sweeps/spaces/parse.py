"""Reads the text of a space, whose values may be calls such as `range(4)` or `uniform(0, 1)`."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from launcher.config.text.parse import Call, as_typed, parse_entries
from launcher.config.text.yaml_loader import TextSource
from launcher.config.values import Typed
from launcher.errors import UsageError, did_you_mean

T = TypeVar("T")

AXES = ("range", "linspace", "geomspace")
_DISTRIBUTIONS = ("uniform", "loguniform", "randint", "lograndint", "choice")
_CALL = re.compile(r"\s*([A-Za-z_][\w.]*)\s*\(.*", re.DOTALL)
_POWER = re.compile(r"([0-9]{1,3}) *\*\* *(-?[0-9]{1,2})")


class BadEntry(Exception):
    """A mistake in one value of a space. `read_entries` adds the flag, the key and the place to the message."""


def read_entries(given: str | Mapping[str, Any], flag: str, build: Callable[[Any], T]) -> dict[str, T]:
    """Parses the entries of a space flag, and applies `build` to each value.

    If `given` is a mapping, its strings that look like a call or a list are parsed as they would be in a flag.
    """
    source = TextSource(flag, calls=True)
    entries = parse_entries(given, source) if isinstance(given, str) else as_typed(given, flag)
    if not entries:
        raise UsageError(f"{flag} is empty. Name at least one parameter and its values.")
    built = {}
    for key, value in entries.items():
        if not isinstance(key, str):
            raise UsageError(f"{flag}: the key {key!r} is not the name of a parameter.")
        text = value.value if isinstance(value, Typed) and value.value == value.text else value
        if isinstance(text, str) and (_CALL.match(text) or text.lstrip().startswith("[")):
            value, *others = parse_entries(f"{key}: {text.strip()}", source).values()
            if others:
                raise UsageError(f"{flag}: {key}: {text!r} holds several entries. Give each its own keyword.")
        try:
            built[key] = build(value)
        except BadEntry as problem:
            where = value.where if isinstance(value, Typed) else ""
            raise UsageError(f"{flag}: {key}: {problem}{where}") from None
    return built


def function_name(call: Call, *, is_random: bool) -> str:
    """The name of the function called. Raises unless it is an axis or, if `is_random`, a distribution."""
    name = re.sub(r"^(np|jnp|numpy)\.", "", call.name)
    known = _DISTRIBUTIONS + AXES if is_random else AXES
    if name in known:
        return name
    if name in _DISTRIBUTIONS:
        raise BadEntry(f"{name}() belongs in --random or --search. Here, use a list or {', '.join(known)}.")
    advice = did_you_mean(name, known)
    if name == "logspace":
        advice = " Write geomspace(1e-4, 1e-1, 4), with the ends rather than their exponents."
    raise BadEntry(f"{name}() is not one of {', '.join(known)}.{advice} If it is text, quote it in a list.")


def list_items(items: Any) -> list[Any]:
    """`items` as a list. Refuses an unquoted call such as `[range(2)]`, which would be taken for text."""
    for item in items:
        is_unquoted = isinstance(item, Typed) and item.value == item.text
        if is_unquoted and (call := _CALL.match(item.text)) and call[1] in AXES + _DISTRIBUTIONS:
            raise BadEntry(
                f"{item.text} is not expanded inside a list. Drop the brackets; quote it if it is text."
            )
    return list(items)


def numbers(call: Call, usage: str, *counts: int) -> list[Any]:
    """The arguments of `call`, which must be finite numbers. `counts` says how many there may be."""
    if len(call.arguments) not in counts:
        raise BadEntry(f"{call.name}() has the wrong number of arguments. Write {usage}.")
    found = []
    for argument in call.arguments:
        number = argument.value
        if (power := _POWER.fullmatch(argument.text)) and int(power[1]):
            base, exponent = int(power[1]), int(power[2])
            # Integer division rounds the same on every platform, and pow() does not.
            number = base**exponent if exponent >= 0 else 1 / base**-exponent
        if type(number) not in (int, float) or not abs(number) <= math.nextafter(math.inf, 0):
            raise BadEntry(f"{argument.text} is not a finite number. Write {usage}.")
        found.append(number)
    return found


def whole(number: int | float, usage: str) -> int:
    if number != int(number):
        raise BadEntry(f"{number} is not a whole number. Write {usage}.")
    return int(number)

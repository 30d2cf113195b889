"""Checks of numeric arguments, any of which may be a tracer."""

import numbers
import sys
from typing import Any

from launcher.errors import UsageError


def is_traced(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def concrete_bool(condition: Any) -> bool | None:
    """`bool(condition)`, or None for a tracer."""
    return None if is_traced(condition) else bool(condition)


def number(name: str, value: Any) -> Any:
    """`value` as a Python number, or unchanged if it is a traced scalar."""
    scalar = getattr(value, "shape", None) == ()
    if scalar and not is_traced(value):
        value = value.item()
    if not (scalar if is_traced(value) else isinstance(value, numbers.Real)) or concrete_bool(value != value):
        raise UsageError(f"{name} must be a number, not {value!r}.")
    return value


def count(name: str, value: Any, least: int = 0) -> Any:
    """`value` as an int, or as a traced scalar. `1e3` counts as whole."""
    value = number(name, value)
    whole = concrete_bool(value % 1 == 0)
    if isinstance(value, bool) or whole is False or concrete_bool(value < least):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return round(value) if whole else value

"""Writes values as Gin text and for the record. Gin's own `config_str` silently omits what it cannot write."""

import enum
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from launcher.config import registry
from launcher.config.names import NAN
from launcher.config.objects.instances import is_config_class
from launcher.config.values import GIN_LEAVES, Macro, Reference, map_leaves, marked
from launcher.errors import UsageError


class Unstorable(UsageError):
    """A value that no Gin file can hold."""


def stored(value: Any) -> Any:
    """`value` as data that a Gin file can hold. When it is read back, the annotation restores its type."""
    kind = type(value)
    if kind in GIN_LEAVES:
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if kind is tuple:
        return tuple(map(stored, value))
    if isinstance(value, list | range):
        return list(map(stored, value))
    if isinstance(value, Mapping):
        return {stored(key): stored(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(stored, value), key=repr)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, complex):  # Gin can read `2j`, but not `1+2j`.
        return complex(value) if value.real == 0 and math.isfinite(value.imag) else repr(complex(value))
    if hasattr(value, "dtype") and hasattr(value, "tolist") and not isinstance(value, type):
        return stored(value.tolist())
    if callable(value) and (entry := registry.registration(value)):
        return Reference(entry.selector)
    if is_config_class(kind):
        raise Unstorable(
            f"{value!r:.80} cannot be recorded in config.gin. Give the fields that are to differ from the "
            "parameter's default, as in {'cfg.lr': 0.1} or {'cfg': {'lr': 0.1}}."
        )
    raise Unstorable(
        f"{value!r:.80} cannot be recorded in config.gin. Give numbers, text, lists, tuples and dicts; for any "
        "other object, register the function that makes it with gin.register and give '@name' or '@name()'."
    )


def gin_text(value: Any, spell: Callable[[str], str], *, sort: bool = False) -> str:
    """`value` in Gin's syntax, with each reference's selector written by `spell`.

    `sort` gives the canonical form that run ids hash: sorted dicts and ASCII-only strings.
    """

    def write(item: Any) -> str:
        if isinstance(item, Reference):
            scope, slash, selector = item.name.rpartition("/")
            return repr(Reference(f"{scope}{slash}{spell(selector)}", item.evaluate))
        if type(item) is float and not math.isfinite(item):
            return repr(NAN) if math.isnan(item) else "1e999" if item > 0 else "-1e999"
        if type(item) is complex:
            return f"{item.imag!r}j"
        if type(item) is list:
            return f"[{', '.join(map(write, item))}]"
        if type(item) is tuple:
            return f"({', '.join(map(write, item))}{',' if len(item) == 1 else ''})"
        if type(item) is dict:
            pairs = [f"{write(key)}: {write(entry)}" for key, entry in item.items()]
            return f"{{{', '.join(sorted(pairs) if sort else pairs)}}}"
        # What repr() escapes depends on the Python version's Unicode tables, and an id must not.
        return ascii(item) if sort else repr(item)

    return write(stored(value))


def recorded_value(value: Any, spell: Callable[[str], str]) -> Any:
    """`value` for the record's `hparams`, which holds references and macros as their Gin text."""

    def write(leaf: Any) -> Any:
        return gin_text(leaf, spell) if isinstance(leaf, Reference | Macro) else marked(leaf)

    return map_leaves(write, stored(value))


def import_path(selector: str, job_module: str) -> tuple[str, str] | None:
    """The module and the attribute by which a Gin file with dynamic registration reaches `selector`."""
    entry = registry.configurable(selector)
    if entry.module == "gin":
        return None
    if entry.import_source:
        module, attribute = entry.import_source[0].module, entry.import_source[1]
    else:
        module, attribute = (getattr(entry.wrapped, name, "") for name in ("__module__", "__qualname__"))
    target: Any = sys.modules.get(module)
    for part in attribute.split("."):
        target = getattr(target, part, None)
    found = registry.registration(target) if callable(target) else None
    if found is None or found.selector != selector:
        return None
    return job_module if module == "__main__" else module, attribute

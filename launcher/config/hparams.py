"""Turns hparams into bindings: each key resolved, each value converted for its parameter."""

import enum
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from launcher.config import registry
from launcher.config.convert.to_parameter import convert
from launcher.config.literals import GIN_LEAVES, stored
from launcher.config.names import Names, links
from launcher.config.registry import Key
from launcher.config.values import Macro, Reference, Typed, leaves, map_leaves, untyped
from launcher.errors import UsageError
from launcher.seeds import check_seed

SEED = Key.macro("seed")
_LINK = re.compile(r"@(?P<reference>[A-Za-z_][\w./]*)(?P<call>\(\))?|%(?P<macro>[A-Za-z_][\w./]*)")

Warn = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Binding:
    value: Any
    """What the function receives, with references and macros still to be followed."""
    origin: str
    given: Any = None
    """For a macro set by an hparam, its unconverted value. It is converted once the macro's uses are known."""


def macros_in(value: Any) -> set[str]:
    return {link.name for link in links(untyped(value)) if isinstance(link, Macro)}


def as_constant(member: enum.Enum) -> Any:
    """The macro for `member` if it is registered as a Gin constant, or else `member` itself."""
    names = (name for name, constant in registry.constants().items() if constant is member)
    return next((Macro(registry.constant_name(name)) for name in names), member)


def converted(value: Any, key: Key, names: Names, warn: Warn) -> Any:
    """`value` converted to the type of the parameter that `key` names."""
    parameter = registry.parameters(key.selector).get(key.parameter)
    if parameter is None or key.is_macro:
        return convert(value, key=names.spell(key), warn=warn)
    if isinstance(value.value if isinstance(value, Typed) else value, Macro):
        # For a parameter of that enum type, `%Mode.FAST` and `FAST` are equal, so they must give the same id.
        member = registry.constant_value(untyped(value).name)
        if isinstance(member, enum.Enum) and type(member) in (parameter.annotation, type(parameter.default)):
            return member
    default = parameter.empty if registry.is_required(parameter) else parameter.default
    return convert(value, key=names.spell(key), annotation=parameter.annotation, default=default, warn=warn)


class Resolver:
    """Turns hparams into bindings. It caches each key's meaning, since a sweep repeats the same keys.

    With `recorded=False` the bindings are never written to a config.gin, so they may hold any object.
    """

    def __init__(self, names: Names, warn: Warn, *, recorded: bool = True) -> None:
        self.names = names
        self.warn = warn
        self._recorded = recorded
        self._keys: dict[tuple[str, bool], list[Key]] = {}

    def resolve(self, hparams: Mapping[str, Any], macros: Collection[str], origin: str) -> dict[Key, Binding]:
        """The bindings that `hparams` stands for, given the macros known so far."""
        macros = {*macros, *(name for value in hparams.values() for name in macros_in(value))}
        macros.update(text[1:] for text in hparams if isinstance(text, str) and text.startswith("%"))
        bindings: dict[Key, Binding] = {}
        spelled: dict[Key, str] = {}
        for text, value in self._flattened(hparams, macros, origin):
            try:
                for key in self._keys_of(text, macros):
                    if key in spelled:
                        raise UsageError(f"'{spelled[key]}' and '{text}' are the same binding. Keep one.")
                    spelled[key] = text
                    bindings[key] = self._binding(key, value, origin, macros, is_seed=text == "seed")
            except UsageError as error:
                where = value.where if isinstance(value, Typed) and value.where not in str(error) else ""
                first, newline, rest = str(error).removeprefix(f"{origin}: ").partition("\n")
                place = f"\n{where.strip(chr(10))}" if where else ""
                raise UsageError(f"{origin}: {first}{place}{newline}{rest}") from None
        return bindings

    def _flattened(
        self, hparams: Mapping[str, Any], macros: Collection[str], origin: str
    ) -> Iterator[tuple[str, Any]]:
        """Expands nested hparams: `train: {lr: 0.1}` becomes `train.lr: 0.1`."""
        for text, value in hparams.items():
            if not isinstance(text, str):
                raise UsageError(f"{origin}: the key {text!r} is not text. Write a parameter's name.")
            inner = value.value if isinstance(value, Typed) else value
            is_block = isinstance(inner, Mapping) and not text.startswith("%")
            selector = self.names.find(text.rpartition("/")[2]) if is_block else None
            if selector is None:
                yield text, value
            elif not (candidates := [] if "." in text else self.names.candidates(text, macros)):
                yield from ((f"{text}.{name}", item) for name, item in inner.items())
            elif inner and set(inner) <= set(registry.parameters(selector)):
                raise UsageError(
                    f"{origin}: '{text}' is ambiguous. Write '{self.names.spell(candidates[0])}' to bind the "
                    f"mapping, or '{text}.{next(iter(inner))}' to bind a parameter of the configurable."
                )
            else:
                yield text, value

    def _keys_of(self, text: str, macros: Collection[str]) -> list[Key]:
        asked = text, text in macros
        if asked not in self._keys:
            self._keys[asked] = self._seed_keys(macros) if text == "seed" else [self.names.key(text, macros)]
        return self._keys[asked]

    def _seed_keys(self, macros: Collection[str]) -> list[Key]:
        if (job := self.names.job) is None:
            return [self.names.key("seed", macros)] if self.names.candidates("seed", macros) else [SEED]
        return [SEED, Key("", job, "seed")] if "seed" in registry.parameters(job) else [SEED]

    def _binding(self, key: Key, value: Any, origin: str, macros: Collection[str], is_seed: bool) -> Binding:
        if is_seed:
            seed = convert(value, key="seed", annotation=int, warn=self.warn)
            return Binding(seed if isinstance(seed, Macro) else check_seed(seed), origin)
        if isinstance(value, Typed):
            given = value
        else:
            given = map_leaves(lambda leaf: self._from_python(leaf, key, macros), value)
            if not self._recorded and not is_plain(given):
                return Binding(map_leaves(self.names.link, untyped(given)), origin)
            given = stored(given)
        result = map_leaves(self.names.link, converted(given, key, self.names, self.warn))
        is_object = isinstance(value, enum.Enum | os.PathLike | set | complex) or hasattr(value, "shape")
        if is_object and not key.is_macro and type(result) in (str, list):
            kind = "Path" if isinstance(value, os.PathLike) else type(value).__name__
            self.warn(
                f"{self.names.spell(key)} is given a {kind} and will receive a {type(result).__name__}. "
                f"Annotate the parameter with {kind} to receive one."
            )
        return Binding(result, origin, given if key.is_macro else None)

    def _from_python(self, leaf: Any, key: Key, macros: Collection[str]) -> Any:
        """Interprets a value given from Python, where `@relu` and `%LR` can only be written as strings.

        Such a string is a reference or a macro if one of that name exists and the parameter is not a `str`.
        """
        if hasattr(leaf, "dtype") and getattr(leaf, "shape", None) == () and type(leaf).__module__ == "numpy":
            return leaf.item()
        if isinstance(leaf, enum.Enum) and self._recorded:
            return as_constant(leaf)
        if not isinstance(leaf, str) or not (match := _LINK.fullmatch(leaf)):
            return leaf
        parameter = registry.parameters(key.selector).get(key.parameter)
        if parameter and (parameter.annotation in (str, str | None) or isinstance(parameter.default, str)):
            return leaf
        if name := match["macro"]:
            if name in macros or registry.matching_constants(name):
                return Macro(name)
        elif self.names.find(match["reference"].rpartition("/")[2]):
            return Reference(match["reference"], bool(match["call"]))
        self.warn(f"{self.names.spell(key)}: {leaf!r} names no configurable or macro, so it stays text.")
        return leaf


def is_plain(value: Any) -> bool:
    """Whether `value` holds only what Gin's syntax can express, and no arbitrary objects."""
    return all(type(leaf) in GIN_LEAVES for leaf in leaves(value))

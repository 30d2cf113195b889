"""What a config object's constructor makes of the bound fields, and of those that are left to it.

A constructor that raises here tells nothing: it may need the run, and otherwise the job will report its error.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.config import registry
from launcher.config.objects.instances import attributes_of, copied, is_config_class, is_config_dict, is_same
from launcher.config.objects.parameter_types import ParameterType, Path
from launcher.config.registry import Key
from launcher.config.secrets import Secrets
from launcher.config.values import DEFAULT, is_plain
from launcher.errors import UsageError

_ABSENT: Any = object()


def _build(shape: ParameterType, value: Any) -> Any:
    with contextlib.suppress(Exception), registry.closed():
        return shape.build(copied(value))
    return _ABSENT


def _at(built: Any, path: Path) -> Any:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        for name in path:
            built = getattr(built, name) if is_config_class(type(built)) else built[name]
        return built
    return _ABSENT


def _with(value: Any, path: Path, item: Any) -> Any:
    """A copy of a binding's `value` with `item` at `path`."""
    if not path:
        return item
    return {**value, path[0]: _with(value.get(path[0], {}), path[1:], item)}


def plain_fields(built: Any, path: Path = (), outer: tuple[int, ...] = ()) -> dict[Path, Any]:
    """Copies of the fields of a config object that hold plain data, at any depth."""
    parts: Any = {}
    if dataclasses.is_dataclass(type(built)) and not is_plain(built):
        parts = {each.name: getattr(built, each.name, _ABSENT) for each in dataclasses.fields(built)}
    elif type(built) is dict or is_config_dict(type(built)):
        parts = built
    elif is_config_class(type(built)) and isinstance(built, tuple):
        parts = dict(zip(type(built)._fields, built, strict=True))  # type: ignore[attr-defined]
    elif type(built).__module__ == "numpy" and getattr(built, "shape", None) == ():
        built = built.item()
    if not parts:
        return {path: copied(built)} if is_plain(built) else {}
    items = () if id(built) in outer else parts.items()
    inner = (plain_fields(item, (*path, name), (*outer, id(built))) for name, item in items)
    return {place: leaf for each in inner for place, leaf in each.items()}


def _state(built: Any, path: Path = (), outer: tuple[int, ...] = ()) -> dict[Path, Any]:
    """The innermost attributes, private ones too."""
    parts: Any = None
    if isinstance(built, Mapping):
        parts = built
    elif isinstance(built, list | tuple):
        parts = dict(enumerate(built))
    elif dataclasses.is_dataclass(type(built)):
        parts = attributes_of(built)
    if not parts or id(built) in outer:
        return {path: built}
    inner = (_state(item, (*path, name), (*outer, id(built))) for name, item in parts.items())
    return {place: leaf for each in inner for place, leaf in each.items()}


@dataclass(frozen=True)
class Constructed:
    """The object that a binding's `value` makes. Its macros and references have been followed."""

    shape: ParameterType
    value: Any

    @cached_property
    def built(self) -> Any:
        return _build(self.shape, self.value)

    def held(self, path: Path) -> Any:
        return None if (held := _at(self.built, path)) is _ABSENT else held

    def equals(self, other: "Constructed", path: Path) -> bool:
        """A timestamp or the like counts only at `path`."""
        if not is_same(_at(other.built, path), _at(self.built, path)):
            return False
        mine, theirs = _state(self.built), _state(other.built)
        if mine.keys() != theirs.keys():
            return False
        differing = [place for place in mine if not is_same(mine[place], theirs[place])]
        again = _state(_build(self.shape, self.value)) if differing else {}
        return not any(is_same(mine[place], again.get(place, _ABSENT)) for place in differing)


def _entries(shape: ParameterType, value: Any, path: Path = ()) -> dict[Path, Any]:
    if type(value) is not dict or not shape.holds_objects:
        return {path: value}
    inner = (_entries(shape.field(name), item, (*path, name)) for name, item in value.items())
    return {place: leaf for each in inner for place, leaf in each.items()}


class DistinctObjects:
    """Refuses the trials of a sweep in which different values make equal objects.

    A constructor may have side effects, so it is called once for each value, and only if the sweep has several.
    """

    def __init__(self) -> None:
        self._values: dict[Key, dict[str, Constructed]] = {}
        self._first: dict[tuple[Key, str], Constructed] = {}
        """By what the bound fields hold in the object."""

    def add(self, objects: Mapping[Key, Constructed], spell: Callable[[Key, Path], str]) -> None:
        for key, made in objects.items():
            known = self._values.setdefault(key, {})
            if known.setdefault(repr(made.value), made) is made and len(known) > 1:
                for each in known.values() if len(known) == 2 else [made]:
                    self._compare(key, each, spell)

    def _compare(self, key: Key, made: Constructed, spell: Callable[[Key, Path], str]) -> None:
        if made.built is _ABSENT:
            return
        entries = _entries(made.shape, made.value)
        held = repr([(path, made.held(path)) for path in entries])
        first = self._first.setdefault((key, held), made)
        for path, other in _entries(made.shape, first.value).items():
            if not is_same(other, entries[path]) and made.equals(first, path):
                name = spell(key, path)
                one, two = (Secrets().mask(name, each) for each in (other, entries[path]))
                raise UsageError(
                    f"{name}: {one!r:.60} and {two!r:.60} make equal objects, so their trials would be the same. "
                    "Leave one out, or change the constructor so that it keeps them apart. If the field matters "
                    "only to some trials, give those a --case."
                )


def _left_to_constructor(
    shape: ParameterType, value: Any, path: Path = ()
) -> Iterator[tuple[Path, Any, ParameterType | None]]:
    """The unbound fields that a constructor may change: the path, what to bind, and the object whose source decides."""
    if type(value) is not dict:
        return
    for name in shape.derived:
        part, declared = shape.field(name), shape.declared_default(name)
        if name not in value:
            yield (*path, name), DEFAULT, shape
        elif (
            type(value[name]) is dict and dataclasses.is_dataclass(part.kind) and type(declared) is part.kind
        ):
            # The outer constructor has filled in the default's inner object, and must do so again.
            for inner in sorted(part.fields.keys() - value[name].keys()):
                first = getattr(declared, inner, None)
                if is_plain(first) and not is_same(first, getattr(part.default, inner, None)):
                    yield (*path, name, inner), first, None
    for name, item in value.items():
        yield from _left_to_constructor(shape.field(name), item, (*path, name))


def with_given_fields(shape: ParameterType, value: Any, followed: Any, name: str) -> Any:
    """`value` with the fields that the default object was given, where the constructor would now compute others.

    They are added to the binding, so that the id tells the run from one in which they were computed.
    `followed` is `value` with its macros followed, or None if that takes a call.
    """
    for path, item, owner in _left_to_constructor(shape, value):
        if (is_given := owner.spells(path[-1]) if owner else True) is False:
            continue
        if followed is not None:
            one, other = (_build(shape, each) for each in (followed, _with(followed, path, item)))
            if one is not _ABSENT and is_same(_at(one, path), _at(other, path)):
                continue
        if is_given is None and owner:
            key, computed = ".".join([name, *map(str, path)]), owner.declared_default(path[-1])
            held, kind = Secrets().mask(key, owner.field(path[-1]).default), owner.kind.__name__
            raise UsageError(
                f"{key} is {held!r:.60} in the default {kind}, and the source does not show whether that was "
                f"given or computed. Bind '{key}: %launcher.default' to keep it, or '{key}: {computed!r:.60}' to "
                f"compute it again. Or write {kind}(...) with plain values in the function's signature."
            )
        followed = None if followed is None else _with(followed, path, item)
        return with_given_fields(shape, _with(value, path, item), followed, name)
    return value

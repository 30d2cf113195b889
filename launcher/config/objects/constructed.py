"""What a config object's constructor makes of the bound fields, and of those that are left to it.

A constructor that raises here tells nothing: it may need the run, and otherwise the job will report its error.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from launcher.config import registry
from launcher.config.objects.instances import attributes_of, copied, is_config_class, is_same
from launcher.config.objects.parameter_types import EMPTY, ParameterType, Path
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
    """A copy of a binding's `value` with `item` at `path`, or with no entry there."""
    if not path:
        return item
    if type(value) is not dict:
        return type(value)(
            _with(old, path[1:], item) if at == path[0] else old for at, old in enumerate(value)
        )
    entries = {**value, path[0]: _with(value.get(path[0], {}), path[1:], item)}
    return {name: each for name, each in entries.items() if each is not _ABSENT}


def _bound_fields(
    shape: ParameterType, value: Any, path: Path = ()
) -> Iterator[tuple[Path, ParameterType, Any]]:
    if not shape.holds_objects or type(value) not in (dict, list, tuple):
        if value is not DEFAULT and value is not None:  # None asks the constructor to decide.
            yield path, shape, value
        return
    is_dataclass = type(value) is dict and dataclasses.is_dataclass(shape.kind)
    kept = {each.name for each in dataclasses.fields(shape.kind)} if is_dataclass else None  # No InitVar.
    for name, item in value.items() if type(value) is dict else enumerate(value):
        if kept is None or name in kept:
            part = shape.field(name) if type(value) is dict else shape.item(name)
            yield from _bound_fields(part, item, (*path, name))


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


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _other_values(field: ParameterType, given: Any, held: Any) -> Iterator[Any]:
    """Values to try in place of `given`. Made-up text comes last, since a constructor may create what it names."""
    if _is_number(given):
        # A negative number is a common way to ask the constructor to decide.
        yield held if _is_number(held) and given >= 0 else 2 * abs(given) + 1
    elif type(given) is bool:
        yield not given
    elif isinstance(given, enum.Enum):
        yield from type(given)
    elif field.default is not EMPTY and not is_same(given, field.default):
        yield _ABSENT
        if type(given) is str:
            yield f"{given}_"
        elif type(given) in (list, tuple):
            yield given[:-1]


@dataclass(frozen=True)
class Constructed:
    """The object that a binding's `value` makes. Its macros and references have been followed."""

    shape: ParameterType
    value: Any
    built: Any

    @classmethod
    def of(cls, shape: ParameterType, value: Any) -> "Constructed | None":
        return None if (built := _build(shape, value)) is _ABSENT else cls(shape, value, built)

    def held(self, path: Path) -> Any:
        return None if (held := _at(self.built, path)) is _ABSENT else held

    def is_made_by(self, value: Any, path: Path) -> bool:
        """Whether `value` makes an equal object. A timestamp or the like counts only at `path`."""
        if (other := _build(self.shape, value)) is _ABSENT or not is_same(
            _at(other, path), _at(self.built, path)
        ):
            return False
        mine, again, theirs = map(_state, (self.built, _build(self.shape, self.value), other))
        steady = [place for place in mine if is_same(mine[place], again.get(place, _ABSENT))]
        return mine.keys() == theirs.keys() and all(is_same(mine[place], theirs[place]) for place in steady)

    def changed(self) -> Iterator[tuple[Path, bool]]:
        """The fields that are overwritten, with True, and those in which a number has become another, with False."""
        for path, field, given in _bound_fields(self.shape, self.value):
            held = _at(self.built, path)
            are_numbers = _is_number(given) and _is_number(held)
            if (
                is_same(held, given)
                or (are_numbers and held == given)
                or (type(given) is str and str(held) == given)
            ):
                continue
            others = list(_other_values(field, given, held))
            if others and all(self.is_made_by(_with(self.value, path, each), path) for each in others):
                yield path, True
            elif are_numbers:
                yield path, False


def _entries(shape: ParameterType, value: Any, path: Path = ()) -> dict[Path, Any]:
    if type(value) is not dict or not shape.holds_objects:
        return {path: value}
    inner = (_entries(shape.field(name), item, (*path, name)) for name, item in value.items())
    return {place: leaf for each in inner for place, leaf in each.items()}


class DistinctObjects:
    """Refuses the trials of a sweep in which different values make equal objects."""

    def __init__(self) -> None:
        self._first: dict[tuple[Key, str], Any] = {}
        """By what the bound fields hold in the object: the first value that made it."""

    def add(self, objects: Mapping[Key, Constructed], spell: Callable[[Key, Path], str]) -> None:
        for key, made in objects.items():
            entries = _entries(made.shape, made.value)
            held = repr([(path, made.held(path)) for path in entries])
            first = self._first.setdefault((key, held), made.value)
            for path, other in _entries(made.shape, first).items():
                if not is_same(other, entries[path]) and made.is_made_by(first, path):
                    name = spell(key, path)
                    one, two = (Secrets().mask(name, each) for each in (other, entries[path]))
                    raise UsageError(
                        f"{name}: {one!r:.60} and {two!r:.60} make equal objects, so their trials would be the same. "
                        "Leave one out, or change the constructor so that it keeps them apart."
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
        if followed is not None:
            one, other = (_build(shape, each) for each in (followed, _with(followed, path, item)))
            if one is not _ABSENT and is_same(_at(one, path), _at(other, path)):
                continue
        if (is_given := owner.spells(path[-1]) if owner else True) is None and owner:
            key, computed = ".".join([name, *map(str, path)]), owner.declared_default(path[-1])
            held, kind = Secrets().mask(key, owner.field(path[-1]).default), owner.kind.__name__
            raise UsageError(
                f"{key} is {held!r:.60} in the default {kind}, and the source does not show whether that was "
                f"given or computed. Bind '{key}: %launcher.default' to keep it, or '{key}: {computed!r:.60}' to "
                f"compute it again. Or write {kind}(...) with plain values in the function's signature."
            )
        if is_given:
            followed = None if followed is None else _with(followed, path, item)
            return with_given_fields(shape, _with(value, path, item), followed, name)
    return value

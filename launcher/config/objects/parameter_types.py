"""What a parameter's annotation and default say of its fields, and the object that bound fields make."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args, get_origin

from launcher.config import registry
from launcher.config.convert.annotations import alternatives
from launcher.config.objects.default_source import DefaultSource
from launcher.config.objects.global_reads import global_reads
from launcher.config.objects.instances import (
    arguments_of,
    copied,
    is_config_class,
    is_config_dict,
    is_made_with,
    is_same,
)
from launcher.config.registry import Key
from launcher.config.secrets import Secrets
from launcher.config.values import DEFAULT, is_plain
from launcher.errors import UsageError

EMPTY: Any = inspect.Parameter.empty
Path = tuple[Any, ...]
"""Names of fields, keys of dicts and indices of lists."""


def _origin(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def _is_mapping(annotation: Any) -> bool:
    return isinstance(kind := _origin(annotation), type) and issubclass(kind, Mapping)


def _item_types(annotation: Any) -> tuple[Any, ...]:
    """The annotations of a container's items. The arguments of a `Callable` or a `type` are none."""
    kind = _origin(annotation)
    return get_args(annotation) if isinstance(kind, type) and issubclass(kind, Iterable) else ()


def _names_config_class(annotation: Any, outer: tuple[Any, ...] = ()) -> bool:
    """Whether it, or its items at any depth, are annotated with one. An alias may contain itself."""
    return any(
        is_config_class(_origin(member))
        or any(_names_config_class(item, (*outer, member)) for item in _item_types(member))
        for member in alternatives(annotation)
        if member not in outer
    )


class ParameterType:
    """A parameter, or a part of one. `kind` is its class, if it takes a config object."""

    def __init__(
        self,
        annotation: Any = EMPTY,
        default: Any = EMPTY,
        outer: tuple["ParameterType", ...] = (),
        source: DefaultSource | None = None,
    ) -> None:
        self.annotation, self.default, self._outer = annotation, default, outer
        self._source = source
        self.spells = functools.cache(self._spells)
        self._members = () if annotation is EMPTY else alternatives(annotation)
        self.kind: Any = None
        classes = [kind for kind in map(_origin, self._members) if is_config_class(kind)]
        if any(map(_is_mapping, self._members)) and not is_config_dict(type(default)):
            return  # The function asks for a dict, so it is given one.
        if is_config_class(type(default)):
            self.kind = type(default)
        elif len(classes) == 1 and (default is None or default is EMPTY):
            self.kind = classes[0]

    def _part(self, name: Any, annotation: Any, default: Any) -> "ParameterType":
        parameters = list(self._parameters) if self.kind and not is_config_dict(self.kind) else []
        source = self._source and self._source.inner(name, self.kind, self.default, parameters)
        return ParameterType(annotation, default, (*self._outer, self), source)

    @property
    def _is_inside_itself(self) -> bool:
        return any(each.kind is self.kind and each.default is self.default for each in self._outer)

    @property
    def has_object(self) -> bool:
        return self.kind is not None and type(self.default) is self.kind

    @property
    def is_mapping(self) -> bool:
        """Whether it takes a dict, by its default or else by its annotation."""
        is_unset = self.default is None or self.default is EMPTY
        return isinstance(self.default, Mapping) or (is_unset and any(map(_is_mapping, self._members)))

    @property
    def is_open(self) -> bool:
        """Whether nothing says which fields there are."""
        return not self.fields and (self.kind is None or is_config_dict(self.kind))

    @functools.cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return registry.named(registry.signature_of(self.kind))

    def declared_default(self, name: str) -> Any:
        for each in dataclasses.fields(self.kind) if dataclasses.is_dataclass(self.kind) else ():
            if each.name == name and each.default_factory is not dataclasses.MISSING:
                with contextlib.suppress(Exception):  # It may need the run, or the field may be bound.
                    return each.default_factory()
        parameter = self._parameters[name]
        return EMPTY if registry.is_required(parameter) else parameter.default

    @functools.cached_property
    def fields(self) -> dict[str, "ParameterType"]:
        """The fields of the object, or the entries of the default dict."""
        if is_config_dict(self.kind):
            items = self.default.items() if self.has_object else ()
            return {name: self._part(name, _checked_type(self.default, name), item) for name, item in items}
        if self.kind is None:
            items = self.default.items() if isinstance(self.default, Mapping) else ()
            return {name: self._part(name, self._item_type(), item) for name, item in items}
        return {
            name: self._part(
                name,
                hint.type if isinstance(hint := parameter.annotation, dataclasses.InitVar) else hint,
                getattr(self.default, name)
                if self.has_object and hasattr(self.default, name)
                else self.declared_default(name),
            )
            for name, parameter in self._parameters.items()
        }

    def _item_type(self, index: int | None = None) -> Any:
        """The annotation of a dict's values, or with an index of a sequence's item."""
        for member in self._members:
            arguments = _item_types(member)
            if index is None and _is_mapping(member) and len(arguments) == 2:
                return arguments[1]
            if index is not None and arguments and not _is_mapping(member):
                is_fixed = _origin(member) is tuple and ... not in arguments and index < len(arguments)
                return arguments[index if is_fixed else 0]
        return EMPTY

    def field(self, name: Any) -> "ParameterType":
        return self.fields.get(name) or ParameterType(self._item_type())

    def at(self, path: Path) -> "ParameterType":
        return functools.reduce(ParameterType.field, path, self)

    def item(self, index: int) -> "ParameterType":
        return ParameterType(self._item_type(index))

    @functools.cached_property
    def holds_objects(self) -> bool:
        """Whether it is a config object, or a dict or list of them."""
        if self.kind is not None or any(
            _names_config_class(item) for member in self._members for item in _item_types(member)
        ):
            return True
        return not self._is_inside_itself and any(shape.holds_objects for shape in self.fields.values())

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """What the class is given for the fields that are not bound."""
        if not self.has_object or is_config_dict(self.kind):
            return {}
        if (found := arguments_of(self.default, self._parameters)) is None:
            raise UsageError(
                f"the default {self.kind.__name__} cannot be made again with another value, because its constructor "
                "changes its arguments or does not keep them, or it was given attributes later. "
                "Give the class those values as its own defaults, or bind '@name()'."
            )
        return found

    @functools.cached_property
    def secret_entries(self) -> dict[Any, Any]:
        """The entries of the default dict that Gin could write, but that hold a secret."""
        plain = {
            name: each.default
            for name, each in self.fields.items()
            if not self.kind and is_plain(each.default)
        }
        secrets = Secrets()
        return {name: item for name, item in plain.items() if secrets.mask(str(name), item) is not item}

    def entries(self) -> dict[Any, Any]:
        """The default dict as a binding's value. A secret, and what Gin cannot write, stays the default's."""
        return {
            name: each.default if is_plain(each.default) and name not in self.secret_entries else DEFAULT
            for name, each in self.fields.items()
        }

    def leaves(self, value: Any, path: Path = ()) -> Iterator[tuple[Path, "ParameterType", Any]]:
        """Each innermost field, with its part of the binding `value`, or `DEFAULT`."""
        has_fields = value is DEFAULT and self.default is not None and not self._is_inside_itself
        if type(value) is not dict and not (has_fields and self.fields):
            yield path, self, value
            return
        given = value if type(value) is dict else {}
        names = [*given] if self.kind is None and value is given else [*self.fields, *given]
        if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
            yield path, self, value
            return
        for name in dict.fromkeys(names):
            shape = self.field(name)
            if value is given and name not in given and name in self.derived and not self.spells(name):
                shape = self._part(name, shape.annotation, self.declared_default(name))
            yield from shape.leaves(given.get(name, DEFAULT), (*path, name))

    @functools.cached_property
    def global_reads(self) -> list[tuple[str, Path]]:
        """The place and the field wherever a function reads the default object through a global."""
        function = self._source.function if self._source and self.fields else None
        is_shared = (
            self.default is not None and self.default is not EMPTY and hasattr(function, "__globals__")
        )
        return list(global_reads(self.default, function.__globals__)) if function and is_shared else []

    @functools.cached_property
    def derived(self) -> list[str]:
        """The fields of the default object that its constructor fills in or changes, if they are left out."""
        if not self.has_object or is_config_dict(self.kind):
            return []
        return [
            name
            for name, field in self.fields.items()
            if name not in self.arguments and not is_same(field.default, self.declared_default(name))
        ]

    def _spells(self, name: str) -> bool | None:
        """Whether the default object was given this derived field. None if that is not known."""
        answer = self._source.spells(self.default, name, list(self._parameters)) if self._source else None
        if answer is False or not is_made_with(
            self.default, {**self.arguments, name: self.fields[name].default}
        ):
            return False
        return answer

    def missing(self, value: Any, path: Path = ()) -> Iterator[Path]:
        """The required fields that `value` does not give."""
        if value is DEFAULT and self.default is EMPTY:
            yield path
        elif type(value) is dict:
            for name in dict.fromkeys([*(self.fields if self.kind else ()), *value]):
                yield from self.field(name).missing(value.get(name, DEFAULT), (*path, str(name)))
        elif type(value) in (list, tuple):
            for index, item in enumerate(value):
                yield from self.item(index).missing(item, (*path, str(index)))

    def build(self, value: Any) -> Any:
        """What the function receives for a binding's `value`, whose references have been followed."""
        if value is DEFAULT:
            return copied(self.default)
        if type(value) in (list, tuple):
            return type(value)(self.item(index).build(item) for index, item in enumerate(value))
        if type(value) is not dict:
            return value
        if is_config_dict(self.kind):
            return self._config_dict(value)
        built = {name: self.field(name).build(item) for name, item in value.items()}
        return built if self.kind is None else self.kind(**{**copied(self.arguments), **built})

    def _config_dict(self, value: dict[str, Any]) -> Any:
        import ml_collections

        if not self.has_object:
            return self.kind(value)
        is_frozen = isinstance(self.default, ml_collections.FrozenConfigDict)
        result = copied(self.default.as_configdict() if is_frozen else self.default)
        self._assign(result, value)
        return self.kind(result) if is_frozen else result

    def _assign(self, target: Any, value: dict[str, Any]) -> None:
        """In place, so that the fields that refer to these follow them."""
        for name, item in value.items():
            if type(item) is dict and is_config_dict(type(target.get(name))):
                self.field(name)._assign(target[name], item)
            elif item is not DEFAULT:
                with target.unlocked():
                    target[name] = self.field(name).build(item)


def _checked_type(config: Any, name: str) -> Any:
    """The type to which a ConfigDict holds this field, as an annotation."""
    kind = config.get_type(name)
    return kind | None if config.is_type_safe and kind in (int, float, bool, str) else EMPTY


_NONE = ParameterType()
_shapes: dict[int, tuple[inspect.Parameter, ParameterType]] = {}
forget_parameter_types = _shapes.clear
"""A shape remembers what its default object held, which a program may change between runs."""
registry.CACHES.append(forget_parameter_types)


def parameter_type(key: Key) -> ParameterType:
    parameter = None if key.is_macro else registry.signature(key.selector).get(key.parameter)
    if parameter is None:
        return _NONE
    if id(parameter) not in _shapes:
        if len(_shapes) > 4096:
            _shapes.clear()
        default = EMPTY if registry.is_required(parameter) else parameter.default
        source = DefaultSource(registry.declaration(key.selector), key.parameter)
        _shapes[id(parameter)] = parameter, ParameterType(parameter.annotation, default, source=source)
    return _shapes[id(parameter)][1]

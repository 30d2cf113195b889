"""Puts what was typed for a field into its parameter's value, converted by the field's own type."""

import difflib
from collections.abc import Iterator
from typing import Any

from launcher.config.convert.annotations import alternatives, describe
from launcher.config.convert.converters import raw_value
from launcher.config.convert.to_parameter import convert
from launcher.config.objects.parameter_types import EMPTY, ParameterType, Path
from launcher.config.values import DEFAULT, Macro, Reference, untyped
from launcher.errors import UsageError


def assignments(shape: ParameterType, value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Splits a mapping for a config object into its innermost fields. `path` leads to where `value` goes."""
    raw = raw_value(value)
    if shape.at(path).kind is None or type(raw) is not dict or not raw:
        yield path, value
        return
    for name, item in raw.items():
        parts = name.split(".") if isinstance(name := untyped(name), str) else [name]
        yield from assignments(shape, item, (*path, *parts))


def converted_to(shape: ParameterType, value: Any, name: str) -> Any:
    """`value` as a binding holds it: converted, but with dicts for its config objects."""
    raw = raw_value(value)
    if type(raw) is Macro and raw == DEFAULT:
        return DEFAULT
    if shape.kind is not None and type(raw) is dict:
        result: Any = {}
        for path, item in assignments(shape, value) if raw else ():
            result = with_field(shape, result, DEFAULT, path, item, name)
        return result
    if shape.holds_objects and type(raw) is dict:
        return {
            untyped(key): converted_to(shape.field(untyped(key)), item, f"{name}.{untyped(key)}")
            for key, item in raw.items()
        }
    result = convert(value, key=name, annotation=shape.annotation, default=shape.default)
    if shape.holds_objects and shape.kind is None and type(result) in (list, tuple):
        return type(result)(
            converted_to(shape.item(index), item, f"{name}[{index}]") for index, item in enumerate(raw)
        )
    return result


def _unknown_field(shape: ParameterType, known: list[str], path: Path, name: str) -> UsageError:
    nested = [".".join(each) for each, _, _ in shape.leaves(DEFAULT) if each[1:] and each[-1] == path[-1]]
    close = difflib.get_close_matches(str(path[0]), known, n=2, cutoff=0.5)
    offers = " or ".join(f"'{name}.{each}'" for each in nested[:2] or close)
    hint = f"Did you mean {offers}?" if offers else f"It has: {', '.join(known[:30])}."
    if shape.kind is None:
        return UsageError(f"{name} has no entry '{path[0]}'. {hint} To add one, bind the whole dict.")
    declared = getattr(shape.kind, "__dataclass_fields__", None)
    if declared is not None and isinstance(field := path[0], str):
        if field in declared:
            hint = "The constructor does not take it, since it has init=False or is a ClassVar."
        elif not known or hasattr(shape.kind, field):
            kind = type(getattr(shape.kind, field, 0.0)).__name__
            hint = f"Only what has an annotation is a field of a dataclass: write '{field}: {kind} = ...' in the class."
    return UsageError(f"{name}, a {shape.kind.__name__}, has no field '{path[0]}'. {hint}")


def _check_scalar(shape: ParameterType, value: Any, name: str) -> None:
    """A field that takes a config object and nothing else is not given a word or a number."""
    others = [each for each in alternatives(shape.annotation) if each not in (shape.kind, type(None), EMPTY)]
    if shape.kind and not others and type(raw := raw_value(value)) in (str, int, float, bool):
        example = next(iter(shape.fields), "field")
        raise UsageError(
            f"{name}: expected {describe(shape.kind)}, but got {raw!r}. Bind its fields, as in '{name}.{example}: ...'."
        )


def with_field(shape: ParameterType, current: Any, whole: Any, path: Path, value: Any, name: str) -> Any:
    """The bound value `current` with `value` at `path`. `DEFAULT` stands for what is not bound.

    `whole` is what `current` was when it was last bound as a whole. It says which entries a dict may have.
    """
    if not path:
        if shape.kind and raw_value(value) == {} and type(current) is dict:
            return current
        return converted_to(shape, value, name)
    if isinstance(current, Reference | Macro) and current != DEFAULT:
        raise UsageError(
            f"{name} is bound to {current}, so '{path[0]}' cannot be set in it. Bind what that is made from."
        )
    if current is None or current is DEFAULT:
        is_unknown = shape.annotation in (EMPTY, Any) and (shape.default is None or shape.default is EMPTY)
        if shape.kind is None and not shape.is_mapping and not is_unknown:
            raise UsageError(
                f"{name} has no field '{path[0]}': it is not a dataclass, a named tuple, a ConfigDict or a dict."
            )
        current = {} if shape.kind else shape.entries()
    elif type(current) is not dict:
        raise UsageError(f"{name} is bound to {current!r:.60}, which has no field '{path[0]}'.")
    field, whole = path[0], whole if type(whole) is dict else {}
    known = [*shape.fields, *(() if shape.kind else whole)]
    if field not in known and (known or not shape.is_open):
        raise _unknown_field(shape, list(map(str, dict.fromkeys(known))), path, name)
    inner, spelled = shape.field(field), f"{name}.{field}"
    if not path[1:]:
        _check_scalar(inner, value, spelled)
    item = with_field(inner, current.get(field, DEFAULT), whole.get(field), path[1:], value, spelled)
    if shape.kind is None:
        return {**current, field: item}
    try:
        shape.arguments  # noqa: B018 (raises if the default cannot be made again)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    return dict(sorted({**current, field: item}.items(), key=lambda pair: str(pair[0])))

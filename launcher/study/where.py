"""Filters runs by conditions such as `lr < 0.01, opt: adam`, which are parsed and never passed to eval."""

import enum
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from launcher.config.text.lists import outline, split_list, unquoted
from launcher.config.values import Macro, Reference, Text, Typed, blurred, leaves, marked, unmarked
from launcher.errors import UsageError, did_you_mean
from launcher.runs.choice import GIN_FILE
from launcher.runs.record import STATUSES
from launcher.study.columns import Column, Frame
from launcher.study.values import (
    ABSENT,
    MASK_START,
    SETTING_DIGITS,
    identity,
    is_number,
    listing,
    setting_text,
)

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# The colon of `mAP@0.5:0.95 > 0.3` is part of the name.
_OPERATOR = re.compile(r"<=|>=|==|!=|<|>|=|:(?![0-9.]+\s*[<>])")
_JOINED = re.compile(r"[<>]|[=!]=|^=|\s(?:and|or)\s|&&|\|\|")
_EXAMPLE = "Write conditions like 'lr < 0.01, opt: adam'; the operators are : != < <= > >=."


@dataclass(frozen=True)
class Condition:
    name: str
    operator: str
    wanted: Any
    """A Python value, or a `Typed` if it was parsed from text."""


def parse_conditions(text: str, flag: str) -> list[Condition]:
    from launcher.config.text.parse import parse_typed

    conditions = []
    for part in split_list(text):
        match = _OPERATOR.search(outline(part))
        if not match or not match.start() or not (written := part[match.end() :].strip()):
            raise UsageError(f"{flag}: '{part}' is not a condition. {_EXAMPLE}")
        if written[0] not in "'\"[({" and _JOINED.search(written):
            raise UsageError(
                f"{flag}: '{part}' is not one condition. Separate them with commas, as in 'lr > 0, lr < 1'; "
                "give alternatives as a list, as in 'opt: [adam, sgd]'; quote text with an operator in it."
            )
        wanted = parse_typed(f"value: {written}", f"{flag} '{part}'")["value"]
        sign = ":" if match[0] in ("=", "==") else match[0]
        conditions.append(Condition(unquoted(part[: match.start()].strip()), sign, wanted))
    return conditions


def select(frame: Frame, conditions: Iterable[Condition], flag: str) -> Frame:
    """The runs that meet every condition."""
    # The job goes first, since a bare key may be ambiguous only between jobs.
    for condition in sorted(conditions, key=lambda condition: condition.name != "job"):
        column = frame.column(condition.name, flag)
        if column.key != condition.name:
            column = frame.listed_column(column)
        column = frame.as_bound(column)
        _check_kind(frame.whole, column, condition, flag)
        if MASK_START in repr(condition.wanted):  # Its number depends on which runs were listed.
            raise UsageError(
                f"{flag}: {MASK_START}> only stands for a secret. Give the value itself, or ids."
            )
        if condition.operator not in _ORDERINGS:
            column = frame.unmasked(column)
        meets = _test(column, condition, flag)
        verdicts = [meets(value) for value in column.distinct]
        frame = frame.subset(row for row, code in enumerate(column.codes) if verdicts[code])
    return frame


def check_definite(frame: Frame, conditions: Iterable[Condition], flag: str) -> None:
    """For a command that changes the runs, which must not guess what a condition means."""
    for condition in conditions:
        frame.check_unambiguous(condition.name, flag)
        if _plain(condition.wanted) in ([], ()) and not _alternatives(
            frame.column(condition.name, flag), condition.wanted
        ):
            raise UsageError(f"{flag}: the list for '{condition.name}' is empty. Name at least one value.")


def _check_kind(study: Frame, column: Column, condition: Condition, flag: str) -> None:
    """Rejects text, such as `range(3)`, for a numeric column. With != it would silently keep every run."""
    wanted = unmarked([_plain(each) for each in _alternatives(column, condition.wanted)])
    texts = [each for each in wanted if isinstance(each, str)]
    if not texts or condition.operator in _ORDERINGS:
        return
    everywhere = study.counterpart(column)
    present = [value for value in everywhere.distinct if value is not ABSENT]
    if present and all(isinstance(value, int | float) for value in present):
        raise UsageError(
            f"{flag}: {texts[0]!r} is text, and the values of {column.label} are "
            f"{listing(everywhere.texts, 5)}. Write one, or several as a list in brackets."
        )


def _test(column: Column, condition: Condition, flag: str) -> Callable[[Any], bool]:
    if condition.operator in _ORDERINGS:
        return _ordering(column, condition, flag)
    if (column.kind, column.key) == ("run", "tags"):
        options = _alternatives(column, condition.wanted)
        names = {
            each.text if isinstance(each, Typed) and not isinstance(each.value, str) else str(_plain(each))
            for each in options
        }
        return lambda tags: (
            (tags is ABSENT or names.isdisjoint(tags.split(", "))) == (condition.operator == "!=")
        )
    equal = {
        each for wanted in _alternatives(column, condition.wanted) for each in _equals(column, wanted, flag)
    }
    if condition.operator == "!=":
        return lambda value: identity(value) not in equal
    return lambda value: identity(value) in equal


def _ordering(column: Column, condition: Condition, flag: str) -> Callable[[Any], bool]:
    compare, bound = _ORDERINGS[condition.operator], unmarked(_plain(condition.wanted))
    present = [value for value in column.distinct if value is not ABSENT]
    if present and all(isinstance(value, str | Text) for value in present) and isinstance(bound, str):
        return lambda value: isinstance(value, str | Text) and compare(unmarked(value), bound)
    if not is_number(bound) or bound != bound or (present and not any(map(is_number, present))):
        raise UsageError(
            f"{flag}: cannot tell whether {column.label} {condition.operator} {bound!r}. "
            f"Its values are {listing(column.texts, 5)}."
        )
    same = _rounding_to(column, bound)
    return lambda value: is_number(value) and compare(bound if value in same else value, bound)


def _alternatives(column: Column, wanted: Any) -> list[Any]:
    """The values to match: a list means any of its items, unless the column itself holds such lists."""
    items = wanted.value if isinstance(wanted, Typed) else wanted
    if not isinstance(plain := _plain(wanted), list | tuple):
        return [wanted]
    lists = [value for value in column.distinct if isinstance(value, list | tuple)]
    if lists and _depth(plain) <= max(map(_depth, lists)):
        return [wanted]
    return list(items if isinstance(wanted, Typed) else plain)


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list | tuple) else 0


def _equals(column: Column, wanted: Any, flag: str) -> set[Any]:
    """The identities of the values that `wanted` stands for."""
    plain = _plain(wanted) if column.kind == "hparams" else unmarked(_plain(wanted))
    if column.kind == "run" and column.key == "status" and plain not in STATUSES:
        hint = did_you_mean(str(plain), STATUSES) or " Marks have their own keys, as in 'stale: true'."
        raise UsageError(f"{flag}: {plain!r} is not a status: {', '.join(STATUSES)}.{hint}")
    equal = {identity(plain), *(_rounding_to(column, plain) if is_number(plain) else ())}
    if column.kind == "hparams" and not is_number(plain) and equal.isdisjoint(map(identity, column.distinct)):
        equal |= set(map(identity, _resembling(column, plain)))
    # `1.10` or `no` may have been bound as text, so also match the text as it was typed.
    text = plain if isinstance(plain, str) else wanted.text if isinstance(wanted, Typed) else None
    if text and not isinstance(plain, Text):
        texts = [value for value in column.distinct if isinstance(value, str)]
        is_exact = text in texts and (column.kind, column.key) != ("run", GIN_FILE)
        equal |= {text} if is_exact else {value for value in texts if _abbreviates(text, value, column)}
    return equal


def _resembling(column: Column, plain: Any) -> list[Any]:
    """The values that binding may have converted `plain` to, such as a tuple for a list.

    Quoted text never matches a macro or a reference.
    """
    likeness, quoted = identity(blurred(plain)), {leaf for leaf in leaves(plain) if isinstance(leaf, Text)}
    return [
        value
        for value in column.distinct
        if identity(blurred(value)) == likeness and quoted <= set(leaves(value))
    ]


def _abbreviates(text: str, value: str, column: Column) -> bool:
    if column.kind == "run":
        return (
            (column.key in ("id", "parent") and value.startswith(text))
            or (column.key == "job" and value.endswith((f":{text}", f"/{text}")))
            or (
                column.key == GIN_FILE and any(f"/{name}".endswith(f"/{text}") for name in value.split(" + "))
            )
            or (column.key == "error" and value.startswith(f"{text}:"))
        )
    name = f".{text.removeprefix('@').removesuffix('()')}"
    return value.startswith("@") and f".{value[1:].removesuffix('()')}".endswith(name)


def _rounding_to(column: Column, number: float) -> list[float]:
    """The hparam values that a table rounds to `number`; none if a value equals it exactly."""
    floats = [value for value in column.distinct if type(value) is float]
    if column.kind != "hparams" or number in column.distinct:
        return []
    for digits in (12, 9, SETTING_DIGITS):
        if close := [value for value in floats if float(setting_text(value, digits)) == number]:
            return close
    return []


def _plain(value: Any) -> Any:
    """Converts `value` to the form used in `run.json`. The Python string `'@relu'` counts as a reference."""
    if isinstance(value, Typed):
        if isinstance(value.value, dict):
            return {marked(key): _plain(item) for key, item in value.value.items()}
        return marked(value.value) if isinstance(value.value, str) else _plain(value.value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Reference | Macro):
        return repr(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, list | range | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if callable(value):
        raise UsageError(f"where: {value!r} is not a value. For a comparison write text, as in 'lr < 0.01'.")
    return value

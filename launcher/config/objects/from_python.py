"""Refuses an object from a Python caller that would reach the job as the text or the list that config.gin holds."""

import enum
import os
from typing import Any, Literal, get_origin

from launcher.config.convert.annotations import alternatives
from launcher.config.convert.converters import is_sequence
from launcher.config.objects.parameter_types import EMPTY, ParameterType
from launcher.errors import UsageError


def _asks_for(shape: ParameterType, kind: type) -> bool:
    """Whether the annotation or the default names `kind`, which is `str` or `list`."""
    members = () if shape.annotation is EMPTY else alternatives(shape.annotation)
    kinds = [get_origin(each) or each for each in (*members, type(shape.default))]
    return any(
        each in (str, Literal) if kind is str else each in (list, tuple) or is_sequence(each)
        for each in kinds
    )


def check_types_kept(shape: ParameterType, given: Any, received: Any, name: str) -> None:
    """`received` is what conversion has made of `given`."""
    if type(given) is dict and type(received) is dict:
        for key in given.keys() & received.keys():
            check_types_kept(shape.field(key), given[key], received[key], f"{name}.{key}")
    elif type(given) in (list, tuple) and type(received) in (list, tuple):
        example = shape.default[0] if type(shape.default) in (list, tuple) and shape.default else EMPTY
        for index, pair in enumerate(zip(given, received, strict=True)):
            check_types_kept(ParameterType(shape.item(index).annotation, example), *pair, f"{name}[{index}]")
    elif type(received) in (str, list) and not _asks_for(shape, type(received)):
        if getattr(given, "shape", None):
            kind = "np.ndarray"
        elif isinstance(given, enum.Enum | os.PathLike | set | frozenset | complex):
            kind = "Path" if isinstance(given, os.PathLike) else type(given).__name__
        else:
            return
        raise UsageError(
            f"{name} would receive {received!r:.60} as a {type(received).__name__}, and not as the {kind} that was "
            f"given. Annotate it with {kind}, or give a {type(received).__name__}."
        )

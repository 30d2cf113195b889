"""YAML's standard tags, such as `!!float 3e-4`. A tag names a value's type, and never calls any code."""

import base64
from collections.abc import Callable
from typing import Any

from launcher.config.text.scalars import read_number, read_scalar

PREFIX = "tag:yaml.org,2002:"


def _exactly(kind: type) -> Callable[[str], Any]:
    def read(word: str) -> Any:
        if type(value := read_scalar(word or "null")) is not kind:
            raise ValueError(word)
        return value

    return read


def _float(word: str) -> float:
    if (number := read_number(word)) is None:
        raise ValueError(word)
    return float(number)


SCALAR_TAGS: dict[str, Callable[[str], Any]] = {
    "float": _float,
    "int": _exactly(int),
    "bool": _exactly(bool),
    "null": _exactly(type(None)),
    "str": str,
    "timestamp": str,  # As a date without a tag is.
    "binary": lambda text: base64.b64decode("".join(text.split()), validate=True),
}
"""The function that reads each tag's text. It raises ValueError or OverflowError if the text does not fit."""

COLLECTION_TAGS: dict[str, type] = {"map": dict, "seq": list, "python/tuple": tuple}

"""The key `gin_file` of a point, which chooses Gin files for one trial."""

import os
from collections.abc import Mapping
from typing import Any

from launcher.config.values import Typed

GIN_FILE = "gin_file"


def _names(value: Any) -> list[str]:
    raw = value.value if isinstance(value, Typed) else value
    if isinstance(raw, list | tuple):
        return [name for item in raw for name in _names(item)]
    if isinstance(raw, str | os.PathLike):
        return [os.fspath(raw)]
    return [] if raw is None else [value.text if isinstance(value, Typed) else str(raw)]


def chosen_files(point: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(_names(point.get(GIN_FILE)))


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The point that has the hparams of both, and the Gin files of one after the other's."""
    point = {**first, **second}
    if GIN_FILE in first and GIN_FILE in second:
        point[GIN_FILE] = [*chosen_files(first), *chosen_files(second)]
    return point

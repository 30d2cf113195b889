"""Exports a table of runs as CSV, JSON or DataFrame columns, at full precision."""

import csv
import json
import types
from collections.abc import Sequence
from typing import Any

from launcher.analysis.tables.fields import Field, Listing
from launcher.config.values import Text, unmarked
from launcher.runs.record import to_json
from launcher.study.values import ABSENT

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def flat_columns(table: Listing) -> dict[str, list[Any]]:
    """Each field's values, with None for the absent ones."""
    columns: dict[str, list[Any]] = {}
    for field in table.fields:
        stem = f"{field.above}[{field.name}]" if field.above else field.name
        for suffix, values in _parts(field, table.spread).items():
            name = stem + suffix
            while name in columns:
                name += "_"
            columns[name] = [None if value is ABSENT else value for value in values]
    return columns


def _parts(field: Field, spread: str) -> dict[str, Sequence[Any]]:
    """The columns of one field, by the endings of their names."""
    values, parts = field.values, {"": field.values}
    if field.style in ("spread", "estimate"):
        suffixes = ("_mean", "_std", "_count") if field.style == "spread" else ("", "_low", "_high")
        parts = {suffix: [value[index] for value in values] for index, suffix in enumerate(suffixes)}
    elif field.style == "setting" and {Text, list, tuple, dict} & set(map(type, values)):
        parts = {"": list(map(unmarked, values))}
    if field.style == "spread" and spread != "std":
        parts[f"_{spread}"] = [value.half_width(spread) for value in values]
    if field.best is not None:
        parts["_best"] = list(map(field.winners.__contains__, range(len(values))))
    if field.flaws:
        parts["_notes"] = [flaw or ABSENT for flaw in field.flaws]
    return parts


def json_text(table: Listing) -> str:
    """A JSON list, one row per line. Tuples become lists; other non-JSON values are tagged as in `run.json`."""
    columns = flat_columns(table)
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    lines = ",\n".join(json.dumps(to_json(row, tuples=False), allow_nan=False) for row in rows)
    return f"[\n{lines}\n]" if lines else "[]"


def csv_text(table: Listing) -> str:
    columns = flat_columns(table)
    cells = [
        list(map(_cell, values)) if {str, list, tuple, dict} & set(map(type, values)) else values
        for values in columns.values()
    ]
    lines: list[str] = []
    # Keep the default CRLF terminator and strip it later: csv quotes only the terminator's line breaks.
    writer = csv.writer(types.SimpleNamespace(write=lines.append))
    writer.writerows([map(_cell, columns), *zip(*cells, strict=True)])
    return "\n".join(line.removesuffix("\r\n") for line in lines)


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(to_json(value, tuples=False), ensure_ascii=False)
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
    ):
        return f"'{value}"
    return value

"""`run.json`: what a run was, and how it went. docs/reference/runs.md lists the fields."""

import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from launcher.config.values import Text
from launcher.errors import UsageError
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.stale_handles import retrying_stale

FORMAT = 2
"""It adds the status `pruned`. Other records are written as format 1, which earlier releases can read."""
RECORD = "run.json"
STATUSES = ("running", "done", "pruned", "failed", "interrupted", "killed")
SETTLED = ("done", "pruned")
"""The statuses that are no failure, and that a sweep does not run again."""

Record = dict[str, Any]

_VERDICT = {"rule", "step", "metric", "value", "reason"}
_JSON_SCALARS = {str, int, bool, type(None)}
_NEVER_TAGGED = {
    "by_field",
    "command",
    "devices",
    "environment",
    "gin_files",
    "job",
    "packages",
    "storage",
    "swept",
}
"""Fields of plain text and numbers. To look through them would slow every short trial."""
_TAGS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "$float": (str, float),
    "$text": (str, Text),
    "$tuple": (list, tuple),
    "$dict": (list, dict),
    "$bytes": (str, lambda text: text.encode("latin-1")),
    "$complex": (list, lambda parts: complex(*parts)),
}
"""For each tag, the JSON type of its content and the function that decodes it."""


class DamagedRecord(UsageError):
    """A `run.json` that cannot be understood."""


class NewerRecord(DamagedRecord):
    """A `run.json` from a later release."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def verdict_text(record: Record) -> str:
    """Where and why the run was pruned, or nothing."""
    if record["status"] != "pruned":
        return ""
    step, metric, value, reason = (record["pruned"][name] for name in ("step", "metric", "value", "reason"))
    where = "" if step is None else f" at step {step:,}"
    shown = f", with {metric} = {value:.6g}" if metric and math.isfinite(value) else ""
    return f"Pruned{where}{shown}: {reason}."


def to_json(value: Any, *, tuples: bool = True) -> Any:
    """`value` as strict JSON data. A value that JSON lacks is tagged, as in `{"$float": "nan"}`.

    With `tuples=False`, a tuple is written as a plain list.
    """

    def write(item: Any) -> Any:
        if type(item) in _JSON_SCALARS:
            return item
        if isinstance(item, float):
            return item if math.isfinite(item) else {"$float": repr(float(item))}
        if isinstance(item, dict):
            looks_tagged = len(item) == 1 and str(next(iter(item))).startswith("$")
            if all(isinstance(key, str) for key in item) and not looks_tagged:
                return {key: write(entry) for key, entry in item.items()}
            return {"$dict": [[write(key), write(entry)] for key, entry in item.items()]}
        if isinstance(item, list | tuple):
            items = [write(entry) for entry in item]
            return {"$tuple": items} if tuples and isinstance(item, tuple) else items
        if isinstance(item, Text):
            return {"$text": item.text}
        if isinstance(item, bytes):
            return {"$bytes": item.decode("latin-1")}
        if isinstance(item, complex):
            return {"$complex": [write(item.real), write(item.imag)]}
        return item

    return write(value)


def _from_json(mapping: dict[str, Any]) -> Any:
    if len(mapping) != 1:
        return mapping
    [(tag, content)] = mapping.items()
    if tag not in _TAGS:
        return mapping
    kind, read = _TAGS[tag]
    if type(content) is not kind:
        raise ValueError(f"{tag} cannot hold {content!r:.40}")
    return read(content)


_DECODER = json.JSONDecoder(object_hook=_from_json)
"""Shared, since `json.loads` with a hook would build a new decoder for every record."""


def write_record(folder: Path, record: Record) -> None:
    fields = {
        field: value if field in _NEVER_TAGGED else to_json(value, tuples=field == "hparams")
        for field, value in record.items()
    }
    write_bytes(folder / RECORD, f"{json.dumps(fields, allow_nan=False)}\n".encode())


def read_record(folder: Path) -> Record | None:
    """The record in `folder` as it was written, or None if there is none."""
    path = folder / RECORD
    try:
        data = retrying_stale(path.read_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return parse_record(data, path)


def parse_record(data: bytes, path: Path | str) -> Record:
    try:
        record = (
            _DECODER.decode(data.decode(json.detect_encoding(data))) if b"$" in data else json.loads(data)
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedRecord(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise DamagedRecord(f"{path} is not a run's record: it has no format version.")
    if record["format"] > FORMAT:
        raise NewerRecord(
            f"{path} has format {record['format']}, and this launcher reads up to {FORMAT}. Upgrade launcher."
        )
    for field, kind in (("id", str), ("job", dict), ("hparams", dict), ("metrics", dict), ("code", dict)):
        if not isinstance(record.get(field), kind):
            raise DamagedRecord(f"{path} is damaged: its '{field}' is missing or of the wrong type.")
    if record.get("status") not in STATUSES:
        raise DamagedRecord(f"{path} is damaged: {record.get('status')!r} is not a status.")
    verdict = record.get("pruned")
    if record["status"] == "pruned" and not (isinstance(verdict, dict) and verdict.keys() >= _VERDICT):
        raise DamagedRecord(f"{path} is damaged: it does not say where it was pruned.")
    return record

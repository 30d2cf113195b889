"""Reads a points file: a YAML list of mappings, or JSON Lines."""

import codecs
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from launcher.config.text.parse import parse_entries, parse_list
from launcher.config.text.scalars import read_scalar
from launcher.config.text.yaml_loader import MAX_DEPTH, SPACES, TextSource
from launcher.config.values import Typed, untyped
from launcher.errors import UsageError
from launcher.storage.files.paths import Location, as_path

_GAP = re.compile(rf"(?:[\s,{SPACES}]++|#.*+|//.*+)*+")
_LINE = re.compile(r".*")
_YAML_START = re.compile(r"[-\[]|%YAML")
# UTF-32 comes first, since its little-endian byte order mark starts with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_points(location: Location) -> Iterator[dict[str, Typed]]:
    """The points in a file, or on standard input for `-`. The content decides the format, not the name."""
    name = "standard input" if location == "-" else os.fsdecode(location)
    text = _decode(_read(location, name), name)
    start = _skip_gap(text, 0)
    if start == len(text):
        return iter(())
    if text[start] == "{":
        return _json_lines(text, name)
    if _YAML_START.match(text, start):
        return parse_list(text, TextSource(name, is_file=True))
    line = text.count("\n", 0, start) + 1
    raise UsageError(
        f"{name}, line {line}: expected a YAML list, with each point like '- lr: 0.1', or JSON Lines, with "
        f'each line like {{"lr": 0.1}}.\n    {text[start : start + 80].splitlines()[0]}'
    )


def _read(location: Location, name: str) -> bytes:
    try:
        if location != "-":
            return as_path(location).read_bytes()
        return sys.stdin.buffer.read() if hasattr(sys.stdin, "buffer") else sys.stdin.read().encode()
    except OSError as error:
        raise UsageError(f"--points: cannot read {name}: {error.strerror or error}.") from None


def _decode(data: bytes, name: str) -> str:
    encoding = next((codec for mark, codec in _BOMS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{name} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _skip_gap(text: str, start: int) -> int:
    return _GAP.match(text, start).end()  # type: ignore[union-attr]


def _json_lines(text: str, name: str) -> Iterator[dict[str, Typed]]:
    """Parses each point with the json module, which is fast, and falls back to the syntax of `--hparams`."""
    decoder = json.JSONDecoder(
        parse_int=_NumberText,
        parse_float=_NumberText,
        parse_constant=_NumberText,
        object_pairs_hook=_dict_without_repeats,
    )
    line, counted, end = 1, 0, 0
    while (start := _skip_gap(text, end)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        end = _LINE.match(text, start).end()  # type: ignore[union-attr]
        if text[start] != "{":
            problem = 'expected a point in braces, like {"lr": 0.1}.'
            raise UsageError(f"{name}, line {line}: {problem}\n    {text[start:end]:.80}")
        try:
            # A JSON error takes time proportional to its offset, so pass only this line unless the point goes on.
            is_whole = text[start:end].count("{") <= text[start:end].count("}")
            point, stop = decoder.raw_decode(text[start:end]) if is_whole else decoder.raw_decode(text, start)
            where = f"\n  in {name}, line {line}"
            point = {key: _typed(value, where, 1) for key, value in point.items()}
            end = stop + start * is_whole
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and text[start:end].strip() == "{":
                raise UsageError(f"{name}, line {error.lineno}: this is not JSON. {error.msg}.") from None
            point = parse_entries(text[start:end], TextSource(name, is_file=True, first_line=line))
        yield point


class _NumberText(str):
    """A JSON number, kept as the text that was written."""


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError("a key is given twice")
    return entries


def _typed(value: Any, where: str, depth: int) -> Typed:
    if type(value) is _NumberText:
        return Typed(read_scalar(word := str(value)), word, where)
    if type(value) in (list, dict) and depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    if type(value) is list:
        value = [_typed(item, where, depth + 1) for item in value]
    elif type(value) is dict:
        value = {key: _typed(item, where, depth + 1) for key, item in value.items()}
    return Typed(value, json.dumps(untyped(value)), where)

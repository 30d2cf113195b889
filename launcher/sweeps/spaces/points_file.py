"""Reads a points file: a YAML list of mappings, JSON Lines, or a CSV or TSV table."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from launcher.config.text.files import file_name, read_file
from launcher.config.text.parse import parse_entries, parse_list
from launcher.config.text.scalars import SPACES, read_scalar
from launcher.config.text.table import Table
from launcher.config.text.yaml_loader import MAX_DEPTH, TextSource
from launcher.config.values import Typed, untyped
from launcher.errors import UsageError
from launcher.runs.choice import GIN_FILE
from launcher.storage.files.paths import Location
from launcher.sweeps.spaces.axes import MAX_POINTS, too_many

_GAP = re.compile(rf"(?:[\s,{SPACES}]++|#.*+|//.*+)*+")
_LINE = re.compile(r".*")
_YAML_START = re.compile(r"[-\[]|%YAML")
_DASH = re.compile(rf"^[{SPACES}]*+-(?=[\n{SPACES}])", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]++|\\.)*+"|(?<!\w)'[^'\n]*+'|(?<!\S)(?:#|//).*+""")


def read_points(location: Location, limit: int = MAX_POINTS) -> Iterator[dict[str, Typed]]:
    """The points in a file, or on standard input for `-`. The content decides the format, not the name.

    A file with more than `limit` points is refused before they are parsed, which would take long.
    """
    name, text = file_name(location), read_file(location, "--points", megabytes=500)
    start = _skip_gap(text, 0)
    if start == len(text):
        return iter(())
    if text[start] == "{":
        count, points = _count_braces(text), _json_lines(text, name)
    elif _YAML_START.match(text, start):
        count, points = _count_items(text), parse_list(text, TextSource(name, is_file=True))
    else:
        table = Table(text, name, reserved=[GIN_FILE])
        count, points = len(table), iter(table)
    if count > limit:
        raise too_many(name, count) if count > MAX_POINTS else too_many(f"With {name}, the space")
    return points


def _count_items(text: str) -> int:
    """The length of a YAML list: the dashes that are indented like the first, or else the pairs of braces."""
    if first := _DASH.search(text):
        return len(re.findall(rf"^{first[0]}(?=[\n{SPACES}])", text, re.MULTILINE))
    return _count_braces(text)


def _count_braces(text: str) -> int:
    """The number of outermost pairs of braces."""
    braces = re.sub(r"[^{}]+", "", _STRING_OR_COMMENT.sub("", text))
    return list(itertools.accumulate(1 if brace == "{" else -1 for brace in braces)).count(0)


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

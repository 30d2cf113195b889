"""The defaults that runs used. Before format 3 they are not in the record, but in `operative_config.gin`."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

from launcher.config.values import map_leaves, marked, without_addresses
from launcher.runs.folder import OPERATIVE_CONFIG
from launcher.runs.record import DamagedRecord
from launcher.runs.run import Run
from launcher.storage.files.paths import is_remote, read_text

T = TypeVar("T")
_BINDING = re.compile(r"^([\w./]+\.\w+) = (.+)$", re.MULTILINE)
_FIELD = re.compile(r"^# ([\w./]+\.\w+\.\w+) = (.+)$", re.MULTILINE)
_STRING_OR_LINK = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|([@%][\w./]+(?:\(\))?)""")
_LINK = "\0link\0"
"""Marks a macro or a reference while Python parses it as a string."""
_PARALLEL_REQUESTS = 32


def inherited_from(key: str, bound: Container[str]) -> str | None:
    """The binding in an outer scope that gives a scoped `key` its value."""
    *scopes, unscoped = key.split("/")
    outer = ("/".join([*scopes[:depth], unscoped]) for depth in reversed(range(len(scopes))))
    return next((each for each in outer if each in bound), None)


def defaults_of(run: Run) -> Mapping[str, Any]:
    """The record's `defaults`, whatever its format. A child has its parent's too."""
    record = run._record
    if record.defaults is not None:
        return record.defaults
    text = read_text(run.dir / OPERATIVE_CONFIG) or ""
    defaults = {
        key: _parsed(value.strip())
        for key, value in [*_BINDING.findall(text), *_FIELD.findall(text)]
        if key not in record.hparams and not inherited_from(key, record.hparams) and value != "%seed"
    }
    with contextlib.suppress(OSError, DamagedRecord):
        if record.parent and run.parent:
            return {**defaults_of(run.parent), **defaults}
    return defaults


def read_each(read: Callable[[Run], T], runs: Sequence[Run]) -> list[T]:
    """In parallel on an object store, where each run may cost a request."""
    if runs and is_remote(runs[0].dir):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(pool.map(read, runs))
    return list(map(read, runs))


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    """A Gin value as a record holds it. What is no value describes an object, and stays text."""
    import ast

    def recorded(leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(_LINK)):
            return marked(leaf)
        return math.nan if leaf == f"{_LINK}%launcher.nan" else leaf.removeprefix(_LINK)

    quoted = _STRING_OR_LINK.sub(lambda match: repr(_LINK + match[1]) if match[1] else match[0], text)
    try:
        return map_leaves(recorded, ast.literal_eval(quoted))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return marked(without_addresses(text))

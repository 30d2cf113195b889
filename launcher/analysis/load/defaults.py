"""Looks up the defaults that a run used for unbound parameters, in its `operative_config.gin`."""

import contextlib
import re
from collections.abc import Container, Sequence
from typing import Any

from launcher.analysis.load.values import ABSENT, is_number
from launcher.config.values import DEFAULT, entries_of, marked
from launcher.runs.folder import OPERATIVE_CONFIG
from launcher.runs.record import DamagedRecord
from launcher.runs.run import Run, followed, function_name, is_own
from launcher.storage.files.paths import read_text

_BINDING = re.compile(r"^([\w./]+\.\w+) = (.+)$", re.MULTILINE)
_FIELD = re.compile(r"^# ([\w./]+\.\w+\.\w+) = (.+)$", re.MULTILINE)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_FILES_TO_TRY = 4
_CHOICES_TO_TRY = 16


def inherited_from(key: str, bound: Container[str]) -> str | None:
    """The binding in an outer scope that gives a scoped `key` its value."""
    *scopes, unscoped = key.split("/")
    outer = ("/".join([*scopes[:depth], unscoped]) for depth in reversed(range(len(scopes))))
    return next((each for each in outer if each in bound), None)


class Defaults:
    """Caches defaults, so that only a few runs' files are read for each job and code fingerprint.

    The job's own defaults depend only on its code. Whether another function is called at all can depend on a
    choice such as `opt: sgd`, so its defaults are shared only among runs that differ in numbers alone.
    """

    def __init__(self) -> None:
        self._used: dict[Run, dict[str, str]] = {}
        self._known: dict[tuple[Any, ...], tuple[Any, int]] = {}

    def value(self, run: Run, key: str) -> Any:
        """The value that `run` used for the unbound `key`, or ABSENT if there is no sign that it used one."""
        record = run._record
        if key.startswith("%"):
            return ABSENT
        bound = record["hparams"]
        if outer := inherited_from(key, bound):
            return followed(bound[outer], bound)
        place: tuple[Any, ...] = (record["job"]["name"], record["code"].get("fingerprint"), key)
        if parent := record.get("parent"):
            place += (parent.get("code"),)
        if not is_own(key, [function_name(record["job"])]):
            place += tuple((name, repr(value)) for name, value in bound.items() if not is_number(value))
        return self._shared(run, key, place)

    def _shared(self, run: Run, key: str, place: tuple[Any, ...]) -> Any:
        value, tries = self._known.get(place, (ABSENT, 0))
        if value is ABSENT and tries < _FILES_TO_TRY and run.status != "running":
            value = self._recorded(run, key)
            self._known[place] = (value, tries + 1)
        return value

    def field(self, run: Run, key: str, path: Sequence[str]) -> Any:
        """The value that `run` used for the field at `path` in the parameter `key`, bound or not."""
        record, name = run._record, ".".join([key, *path])
        bound = record["hparams"]
        whole = followed(bound[key], bound) if key in bound else self.value(run, key)
        value = whole
        for part in path:
            value = followed(value, bound)
            if value is not ABSENT and type(value) is not dict and value != repr(DEFAULT):
                return ABSENT
            value = value.get(part, ABSENT) if type(value) is dict else ABSENT
        if value is not ABSENT and value != repr(DEFAULT):
            return followed(value, bound)
        choices = tuple(
            (inner, is_number(leaf) or repr(leaf)) for inner, leaf in entries_of(key, whole).items()
        )
        return self._shared(
            run, name, (record["job"]["name"], record["code"].get("fingerprint"), name, choices)
        )

    def steady(self, runs: Sequence[Run]) -> dict[str, str]:
        """The text of each value on which a sample of `runs` agrees. That leaves out a timestamp, say."""
        by_choice = {
            repr([item for item in run._record["hparams"].items() if not is_number(item[1])]): run
            for run in runs
        }
        texts: dict[str, set[str]] = {}
        for run in [runs[0], *list(by_choice.values())[-_CHOICES_TO_TRY:]]:
            for key, text in self._texts(run).items():
                texts.setdefault(key, set()).add(_ADDRESS.sub("", text))
        return {key: found.pop() for key, found in texts.items() if len(found) == 1}

    def _texts(self, run: Run) -> dict[str, str]:
        """A child has its parent's too."""
        if run not in self._used:
            text = read_text(run.dir / OPERATIVE_CONFIG) or ""
            self._used[run] = own = dict([*_BINDING.findall(text), *_FIELD.findall(text)])
            with contextlib.suppress(OSError, DamagedRecord):
                self._used[run] = {**self._texts(run.parent), **own} if run.parent else own
        return self._used[run]

    def _recorded(self, run: Run, key: str) -> Any:
        scope, _, name = key.rpartition("/")
        for wanted_scope in (scope, ""):
            for written, text in self._texts(run).items():
                # Under dynamic registration the file spells out the module too.
                its_scope, _, its_name = written.rpartition("/")
                if its_scope == wanted_scope and f".{its_name}".endswith(f".{name}"):
                    return _literal(text.strip())
        return ABSENT


def _literal(text: str) -> Any:
    """Parses a Gin value into the form used in `run.json`, where references stay text."""
    import ast

    try:
        return marked(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return float("nan") if text == "%launcher.nan" else text

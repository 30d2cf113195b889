"""The values of parameters that a run left unbound, from its `operative_config.gin`."""

import re
from collections.abc import Container
from typing import Any

from launcher.analysis.load.values import ABSENT, is_number
from launcher.config.values import marked
from launcher.runs.folder import OPERATIVE_CONFIG
from launcher.runs.run import Run, followed, function_name, is_own

_BINDING = re.compile(r"^([\w./]+\.\w+) = (.+)$", re.MULTILINE)
_FILES_TO_TRY = 4


def inherited_from(key: str, bound: Container[str]) -> str | None:
    """The binding in an outer scope that gives a scoped `key` its value."""
    *scopes, unscoped = key.split("/")
    outer = ("/".join([*scopes[:depth], unscoped]) for depth in reversed(range(len(scopes))))
    return next((each for each in outer if each in bound), None)


class Defaults:
    """A default belongs to the code, so a few files answer for all the runs of one job and fingerprint.

    Whether another function is called at all may hang on a choice, such as `opt: sgd`, so its defaults are
    shared only among runs that differ in nothing but numbers.
    """

    def __init__(self) -> None:
        self._used: dict[Run, dict[str, str]] = {}
        self._known: dict[tuple[Any, ...], tuple[Any, int]] = {}

    def value(self, run: Run, key: str) -> Any:
        """What `run`, which does not bind `key`, had for it. Absent if its code is not seen to use it."""
        record = run._record
        if key.startswith("%"):
            return ABSENT
        bound = record["hparams"]
        if outer := inherited_from(key, bound):
            return followed(bound[outer], bound)
        place: tuple[Any, ...] = (record["job"]["name"], record["code"].get("fingerprint"), key)
        if not is_own(key, [function_name(record["job"])]):
            place += tuple((name, repr(value)) for name, value in bound.items() if not is_number(value))
        value, tries = self._known.get(place, (ABSENT, 0))
        if value is ABSENT and tries < _FILES_TO_TRY and run.status != "running":
            value = self._recorded(run, key)
            self._known[place] = (value, tries + 1)
        return value

    def _recorded(self, run: Run, key: str) -> Any:
        if run not in self._used:
            try:
                text = (run.dir / OPERATIVE_CONFIG).read_bytes().decode(errors="replace")
            except OSError:
                text = ""
            self._used[run] = dict(_BINDING.findall(text))
        scope, _, name = key.rpartition("/")
        for wanted_scope in (scope, ""):
            for written, text in self._used[run].items():
                # Under dynamic registration the file spells out the module too.
                its_scope, _, its_name = written.rpartition("/")
                if its_scope == wanted_scope and f".{its_name}".endswith(f".{name}"):
                    return _literal(text.strip())
        return ABSENT


def _literal(text: str) -> Any:
    """A Gin value in the form that a record would give it. References stay text there too."""
    import ast

    try:
        return marked(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return float("nan") if text == "%launcher.nan" else text

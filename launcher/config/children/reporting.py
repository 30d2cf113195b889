"""In a child process: reports the first use of each binding, and refuses any use once the run has ended."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gin import config as internals

from launcher.config.active import Call, WatchedTable, as_it_is_now, from_gin, watching_reads
from launcher.config.children.report_file import ReportFile
from launcher.config.registry import Key
from launcher.errors import UsageError

_ABSENT: Any = object()
until_exit = contextlib.ExitStack()
"""Holds the contexts that last as long as this child process."""


@dataclass(frozen=True)
class Use:
    child: int
    call: Call
    arguments: dict[str, Any]
    """As in `Usage.calls`."""
    is_query: bool = False


class _Queried(set[Key]):
    """Stands in for `Usage.queried`."""

    tell: Callable[[Key], None]

    def add(self, key: Key) -> None:
        if key not in self:
            self.tell(key)
            super().add(key)

    def update(self, *groups: Iterable[Key]) -> None:
        for keys in groups:
            for key in keys:
                self.add(key)


class _Supplied(dict[str, Any]):
    """Gin updates this in each call, with the arguments that the caller left to it."""

    tell: Callable[[dict[str, Any]], None]
    was_called = False

    def update(self, arguments: Any) -> None:  # type: ignore[override]
        new = {name: value for name, value in arguments.items() if self.get(name, _ABSENT) is not value}
        if new or not self.was_called:
            self.tell(new)
            self.was_called = True
            super().update(new)


class _Operative(dict[Call, Any]):
    """Stands in for Gin's table of calls."""

    tell: Callable[[Call, dict[str, Any]], None]

    def setdefault(self, call: Call, default: Any = None) -> Any:
        if call not in self:
            self[call] = _Supplied()
            self[call].tell = lambda arguments: self.tell(call, arguments)
        return self[call]


def report_uses(table: WatchedTable, reports: ReportFile, child: int, earlier: Any = ()) -> None:
    """From now on. `table` is Gin's table of bindings, and `earlier` the calls that a forked process has inherited."""
    told: set[tuple[Call, str, bool]] = set()

    def source(call: Call, name: str, value: Any) -> Key | None:
        scopes = call[0].split("/")
        keys = (Key("/".join(scopes[:count]), call[1], name) for count in range(len(scopes), -1, -1))
        key = next((key for key in keys if name in dict.get(table, key[:2], ())), None)
        return key if key and table.is_installed(key, value) else None

    def tell_call(call: Call, supplied: dict[str, Any]) -> None:
        arguments = {}
        for name, value in supplied.items():
            key = source(call, name, value)
            if (call, name, key is None) not in told:  # A child may bind a parameter anew for each item.
                told.add((call, name, key is None))
                arguments[name] = key or as_it_is_now(from_gin(value))
        if arguments or not supplied:
            reports.write(Use(child, call, arguments))

    def tell_query(key: Key) -> None:
        reports.write(Use(child, key[:2], {key.parameter: key}, is_query=True))

    def refuse_after_end(scope: str, selector: str) -> None:
        if internals._CONFIG is table and not reports.is_open():
            raise UsageError(
                f"{selector} is used in a child process of a run that has ended, so its bindings are out of date. "
                "Start the process or pool inside the job, and close it before the job returns."
            )

    operative, queried = _Operative(), _Queried()
    operative.tell, queried.tell = tell_call, tell_query
    for call, arguments in dict(earlier).items():
        dict.update(operative.setdefault(call, {}), arguments)
    internals._OPERATIVE_CONFIG, table.usage.queried = operative, queried
    until_exit.enter_context(watching_reads(refuse_after_end))

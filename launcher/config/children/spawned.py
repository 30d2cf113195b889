"""Puts the run's bindings into a spawned process's Gin. Those of a configurable are loaded when it is first used."""

import pickle
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gin import config as internals

from launcher.config import registry
from launcher.config.active import Call, Usage, WatchedArguments, WatchedTable, installed_value
from launcher.config.children import handover
from launcher.config.children.packing import Packed, inherited_scope, pack_table, renamed, unpack
from launcher.config.children.places import Places
from launcher.config.children.reporting import report_uses
from launcher.config.names import links
from launcher.config.registry import Key


class _Lazy(dict[Call, Any]):
    """A table of bindings that fills as it is read.

    A module that the parent imported before the run sees `of_imports` in its place. So what the module computes is the
    same in both processes, and what it binds does not override the run.
    """

    waiting: dict[Call, dict[str, Packed]]
    of_imports: dict[Call, Any]

    def load(self, call: Call) -> None:
        raise NotImplementedError

    def _with(self, *calls: Call) -> Any:
        if handover.is_importing():
            return self.of_imports
        for call in calls:
            if call in self.waiting:
                self.load(call)
        return super()

    def get(self, call: Call, default: Any = None) -> Any:
        return self._with(call).get(call, default)

    def setdefault(self, call: Call, default: Any = None) -> Any:
        return self._with(call).setdefault(call, default)

    def __getitem__(self, call: Call) -> Any:
        return self._with(call).__getitem__(call)

    def __contains__(self, call: Any) -> bool:
        return self._with(call).__contains__(call)

    def __iter__(self) -> Iterator[Call]:
        return self._with(*self.waiting).__iter__()

    def items(self) -> Any:
        return self._with(*self.waiting).items()

    def values(self) -> Any:
        return self._with(*self.waiting).values()

    def clear(self) -> None:
        if not handover.is_importing():
            self.waiting.clear()
        self._with().clear()


class _InheritedTable(WatchedTable, _Lazy):
    usage: Usage

    def __init__(self, bindings: dict[Key, Packed], places: Places) -> None:
        self.usage, self.installed, self.waiting, self.of_imports = Usage(), {}, {}, internals._CONFIG
        self._places, self._received = places, bindings
        self._loaded: dict[Key, Any] = {}
        for key, packed in bindings.items():
            self.waiting.setdefault((key.scope, places.here(key.selector)), {})[key.parameter] = packed

    def _value(self, key: Key, packed: Packed) -> Any:
        value = renamed(unpack(key, packed, self._places.script), self._places.here)
        for link in links(value):
            self._places.require(link)
        with internals._parse_scope():  # The child may be parsing a file that registers dynamically.
            return installed_value(key, value)

    def load(self, call: Call) -> None:
        """Takes no lock, since it imports. If two threads get here at once, both keep the first's values."""
        if not registry.matching(call[1]):  # Asking registers it, which `gin.config_str` relies on.
            return
        arguments = WatchedArguments()
        arguments.call, arguments.usage = call, self.usage
        for name, packed in self.waiting.get(call, {}).items():
            key = Key(*call, name)
            arguments[name] = value = self._loaded.setdefault(key, self._value(key, packed))
            if packed.is_configured:
                self.installed[key] = value
        dict.setdefault(self, call, arguments)
        self.waiting.pop(call, None)

    def packed(self) -> dict[Key, Packed]:
        """The bindings for a child of this process."""
        in_run = self._places.in_run

        def as_received(key: Key) -> Packed:
            return self._received[key._replace(selector=in_run(key.selector))]

        waiting = [Key(*call, name) for call, names in list(self.waiting.items()) for name in names]
        return {
            **{key._replace(selector=in_run(key.selector)): as_received(key) for key in waiting},
            **pack_table(self, self._loaded, as_received, in_run),
        }


class _Scopes(internals._ScopeManager):
    """Begins the main thread in `scope`, whichever thread imports Gin."""

    def __init__(self, scope: tuple[str, ...]) -> None:
        if scope and threading.current_thread() is threading.main_thread():
            self.enter_scope(list(scope))


def configure(inheritance: handover.Inheritance) -> None:
    places = Places(inheritance)
    table = _InheritedTable(pickle.loads(inheritance.bindings), places)
    vars(internals).update(
        _CONFIG=table,
        _SINGLETONS={},
        _SCOPE_MANAGER=_Scopes(inheritance.scope),
        _CONFIG_IS_LOCKED=False,
        _INTERACTIVE_MODE=True,
    )
    places.provide_on_demand()
    report_uses(table, inheritance.reports, inheritance.child, places.in_run)
    handover.sources[:] = [
        lambda: replace(inheritance, scope=inherited_scope(), bindings=pickle.dumps(table.packed()))
    ]

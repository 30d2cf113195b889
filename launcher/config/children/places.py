"""Tells a spawned process where its parent's configurables and constants come from, so it imports only what it uses."""

import functools
import importlib
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import gin
from gin import config as internals
from gin.selector_map import SelectorMap

from launcher.config import registry
from launcher.config.children import handover
from launcher.config.literals import import_path
from launcher.config.values import Macro, Reference
from launcher.errors import UsageError

SCRIPT = "__main__"


@dataclass(frozen=True)
class _Place:
    path: tuple[str, str] | None
    """The module and the attribute that hold the configurable, if any do."""
    in_script: bool
    is_method: bool
    allowlist: Any
    denylist: Any


def describe_registry(imports: Iterable[str]) -> bytes:
    """What `Places` takes. `imports` are the modules that may register a name which has no place of its own."""
    places = {}
    for selector in registry.selectors():
        entry = registry.configurable(selector)
        in_script = selector.startswith(f"{SCRIPT}.") and getattr(entry.wrapped, "__module__", "") == SCRIPT
        path = import_path(selector, SCRIPT)
        places[selector] = _Place(path, in_script, entry.is_method, entry.allowlist, entry.denylist)
    return zlib.compress(pickle.dumps((places, list(registry.constants()), list(imports))), 1)


def _provide_on_demand(table: SelectorMap, names: Iterable[str], provide: Callable[[str], None]) -> None:
    """Has `table` call `provide` for each of `names` that it is asked for and lacks."""
    known, present = SelectorMap(), table.matching_selectors
    for name in names:
        known[name] = None

    def matching_selectors(partial: str) -> list[str]:
        if not present(partial) and not handover.is_importing():
            for name in known.matching_selectors(partial):
                provide(name)
        return present(partial)

    table.matching_selectors = matching_selectors


class Places:
    """The run's names in a spawned process."""

    def __init__(self, inheritance: handover.Inheritance) -> None:
        places, self._constants, self._imports = pickle.loads(zlib.decompress(inheritance.places))
        is_missing = inheritance.job_is_script and sys.modules[SCRIPT].__name__ == SCRIPT  # As in loky.
        self.script = inheritance.job_module if is_missing else "__mp_main__"
        """The name of the module that is the parent's `__main__`."""
        self._here = {
            selector: self.script + selector.removeprefix(SCRIPT)
            for selector, place in places.items()
            if place.in_script
        }
        self._in_run = {here: selector for selector, here in self._here.items()}
        self._places: dict[str, _Place] = {self.here(selector): place for selector, place in places.items()}

    def here(self, selector: str) -> str:
        """What this process calls the run's `selector`."""
        return self._here.get(selector, selector)

    def in_run(self, selector: str) -> str:
        return self._in_run.get(selector, selector)

    def provide_on_demand(self) -> None:
        _provide_on_demand(internals._REGISTRY, self._places, self._register)
        _provide_on_demand(
            internals._CONSTANTS, self._constants, functools.partial(self._import_until, internals._CONSTANTS)
        )

    def require(self, link: Reference | Macro) -> None:
        if isinstance(link, Reference):
            is_missing = not registry.matching(link.name.rpartition("/")[2])
        else:
            is_constant = any(f".{name}".endswith(f".{link.name}") for name in self._constants)
            is_missing = is_constant and not registry.matching_constants(link.name)
        if is_missing:
            raise UsageError(
                f"This child process cannot find {link}, because no import defines it. Define it at the top level "
                "of the job's module, or of a module that a Gin file imports."
            )

    def _import_until(self, table: SelectorMap, name: str) -> None:
        for module in self._imports:
            if name not in table:
                importlib.import_module(module)

    def _register(self, selector: str) -> None:
        # Gin attaches a method to its class when the class is registered, so the methods come first.
        owner = selector.rpartition(".")[0] if self._places[selector].is_method else selector
        methods = [
            name
            for name, place in self._places.items()
            if place.is_method and name.rpartition(".")[0] == owner
        ]
        for name in (*methods, owner):
            self._register_from_path(name)
        self._import_until(internals._REGISTRY, selector)

    def _register_from_path(self, selector: str) -> None:
        """Imports the configurable, and registers it if another module or a Gin file did so in the parent."""
        if (place := self._places.get(selector)) is None or place.path is None:
            return
        home, attribute = place.path
        try:
            module = importlib.import_module(self.script if home == SCRIPT else home)
            target = functools.reduce(getattr, attribute.split("."), module)
        except (AttributeError, ModuleNotFoundError):  # The parent made it, and did not import it.
            return
        if selector not in internals._REGISTRY:
            prefix, _, name = selector.rpartition(".")
            with registry.redefinable():
                gin.external_configurable(target, name, prefix or None, place.allowlist, place.denylist)

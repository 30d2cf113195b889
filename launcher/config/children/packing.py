"""Packs the bindings that Gin holds now for a spawned process. Each is apart, since loading it may import a module."""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any

import gin

from launcher.config.active import from_gin
from launcher.config.registry import Key
from launcher.config.values import Reference, map_leaves
from launcher.errors import UsageError

Rename = Callable[[str], str]
"""Gives the name that a selector has in another process."""


@dataclass(frozen=True)
class Packed:
    pickled: bytes | str
    """The plain value, or why it cannot be pickled."""
    is_configured: bool
    """Whether it is a binding of the run, and not one that the job made."""


def renamed(value: Any, rename: Rename) -> Any:
    def leaf(item: Any) -> Any:
        if not isinstance(item, Reference):
            return item
        scope, slash, selector = item.name.rpartition("/")
        return Reference(f"{scope}{slash}{rename(selector)}", item.evaluate)

    return map_leaves(leaf, value)


def pack(value: Any, *, is_configured: bool) -> Packed:
    try:
        return Packed(pickle.dumps(value), is_configured)
    except Exception as error:  # The child may not need it.
        return Packed(str(error), is_configured)


def pack_table(
    table: dict[Any, Any],
    installed: Mapping[Key, Any],
    as_installed: Callable[[Key], Packed],
    in_run: Rename = str,
) -> dict[Key, Packed]:
    """`as_installed` packs a binding that still has its value in `installed`."""
    packed = {}
    for (scope, selector), arguments in list(dict.items(table)):
        for name, value in list(arguments.items()):
            key = Key(scope, selector, name)
            packed[key._replace(selector=in_run(selector))] = (
                as_installed(key)
                if key in installed and installed[key] is value
                else pack(renamed(from_gin(value), in_run), is_configured=False)
            )
    return packed


def unpack(key: Key, packed: Packed, script: str) -> Any:
    """`script` names the module that stands for `__main__`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(script if module == "__main__" else module, name)

    if isinstance(packed.pickled, str):
        name = f"%{key.scope}" if key.is_macro else f"{key.selector}.{key.parameter}"
        raise UsageError(
            f"The value of {name} cannot be sent to a child process: {packed.pickled}. "
            "Register a function that makes it, and bind '@make()'."
        )
    return Unpickler(io.BytesIO(packed.pickled)).load()


def inherited_scope() -> tuple[str, ...]:
    """The scope in which a process that starts now begins.

    It is the parent's, as after a fork. Loky's workers go on to serve calls from other scopes, so they get none.
    """
    return () if getattr(get_spawning_popen(), "method", "") == "loky" else tuple(gin.current_scope())

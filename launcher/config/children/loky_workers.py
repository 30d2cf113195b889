"""Gives each run its own workers of joblib and loky, which would otherwise serve the whole program."""

import contextlib
import sys
from collections.abc import Iterator

_GLOBALS = [
    *(
        (f"{package}.reusable_executor", name)
        for package in ("loky", "joblib.externals.loky")
        for name in ("_executor", "_executor_kwargs")
    ),
    ("joblib.executor", "_executor_args"),
]
"""Where they keep the shared executor, and what it was made with."""


def _exchange(values: dict[tuple[str, str], object]) -> dict[tuple[str, str], object]:
    """Sets the globals of the libraries that are imported, to None unless in `values`. Returns what they were."""
    before = {}
    for module, name in _GLOBALS:
        if name in (namespace := getattr(sys.modules.get(module), "__dict__", {})):
            before[module, name], namespace[name] = namespace[name], values.get((module, name))
    return before


@contextlib.contextmanager
def own_loky_workers() -> Iterator[None]:
    """The program's workers step aside in the block, and those that start in it end with it."""
    programs = _exchange({})
    try:
        yield
    finally:
        for value in _exchange(programs).values():
            if shutdown := getattr(value, "shutdown", None):
                shutdown(wait=not getattr(value, "_pending_work_items", True))

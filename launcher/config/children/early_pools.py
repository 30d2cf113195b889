"""Refuses a bound configurable in the workers of a pool that was started before the run, as at import."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from launcher.config import registry
from launcher.config.active import watching_reads
from launcher.config.registry import Key
from launcher.errors import UsageError


def _name(scope: str, selector: str) -> str:
    """Without the module, which has another name in a process that runs the script again."""
    return f"%{scope}" if selector == registry.MACRO else selector.rpartition(".")[2]


@dataclass(frozen=True)
class _Task:
    """A pool's function, on its way to any of the workers."""

    early: frozenset[int | None]
    """The ids of the processes that have no bindings."""
    bound: frozenset[str]
    function: Callable[..., Any]

    def _refuse(self, scope: str, selector: str) -> None:
        if (name := _name(scope, selector)) in self.bound:
            raise UsageError(
                f"{name} is used by a pool that was started before the job was called, so its workers do not have "
                "the run's bindings. Start the pool inside the job."
            )

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        with watching_reads(self._refuse) if os.getpid() in self.early else contextlib.nullcontext():
            return self.function(*arguments, **keywords)


@contextlib.contextmanager
def early_pools_checked(keys: Collection[Key]) -> Iterator[None]:
    """`keys` are those that the run binds. Without a child process at the start, nothing is replaced."""
    if not (early := frozenset(child.pid for child in multiprocessing.active_children())):
        yield
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.pool import Pool

    task = functools.partial(_Task, early, frozenset(_name(*key[:2]) for key in keys))
    submit, apply_async = ProcessPoolExecutor.submit, Pool.apply_async
    generate = Pool._guarded_task_generation  # type: ignore[attr-defined]

    def replace(*methods: Any) -> None:
        ProcessPoolExecutor.submit, Pool.apply_async, Pool._guarded_task_generation = methods  # type: ignore

    replace(
        lambda pool, function, /, *rest, **named: submit(pool, task(function), *rest, **named),
        lambda pool, func, *rest, **named: apply_async(pool, task(func), *rest, **named),
        lambda pool, job, function, items: generate(
            pool, job, task(function), items
        ),  # For every kind of map.
    )
    try:
        yield
    finally:
        replace(submit, apply_async, generate)

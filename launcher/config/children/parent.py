"""In the job's process: hands the bindings to each child that starts, and counts what the children used as used."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from gin import config as internals

from launcher.config import registry
from launcher.config.active import Listener, WatchedTable
from launcher.config.children import handover
from launcher.config.children.early_pools import early_pools_checked
from launcher.config.children.inheritance import SCRIPT, Imports, pack
from launcher.config.children.loky_workers import own_loky_workers
from launcher.config.children.report_file import ReportFile
from launcher.config.children.reporting import Use, report_uses
from launcher.config.children.spawned import set_up
from launcher.config.configuration import Configuration
from launcher.config.names import links
from launcher.config.registry import Key
from launcher.config.values import Reference


class _Children:
    """The child processes of one run."""

    def __init__(self, configuration: Configuration, module: ModuleType | None) -> None:
        is_script = module is not None and module.__name__ == SCRIPT
        self._imports = Imports(
            job_module=module.__name__ if module and not is_script else configuration.names.job_module,
            job_file=getattr(module, "__file__", None),
            job_is_script=is_script,
            of_gin_files=configuration.imports,
            all_modules=frozenset(sys.modules),
        )
        self._table: WatchedTable = internals._CONFIG
        self._operative = internals._OPERATIVE_CONFIG
        self._lock = threading.Lock()
        self._reports: ReportFile | None = None
        self._is_child = False
        self.count = 0

    def add(self) -> ReportFile:
        """Notes that a child starts. One of a forked child counts as that child."""
        if not self._is_child:
            with self._lock:
                self._reports = self._reports or ReportFile.create()
                self.count += 1
        assert self._reports is not None
        return self._reports

    def spawn(self) -> tuple[Callable[..., handover.Carrier], tuple[Any, ...]]:
        return set_up, (pack(self._imports, self._table), self.add(), self.count)

    def become_child(self) -> None:
        if self._reports and not self._is_child:
            report_uses(self._table, self._reports, self.count, earlier=self._operative)
        self._is_child = True

    def uses(self) -> list[Use]:
        return self._reports.read() if self._reports else []

    def end(self) -> None:
        self.collect()
        if self._reports and not self._is_child:
            self._reports.close()

    def collect(self) -> None:
        """Enters the children's uses in Gin's records, as if this process had made them."""
        for use in () if self._is_child else self.uses():
            if use.is_query:
                self._table.usage.queried.update(use.arguments.values())
            elif registry.matching(use.call[1]):
                supplied = self._operative.setdefault(use.call, {})
                for name, value in use.arguments.items():
                    if type(value) is Key:
                        supplied[name] = self._table.installed[value]
                    elif _is_known(value):
                        supplied.setdefault(name, value)


def _is_known(value: object) -> bool:
    """Whether this process has the configurables that `value` names."""
    references = (link for link in links(value) if isinstance(link, Reference))
    return all(registry.matching(link.name.rpartition("/")[2]) for link in references)


_runs: list[_Children] = []


def _before_fork() -> None:
    if _runs:
        _runs[-1].add()


def _after_fork() -> None:
    if _runs:
        _runs[-1].become_child()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
handover.attach()


@contextlib.contextmanager
def configuring_children(
    configuration: Configuration, module: ModuleType | None
) -> Iterator[Callable[[], None]]:
    """Goes directly inside `activated`. `module` is the job's, if it has one.

    What the children have used is entered in Gin's records after the block, or earlier by the function that it yields.
    """
    children = _Children(configuration, module)
    handover.attach()
    _runs.append(children)
    handover.sources.append(children.spawn)
    try:
        with own_loky_workers(), early_pools_checked(configuration.bindings):
            yield children.collect
    finally:
        handover.sources.remove(children.spawn)
        _runs.remove(children)
        children.end()


@contextlib.contextmanager
def watching_new_children(listener: Listener) -> Iterator[None]:
    """After the block, `listener` hears what the processes that were started in it took from Gin."""
    earlier = _runs[-1].count if _runs else 0
    yield
    if _runs and _runs[-1].count > earlier:
        for use in _runs[-1].uses():
            if use.child > earlier:
                listener(*use.call)

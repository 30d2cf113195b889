"""Finds the child processes that have work of their own to finish, as opposed to those that serve their parent."""

import contextlib
import gc
import multiprocessing.process
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

_SERVERS = re.compile(r"(multiprocessing|loky)\.\S*(resource_tracker|forkserver|popen_loky)")
"""In the command lines of helpers that end only with their parent."""
_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_SECONDS_TO_DIE = 0.5


@dataclass
class Child:
    name: str
    poll: Callable[[], int | None]
    """Its exit status, or None while it runs."""
    _found: float = field(default_factory=time.monotonic)
    _has_lasted: bool = False

    def is_running(self) -> bool:
        is_running = self.poll() is None
        self._has_lasted |= is_running and time.monotonic() - self._found > _SECONDS_TO_DIE
        return is_running

    def failure(self) -> ChildProcessError | None:
        """A child that died of a signal as the job ended is taken to have been stopped by the job."""
        status = self.poll()
        if status and (self._has_lasted or (status > 0 and status not in _STOPPED)):
            return ChildProcessError(f"it ended with status {status}")
        return None


def direct_children() -> list[psutil.Process]:
    try:
        if hasattr(os, "waitid"):  # Far quicker than the listing below.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return psutil.Process().children()


def _unjoined() -> list[Any]:
    """`active_children` would forget those that have failed."""
    return list(multiprocessing.process._children)  # type: ignore[attr-defined]


def child_ids() -> set[int]:
    return {each.pid for each in (*direct_children(), *_unjoined())}


def _of_multiprocessing(process: Any) -> Child:
    return Child(f"the process {process.name}", process._popen.poll)


def _of_system(process: psutil.Process, popen: "subprocess.Popen[Any] | None") -> Child | None:
    def poll() -> int | None:
        if popen and not popen.stdout:  # If the job reads the output, that is the answer which it wanted.
            return popen.poll()
        with contextlib.suppress(psutil.Error):
            return 0 if process.status() == psutil.STATUS_ZOMBIE else None
        return 0

    awaits_input = popen and popen.stdin and not popen.stdin.closed
    with contextlib.suppress(psutil.Error, OSError):
        is_daemon = os.getsid(process.pid) != os.getsid(0)
        command = "" if process.status() == psutil.STATUS_ZOMBIE else " ".join(process.cmdline())
        if not awaits_input and not is_daemon and not _SERVERS.search(command):
            return Child(f"the process {process.name()} (pid {process.pid})", poll)
    return None


def new_children(known: Collection[int]) -> dict[int, Child]:
    """By id, without those in `known`. Daemons, and the workers of pools and managers, are left out."""
    unjoined = {each.pid: each for each in _unjoined()}
    pooled = {pid for thread in threading.enumerate() for pid in list(_workers_of(thread))}
    found = {
        pid: _of_multiprocessing(each)
        for pid, each in unjoined.items()
        if not (pid in known or pid in pooled or each.daemon or "Manager-" in each.name)
    }
    if others := [each for each in direct_children() if each.pid not in known and each.pid not in unjoined]:
        kinds = subprocess.Popen, *subprocess.Popen.__subclasses__()
        popens = {getattr(each, "pid", 0): each for each in gc.get_referrers(*kinds) if type(each) in kinds}
        found |= {each.pid: child for each in others if (child := _of_system(each, popens.get(each.pid)))}
    return found


def ended_children(popens: "Sequence[subprocess.Popen[Any]]") -> dict[int, Child]:
    """By id. The system has forgotten these."""
    return {
        each.pid: Child(f"the process with pid {each.pid}", each.poll)
        for each in popens
        if each.poll() is not None
    }


def _workers_of(thread: threading.Thread) -> Collection[int]:
    return getattr(thread, "processes", ()) if type(thread).__name__ == "_ExecutorManagerThread" else ()

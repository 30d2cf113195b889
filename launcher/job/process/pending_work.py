"""Waits for the work that a job has left to threads, pools and processes, such as a checkpoint being written."""

import concurrent.futures
import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import psutil

from launcher.job.process.patching import replaced

MOST_IDLE_SECONDS = 30.0
_SECONDS_BEFORE_SAYING = 2.0
_LEAST_SHARE_OF_A_CORE = 0.01
_POOLS = ("concurrent.futures.", "multiprocessing.", "loky.", "joblib.")
"""Their threads and processes wait for work, and end only with the interpreter."""

Work = threading.Thread | BaseProcess | Future[Any]


def _is_running(work: Work) -> bool:
    with contextlib.suppress(ValueError):  # A process that was closed.
        return not work.done() if isinstance(work, Future) else work.is_alive()
    return False


def _name(work: Work) -> str:
    if isinstance(work, Future):
        return "a task in a pool"
    return f"the {'thread' if isinstance(work, threading.Thread) else 'process'} {work.name}"


def _cpu_seconds(works: Iterable[Work]) -> float:
    """Of this process and, if any of `works` may be in one, of its children."""
    seconds = time.process_time()
    if not all(isinstance(work, threading.Thread) for work in works):
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                seconds += sum(child.cpu_times()[:2])
    return seconds


class BackgroundWork:
    """What a job has started, and Python would wait for before it exits."""

    def __init__(
        self, is_users: Callable[[FrameType], bool], runs_users_code: Callable[[threading.Thread], bool]
    ) -> None:
        self._is_users, self._runs_users_code = is_users, runs_users_code
        self._users_daemons: weakref.WeakSet[Any] = weakref.WeakSet()
        self._others = set(threading.enumerate()) - {threading.current_thread()}
        self._started: set[Work] = set()
        self._most_started = 100
        self.abandoned: list[str] = []
        """After `wait`: the names of what is still running."""
        self.failures: list[BaseException] = []
        """After `wait`: what went wrong while it waited."""

    def _note(self, work: Work) -> None:
        if threading.current_thread() not in self._others:
            self._started.add(work)
            if isinstance(work, Future):  # So that its result is not kept alive.
                work.add_done_callback(self._started.discard)
            elif len(self._started) > self._most_started:
                self._started -= {each for each in self._started.copy() if not _is_running(each)}
                self._most_started = 100 + 2 * len(self._started)

    def _noting_start(self, start: Callable[[Any], None]) -> Callable[[Any], None]:
        def start_and_note(work: threading.Thread | BaseProcess) -> None:
            start(work)
            if not work.daemon and not sys._getframe(1).f_globals.get("__name__", "").startswith(_POOLS):
                self._note(work)
            elif work.daemon and self._is_users(sys._getframe(1)):
                self._users_daemons.add(work)

        return start_and_note

    def _noting_submit(self, submit: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
        def submit_and_note(*arguments: Any, **keywords: Any) -> Future[Any]:
            self._note(future := submit(*arguments, **keywords))
            return future

        return submit_and_note

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind in (threading.Thread, BaseProcess):
                stack.enter_context(replaced(kind, "start", self._noting_start(kind.start)))
            for pool in (ThreadPoolExecutor, ProcessPoolExecutor):
                stack.enter_context(replaced(pool, "submit", self._noting_submit(pool.submit)))
            yield

    def wait(self, say: Callable[[str], None]) -> None:
        """Returns when all has ended, or nothing happens any more."""
        failures, main = self.failures, threading.main_thread()
        awaited: set[Work] = set()
        show = threading.excepthook

        def note_failure(event: Any) -> None:
            if event.thread in self._started and event.exc_type is not SystemExit:
                failures.append(event.exc_value)
            else:
                show(event)

        def is_main_alive() -> bool:  # A thread may be looping until the program ends.
            return threading.current_thread() not in self._started

        with replaced(threading, "excepthook", note_failure), replaced(main, "is_alive", is_main_alive):
            start = since = time.monotonic()
            used, said = None, False
            while running := [work for work in self._started.copy() if _is_running(work)]:
                awaited.update(running)
                if isinstance(first := running[0], Future):
                    concurrent.futures.wait([first], 0.25)
                else:
                    first.join(0.25)
                if not said and (now := time.monotonic()) - start > _SECONDS_BEFORE_SAYING:
                    say(f"The job has ended. Waiting for {_name(first)}, which it left running.")
                    said, since, used = True, now, _cpu_seconds(running)
                if used is not None and (seconds := time.monotonic() - since) > MOST_IDLE_SECONDS:
                    before, used, since = used, _cpu_seconds(running), time.monotonic()
                    if 0 <= used - before < _LEAST_SHARE_OF_A_CORE * seconds:
                        break
        daemons = set(threading.enumerate()) - self._others - {threading.current_thread()}
        for thread in daemons.intersection(self._users_daemons):
            thread.join(0.05)  # A timer that was cancelled needs a moment.
        own = (each for each in daemons if each in self._users_daemons or self._runs_users_code(each))
        self.abandoned = sorted({_name(work) for work in (*running, *filter(_is_running, own))})
        for work in awaited.difference(running):
            if isinstance(work, Future) and not work.cancelled() and (error := work.exception()):
                failures.append(error)
            elif isinstance(work, BaseProcess) and getattr(work, "_popen", None) and work.exitcode:
                failures.append(ChildProcessError(f"{_name(work)} ended with status {work.exitcode}"))

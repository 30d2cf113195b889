"""Waits for the work that a job has left to threads, pools and processes, and finds the failures that nobody saw."""

import concurrent.futures._base
import contextlib
import logging
import os
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from multiprocessing.pool import TERMINATE, ApplyResult
from types import FrameType, TracebackType
from typing import Any
from weakref import WeakKeyDictionary

from launcher.job.process.children import Child, child_ids, ended_children, new_children
from launcher.job.process.idleness import IdleClock
from launcher.job.process.patching import replaced

_SECONDS_BEFORE_SAYING = 1.0
_POOLS = ("concurrent.futures.", "multiprocessing.", "loky.", "joblib.")
"""Their threads wait for work, and end only with the interpreter."""
_TASK = "a task in a pool"


class _WatchedFuture(Future[Any]):
    """What the executors of `concurrent.futures` return during a job."""

    unsettled: dict[Future[Any], None] = {}
    """Those that have not ended, or have failed, and whose outcome nobody has asked for."""

    def __init__(self) -> None:
        super().__init__()
        self._unsettled = _WatchedFuture.unsettled
        self._unsettled[self] = None
        self.is_waived = False

    def set_result(self, result: Any) -> None:
        self._unsettled.pop(self, None)
        super().set_result(result)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unsettled.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def cancel(self) -> bool:  # As `map` does with the rest, once it has raised an exception.
        self.is_waived = True
        return super().cancel()


def _serves_a_pool(thread: threading.Thread) -> bool:
    return str(getattr(getattr(thread, "_target", None) or thread, "__module__", "")).startswith(_POOLS)


def _is_on_its_way(result: Any) -> bool:
    """`result` is from a `multiprocessing` pool, and has `_pool` until it is ready."""
    return getattr(getattr(result, "_pool", None), "_state", TERMINATE) != TERMINATE


class BackgroundWork:
    """What a job has started, and has not seen to its end."""

    def __init__(
        self, is_users: Callable[[FrameType], bool], runs_users_code: Callable[[threading.Thread], bool]
    ) -> None:
        self._is_users, self._runs_users_code = is_users, runs_users_code
        self._earlier_threads, self._earlier_children = threading.enumerate(), child_ids()
        self._futures: dict[Any, None] = {}
        self._threads: dict[threading.Thread, None] = {}
        self._children: dict[int, Child] = {}
        self._async_results: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._pool_errors: list[tuple[BaseException, TracebackType | None]] = []
        self._dropped: list[subprocess.Popen[Any]] = []
        self._uncaught: list[tuple[str, BaseException]] = []
        self._orbax_errors: list[BaseException] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        show, finalise, set_up = threading.excepthook, subprocess.Popen.__del__, ApplyResult.__init__
        absl = logging.getLogger("absl")

        def note_uncaught(event: Any) -> None:
            is_users = any(self._is_users(frame) for frame, _ in traceback.walk_tb(event.exc_traceback))
            if event.exc_type is not SystemExit and (is_users or event.thread not in self._earlier_threads):
                self._uncaught.append((f"the thread {getattr(event.thread, 'name', '')}", event.exc_value))
            show(event)

        def note_dropped(popen: "subprocess.Popen[Any]") -> None:
            if getattr(popen, "pid", None) and popen.returncode is None and not popen.stdout:
                self._dropped.append(popen)
            finalise(popen)

        def note_async(result: Any, pool: Any, callback: Any, error_callback: Any) -> None:
            def keep(error: BaseException) -> None:
                self._pool_errors.append((error, error.__traceback__))

            set_up(result, pool, callback, error_callback or keep)
            self._async_results[result] = None

        def note_orbax(record: logging.LogRecord) -> bool:
            """Orbax logs a failed save, and raises it only if the job waits for that save or begins another."""
            if record.threadName == "async_save" and record.levelno >= logging.ERROR and record.exc_info:
                self._orbax_errors += filter(None, [record.exc_info[1]])
            return True

        absl.addFilter(note_orbax)
        _WatchedFuture.unsettled = self._futures
        with (
            replaced(threading, "excepthook", note_uncaught),
            replaced(concurrent.futures._base, "Future", _WatchedFuture),
            replaced(subprocess.Popen, "__del__", note_dropped),
            replaced(ApplyResult, "__init__", note_async),
        ):
            try:
                yield
            finally:
                _WatchedFuture.unsettled = {}
                absl.removeFilter(note_orbax)

    def _new_threads(self) -> list[threading.Thread]:
        return [each for each in threading.enumerate() if each not in self._earlier_threads]

    def _running(self) -> list[str]:
        self._threads |= {
            each: None for each in self._new_threads() if not (each.daemon or _serves_a_pool(each))
        }
        return [
            *(f"the thread {each.name}" for each in self._threads if each.is_alive()),
            *(_TASK for each in self._futures.copy() if not each.done()),
            *(_TASK for each in self._async_results.keyrefs() if _is_on_its_way(each())),
            *(each.name for each in self._children.values() if each.is_running()),
        ]

    def look(self) -> list[str]:
        """Notes the work that there is now, and returns the names of what is running."""
        self._children |= new_children({*self._earlier_children, *self._children})
        self._children = ended_children(self._dropped) | self._children
        return self._running()

    def wait(self, say: Callable[[str], None], give_up: Callable[[], bool]) -> None:
        """Returns when all has ended, or nothing happens any more."""
        clock, pause, has_said = IdleClock(os.getpid()), 0.001, False

        def is_main_alive() -> bool:  # A thread may be looping until the program ends.
            return threading.current_thread() in self._earlier_threads

        with replaced(threading.main_thread(), "is_alive", is_main_alive):
            while (running := self._running() or self.look()) and not give_up() and not clock.has_run_out():
                if not has_said and (has_said := time.monotonic() - clock.start > _SECONDS_BEFORE_SAYING):
                    say(f"The job has ended. Waiting for {running[0]}, which it left running.")
                time.sleep(pause := min(2 * pause, 0.05))

    def abandoned(self) -> list[str]:
        """The names of what is still running, with the job's own daemon threads."""
        daemons = (
            each
            for each in self._new_threads()
            if (
                not each.finished.is_set()
                if isinstance(each, threading.Timer)
                else self._runs_users_code(each)
            )
        )
        return sorted({*self._running(), *(f"the thread {each.name}" for each in daemons)})

    def failures(self) -> list[tuple[str, BaseException]]:
        """The name and the exception of each piece of work that has failed."""
        failures = self._uncaught.copy()
        for thread in self._threads:
            try:
                if not thread.is_alive():
                    thread.join()  # Orbax's threads keep their exceptions for this call.
            except Exception as error:
                if not isinstance(error, CancelledError):
                    failures.append((f"the thread {thread.name}", error))
        errors = [
            (_TASK, each.exception()) for each in self._futures.copy() if each.done() and not each.is_waived
        ]
        # `get` raises the exception, which adds to its traceback.
        errors += [(_TASK, each) for each, frames in self._pool_errors if each.__traceback__ is frames]
        errors += [(each.name, each.failure()) for each in self._children.values()]
        errors += [("an Orbax save", each) for each in self._orbax_errors if not self._job_caught(each)]
        # Several threads may pass one exception on. A task that fetches ahead ends its data with StopIteration.
        distinct = {id(error): (name, error) for name, error in [*failures, *errors] if error}
        return [each for each in distinct.values() if not isinstance(each[1], StopIteration)]

    def _job_caught(self, error: BaseException) -> bool:
        """A traceback begins with the frame that caught the exception last."""
        return error.__traceback__ is not None and self._is_users(error.__traceback__.tb_frame)

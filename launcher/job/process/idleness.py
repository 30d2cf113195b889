"""Tells when waiting for a process and its children has become pointless."""

import contextlib
import os
import time

import psutil

MOST_IDLE_SECONDS = 30.0
_SECONDS_BEFORE_MEASURING = 1.0
"""Most waits are shorter than this, and listing the children is slow."""
_LEAST_SHARE_OF_A_CORE = 0.01


def _cpu_seconds(pid: int) -> float:
    is_own = pid == os.getpid()
    seconds = (
        time.process_time() - time.thread_time() if is_own else 0.0
    )  # The waiting itself does not count.
    with contextlib.suppress(psutil.Error):
        for process in ((parent := psutil.Process(pid)), *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[2 if is_own and process is parent else 0 : 4])
    return seconds


class IdleClock:
    def __init__(self, pid: int) -> None:
        self._pid, self._is_idle = pid, False
        self._used: float | None = None
        self.start = self._since = time.monotonic()

    def has_run_out(self) -> bool:
        """Whether the process and its children have used next to no CPU for `MOST_IDLE_SECONDS`."""
        seconds = time.monotonic() - self._since
        if not self._is_idle and seconds > (
            _SECONDS_BEFORE_MEASURING if self._used is None else MOST_IDLE_SECONDS
        ):
            before, self._used, self._since = self._used, _cpu_seconds(self._pid), time.monotonic()
            self._is_idle = before is not None and abs(self._used - before) < _LEAST_SHARE_OF_A_CORE * seconds
        return self._is_idle

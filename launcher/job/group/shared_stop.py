"""Stops all the processes of a run when one of them is asked to stop."""

import threading
import time
from collections.abc import Callable
from typing import Any

from launcher.job.process import signals
from launcher.storage.group_channel import GroupChannel


class SharedStop:
    """Makes `stopping` turn true at the same reading in every process, so that all leave their loops at one step."""

    def __init__(self, channel: GroupChannel) -> None:
        self._channel, self._lock = channel, threading.RLock()
        self._readings = 0
        self._first_true: int | None = None
        self._asked_at: float | None = None

    def is_due(self) -> bool:
        """Whether the job's time is up. Python runs no signal handler while the job waits in a collective."""
        is_late = self._asked_at is not None and time.monotonic() - self._asked_at > signals.grace()
        return is_late or signals.is_due()

    def read(self) -> bool:
        signals.stopping()
        with self._lock:
            self._readings += 1
            return self._first_true is not None and self._readings >= self._first_true

    def update(self, give_up: Callable[[], Any]) -> None:
        """For a thread to call now and then."""
        if signals.received():
            self._channel.post("stop")
        if self._first_true is None and self._channel.read("stop"):
            with self._lock:  # No process reads on until all have said how far they are.
                self._first_true = max(self._channel.exchange("readings", self._readings, give_up)) + 1
                self._asked_at = time.monotonic()
                signals.request_stop()

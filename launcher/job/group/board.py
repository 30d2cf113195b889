"""What the processes of a run tell each other, through JAX's key-value store."""

import itertools
import json
import threading
import time
from collections.abc import Callable
from typing import Any

from launcher.jax_compat import distributed
from launcher.job.process import signals

_LONGEST_PAUSE = 0.2
_runs = itertools.count()


class Board:
    """Every process of the group makes one for each run. Each may post once under a topic."""

    def __init__(self) -> None:
        self._client, self.index, self.size = distributed.membership()
        self._prefix = f"launcher-run/{next(_runs)}"
        self._posted: set[str] = set()
        self._lock = threading.Lock()

    def post(self, topic: str, value: Any = None) -> None:
        with self._lock:
            if topic not in self._posted:
                self._posted.add(topic)
                self._client.key_value_set(f"{self._prefix}/{topic}/{self.index}", json.dumps(value))

    def read(self, topic: str) -> dict[int, Any]:
        """By process, in order."""
        posts = self._client.key_value_dir_get(f"{self._prefix}/{topic}/")
        return dict(sorted((int(key.rpartition("/")[2]), json.loads(value)) for key, value in posts))

    def wait(self, topic: str, count: int, give_up: Callable[[], Any] = lambda: False) -> list[Any]:
        """The posts once there are `count`. If a process dies meanwhile, JAX ends this one."""
        pause = 0.002
        while len(posts := self.read(topic)) < count and not give_up():
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        return list(posts.values())

    def exchange(self, topic: str, value: Any, give_up: Callable[[], Any] = lambda: False) -> list[Any]:
        self.post(topic, value)
        return self.wait(topic, self.size, give_up)


class SharedStop:
    """Makes `stopping` turn true at the same reading in every process, so that all leave their loops at one step."""

    def __init__(self, board: Board) -> None:
        self._board, self._lock = board, threading.RLock()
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
            self._board.post("stop")
        if self._first_true is None and self._board.read("stop"):
            with self._lock:  # No process reads on until all have said how far they are.
                self._first_true = max(self._board.exchange("readings", self._readings, give_up)) + 1
                self._asked_at = time.monotonic()
                signals.request_stop()

"""Short messages between the processes of a `jax.distributed` program.

They go through the key-value store of JAX's coordinator. Unlike a collective, sending one never waits.
"""

import collections
import contextlib
import hashlib
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from launcher.errors import BadFile, UsageError
from launcher.jax_compat import distributed
from launcher.storage.files.primary_process import is_in_group

_POLL_MILLISECONDS = 200  # Python handles no signal during one wait.
_SECONDS_BEFORE_SAYING = 60
_LONGEST_MESSAGE = 2000
_ERRORS = {kind.__name__: kind for kind in (BadFile, UsageError, OSError)}
_counts: collections.Counter[str] = collections.Counter()


class GroupChannel:
    """The messages of one run or one call. The nth channel for a `purpose` is the same one in every process.

    Each process may post once under a topic. Outside a group, posts go nowhere.
    """

    def __init__(self, purpose: str, *, is_jobs_call: bool = True) -> None:
        """`is_jobs_call` says that a long wait may be the job's mistake, and deserves a warning."""
        self._patience = _SECONDS_BEFORE_SAYING if is_jobs_call else math.inf
        self._client: Any
        self._client, self.index, self.size = distributed.membership() if is_in_group() else (None, 0, 1)
        if self._client:
            _counts[purpose] += 1
        digest = hashlib.sha256(purpose.encode(errors="backslashreplace")).hexdigest()
        self._purpose, self._prefix = purpose, f"launcher/{digest}/{_counts[purpose]}"
        self._posted: set[str] = set()
        self._lock = threading.Lock()

    def post(self, topic: str, value: Any = None) -> None:
        with self._lock:
            if self._client and topic not in self._posted:
                self._posted.add(topic)
                self._client.key_value_set(f"{self._prefix}/{topic}/{self.index}", json.dumps(value))

    def read(self, topic: str) -> dict[int, Any]:
        """The posts so far, by process and in order."""
        posts = self._client.key_value_dir_get(f"{self._prefix}/{topic}/")
        return dict(sorted((int(key.rpartition("/")[2]), json.loads(value)) for key, value in posts))

    def wait(
        self, topic: str, senders: Sequence[int], give_up: Callable[[], Any] = lambda: False
    ) -> list[Any]:
        """The posts, once all `senders` have made theirs or `give_up` is true.

        It has no time limit, since a process may be slow for any reason. JAX ends the group if one has died.
        """
        say_at = time.monotonic() + self._patience
        while True:
            posts = self.read(topic)
            missing = next((sender for sender in senders if sender not in posts), None)
            if missing is None or give_up():
                return list(posts.values())
            if time.monotonic() > say_at:
                say_at = math.inf
                logging.getLogger("launcher").warning(
                    "Still waiting for process %d to %s. Every process must make that call.",
                    missing,
                    self._purpose,
                )
            try:
                self._client.blocking_key_value_get(f"{self._prefix}/{topic}/{missing}", _POLL_MILLISECONDS)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise

    def exchange(self, topic: str, value: Any, give_up: Callable[[], Any] = lambda: False) -> list[Any]:
        self.post(topic, value)
        return self.wait(topic, range(self.size), give_up)

    def awaits_others(self, topic: str) -> bool:
        """For process 0: whether another process has yet to post."""
        return self.size > 1 and is_in_group() and len(self.read(topic)) < self.size - 1

    def announce(self, value: Any = None) -> None:
        """For process 0: gives the other processes their `outcome`."""
        self.post("outcome", {"value": value})

    @contextlib.contextmanager
    def announcing_failure(self) -> Iterator[None]:
        """If the block raises, so does `outcome` in the other processes."""
        try:
            yield
        except BaseException as error:
            kind = next((name for name in _ERRORS if isinstance(error, _ERRORS[name])), None)
            text = f"Process 0 could not {self._purpose}. {type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
            self.post("outcome", {"kind": kind, "text": text, "errno": getattr(error, "errno", None)})
            raise

    def outcome(self) -> Any:
        """Waits for what process 0 announces. Its error keeps its type, so all processes take one `except`."""
        [message] = self.wait("outcome", [0])
        if "value" in message:
            return message["value"]
        if message["errno"]:
            raise OSError(message["errno"], message["text"])
        raise _ERRORS.get(message["kind"], RuntimeError)(message["text"])

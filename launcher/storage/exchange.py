"""Short messages between process 0 and the other processes of a `jax.distributed` program.

They go through the key-value store of JAX's coordinator. Unlike a collective, sending one never waits.
"""

import collections
import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Iterator
from typing import Any

from launcher.errors import UsageError
from launcher.jax_compat import internals
from launcher.storage.files.hdf5 import BadFile
from launcher.storage.files.primary_process import is_in_group

_POLL_MILLISECONDS = 1000  # Python handles no signal during one wait.
_SECONDS_BEFORE_SAYING = 60
_LONGEST_MESSAGE = 2000
_ERRORS = {kind.__name__: kind for kind in (BadFile, UsageError, OSError)}
_counts: collections.Counter[str] = collections.Counter()


class Exchange:
    """The messages of one call. The nth exchange for a `purpose` is paired with the nth in the other processes.

    Process 0 announces an outcome, and each process may reply. Outside a group, announcing does nothing.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._client: Any = internals.coordinator() if is_in_group() else None
        if self._client:
            _counts[purpose] += 1
        digest = hashlib.sha256(purpose.encode(errors="backslashreplace")).hexdigest()
        self._key = f"launcher/{digest}/{_counts[purpose]}"

    def announce(self, value: Any = None) -> None:
        self._send("outcome", {"value": value})

    @contextlib.contextmanager
    def announcing_failure(self) -> Iterator[None]:
        """If the block raises, so does `outcome` in the other processes."""
        try:
            yield
        except BaseException as error:
            kind = next((name for name in _ERRORS if isinstance(error, _ERRORS[name])), None)
            text = f"Process 0 could not {self._purpose}. {type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
            self._send("outcome", {"kind": kind, "text": text, "errno": getattr(error, "errno", None)})
            raise

    def outcome(self) -> Any:
        """Waits for what process 0 announces. Its error keeps its type, so all processes take one `except`."""
        message = self._receive("outcome", 0)
        if "value" in message:
            return message["value"]
        if message["errno"]:
            raise OSError(message["errno"], message["text"])
        raise _ERRORS.get(message["kind"], RuntimeError)(message["text"])

    def reply(self, value: Any = None) -> None:
        import jax

        self._send(f"replies/{jax.process_index()}", value)

    def replies(self) -> dict[int, Any]:
        """Waits for the reply of each process but 0."""
        import jax

        return {index: self._receive(f"replies/{index}", index) for index in range(1, jax.process_count())}

    def awaits_replies(self) -> bool:
        if not self._client or not is_in_group():
            return False
        import jax

        return len(self._client.key_value_dir_get(f"{self._key}/replies")) < jax.process_count() - 1

    def _send(self, name: str, value: Any) -> None:
        if self._client:
            self._client.key_value_set(f"{self._key}/{name}", json.dumps(value))

    def _receive(self, name: str, sender: int) -> Any:
        """Has no time limit, since a process may be slow for any reason. JAX ends the group if one has died."""
        say_at = time.monotonic() + _SECONDS_BEFORE_SAYING
        while True:
            try:
                return json.loads(
                    self._client.blocking_key_value_get(f"{self._key}/{name}", _POLL_MILLISECONDS)
                )
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            if time.monotonic() > say_at:
                say_at = float("inf")
                logging.getLogger("launcher").warning(
                    "Still waiting for process %d to %s. Every process must make that call.",
                    sender,
                    self._purpose,
                )

"""Starts and ends a worker's process."""

import contextlib
import enum
import io
import json
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from launcher.backends.machine import MachineShare

_BOOT = """
import json, os, sys
sys.path[:], cores, descriptors = json.loads(sys.argv.pop())
if cores:
    os.sched_setaffinity(0, cores)
from launcher.backends.worker.server import main
main(*descriptors)
"""
_MOST_OUTPUT = 2**24
_FITS_ANY_BUFFER = 2000


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hints = {"SIGKILL": ", as the system does when memory runs out", "SIGSEGV": " (a segmentation fault)"}
    return f"its process was killed by {name}{hints.get(name, '')}"


def _member(kind: str, name: str) -> enum.Enum:
    return enum.Enum(kind, [name])[name]  # type: ignore[index]


class _RequestPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A binding takes only an enum member's name, and its class would import the user's code out of turn."""
        return (
            (_member, (type(value).__name__, value.name)) if isinstance(value, enum.Enum) else NotImplemented
        )


def _deliver(requests: queue.SimpleQueue[bytes | None], connection: Connection) -> None:
    with connection, contextlib.suppress(OSError):  # A death is noticed when reading.
        for request in iter(requests.get, None):
            connection.send_bytes(request)


class Process:
    def __init__(self, share: MachineShare, path: Sequence[str], cwd: str | None) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = theirs.fileno(), lifeline
        # In a session of its own, so that Ctrl-C reaches only the owner, and a kill reaches the job's children.
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _BOOT, json.dumps([path, share.cores, descriptors])],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env={**os.environ, **share.environment},
            cwd=cwd,
            pass_fds=descriptors,
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        sending = Connection(os.dup(self.connection.fileno()))
        threading.Thread(target=_deliver, args=(self._requests, sending), daemon=True).start()

    def send(self, request: object, *, is_idle: bool = False) -> None:
        """Never waits, since the worker may itself be waiting to send. `is_idle` says that it has read all so far."""
        _RequestPickler(data := io.BytesIO()).dump(request)
        if is_idle and data.tell() <= _FITS_ANY_BUFFER:  # Spares a short trial the wait for the thread.
            with contextlib.suppress(OSError):
                self.connection.send_bytes(data.getvalue())
        else:
            self._requests.put(data.getvalue())

    def end(self, grace: float = 0) -> tuple[int, bytes]:
        """Kills the process and its children, and returns its exit status and the output that no log has."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(max(grace, 0))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        status = self.popen.wait()
        self._requests.put(None)
        self.connection.close()
        os.close(self._lifeline)
        with self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _MOST_OUTPUT, 0))
            return status, output.read()

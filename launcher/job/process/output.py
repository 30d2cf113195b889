"""Sends what a job prints, from Python or from C, to its log."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any, TextIO

from launcher.storage.files.atomic import atomic_write, write_bytes
from launcher.storage.files.paths import is_remote

_LIBC = ctypes.CDLL(None)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    _LIBC.fflush(None)


@contextlib.contextmanager
def _descriptors(stdout: int, stderr: int) -> Iterator[None]:
    _flush()
    saved = os.dup(1), os.dup(2)
    streams = sys.stdout, sys.stderr
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    try:
        yield
    finally:
        _flush()
        sys.stdout, sys.stderr = streams
        for number, copy in enumerate(saved, 1):
            os.dup2(copy, number)
            os.close(copy)


@contextlib.contextmanager
def _through_tee(log: Path, tee: str) -> Iterator[None]:
    """Copies the output with `tee` processes, which still deliver it when the job crashes or blocks."""
    _flush()
    copiers = [
        Popen([tee, "-a", log], stdin=PIPE, stdout=number, stderr=DEVNULL, start_new_session=True)
        for number in (1, 2)
    ]
    pipes = [copier.stdin for copier in copiers if copier.stdin]
    try:
        with _descriptors(*(pipe.fileno() for pipe in pipes)):
            yield
    finally:
        for pipe in pipes:
            pipe.close()
        for copier in copiers:
            # A process that the job left running may keep the pipe open.
            with contextlib.suppress(TimeoutExpired):
                copier.wait(1)


class _Copying:
    def __init__(self, stream: TextIO, log: TextIO) -> None:
        self._stream, self._log = stream, log

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            self._log.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _uploaded_from_stdout(log: Path) -> Iterator[None]:
    """For a log on an object store. A worker's stdout is a file that its owner can upload if the worker is killed."""
    _flush()
    os.ftruncate(1, 0)
    os.lseek(1, 0, os.SEEK_SET)
    try:
        yield
    finally:
        _flush()
        write_bytes(log, os.pread(1, os.fstat(1).st_size, 0))


@contextlib.contextmanager
def captured(log: Path, *, echo: bool) -> Iterator[TextIO | None]:
    """Appends all output to `log`, and with `echo` shows it too. Yields the terminal, if there is one."""
    if is_remote(log) and not echo:
        with _uploaded_from_stdout(log):
            yield None
        return
    with contextlib.ExitStack() as stack:
        if is_remote(log):
            log = stack.enter_context(atomic_write(log))
        file = open(log, "a", buffering=1, encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
        stack.callback(_close, file)
        terminal = None
        if not echo:
            stack.enter_context(_descriptors(file.fileno(), file.fileno()))
        elif sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__ and (tee := shutil.which("tee")):
            terminal = stack.enter_context(open(os.dup(2), "w")) if os.isatty(2) else None
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
            stack.enter_context(_through_tee(log, tee))
        else:  # A notebook has streams of its own, which the descriptors do not lead to.
            stack.enter_context(contextlib.redirect_stdout(_Copying(sys.stdout, file)))
            stack.enter_context(contextlib.redirect_stderr(_Copying(sys.stderr, file)))
        yield terminal


def _close(file: TextIO) -> None:
    with contextlib.suppress(OSError):  # On a full disk the record must still be written.
        file.close()

"""Ctrl-C and SIGTERM as an exception that is never swallowed, and never cuts a save short."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int = signal.SIGINT) -> None:
        super().__init__()
        self.number = number


class _State:
    installed = False
    held = False
    received: int | None = None
    displaced: dict[int, Any] = {}


def _uninstall() -> None:
    for number, handler in _State.displaced.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _State.displaced, _State.received, _State.installed = {}, None, False


os.register_at_fork(after_in_child=_uninstall)  # A job's own pool must be able to terminate its children.


def received() -> int | None:
    """The signal that has come, even if it is held back or the job caught its exception."""
    return _State.received


def _send_again(number: int) -> None:
    timer = threading.Timer(0.01, signal.pthread_kill, (threading.main_thread().ident, number))
    timer.daemon = True
    timer.start()


def _handle(number: int, frame: FrameType | None) -> None:
    _State.received = number
    if _State.held:
        return
    while frame:
        # Raised inside JAX's garbage-collection callback or our own hook, the exception is lost, or is a crash.
        if frame.f_code.co_name in ("_xla_gc_callback", "_on_unraisable"):
            return _send_again(number)
        frame = frame.f_back
    raise Interrupted(number)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside, either signal raises `Interrupted`. Only the main thread can have handlers."""
    if _State.installed or threading.current_thread() is not threading.main_thread():
        yield
        return

    def _on_unraisable(event: Any) -> None:  # Python drops what a finaliser or a weak reference raises.
        if isinstance(event.exc_value, Interrupted):
            _send_again(event.exc_value.number)
        else:
            hook(event)

    hook, sys.unraisablehook = sys.unraisablehook, _on_unraisable
    _State.displaced = {number: signal.signal(number, _handle) for number in (signal.SIGINT, signal.SIGTERM)}
    _State.installed, _State.received = True, None
    try:
        yield
    finally:
        number, sys.unraisablehook = _State.received, hook
        _uninstall()
        if number == signal.SIGTERM:  # All is recorded, so the process can end as it was asked to.
            signal.raise_signal(number)


@contextlib.contextmanager
def held(hold: bool = True) -> Iterator[None]:
    """Holds signals back until the block ends, or with `hold=False` lets them through inside a held block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before, _State.held = _State.held, hold
    try:
        if not hold and _State.received:
            raise Interrupted(_State.received)
        yield
    finally:
        _State.held = before
    if hold and not before and _State.received:
        raise Interrupted(_State.received)

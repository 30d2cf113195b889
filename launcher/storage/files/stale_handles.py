"""Reads again when NFS answers ESTALE, as it does for a file that another machine has just replaced."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_PAUSES = (0, 0.01, 0.1, 1)


def retrying_stale(read: Callable[[], T]) -> T:
    """Calls `read`, which must open its file by name, so that another call finds the new file."""
    for pause in _PAUSES:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return read()

"""Ends a worker's process as Python would, except that the libraries' modules are not taken apart.

That part of an exit has no effect outside the process, and takes longer than all the rest of a short trial.
"""

import atexit
import contextlib
import gc
import io
import os
import threading
from typing import NoReturn

from launcher.job.code.user_code import UserCode, empty_modules
from launcher.job.process.output import flush


def exit_process(code: UserCode) -> NoReturn:
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    empty_modules(code.modules())  # This closes what their globals hold, such as a file.
    gc.collect()
    for value in gc.get_objects():  # Without what the template has frozen.
        if issubclass(type(value), io.IOBase):
            with contextlib.suppress(Exception):
                value.flush()
    flush()
    os._exit(0)

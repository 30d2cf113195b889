"""A job's exception as the job raised it, without the frames of Gin and the launcher."""

import importlib
import os
import traceback

import gin

from launcher.job.code.user_files import PACKAGE

_PLUMBING = (PACKAGE, os.path.dirname(gin.__file__), os.path.dirname(importlib.__file__), "<frozen importlib")
_GIN_RERAISE = "augment_exception_message_and_reraise"


def original(error: BaseException) -> BaseException:
    """Gin replaces an exception with a proxy that has lost its `args` and cannot be pickled."""
    trace = error.__traceback__
    while (context := error.__context__) is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if frames and frames[-1].f_code.co_name in (_GIN_RERAISE, "ExceptionProxy"):
            error = context  # Gin failed to make its proxy.
            trace = error.__traceback__
        elif _GIN_RERAISE in getattr(type(error).__init__, "__qualname__", ""):
            error = context
        else:
            break
    return error.with_traceback(trace)


def is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) and not file.startswith(f"{PACKAGE}examples")


def formatted(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(original(error))
    report.stack[:] = [frame for frame in report.stack if not is_plumbing(frame.filename)]
    return "".join(report.format())

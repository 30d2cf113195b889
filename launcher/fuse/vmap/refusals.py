"""The errors for a job that `--vmap` cannot run."""

import linecache
import os
import traceback
from collections.abc import Iterable
from types import FrameType

from launcher.errors import UsageError
from launcher.job.code.user_files import PACKAGE, is_user_file


def refusal(cause: str, remedy: str = "") -> UsageError:
    start = f"{remedy}, or sweep" if remedy else "Sweep"
    return UsageError(f"--vmap: {cause}\n{start} with --fuse in place of --vmap.")


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Lines for an error that show the first of `frames` that is the user's. Empty if none is."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not file.startswith("<") and (is_user_file(file) or file.startswith(f"{PACKAGE}examples")):
            text = linecache.getline(file, number, frame.f_globals).strip()
            return f"\n  {os.path.relpath(file)}:{number}: {text}"
    return ""


def cannot_trace(error: BaseException) -> UsageError:
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    message = str(error).strip().partition("\n")[0]
    return refusal(
        f"the job fails when JAX traces it.{line}\n  {type(error).__name__}: {message}",
        "The seed, the swept floats and all that JAX computes have no values yet. If that is the cause, use "
        "jax.numpy and jax.lax on them",
    )

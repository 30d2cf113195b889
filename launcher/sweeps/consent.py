"""Asks before work that took long is done again."""

import builtins
import contextlib
import inspect
import os
import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from launcher.errors import UsageError
from launcher.runs.spec import Job
from launcher.runs.stale.staleness import PARENT, SETTINGS
from launcher.storage.files.paths import is_remote
from launcher.study.values import listing

MOST_SECONDS_UNASKED = 600


def time_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def changes_text(changes: Collection[str]) -> str:
    return f"{listing(sorted(changes), 5)} {'has' if len(changes) == 1 else 'have'} changed"


def _is_notebook() -> bool:
    """A notebook or an IDE's console has no terminal, and puts its own dialogue in the place of `input`."""
    return not inspect.isbuiltin(builtins.input)


def _is_at_terminal() -> bool:
    """In the background, or with its messages in a file, a command would wait for an answer unseen."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False


def _agrees(question: str) -> bool:
    prompt, answer = f"{question} [y/N] ", ""
    # A notebook that is run as a batch raises NotImplementedError.
    with contextlib.suppress(EOFError, NotImplementedError):
        if _is_notebook():
            answer = input(prompt)
        elif _is_at_terminal():
            print(prompt, end="", file=sys.stderr, flush=True)
            answer = sys.stdin.readline()
    return answer.strip().lower() in ("y", "yes")


def rerun_text(value: str) -> str:
    return f"rerun={value!r}" if _is_notebook() else f"--rerun {value}"


def accept_text(job: Job, folder: Path, changes: Collection[str]) -> str:
    """How to keep the runs in `folder`, as a sentence with a leading line break. Empty if nothing can keep them."""
    if PARENT in changes or SETTINGS in changes:
        return ""
    is_below = not is_remote(folder) and folder.is_relative_to(os.getcwd())
    place = os.path.relpath(folder) if is_below else str(folder)
    if job.file is None:
        command = f"launcher.accept({place!r}, job={job.attribute.partition('#')[0]})"
    else:
        command = f"launcher.accept({place!r})" if _is_notebook() else f"launcher accept {shlex.quote(place)}"
    return f"\nIf the change was harmless, keep the work with: {command}"


def require_consent(seconds: float, question: str, remedies: str, *, may_ask: bool = True) -> None:
    """Raises `UsageError`, unless the earlier work took little time or the user says yes."""
    if seconds > MOST_SECONDS_UNASKED and not (may_ask and _agrees(question)):
        raise UsageError(
            f"nothing was started, since work of more than {MOST_SECONDS_UNASKED // 60} minutes is done again "
            f"only if you agree. {remedies}"
        )

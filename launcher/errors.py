"""How a user's mistakes are reported."""

import difflib
import sys
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input or configuration. The command line shows the message alone and exits with 2."""


class BadFile(UsageError, OSError):
    """A file is truncated, damaged or of another format. It is an OSError too, as h5py's own errors are."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"launcher: warning: {message}")


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """A sentence offering the names closest to `given`, with a leading space; empty if none is close."""
    close = difflib.get_close_matches(given, sorted(set(known)), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


class EndOfDefinitions(BaseException):
    """Ends the import of a script at its call of `launcher.run`, `sweep` or `main`."""

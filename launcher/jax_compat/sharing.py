"""Turns on the sharing of compiled programs in this process, now or as soon as the job imports JAX."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from launcher.jax_compat import internals

if TYPE_CHECKING:
    from launcher.jax_compat.reuse import Reuse

_say: Callable[[str], None] | None = None
_reuse: "Reuse | None" = None


def start(say: Callable[[str], None]) -> None:
    """`say` is told, perhaps repeatedly, if this JAX does not allow it."""
    global _say
    if _say is None:
        _say = say
        if internals.is_imported():
            on_jax_import()


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"


def on_jax_import() -> None:
    global _reuse
    if (say := _say) is None or _reuse is not None:
        return
    version = sys.modules["jax"].__version__
    if sys.modules["jax"].__version_info__ < (0, 10):
        return say(
            f"--fuse needs JAX 0.10 or later, and this is {version}, so the job runs the ordinary way."
        )

    def on_failure(error: Exception) -> None:
        say(
            f"--fuse: a program cannot be shared on JAX {version}, so each trial compiles it ({_cause(error)})."
        )

    try:
        from launcher.jax_compat.reuse import Reuse

        _reuse = Reuse(on_failure)
    except (internals.UnsupportedJax, ImportError, AttributeError) as error:
        say(
            f"--fuse: launcher does not know JAX {version}, so the job runs the ordinary way ({_cause(error)})"
        )
    else:
        _reuse.install()


def is_on() -> bool:
    return _reuse is not None


def end_run() -> None:
    """Lets go of the callbacks of a job that has ended."""
    if _reuse:
        _reuse.callbacks.clear()


@contextlib.contextmanager
def for_one_run(say: Callable[[str], None]) -> Iterator[None]:
    """For a process that goes on to other work. Programs compiled before or after are never mixed with these."""
    global _say, _reuse
    if internals.is_imported():
        sys.modules["jax"].clear_caches()
    start(say)
    try:
        yield
    finally:
        if _reuse:
            _reuse.remove()
            sys.modules["jax"].clear_caches()
        _say = _reuse = None

"""Has `multiprocessing` carry a run's bindings into each process that it spawns.

`launcher.main` imports this module before anything else, so it does not import Gin.
"""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

sources: list[Callable[[], tuple[Callable[..., "Carrier"], tuple[Any, ...]]]] = []
"""The last gives the function that sets up a process which starts now, and the function's arguments."""
_is_importing = False


class Carrier:
    """Unpickling it sets the new process up, after the script's import and before that of the process's target."""

    def __reduce__(self) -> Any:
        return sources[-1]() if sources else (type(None), ())


def attach() -> None:
    """Each new `Process` copies these settings of the present one, and is pickled with them when it starts."""
    multiprocessing.current_process()._config["launcher"] = Carrier()  # type: ignore[attr-defined]


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Goes around a spawned process's import of the job."""
    global _is_importing
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)  # The job's module may set it, which works only once.
    _is_importing = True
    try:
        yield
    finally:
        _is_importing = False
        multiprocessing.set_start_method(method, force=True)


def is_importing() -> bool:
    """Whether this is a spawned process that is importing the job."""
    return _is_importing


def is_importing_script() -> bool:
    """Whether `multiprocessing` is running the program's script again, to get its definitions into a new process."""
    return getattr(multiprocessing.current_process(), "_inheriting", False) and not _is_importing

"""What keeps a job from being fused, and where in the user's code it stands."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from launcher.job.code.tracebacks import is_plumbing
from launcher.job.code.user_files import PACKAGE, is_user_file

_JAX = ("jax", "jaxlib")


class Obstacle(BaseException):
    """Ends a trace. It is no `Exception`, so that the job's own handlers let it pass."""

    def __init__(self, what: str, remedy: str, line: str = "") -> None:
        super().__init__(what)
        self.what, self.remedy, self.line = what, remedy, line

    def message(self) -> str:
        lines = f"--fuse: trials run the ordinary way, because {self.what}.", self.line, self.remedy
        return "\n".join(filter(None, lines))


def is_users(file: str) -> bool:
    return is_user_file(file) or file.startswith(f"{PACKAGE}examples")


def line_of(file: str, number: int) -> str:
    short = os.path.relpath(file)
    place = f"{file if short.startswith('..') else short}:{number}"
    return f"    {place}: {linecache.getline(file, number).strip()}".rstrip(": ")


def _first_users(frames: Iterable[tuple[FrameType, int]]) -> str:
    places = [(frame.f_code.co_filename, number) for frame, number in frames]
    own = (place for place in places if is_users(place[0]) and not place[0].startswith("<"))
    return next((line_of(*place) for place in own), "")


def present_line() -> str:
    return _first_users(traceback.walk_stack(sys._getframe()))


def failing_line(error: BaseException) -> str:
    return _first_users(reversed(list(traceback.walk_tb(error.__traceback__))))


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_jax(frame: FrameType) -> bool:
    return package_of(frame) in _JAX


def gin_is_writing() -> bool:
    """Whether Gin wants a value's text, as for `gin.config_str`. It leaves out what it cannot read back."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_name == "_format_value" and package_of(frame) == "gin" for frame in frames)


def job_is_asking() -> bool:
    """Whether the caller was called by the job or one of its libraries, and not by JAX, Gin or the launcher."""
    frame: FrameType | None = sys._getframe(2)
    while frame and package_of(frame) in sys.stdlib_module_names and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not is_jax(frame) and not is_plumbing(frame.f_code.co_filename)

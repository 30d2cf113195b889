"""What keeps a whole job from being one program, and where in the user's code it stands."""

import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from launcher.job.code.user_files import PACKAGE, is_user_file


class Obstacle(BaseException):
    """Ends a trace. It is no `Exception`, so that the job's own handlers let it pass."""


def is_users(file: str) -> bool:
    return (is_user_file(file) or file.startswith(f"{PACKAGE}examples")) and not file.startswith("<")


def _first_users(frames: Iterable[tuple[FrameType, int]]) -> str:
    places = ((frame.f_code.co_filename, number) for frame, number in frames)
    return next(
        (f"{os.path.basename(file)}:{number}" for file, number in places if is_users(file)), "the job"
    )


def present_line() -> str:
    return _first_users(traceback.walk_stack(sys._getframe()))


def failing_line(error: BaseException) -> str:
    return _first_users(reversed(list(traceback.walk_tb(error.__traceback__))))

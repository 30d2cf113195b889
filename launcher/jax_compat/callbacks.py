"""Lets one executable call the callbacks of whichever trial is running. Importing this imports JAX.

In a shared program every callback is `CALL_BACK`, and its first operand is a number that says which one is meant.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from launcher.jax_compat.internals import private

CALLBACK_PRIMITIVES = ("debug_callback", "io_callback", "pure_callback")
RUNNERS = (
    (private("debugging.debug_callback_p"), "impl"),
    (private("callback"), "io_callback_impl"),
    (private("callback"), "pure_callback_impl"),
)
"""Where JAX keeps the functions that put each operand on a device and then run the callback."""


class Callback:
    """Has its number for as long as it is kept."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.number = function, next(_numbers) % 2**31
        _callbacks[self.number] = self


_numbers = itertools.count()
_callbacks: weakref.WeakValueDictionary[int, Callback] = weakref.WeakValueDictionary()


def _function(number: Any) -> Callable[..., Any]:
    return _callbacks[int(np.asarray(number))].function


class _CallBack:
    def __call__(self, number: Any, *operands: Any) -> Any:
        return _function(number)(*operands)


CALL_BACK = _CallBack()


def without_the_number(runner: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of `RUNNERS`. This is only for speed: putting the number on a device slows each callback by a third."""

    def run(*operands: Any, callback: Callable[..., Any], **params: Any) -> Any:
        if callback is CALL_BACK:
            callback, operands = _function(operands[0]), operands[1:]
        return runner(*operands, callback=callback, **params)

    return run

"""Stops a trace of the whole job as soon as the job does what a compiled program would not repeat exactly."""

import contextlib
import functools
import logging
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NoReturn

import jax
from jax.extend.core import jaxprs_in_params

from launcher.fuse.obstacles import Obstacle, failing_line, is_users, present_line
from launcher.jax_compat.tracing import DynamicJaxprTracer, JaxprStackFrame, frame_of
from launcher.job.process.patching import replaced

_MOST_OPERATIONS = 4000
_OUTSIDE_EVENTS = {
    "os.fork",
    "os.mkdir",
    "os.remove",
    "os.rename",
    "os.system",
    "socket.connect",
    "subprocess.Popen",
}
_BINARY = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_active: list["Guard"] = []
_set_class = vars(object)["__class__"].__set__


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class Guard:
    """Watches one trace."""

    def __init__(self) -> None:
        self.obstacle: Obstacle | None = None
        """The first one, in case the job has caught it."""
        self.numbers: dict[int, tuple[Any, Sequence[Any]]] = {}
        """By id: the tracers that would be Python numbers in an ordinary run, each with its value in every trial."""

    def stop(self, what: str) -> NoReturn:
        self.obstacle = self.obstacle or Obstacle(f"{present_line()} {what}")
        raise self.obstacle

    def number(self, tracer: Any, values: Sequence[Any]) -> Any:
        self.numbers[id(tracer)] = tracer, values
        _set_class(tracer, _Number)
        return tracer

    @contextlib.contextmanager
    def watching(self, tracer: Any) -> Iterator[None]:
        """`tracer` is any input of the trace."""
        _listen()
        _active.append(self)
        try:
            with (
                replaced(JaxprStackFrame, "add_eqn", self._counting(frame_of(tracer))),
                replaced(BaseProcess, "start", lambda *_: self.stop("starts a process")),
                replaced(logging.Handler, "handle", lambda *_: self.stop("writes to a log")),
                replaced(jax.core.Tracer, "__repr__", self._only_for_jax(jax.core.Tracer.__repr__)),
                replaced(jax.core.Tracer, "__format__", self._only_for_jax(jax.core.Tracer.__format__)),
                self._noticing_caught_errors(),
            ):
                yield
        finally:
            _active.pop()
            for number, _ in self.numbers.values():
                _set_class(number, DynamicJaxprTracer)

    def _only_for_jax(self, spell: Callable[..., str]) -> Callable[..., str]:
        """A tracer's text would go where the array's value belongs, such as into a file that is open already."""

        def method(*arguments: Any) -> str:
            if _package(sys._getframe(1)) not in ("jax", "launcher"):
                self.stop("needs real values")
            return spell(*arguments)

        return method

    @contextlib.contextmanager
    def _noticing_caught_errors(self) -> Iterator[None]:
        """A job that catches JAX's refusal to give a value goes on in a way that no real trial does."""
        errors: list[Exception] = []
        initialise = jax.errors.JAXTypeError.__init__

        def note(error: Any, message: str) -> None:
            errors.append(error)
            initialise(error, message)

        with replaced(jax.errors.JAXTypeError, "__init__", note):
            yield
        for error in errors:  # A traceback begins where the error was caught.
            if error.__traceback__ and _package(error.__traceback__.tb_frame) != "jax":
                raise self.obstacle or Obstacle(f"{failing_line(error)} needs real values")

    def _counting(self, top: Any) -> Callable[[Any, Any], None]:
        """Stands in for the method that adds an operation to a trace."""
        add, x64, total = JaxprStackFrame.add_eqn, jax.enable_x64.value, 0
        seen: set[tuple[Any, int]] = set()

        def size_inside(equation: Any) -> int:
            """This also meets the operations of a function that JAX has traced before, and does not trace again."""
            if "callback" in equation.params or equation.primitive.name == "debug_print":
                self.stop("calls Python from compiled code")
            return sum(map(size_of, jaxprs_in_params(equation.params)))

        @functools.cache
        def size_of(jaxpr: Any) -> int:
            return sum(1 + size_inside(each) for each in jaxpr.eqns)

        def add_and_count(frame: Any, equation: Any) -> None:
            nonlocal total
            add(frame, equation)
            size = size_inside(equation)
            if frame is not top:
                return
            if jax.enable_x64.value != x64:
                self.stop("changes between 32 and 64 bits")
            if jax.debug_nans.value or jax.debug_infs.value:  # One program would show only its results.
                self.stop("has JAX look for NaNs or infinities")
            # An ordinary run compiles each jitted function too, however large. Only its repetitions are new.
            total += 1 + size * ((equation.primitive, size) in seen)
            seen.add((equation.primitive, size))
            if total > _MOST_OPERATIONS:
                self.stop("is in a long Python loop")

        return add_and_count


class _Number(DynamicJaxprTracer):
    """A swept number. It may meet JAX's arrays and functions, and change its sign, which is exact.

    Any other arithmetic would be Python's or NumPy's in an ordinary run, with other precision, types and errors.
    """

    __slots__ = ()

    def __neg__(self) -> Any:
        values = _active[-1].numbers[id(self)][1]
        return _active[-1].number(super().__neg__(), list(map(operator.neg, values)))

    def __deepcopy__(self, memo: Any) -> "_Number":
        return self  # Gin copies what it passes.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this before it says no. Libraries expect tracers, but the job expects a number."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if is_users(next(frame for frame in frames if _package(frame) != "abc").f_code.co_filename):
            _refuse(self)
        return _Number


def _refuse(self: _Number, *others: Any) -> NoReturn:
    _active[-1].stop("uses a swept number outside JAX")


def _only_with_arrays(name: str) -> Callable[..., Any]:
    def method(self: _Number, other: Any) -> Any:
        if isinstance(other, jax.Array) and type(other) is not _Number:
            return getattr(DynamicJaxprTracer, name)(self, other)
        if name.endswith("mul__") and type(other) is int and abs(other) == 1:  # As Optax negates a rate.
            return self if other == 1 else -self
        return _refuse(self)

    return method


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Number, f"__{_name}__", _only_with_arrays(f"__{_name}__"))
for _name in ("abs", "invert", "pos", "round", "repr", "str", "format", "copy", "hash"):
    setattr(_Number, f"__{_name}__", _refuse)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and (
        event in _OUTSIDE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    ):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            # These keep caches of their own.
            if _package(frame) in ("jax", "importlib"):
                return
            if is_users(frame.f_code.co_filename):
                _active[-1].stop("changes a file or talks to another program")


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)

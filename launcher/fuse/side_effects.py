"""Watches a trace for what a compiled program cannot repeat for each trial."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from launcher.fuse.obstacles import (
    Obstacle,
    is_jax,
    is_users,
    job_is_asking,
    package_of,
    present_line,
)
from launcher.fuse.swept_numbers import LOOP_REMEDY, Ledger, Swept
from launcher.jax_compat.internals import private
from launcher.jax_compat.tracing import CONVERSIONS, DynamicJaxprTracer, JaxprStackFrame, trace_of
from launcher.job.process.patching import replaced

MOST_OPERATIONS = 4000
_WRITING = os.O_WRONLY | os.O_RDWR
_on_write: list[Callable[[], None]] = []


@contextlib.contextmanager
def bounded(tracer: Any, ledger: Ledger) -> Iterator[None]:
    """Stops a Python loop that unrolls into `tracer`'s trace, and an operation that the program cannot repeat."""
    add, top = JaxprStackFrame.add_eqn, trace_of(tracer).frame
    sizes: dict[Any, int] = {}
    seen: set[tuple[Any, int]] = set()
    total, x64 = 0, jax.enable_x64.value

    def size_of(params: Any) -> int:
        inner = list(jaxprs_in_params(params))
        for jaxpr in inner:
            if jaxpr not in sizes:
                sizes[jaxpr] = sum(1 + size_of(equation.params) for equation in jaxpr.eqns)
        return sum(sizes[jaxpr] for jaxpr in inner)

    def add_counting(frame: Any, equation: Any) -> None:
        nonlocal total
        add(frame, equation)
        if any("Debug" in (kind := type(effect).__name__) or "IO" in kind for effect in equation.effects):
            what = "the job prints or calls back from compiled code, which no one trial's log would get"
            raise ledger.stop(Obstacle(what, "Return the values instead.", present_line()))
        if jax.enable_x64.value and not x64 and frame is top:
            what = "the job turns on 64 bits while it runs, when the swept numbers already have 32"
            raise ledger.stop(Obstacle(what, "Set jax_enable_x64 at the top of the module.", present_line()))
        if frame is not top:
            return
        # An ordinary run compiles each jitted function too, however large. Only its repetitions are new.
        size = size_of(equation.params)
        total += 1 + size * ((equation.primitive, size) in seen)
        seen.add((equation.primitive, size))
        if total > MOST_OPERATIONS:
            what = f"a Python loop would unroll into more than {MOST_OPERATIONS} operations"
            raise ledger.stop(Obstacle(what, LOOP_REMEDY, present_line()))

    with replaced(JaxprStackFrame, "add_eqn", add_counting):
        yield


@contextlib.contextmanager
def arrays_unprintable(tracer: Any, ledger: Ledger) -> Iterator[None]:
    """Stops a job that makes text of an array which, in an ordinary run, would have had a value."""

    def guarded(name: str) -> contextlib.AbstractContextManager[None]:
        describe = getattr(DynamicJaxprTracer, name)

        def describe_or_stop(array: Any, *spec: str) -> str:
            if trace_of(array) is trace_of(tracer) and job_is_asking():
                what = "the job prints an array or makes text of it, and a traced array has no value yet"
                raise ledger.stop(Obstacle(what, "Return the array instead.", present_line()))
            return describe(array, *spec)

        return replaced(DynamicJaxprTracer, name, describe_or_stop)

    with guarded("__repr__"), guarded("__format__"):
        yield


def _giving_arrays(module: ModuleType, name: str) -> contextlib.AbstractContextManager[None]:
    """For a conversion that hands a tracer back as it came."""
    convert = getattr(module, name)

    def convert_to_array(*arguments: Any, **options: Any) -> Any:
        converted = convert(*arguments, **options)
        return converted.as_array() if type(converted) is Swept else converted

    return replaced(module, name, convert_to_array)


@contextlib.contextmanager
def arrays_as_usual() -> Iterator[None]:
    """Lets the job wait for a traced array, and makes `jnp.asarray(lr)` an array and no longer a number."""
    with contextlib.ExitStack() as stack:
        for module, name in CONVERSIONS.items():
            stack.enter_context(_giving_arrays(private(module), name))
        stack.enter_context(replaced(DynamicJaxprTracer, "block_until_ready", lambda array: array))
        yield


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _on_write or not (
        event in ("os.mkdir", "os.rename", "os.system", "subprocess.Popen")
        or (event == "open" and arguments[2] & _WRITING)
    ):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_jax(frame) or package_of(frame) == "importlib":  # They keep caches of their own.
            return
        if is_users(frame.f_code.co_filename):
            return _on_write[-1]()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)


@contextlib.contextmanager
def hearing_writes(listener: Callable[[], None]) -> Iterator[None]:
    """Calls `listener` before the job writes a file or starts a program."""
    _listen()
    _on_write.append(listener)
    try:
        yield
    finally:
        _on_write.pop()

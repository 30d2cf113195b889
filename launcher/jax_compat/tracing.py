"""The parts of JAX's tracer that `--fuse` extends. Importing this imports JAX."""

from typing import Any

import jax  # noqa: F401

from launcher.jax_compat.internals import private

DynamicJaxprTracer: Any = private("interpreters.partial_eval.DynamicJaxprTracer")
JaxprStackFrame: Any = private("interpreters.partial_eval.JaxprStackFrame")


def frame_of(tracer: Any) -> Any:
    """The `JaxprStackFrame` that collects the operations of the tracer's trace."""
    return tracer._trace.frame

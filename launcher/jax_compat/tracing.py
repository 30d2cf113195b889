"""The parts of JAX's tracer that `--fuse` extends. Importing this imports JAX."""

from typing import Any

import jax  # noqa: F401

from launcher.jax_compat.internals import private

DynamicJaxprTracer: Any = private("interpreters.partial_eval.DynamicJaxprTracer")
JaxprStackFrame: Any = private("interpreters.partial_eval.JaxprStackFrame")
CONVERSIONS = {"numpy.array_constructors": "array", "lax.lax": "_convert_element_type"}
"""By module: the functions behind `jnp.asarray` and `astype`, which hand a tracer back as it came."""


def trace_of(tracer: Any) -> Any:
    return tracer._trace

"""A traced job, compiled, and run for a chunk of trials at a time."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.fuse.swept_numbers import SPARE, SweptValues
from launcher.fuse.trace import Trace

MOST_PER_CHUNK = 64
"""Each trial of a chunk holds a lock, and so a file descriptor."""
_MOST_OUTPUT_BYTES = 2**28


def _consumers(trace: Trace) -> list[tuple[SweptValues, set[str]]]:
    """The numbers that the program takes, each with the primitives that it is given to."""
    jaxpr = trace.jaxpr.jaxpr
    names: dict[Any, set[str]] = {}
    for equation in jaxpr.eqns:
        for variable in equation.invars:
            if not isinstance(variable, Literal):
                names.setdefault(variable, set()).add(equation.primitive.name)
    for variable in jaxpr.outvars:
        if not isinstance(variable, Literal):
            names.setdefault(variable, set()).add("return")
    arguments = jaxpr.invars[-len(SPARE) :]
    variables = [(column, arguments[column.argument]) for column in trace.ledger.columns.values()]
    return [(column, names[variable]) for column, variable in variables if variable in names]


def out_of_range(trace: Trace) -> set[int]:
    """The trials with an int that the program's type cannot hold. A seed may wrap: it does in JAX too."""
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    return {
        index
        for column, primitives in _consumers(trace)
        for index, value in column.values.items()
        if type(value) is int
        and not limits.min <= value <= (2 * limits.max + 1 if primitives == {"random_seed"} else limits.max)
    }


def _is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _is_out_of_memory(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    )


class Program:
    """`per_device` is how many trials each device takes at once through `vmap`, if not what suits the backend."""

    def __init__(self, trace: Trace, trials: int, per_device: int | None = None) -> None:
        self._trace = trace
        self._columns = [column for column, _ in _consumers(trace)]
        self._dtypes = [trace.jaxpr.in_avals[column.argument - len(SPARE)].dtype for column in self._columns]
        self._devices = jax.local_devices()[: min(trials, MOST_PER_CHUNK) if self._columns else 1]
        self._per_device = per_device or self._suitable_per_device(trials)
        self._compiled: Any = None
        self._constants: list[Any] = []
        self._key_types: dict[int, Any] = {}

    def like(self, trace: Trace) -> "Program":
        """Another trace's program, in chunks of the same shape."""
        return Program(trace, len(self._devices), self._per_device)

    @property
    def size(self) -> int:
        """How many trials make a chunk."""
        return self._per_device * len(self._devices)

    def _suitable_per_device(self, trials: int) -> int:
        # On a CPU one trial already fills the arithmetic units, and `vmap` only pushes it out of the cache.
        if self._devices[0].platform == "cpu" or not self._columns:
            return 1
        output = sum(aval.size * aval.dtype.itemsize for aval in self._trace.jaxpr.out_avals)
        most = max(min(MOST_PER_CHUNK, _MOST_OUTPUT_BYTES // max(output, 1)) // len(self._devices), 1)
        share = math.ceil(trials / len(self._devices))
        # Even chunks, so that little of the last is padding.
        return math.ceil(share / math.ceil(share / most))

    def _one(self, constants: list[Any], numbers: list[Any]) -> list[Any]:
        arguments = list(SPARE)
        for column, number in zip(self._columns, numbers, strict=True):
            arguments[column.argument] = number
        outputs = jax.core.eval_jaxpr(self._trace.jaxpr.jaxpr, constants, *arguments)
        for place, aval in enumerate(self._trace.jaxpr.out_avals):
            if _is_key(aval):
                self._key_types[place] = jax.random.key_impl(outputs[place])
                outputs[place] = jax.random.key_data(outputs[place])
        return outputs

    def _many(self, constants: list[Any], numbers: list[Any]) -> list[Any]:
        if self._per_device > 1:
            return jax.vmap(self._one, (None, 0))(constants, numbers)
        outputs = self._one(constants, [number[0] for number in numbers])
        return [jax.numpy.expand_dims(output, 0) for output in outputs]

    def _compile(self) -> None:
        # The job's data goes in as arguments. As constants, XLA would copy it and try to compute with it.
        function: Any = lambda constants, numbers: self._many(constants, numbers)  # noqa: E731 (a new cache key)
        everywhere = None
        if len(self._devices) > 1:
            mesh, split = Mesh(np.array(self._devices), "trials"), PartitionSpec("trials")
            everywhere = NamedSharding(mesh, PartitionSpec())
            function = jax.shard_map(
                function, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
            )
        self._constants = jax.device_put(list(self._trace.jaxpr.consts), everywhere)
        numbers = [np.zeros(self.size, dtype) for dtype in self._dtypes]
        self._compiled = jax.jit(function).lower(self._constants, numbers).compile()

    def compile(self) -> None:
        while self._compiled is None:
            try:
                self._compile()
            except Exception as error:
                if self._per_device > 1 and _is_out_of_memory(error):
                    self._per_device //= 2
                elif self.size > 1:  # The job shards its own arrays, or uses what has no rule for `vmap`.
                    self._devices, self._per_device = self._devices[:1], 1
                else:
                    raise

    def _numbers(self, indices: Sequence[int], nudge: float) -> list[np.ndarray]:
        # A short chunk is filled up with its last trial, since another shape would be another compilation.
        padded = [*indices, *[indices[-1]] * (self.size - len(indices))]
        numbers = []
        for column, dtype in zip(self._columns, self._dtypes, strict=True):
            with np.errstate(over="ignore"):
                values = [column.values[index] for index in padded]
                number = (
                    np.array([value % 2**64 for value in values], np.uint64) if dtype.kind == "i" else values
                )
                number = np.asarray(number).astype(dtype)
                numbers.append(
                    number * dtype.type(1 + nudge * np.finfo(dtype).eps) if dtype.kind == "f" else number
                )
        return numbers

    def _chunk(self, indices: Sequence[int], nudge: float) -> list[Any]:
        outputs = jax.device_get(self._compiled(self._constants, self._numbers(indices, nudge)))
        return [
            self._result(index, [each[row, ...] for each in outputs]) for row, index in enumerate(indices)
        ]

    def _result(self, index: int, outputs: list[Any]) -> Any:
        for place, impl in self._key_types.items():
            outputs[place] = jax.random.wrap_key_data(outputs[place], impl=impl)
        return self._trace.result_of(index, outputs)

    @property
    def is_vectorised(self) -> bool:
        return self._per_device > 1

    def step_by_step(self, index: int) -> Any:
        """One trial's result with each operation compiled by itself, which rounds much as an ordinary run does."""
        numbers = [jax.numpy.asarray(number[0]) for number in self._numbers([index], 0)]
        outputs = self._one(list(self._trace.jaxpr.consts), numbers)
        return self._result(index, jax.device_get(outputs))

    @property
    def takes_floats(self) -> bool:
        return any(dtype.kind == "f" for dtype in self._dtypes)

    def run(self, indices: Sequence[int], nudge: float = 0) -> list[Any]:
        """What the job returns in these trials. `nudge` moves each float by that many units in its last place."""
        results: list[Any] = []
        while len(results) < len(indices):
            self.compile()
            try:
                results += self._chunk(indices[len(results) : len(results) + self.size], nudge)
            except Exception as error:
                if self._per_device == 1 or not _is_out_of_memory(error):
                    raise
                self._per_device, self._compiled = self._per_device // 2, None
        return results

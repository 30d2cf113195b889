"""A traced job, compiled, and run for a chunk of trials at a time."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.fuse.compare import tolerance_on
from launcher.fuse.trace import Trace

MOST_PER_CHUNK = 64
"""Each trial of a chunk holds a lock, and so a file descriptor."""
_MOST_OUTPUT_BYTES = 2**28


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
        self._dtypes = [aval.dtype for aval in trace.jaxpr.in_avals]
        self._devices = jax.local_devices()[: min(trials, MOST_PER_CHUNK)]
        self._per_device = per_device or self._suitable_per_device(trials)
        self._compiled: Any = None
        self._constants: list[Any] = []
        self._key_types: dict[int, Any] = {}

    @property
    def description(self) -> dict[str, Any]:
        """For a run's record: what it takes to build this program again."""
        inputs = [[slot.name, slot.position] for slot in self._trace.slots]
        return {"way": "whole job", "inputs": inputs, "chunk": [len(self._devices), self._per_device]}

    @property
    def tolerance(self) -> float:
        return tolerance_on(self._devices[0].platform, jax.config.values["jax_default_matmul_precision"])

    @property
    def size(self) -> int:
        """How many trials make a chunk."""
        return self._per_device * len(self._devices)

    def _suitable_per_device(self, trials: int) -> int:
        # On a CPU one trial already fills the arithmetic units, and `vmap` only pushes it out of the cache.
        if self._devices[0].platform == "cpu":
            return 1
        output = sum(aval.size * aval.dtype.itemsize for aval in self._trace.jaxpr.out_avals)
        most = max(min(MOST_PER_CHUNK, _MOST_OUTPUT_BYTES // max(output, 1)) // len(self._devices), 1)
        share = math.ceil(trials / len(self._devices))
        # Even chunks, so that little of the last is padding.
        return math.ceil(share / math.ceil(share / most))

    def _one(self, constants: list[Any], numbers: list[Any]) -> list[Any]:
        outputs = jax.core.eval_jaxpr(self._trace.jaxpr.jaxpr, constants, *numbers)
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

    def _chunk(self, indices: Sequence[int]) -> list[Any]:
        # A short chunk is filled up with its last trial, since another shape would be another compilation.
        padded = [*indices, *[indices[-1]] * (self.size - len(indices))]
        with np.errstate(over="ignore"):
            columns = zip(self._trace.slots, self._dtypes, strict=True)
            numbers = [np.array([slot.values[index] for index in padded], dtype) for slot, dtype in columns]
        outputs = list(map(np.asarray, self._compiled(self._constants, numbers)))
        return [
            self._result(index, [each[row, ...] for each in outputs]) for row, index in enumerate(indices)
        ]

    def _result(self, index: int, outputs: list[Any]) -> Any:
        for place, impl in self._key_types.items():
            outputs[place] = jax.random.wrap_key_data(outputs[place], impl=impl)
        return self._trace.result_of(index, outputs)

    def run(self, indices: Sequence[int]) -> list[Any]:
        """What the job returns in these trials."""
        results: list[Any] = []
        while len(results) < len(indices):
            self.compile()
            try:
                results += self._chunk(indices[len(results) : len(results) + self.size])
            except Exception as error:
                if self._per_device == 1 or not _is_out_of_memory(error):
                    raise
                self._per_device, self._compiled = self._per_device // 2, None
        return results

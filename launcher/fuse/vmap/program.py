"""A batch of trials as one compiled program."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.config.configuration import Configuration
from launcher.errors import UsageError
from launcher.fuse.vmap.batch_log import NO_TRIAL, BatchLog, check_sites
from launcher.fuse.vmap.evaluate import Evaluator, equations_in
from launcher.fuse.vmap.inputs import find_inputs, places_of
from launcher.fuse.vmap.memory import MOST_TRIALS, is_out_of_memory, trials_that_fit
from launcher.fuse.vmap.refusals import cannot_trace, refusal
from launcher.fuse.vmap.split import Split
from launcher.fuse.vmap.trace import trace_job
from launcher.job.current import RunContext, running
from launcher.storage.metrics import traced
from launcher.storage.metrics.run_log import RunLog
from launcher.storage.run_outputs import RunOutputs

if TYPE_CHECKING:
    from launcher.runs.run import Run

_WIDE_TYPES = ("float64", "int64", "uint64", "complex128")


def _has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def _refuse_wrong_numbers(equations: Sequence[Any], had_x64: bool, is_vmapped: bool) -> None:
    types = {str(getattr(each.aval, "dtype", "")) for equation in equations for each in equation.outvars}
    if _has_x64() != had_x64 or (not had_x64 and types.intersection(_WIDE_TYPES)):
        raise refusal(
            "the job changes jax_enable_x64 while it runs, when its inputs have their precision already.",
            "Set it at the top of the job's file",
        )
    if is_vmapped and any("rbg" in each for each in types):
        raise refusal(
            "the job uses an 'rbg' key. Under vmap, JAX would draw every trial's numbers from the first trial's key.",
            "Use JAX's default keys",
        )


@contextlib.contextmanager
def _computing() -> Iterator[None]:
    """Refuses `current_run()` to the job's own callbacks, and keeps a failure from failing later computations."""

    def refuse(attribute: str) -> None:
        context.failure = refusal(
            f"the job uses current_run().{attribute} in a callback, which cannot tell which trial has called it.",
            "Call current_run().log directly in the traced code",
        )
        raise context.failure

    with running(context := RunContext(None, 0, RunOutputs(None), on_use=refuse)):
        try:
            yield
        except Exception as error:  # `running` raises it, and has JAX forget the effects that failed with it.
            context.failure = context.failure or error


class BatchProgram:
    """Traces `function`, which takes its arguments from Gin, for configurations of one `batch_label`.

    The job must be newly imported, since a jitted function keeps the bindings that it was first traced with.
    Raises `UsageError` for a job that cannot run this way.

    Args:
        inputs: Places that are inputs even if these trials agree on them.
        size: The number of trials to compile for, if more than there are.
        devices: How many of the local devices to use at most.
        parent: What `current_run().parent` gives.
        unsigned_seed: Whether the seed is a uint32. By default it is one only if an int32 cannot hold every seed.
        opens_jits: See `Evaluator`.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        configurations: Sequence[Configuration],
        inputs: Iterable[Sequence[Any]] | None = None,
        *,
        size: int | None = None,
        devices: int | None = None,
        parent: "Run | None" = None,
        unsigned_seed: bool | None = None,
        opens_jits: bool = True,
    ) -> None:
        self._inputs, self._count = find_inputs(configurations, inputs or ()), len(configurations)
        had_x64 = _has_x64()
        if unsigned_seed is None:
            seeds = (seed for each in self._inputs if each.is_seed for seed in each.values)
            unsigned_seed = not had_x64 and max(seeds, default=0) >= 2**31
        self._unsigned_seed = unsigned_seed
        self._trace = trace_job(function, configurations[0], self._inputs, unsigned_seed, parent)
        self.usage = self._trace.usage
        self._evaluator = Evaluator(self._trace.jaxpr, opens_jits)
        check_sites(self._evaluator.sites)

        equations, wanted = equations_in(self._trace.jaxpr), max(size or 0, self._count)
        calls_back = any("callback" in each.params for each in equations)
        has_effects = any(effect is not traced.EFFECT for effect in self._trace.jaxpr.effects)
        most = 1 if calls_back or has_effects else min(devices or wanted, wanted)
        self._split = Split(jax.local_devices()[:most], wanted, logs=bool(self._evaluator.sites))
        _refuse_wrong_numbers(equations, had_x64, is_vmapped=self._split.width > 1)
        while True:
            try:
                self._constants, self._lowered = self._lower()
                break
            except Exception as error:
                if isinstance(error, UsageError) or is_out_of_memory(error):
                    raise
                if len(self._split.devices) == 1:
                    raise cannot_trace(error) from error
                # A job that shards its own arrays cannot also be split.
                self._split = replace(self._split, devices=self._split.devices[:1])

    @property
    def size(self) -> int:
        """How many trials the program computes, with the padding."""
        return self._split.size

    def printed(self, trial: int) -> str:
        """What the job printed while it was traced, and then what the computation has printed for this trial."""
        return self._trace.printed + self._evaluator.printed[trial].getvalue()

    def description(self, trial: int) -> dict[str, Any]:
        """For the `fusion` field of a trial's record: what `RepeatedTrial` needs to give the same bits."""
        return {
            "way": "vmap",
            "inputs": list(map(list, places_of(self._inputs))),
            "size": self.size,
            "devices": len(self._split.devices),
            "position": trial,
            "unsigned_seed": self._unsigned_seed,
        }

    def largest_size(self, share: float = 1.0) -> int:
        """How many trials a batch may have, up to 1,024, if this process has `share` of the machine's memory.

        This compiles the program. An answer below 1,024 is a power of two for each device, or else this very size.
        """
        shared = sum(each.nbytes for each in self._constants)
        per_device = trials_that_fit(self._compiled, self._split, shared, share)
        devices = len(self._split.devices)
        rounded = devices * 2 ** (per_device.bit_length() - 1) if per_device else 1
        return min(max(rounded, self.size if per_device * devices >= self.size else 1), MOST_TRIALS)

    def run(self, logs: Sequence[RunLog | None]) -> list[Any]:
        """What the job returns in each trial. `logs` get the trials' rows, and are left for the caller to close."""
        compiled, batch_log = self._compiled, BatchLog(self._evaluator.rows, logs)
        trials = np.full(self.size, NO_TRIAL)
        trials[: self._count] = [NO_TRIAL if log is None else index for index, log in enumerate(logs)]
        with batch_log.receiving(), _computing():
            on_device = compiled(self._constants, trials, self._numbers())
            outputs = list(map(np.asarray, jax.block_until_ready(on_device)))
            jax.effects_barrier()
        return [
            self._trace.result(trial, [each[trial, ...] for each in outputs]) for trial in range(self._count)
        ]

    def _numbers(self) -> list[np.ndarray]:
        """The padding repeats the last trial, so that it ends when that trial does."""
        padding = self.size - self._count
        with np.errstate(over="ignore"):
            return [
                np.array([*each.values, *[each.values[-1]] * padding], aval.dtype)
                for each, aval in zip(self._inputs, self._trace.jaxpr.in_avals, strict=True)
            ]

    def _lower(self) -> tuple[list[Any], Any]:
        """The constants on their devices, and the program that takes them."""
        evaluator, split = self._evaluator, self._split

        def batch(constants: list[Any], trials: Any, numbers: list[Any]) -> list[Any]:
            def one(own: Any) -> list[Any]:
                return evaluator(constants, *own)

            if split.passes > 1:
                return jax.lax.map(one, (trials, numbers), batch_size=split.width)
            if split.width > 1:
                return jax.vmap(one)((trials, numbers))
            return [
                jax.numpy.expand_dims(each, 0) for each in one((trials[0], [each[0] for each in numbers]))
            ]

        function: Any = batch
        everywhere = None
        if len(split.devices) > 1:
            mesh, by_trial = Mesh(np.array(split.devices), "trials"), PartitionSpec("trials")
            everywhere, specs = NamedSharding(mesh, PartitionSpec()), (PartitionSpec(), by_trial, by_trial)
            function = jax.shard_map(batch, mesh=mesh, in_specs=specs, out_specs=by_trial, check_vma=False)
        constants, trials = jax.device_put(evaluator.constants, everywhere), np.full(self.size, NO_TRIAL)
        return constants, jax.jit(function).lower(constants, trials, self._numbers())

    @functools.cached_property
    def _compiled(self) -> Any:
        return self._lowered.compile()

"""Traces the whole job once, with the swept numbers as its inputs."""

import contextlib
import copy
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from launcher.config import registry
from launcher.config.active import Usage, activated
from launcher.config.configuration import Configuration
from launcher.fuse.guards import Guard
from launcher.fuse.obstacles import Obstacle, failing_line
from launcher.fuse.varying_numbers import Slot, filled
from launcher.job.code import tracebacks
from launcher.job.current import RunContext, running
from launcher.job.loaded_job import Session
from launcher.job.process import reachability
from launcher.job.process.output import captured
from launcher.job.reloader import NeedsNewProcess
from launcher.seeds import generator_states, seed_generators
from launcher.storage.run_outputs import Journal


@dataclass(frozen=True)
class Trace:
    slots: Sequence[Slot]
    jaxpr: Any
    """Takes a number for each slot."""
    result: Any
    """What the job returned, with tracers in it."""
    outputs: Sequence[Any]
    """Those of its tracers that the program computes."""
    numbers: Mapping[int, tuple[Any, Sequence[Any]]]
    """See `Guard.numbers`. One that the job returns is saved as it was typed."""
    usage: Usage

    def result_of(self, index: int, outputs: Sequence[Any]) -> Any:
        """What the job returns in one trial. Unlike JAX's flattening, a copy keeps any container as it was."""
        values = {id(tracer): value for tracer, value in zip(self.outputs, outputs, strict=True)}
        values.update({key: column[index] for key, (_, column) in self.numbers.items()})
        return copy.deepcopy(self.result, values)

    def python_part_of(self, index: int) -> Any:
        """The result without what the program computes."""
        return self.result_of(index, [None] * len(self.outputs))


def _tracers_in(value: Any) -> list[Any]:
    found = {}

    def is_end(item: Any) -> bool:
        if issubclass(type(item), jax.core.Tracer):
            found[id(item)] = item
        return id(item) in found or issubclass(type(item), type | ModuleType | FunctionType | jax.Device)

    for _ in reachability.reachable([[value]], is_end):
        pass
    return list(found.values())


def _traced(session: Session, configuration: Configuration, slots: Sequence[Slot], guard: Guard) -> Trace:
    parts: list[Any] = []

    def on_use(attribute: str) -> None:
        if attribute != "key":
            guard.stop(f"uses current_run().{attribute}")

    def call(*tracers: Any) -> list[Any]:
        values = dict(zip(slots, tracers, strict=True))
        seed = next((values[slot] for slot in slots if slot.key is None), configuration.seed)
        with activated(filled(configuration, values)) as usage:
            supplied = registry.TABLES["calls"]()
            with running(RunContext(None, seed, Journal(None), on_use=on_use)), guard.watching(tracers[0]):
                for slot, tracer in values.items():
                    guard.number(tracer, slot.values)
                result = session.function()
        own_bindings = [
            value
            for call, arguments in supplied.items()
            for name, value in arguments.items()
            if type(usage.calls[call][name]) is not registry.Key
        ]
        if _tracers_in(own_bindings):
            raise Obstacle("the job binds a swept value in Gin itself")
        outputs = [tracer for tracer in _tracers_in(result) if id(tracer) not in guard.numbers]
        parts.extend([result, outputs, guard.numbers, usage])
        return outputs

    trace = Trace(slots, jax.make_jaxpr(call)(*(slot.values[0] for slot in slots)), *parts)
    with contextlib.suppress(Exception):
        if not _tracers_in(trace.python_part_of(0)):
            return trace
    raise Obstacle("the result is of a type that cannot be copied")


def trace_job(session: Session, configuration: Configuration, slots: Sequence[Slot]) -> Trace:
    """`configuration` is that of any of the trials that `slots` tell apart. Raises `Obstacle`."""
    limit = np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
    if any(type(value) is int and abs(value) > limit for slot in slots for value in slot.values):
        raise Obstacle("a swept integer is too large for JAX's default type")
    guard, settings = Guard(), dict(jax.config.values)
    seed_generators(configuration.seed)
    states = generator_states()
    with tempfile.NamedTemporaryFile(prefix="launcher-") as log:
        try:
            with captured(Path(log.name), echo=False):
                trace = _traced(session, configuration, slots, guard)
        except (KeyboardInterrupt, NeedsNewProcess, Obstacle):
            raise
        except BaseException as error:
            line = failing_line(tracebacks.original(error))
            raise guard.obstacle or Obstacle(f"{line} needs real values") from None
        if guard.obstacle:
            raise guard.obstacle
        if log.read(1):
            raise Obstacle("the job prints")
    if changed := [name for name in settings if jax.config.values[name] != settings[name]]:
        raise Obstacle(f"the job changes {changed[0]}")
    if generator_states() != states and any(slot.key is None for slot in slots):
        raise Obstacle("the job draws from a global random generator")
    return trace

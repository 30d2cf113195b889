"""One try at tracing the job for a set of trials."""

import contextlib
import copy
import inspect
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import jax

from launcher.config import registry
from launcher.config.active import Usage, activated
from launcher.config.configuration import Configuration
from launcher.fuse import side_effects
from launcher.fuse.obstacles import Obstacle, line_of, present_line
from launcher.fuse.swept_numbers import SPARE, Ledger, SweptValues
from launcher.fuse.varying_numbers import Slot, filled
from launcher.jax_compat.tracing import DynamicJaxprTracer
from launcher.job.code import tracebacks
from launcher.job.current import RunContext, running
from launcher.job.loaded_job import Session
from launcher.job.process import reachability
from launcher.job.process.output import captured
from launcher.job.process.patching import replaced
from launcher.seeds import generator_states, seed_generators
from launcher.storage.results.tree import to_tree
from launcher.storage.results.write import leaves
from launcher.storage.run_outputs import Journal


class NeedsExactText(Obstacle):
    """The text of a swept number went somewhere other than the log."""

    def __init__(self) -> None:
        super().__init__("the job makes text of a swept number", "Return the number itself.")


@dataclass
class Trace:
    """The outcome of tracing the job once. Without an `error`, `jaxpr` computes the trials in `ledger.members`."""

    ledger: Ledger
    error: BaseException | None = None
    jaxpr: Any = None
    result: Any = None
    """What the job returned, with tracers in it."""
    outputs: list[Any] = field(default_factory=list)
    """Those of its tracers that the program computes."""
    numbers: dict[int, SweptValues] = field(default_factory=dict)
    """The others, by id: swept numbers, and what Python made of them."""
    usage: Usage = field(default_factory=Usage)
    printed: str = ""
    wrote_at: str | None = None
    """The line at which the job first wrote a file or started a program."""
    seconds: float = 0
    """How long the job's Python code took."""

    def result_of(self, index: int, outputs: Sequence[Any]) -> Any:
        """What the job returns in one trial. Unlike JAX's flattening, a copy keeps any container as it was."""
        values = {id(tracer): value for tracer, value in zip(self.outputs, outputs, strict=True)}
        values.update({key: column.values[index] for key, column in self.numbers.items()})
        # Not through `deepcopy`'s own memo, which some classes do not pass on.
        with replaced(DynamicJaxprTracer, "__deepcopy__", lambda tracer, _: values[id(tracer)]):
            return copy.deepcopy(self.result)

    def python_part_of(self, index: int) -> Any:
        """The result without what the program computes."""
        return self.result_of(index, [None] * len(self.outputs))

    def log_of(self, index: int) -> str:
        text = self.printed
        for stand_in, texts in self.ledger.texts.items():
            text = text.replace(stand_in, texts[index])
        return text


def definition_line(session: Session) -> str:
    code = getattr(inspect.unwrap(session.function), "__code__", None)
    return line_of(code.co_filename, code.co_firstlineno) if code else ""


def _is_tracer(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def _tracers_in(value: Any) -> list[Any]:
    found = {}

    def is_end(item: Any) -> bool:
        if _is_tracer(item):
            found[id(item)] = item
        return id(item) in found or issubclass(type(item), type | ModuleType | FunctionType | jax.Device)

    for _ in reachability.reachable([[value]], is_end):
        pass
    return list(found.values())


@contextlib.contextmanager
def _whole_tracebacks() -> Iterator[None]:
    """JAX's own frames show which value it stumbled over."""
    before = jax.config.values["jax_traceback_filtering"]
    jax.config.update("jax_traceback_filtering", "off")
    try:
        yield
    finally:
        jax.config.update("jax_traceback_filtering", before)


class _Try:
    def __init__(
        self,
        session: Session,
        configuration: Configuration,
        slots: Sequence[Slot],
        ledger: Ledger,
        fold: bool,
    ) -> None:
        self._session, self._slots, self._fold = session, slots, fold
        self._configuration, self._ledger = configuration, ledger
        self.trace = Trace(ledger)

    def _on_use(self, attribute: str) -> None:
        if attribute != "key":
            what = f"the job uses current_run().{attribute}, which belongs to one trial"
            raise self._ledger.stop(Obstacle(what, "Return the values instead.", present_line()))

    def _on_write(self) -> None:
        self.trace.wrote_at = self.trace.wrote_at or present_line()
        if self._ledger.texts:
            raise self._ledger.stop(NeedsExactText())
        self._ledger.exact_text = True

    def _call(self, *spare: Any) -> list[Any]:
        ledger, trace = self._ledger, self.trace
        ledger.open(spare)
        values = {
            slot: ledger.number(dict(enumerate(slot.values)), frozenset([slot])) for slot in self._slots
        }
        seed = next((values[slot] for slot in values if slot.key is None), self._configuration.seed)
        with contextlib.ExitStack() as stack:
            configuration = filled(self._configuration, values)
            trace.usage = stack.enter_context(activated(configuration))
            self._supplied = registry.TABLES["calls"]()
            stack.enter_context(running(RunContext(None, seed, Journal(None), on_use=self._on_use)))
            stack.enter_context(side_effects.bounded(spare[0], ledger))
            stack.enter_context(side_effects.arrays_unprintable(spare[0], ledger))
            stack.enter_context(side_effects.arrays_as_usual())
            stack.enter_context(side_effects.hearing_writes(self._on_write))
            if self._fold:
                stack.enter_context(jax.ensure_compile_time_eval())
            start = time.monotonic()
            trace.result = self._session.function()
            trace.seconds = time.monotonic() - start
        for tracer in _tracers_in(trace.result):
            if column := ledger.columns.get(id(tracer)):
                trace.numbers[id(tracer)] = column
            else:
                trace.outputs.append(tracer)
        return trace.outputs

    def _obstacle(self, what: str, remedy: str) -> Obstacle:
        return Obstacle(what, remedy, definition_line(self._session))

    def _make_jaxpr(self) -> None:
        settings = dict(jax.config.values)
        try:
            self.trace.jaxpr = jax.make_jaxpr(self._call)(*SPARE)
        finally:
            self._ledger.close()
            if changed := [name for name in settings if jax.config.values[name] != settings[name]]:
                what = f"the job changes {changed[0]} while it runs"
                self._ledger.obstacle = self._obstacle(what, "Set it at the top of the module.")

    def _keep_one_seed(self) -> None:
        obstacle = self._obstacle(
            "the job draws from NumPy's or Python's global generator, and too few trials share a seed",
            "Draw from jax.random with the seed, or from np.random.default_rng(0) for data that stays the same.",
        )
        for slot in self._slots:
            if slot.key is None:
                self._ledger.keep_alike(slot.values.__getitem__, lambda: obstacle)

    def _check_result(self) -> None:
        trace, texts = self.trace, self._ledger.texts
        own_bindings = [
            value
            for call, arguments in self._supplied.items()
            for name, value in arguments.items()
            if type(trace.usage.calls[call][name]) is not registry.Key
        ]
        if _tracers_in(own_bindings):
            raise self._obstacle("the job binds a traced value in Gin itself", "Pass it as an argument.")
        result = trace.python_part_of(self._ledger.members[0])
        if texts:
            stored = leaves(to_tree(result, pack_lists=True)[0])
            kept = str([(name, leaf.dtype.kind == "O" and leaf.array.tolist()) for name, leaf in stored])
            if any(text in kept or text not in trace.printed for text in texts):
                raise NeedsExactText

    def run(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="launcher-") as log, _whole_tracebacks():
            seed_generators(self._configuration.seed)
            states = generator_states()
            with captured(Path(log.name), echo=False):
                self._make_jaxpr()
            self.trace.printed = log.read().decode(errors="backslashreplace")
        if generator_states() != states:
            self._keep_one_seed()
        self._check_result()


def trace_job(
    session: Session,
    configuration: Configuration,
    slots: Sequence[Slot],
    ledger: Ledger,
    *,
    fold: bool,
) -> Trace:
    """Traces the job in the first member's `configuration`, with `slots` as swept numbers.

    With `fold`, what depends on no swept number is computed on the spot, so that Python can look at it.
    """
    attempt = _Try(session, configuration, slots, ledger, fold)
    trace = attempt.trace
    try:
        attempt.run()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        trace.error = tracebacks.original(error)
    trace.error = ledger.obstacle or trace.error
    return trace

"""Runs a group of trials inside a worker, as one program if the whole job can be one.

The other trials are returned, to run one by one. In a worker of a fused sweep those share their compiled programs.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher.fuse.obstacles import Obstacle
from launcher.fuse.varying_numbers import ends_of, find_slots, partition
from launcher.jax_compat import sharing
from launcher.jax_compat.internals import is_imported
from launcher.job.process import compile_clock
from launcher.job.reloader import NeedsNewProcess
from launcher.job.runner import TrialRunner
from launcher.runs.events import Preparing, Returned, Task

if TYPE_CHECKING:
    from launcher.fuse.compare import Stored
    from launcher.fuse.program import Program
    from launcher.fuse.trace import Trace

_LEAST_FUSED = 2
_SECONDS_OF_A_LONG_CHECK = 1.0
_PREPARING = Preparing("--fuse: trials run one by one, because while the whole job was being compiled")
_WHOLE = "--fuse: the whole job runs as one compiled program."
_SHARED = "--fuse: each trial runs the job's Python, and they share its compiled programs"


def run_task(runner: TrialRunner, task: Task) -> None:
    """For any task of a sweep. Only a fused one has groups, or shares programs."""
    if not task.fuse:
        runner.run_task(task)
        if sharing.is_on():
            runner.say(f"{_SHARED} ({task.obstacle})." if task.obstacle else f"{_SHARED}.")
        elif sharing.is_wanted() and not is_imported():
            runner.say("--fuse has no effect on a job that does not use JAX.")
        return
    try:
        runner.job.fresh(task.trials[0].point)
        group = _Group(runner, task)
    except NeedsNewProcess:
        return runner.send(Returned((task,)))
    group.run()
    runner.job.unload()


class _Group:
    """Trials go by their index in the task. Each leaves `_open` once: it is run, or returned."""

    def __init__(self, runner: TrialRunner, task: Task) -> None:
        self._runner, self._task = runner, task
        self._configurations = [runner.plan(trial).configuration for trial in task.trials]
        self._slots = find_slots(self._configurations)
        self._open = dict.fromkeys(range(len(task.trials)))

    def run(self) -> None:
        why = ""
        groups: Iterable[Sequence[int]] = ()
        try:
            groups = self._fuse()
        except (Obstacle, NeedsNewProcess) as obstacle:
            why = str(obstacle)
        tasks = []
        for group in groups:
            if len(group) >= _LEAST_FUSED:
                tasks.append(replace(self._task, trials=tuple(self._task.trials[index] for index in group)))
                self._open = {index: None for index in self._open if index not in group}
        tasks += [Task((self._task.trials[index],), obstacle=why) for index in self._open]
        if tasks:
            self._runner.send(Returned(tuple(tasks)))

    def _fuse(self) -> Iterable[Sequence[int]]:
        """Returns the sets of trials that are still open, and worth another try."""
        ends = ends_of(self._slots) if self._task.check else []
        if len(self._open) - len(ends) < _LEAST_FUSED or not self._slots:
            return ()
        if self._task.compile_first and ends and sharing.is_on():
            with contextlib.suppress(Obstacle), self._preparing():
                self._compile()
        # A job that imports JAX only when it is called may want to configure it first.
        references = self._references(ends or ([] if sharing.is_on() else [0]))
        if not sharing.is_on():
            return ()
        try:
            with self._preparing():
                trace, program = self._compile()
        except Obstacle:
            # An int often sets a shape or a length, and then the trials that agree on it can still be one program.
            ints = [slot for slot in self._slots if type(slot.values[0]) is int and slot.name != "seed"]
            groups = partition(self._open, lambda index: tuple(slot.values[index] for slot in ints))
            if not ints or not any(map(self._is_worth_tracing, groups)):
                raise
            return groups
        for index in ends:
            with self._preparing():
                _check(trace, program, index, references[index])
        return [self._run_all(trace, program)]

    def _is_worth_tracing(self, indices: Sequence[int]) -> bool:
        slots = find_slots([self._configurations[index] for index in indices])
        return len(indices) - len(ends_of(slots)) * self._task.check >= _LEAST_FUSED

    def _references(self, indices: Sequence[int]) -> dict[int, "Stored"]:
        """Runs these trials for good, with real numbers, and returns their results."""
        references: dict[int, Stored] = {}
        arithmetic = tracing = 0.0

        def keep(result: Any) -> None:
            nonlocal arithmetic, tracing
            tracing = compile_clock.read().all_seconds - before
            arithmetic = time.monotonic() - start - tracing
            if sharing.is_on():
                from launcher.fuse.compare import stored

                references[index] = stored(result)

        for index in indices:
            start, before = time.monotonic(), compile_clock.read().all_seconds
            if self._runner.is_spent or not self._runner.run(self._task.trials[index], keep):
                raise Obstacle("the job needs a new process for each trial")
            del self._open[index]
            if index not in references:
                raise Obstacle("a trial at an end of the swept range gave no result")
        # One program spares each trial its tracing, and the check repeats the arithmetic of these trials.
        # The last of them shows both, since its programs were compiled already.
        cost = len(indices) * arithmetic * self._task.check
        if cost > max(_SECONDS_OF_A_LONG_CHECK, len(self._open) * tracing):
            raise Obstacle("the trials are too long to gain from being one program")
        return references

    def _compile(self) -> tuple["Trace", "Program"]:
        from launcher.fuse.program import Program
        from launcher.fuse.trace import trace_job

        runner = self._runner
        session = runner.job.fresh(self._task.trials[0].point)
        # Anew: the values in a plan belong to the import that made it.
        plan = runner.plan(self._task.trials[0])
        runner.note_trace()
        with runner.job.running():
            trace = trace_job(session, plan.configuration, self._slots)
            # Inside, since this may be what starts JAX's backend, and that must not fall back to the CPU.
            program = Program(trace, len(self._open))
            runner.send(_PREPARING)
            program.compile()
        return trace, program

    def _run_all(self, trace: "Trace", program: "Program") -> list[int]:
        from launcher.fuse.batches import Member, run_batches

        self._runner.say(_WHOLE)
        trials = self._task.trials
        members = [Member(index, trials[index], self._runner.plan(trials[index])) for index in self._open]
        self._open = {member.index: None for member in run_batches(self._runner, trace, program, members)}
        return list(self._open)

    @contextlib.contextmanager
    def _preparing(self) -> Iterator[None]:
        self._runner.send(_PREPARING)
        try:
            yield
        except Exception as error:
            self._runner.retire()  # The device may refuse all further work.
            raise Obstacle(f"as one program the job fails with {type(error).__name__}") from None


def _check(trace: "Trace", program: "Program", index: int, reference: "Stored") -> None:
    from launcher.fuse.compare import difference, stored

    # The last of a full chunk, where a generator that `vmap` treats differently would show.
    result = stored(program.run([index] * program.size)[-1])
    if found := difference(reference, result, stored(trace.python_part_of(index)), program.tolerance):
        raise Obstacle(f"as one program the job gives another result: {found}")

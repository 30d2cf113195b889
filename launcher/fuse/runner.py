"""Runs a fused task inside a worker: traces the job, checks the program, and returns the trials that cannot use it."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher.config.configuration import Configuration
from launcher.fuse.obstacles import Obstacle
from launcher.fuse.varying_numbers import Slot, find_slots, least_alike
from launcher.job.loaded_job import Session
from launcher.job.reloader import NeedsNewProcess
from launcher.job.runner import TrialRunner
from launcher.runs.events import Preparing, Returned, Task

if TYPE_CHECKING:
    from launcher.fuse.compare import Stored
    from launcher.fuse.program import Program
    from launcher.fuse.trace import Trace

_LEAST_PER_WORKER = 4
_MOST_CHECK_TRIALS = 3
_SECONDS_OF_A_LONG_TRIAL = 0.5
_PREPARING = Preparing("--fuse: trials run the ordinary way, because while fusing them")


@functools.cache
def _compile_times() -> list[float]:
    """The lengths of JAX's traces and compilations, from the first call on."""
    import jax.monitoring

    times: list[float] = []

    def note(event: str, duration_secs: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            times.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note)
    return times


def run_fused(runner: TrialRunner, task: Task) -> None:
    try:
        runner.job.fresh()
        fused = _FusedRunner(runner, task)
    except NeedsNewProcess:
        return runner.send(Returned((task,)))
    fused.run()
    runner.job.unload()


class _FusedRunner:
    """Trials go by their index in the task. Each leaves `_open` once: it is run, or returned."""

    def __init__(self, runner: TrialRunner, task: Task) -> None:
        self._runner, self._task, self._say = runner, task, runner.say
        self._plans = [runner.plan(trial) for trial in task.trials]
        self._open = dict.fromkeys(range(len(task.trials)))
        # One ordinary trial and one fused would compile as often as two ordinary ones.
        self._least = 3 if task.check else 2

    def _return(self, groups: Iterable[Sequence[int]], **changes: Any) -> None:
        """Returns each group as a task to fuse, or if it is too small for that as ordinary trials."""
        tasks: list[Task] = []
        for group in groups:
            own = tuple(self._task.trials[index] for index in group)
            for index in group:
                del self._open[index]
            if len(own) >= self._least:
                workers = max(round(self._task.workers * len(own) / len(self._task.trials)), 1)
                tasks.append(replace(self._task, trials=own, **{"workers": workers, **changes}))
            else:
                tasks += Returned.singly(own).tasks
        if tasks:
            self._runner.send(Returned(tuple(sorted(tasks, key=lambda task: not task.fuse))))

    def run(self) -> None:
        was_warm, may_fuse_rest = self._runner.job.is_warm, False
        try:
            may_fuse_rest = self._fuse()
        except NeedsNewProcess as reason:
            may_fuse_rest = was_warm
            if not was_warm:  # A new process would fare no better.
                self._say(f"--fuse: trials run the ordinary way, because {reason}.")
        except Obstacle as obstacle:
            self._say(obstacle.message())
        self._return([list(self._open)] if may_fuse_rest else [[index] for index in self._open])

    def _run_ordinary(self, index: int) -> "Stored | None":
        """Runs a trial for good. Returns its result, if it has one."""
        results = []

        def keep(result: Any) -> None:
            if "jax" in sys.modules:
                from launcher.fuse.compare import stored

                results.append(stored(result))

        if not self._runner.is_spent and self._runner.run(self._task.trials[index], keep):
            del self._open[index]
        return results[0] if results else None

    def _fuse(self) -> bool:
        """Returns whether the trials that are still open afterwards are worth fusing in another process."""
        # A job that imports JAX itself may want to configure it first.
        if "jax" not in sys.modules:
            self._run_ordinary(next(iter(self._open)))
            if self._runner.is_spent:
                return False
        if "jax" not in sys.modules:
            raise Obstacle("the job does not use JAX", "Leave --fuse out.")
        indices = list(self._open)
        if len(indices) < self._least:
            self._say(f"--fuse: groups of fewer than {self._least} trials run the ordinary way.")
            return False
        slots = find_slots([self._plans[index].configuration for index in indices])
        return self._run_traced(self._trace(indices, slots), indices, slots)

    def _trace(self, indices: list[int], slots: list[Slot]) -> "Trace":
        runner = self._runner
        runner.note_trace()
        first = self._task.trials[indices[0]]

        @contextlib.contextmanager
        def new_import() -> Iterator[tuple[Session, Configuration]]:
            session, configuration = runner.job.fresh(), runner.plan(first).configuration
            with runner.job.running():
                yield session, configuration

        with self._preparing():
            # In here, since it uses private names of JAX's, which a later release may lack.
            from launcher.fuse.retrace import TraceSearch

            self._search = TraceSearch(new_import, len(indices), slots, self._least)
            trace = self._search.run()
        self._return([indices[member] for member in other] for other in trace.ledger.others)
        if trace.error:
            raise trace.error
        if trace.ledger.stragglers:
            self._say(trace.ledger.stragglers.message())
        if trace.wrote_at is not None:
            self._say(
                "--fuse: the job writes a file or starts a program, which happens when it is traced and not for "
                f"each trial.\n{trace.wrote_at}"
            )
        return trace

    def _run_traced(self, trace: "Trace", indices: list[int], slots: list[Slot]) -> bool:
        """From here on a member is a trial's place in `indices`, as it is to the trace."""
        from launcher.fuse.batches import Member, run_batches
        from launcher.fuse.program import Program, out_of_range

        misfits = out_of_range(trace)
        if misfits.intersection(trace.ledger.members):
            self._say("--fuse: trials with an integer too large for JAX's default type run the ordinary way.")
            self._return([indices[member]] for member in trace.ledger.members if member in misfits)
        members = [member for member in trace.ledger.members if member not in misfits]
        if len(members) < self._least:
            return False
        workers = round(self._task.workers * len(members) / len(self._task.trials))
        count = max(min(workers, len(members) // _LEAST_PER_WORKER), 1)
        # Interleaved, since cost often grows along a swept axis.
        shares = ([indices[member] for member in members[start::count]] for start in range(1, count))
        self._return(shares, workers=1, compile_first=True)
        members = members[::count]

        program = Program(trace, len(members))
        if self._task.compile_first or not self._task.check:
            with self._preparing():
                program.compile()
        if self._task.check:
            candidates = least_alike(slots, members, to=trace.ledger.members[0])
            # The program may call the functions of the import that was traced.
            with self._runner.job.set_aside():
                reference = self._reference(trace, candidates, indices)
            if reference is None:
                return False
            with self._preparing():
                self._check(trace, program, *reference)
        members = [member for member in members if indices[member] in self._open]
        ours = [Member(m, self._task.trials[indices[m]], self._plans[indices[m]]) for m in members]
        unstarted = run_batches(self._runner, trace, program, ours)
        self._open = {indices[member.index]: None for member in unstarted}
        self._task = replace(self._task, workers=1)
        return True

    @contextlib.contextmanager
    def _preparing(self) -> Iterator[None]:
        self._runner.send(_PREPARING)
        try:
            yield
        except Exception as error:
            self._runner.retire()  # The device may refuse all further work.
            cause = str(error).partition("\n")[0]
            what = f"fusing failed with {type(error).__name__}: {cause:.200}"
            raise Obstacle(what, "Leave --fuse out.") from None

    def _reference(
        self, trace: "Trace", candidates: list[int], indices: list[int]
    ) -> "tuple[int, Stored] | None":
        """Runs a trial the ordinary way, for its result. None if the rest had better run that way too."""
        from launcher.fuse.compare import is_finite

        reference, times = None, _compile_times()
        for count, member in enumerate(candidates[:_MOST_CHECK_TRIALS]):
            times.clear()
            start = time.monotonic()
            result = self._run_ordinary(indices[member])
            overhead = sum(times) + trace.seconds
            arithmetic = time.monotonic() - start - overhead
            if result is None:
                continue
            telling = is_finite(result)  # Two runs that have both diverged agree on nothing of interest.
            if telling or reference is None:
                reference = member, result
            # Fusing spares each trial its Python and its compiling, and the check costs one trial's arithmetic.
            # How much of the former there is to spare shows only once the first trial has filled the caches.
            is_long = arithmetic > _SECONDS_OF_A_LONG_TRIAL
            if is_long and count and (len(self._open) - 1) * overhead < arithmetic:
                self._say("--fuse: trials run the ordinary way, because nearly all their time is arithmetic.")
                return None
            if (telling and (count or not is_long)) or len(self._open) <= 1:
                break
        if reference is None:
            self._say("--fuse: trials run the ordinary way, because none gave a result to check against.")
        return reference

    def _check(self, trace: "Trace", program: "Program", member: int, ordinary: "Stored") -> None:
        from launcher.fuse.check import check_program
        from launcher.fuse.trace import definition_line

        @contextlib.contextmanager
        def again() -> Iterator["Trace"]:
            with self._runner.job.set_aside():
                yield self._search.again()

        found = check_program(trace, program, member, ordinary, again, lambda: self._runner.send(_PREPARING))
        if found.fault:
            raise Obstacle(
                f"a fused trial differed from its ordinary run: {found.fault}",
                "The result must depend only on the bindings and the seed: not on the clock, an unseeded "
                "generator, type(), or a try/except around an array.",
                definition_line(self._runner.job.session),
            )
        if found.amplified:
            self._say(
                f"--fuse: rounding shows in the result, so in a fused trial {found.amplified} than in an ordinary "
                "one, as on another machine. Leave --fuse out to get the same digits."
            )

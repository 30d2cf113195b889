"""What a sweep says before it starts."""

from collections import Counter

from launcher.errors import say
from launcher.sweeps.planner import Planner, SweepPlan
from launcher.sweeps.progress import describe_point


def announce(plan: SweepPlan, planner: Planner) -> None:
    to_run = {trial.id for trial in plan.trials if plan.states[trial.id] != "queued"}
    if planner.options.dry_run:
        for id, point in plan.points.items():
            action = "run" if id in to_run else "skip"
            print(f"{id}  {action:4}  {plan.states[id]:11}  {describe_point(point)}")
    states = (plan.states[id] for id in to_run)
    again = Counter("done before" if state == "done" else state for state in states if state != "new")
    detail = f" ({', '.join(f'{count} {state}' for state, count in sorted(again.items()))})" if again else ""
    total = len(plan.points)
    queued = sum(state == "queued" for state in plan.states.values())
    pruned = sum(state == "pruned" and id not in to_run for id, state in plan.states.items())
    done = "" if again["done before"] else f"{total - len(to_run) - queued - pruned} already done, "
    done += f"{pruned} pruned, " if pruned else ""
    say(
        f"{total} trial{'' if total == 1 else 's'} in {planner.output_dir}: {done}"
        f"{f'{queued} still queued, ' if queued else ''}{len(to_run)} to run{detail}."
        f"{f' {planner.backend.description}' if to_run else ''}".rstrip()
    )
    if stale := sum(state == "stale" and id not in to_run for id, state in plan.states.items()):
        say(
            f"{stale} of the results {'is' if stale == 1 else 'are'} stale: {', '.join(sorted(plan.changed)[:5])} "
            "changed since. Add --rerun stale to redo them."
        )

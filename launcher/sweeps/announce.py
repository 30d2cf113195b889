"""What a sweep says, and asks, before it starts."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import say
from launcher.study.values import counted
from launcher.sweeps.consent import (
    MOST_SECONDS_UNASKED,
    accept_text,
    changes_text,
    require_consent,
    rerun_text,
    time_text,
)
from launcher.sweeps.earlier_work import EarlierWork, study_to_redo_first
from launcher.sweeps.planner import Planner, SweepPlan
from launcher.sweeps.progress import describe_point
from launcher.sweeps.unreceived import check_received


def announce(plan: SweepPlan, planner: Planner) -> None:
    """Raises `UsageError` if finished trials have not received their values."""
    check_received([plan.earlier[id].record for id in plan.left("done")], planner)
    to_run = {trial.id for trial in plan.trials if plan.states[trial.id] != "queued"}
    if planner.options.dry_run:
        for id, point in plan.points.items():
            action = "run" if id in to_run else "skip"
            print(f"{id}  {action:4}  {plan.states[id]:11}  {describe_point(point)}")
    states = (plan.states[id] for id in to_run)
    again = Counter("done before" if state == "done" else state for state in states if state != "new")
    detail = f" ({', '.join(f'{count} {state}' for state, count in sorted(again.items()))})" if again else ""
    left = Counter(state for id, state in plan.states.items() if id not in to_run)
    parts = [] if again["done before"] else [f"{left['done']} already done"]
    names = {"pruned": "pruned", "stale": "left stale", "queued": "still queued"}
    parts += [f"{left[state]} {name}" for state, name in names.items() if left[state]]
    say(
        f"{counted(len(plan.points), 'trial')} in {planner.output_dir}: "
        f"{', '.join([*parts, f'{len(to_run)} to run'])}{detail}."
        f"{f' {planner.backend.description}' if to_run else ''}".rstrip()
    )
    if reopened := len(plan.reopened & to_run):
        say(
            f"Judging {counted(reopened, 'pruned trial')} again, since the runs that did better are stale or gone."
        )
    _say_what_stays_stale(plan, planner)


def _stale_text(stale: Sequence[EarlierWork]) -> str:
    changes = {name for work in stale for name in work.changes}
    unfinished = sum(work.record.status not in ("done", "pruned") for work in stale if work.record)
    return (
        f"{counted(len(stale), 'trial')} {'is' if len(stale) == 1 else 'are'} stale"
        f"{f' ({unfinished} unfinished)' if unfinished else ''}: {changes_text(changes)}."
    )


def _say_what_stays_stale(plan: SweepPlan, planner: Planner) -> None:
    if stale := [plan.earlier[id] for id in plan.left("stale")]:
        say(f"{_stale_text(stale)} With {rerun_text('none')}, stale trials are neither redone nor resumed.")
    staleness, first = planner.staleness(), Counter[Path]()
    studies: dict[str, Path | None] = {}
    for work in (plan.earlier[id] for id in plan.left("done", "pruned")):
        if work.record and (parent := work.record.parent):
            if parent.dir not in studies:
                studies[parent.dir] = study_to_redo_first(work.place, work.record, staleness)
            first.update(filter(None, [studies[parent.dir]]))
    for study, count in first.items():
        say(
            f"{counted(count, 'trial')} {'is' if count == 1 else 'are'} made from stale runs. "
            f"Redo {study} first, and each later stage after it."
        )


def confirm(
    planner: Planner,
    redone: Sequence[EarlierWork],
    replaced: Sequence[EarlierWork] = (),
    of_other_shards: Sequence[str] = (),
) -> None:
    """Says how long the stale work took, and asks if that is long. A search has new settings for those `replaced`."""
    whole = 0.0
    for stale, fate in (
        (redone, "will start again from the beginning"),
        (replaced, "will be superseded by new settings"),
    ):
        if stale:
            whole += (seconds := sum(work.seconds for work in stale))
            took = "It took {}" if len(stale) == 1 else "They took {} in all"
            say(f"{_stale_text(stale)} {took.format(time_text(seconds))}, and {fate}.")
    if not (redone or replaced) or planner.options.rerun not in (None, "pruned"):
        return
    # Each shard would otherwise redo its own few minutes of a sweep that took days.
    if others := [work for work in planner.look(of_other_shards).values() if work.state == "stale"]:
        whole += sum(work.seconds for work in others)
        say(f"With those of the other shards, the stale trials took {time_text(whole)}.")
    if not planner.options.dry_run:
        changes = {name for work in (*redone, *replaced) for name in work.changes}
        remedies = (
            f"Add {rerun_text('stale')} to go ahead, or {rerun_text('none')} to leave the stale trials."
            f"{accept_text(planner.job, planner.output_dir, changes)}"
        )
        require_consent(whole, "Search again?" if replaced else "Redo the stale trials?", remedies)
    elif whole > MOST_SECONDS_UNASKED:
        say(f"The sweep will ask first, unless it has {rerun_text('stale')}.")

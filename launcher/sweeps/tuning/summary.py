"""The summary that ends a sweep with an aim: the best setting, or a table of each group's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from launcher.errors import UsageError
from launcher.job.pruning.summary import pruning_summary
from launcher.runs.record import Record
from launcher.runs.stale.staleness import Staleness
from launcher.study.ranking.winner import Contender, why_no_winner
from launcher.study.values import is_finite, listing, printable
from launcher.sweeps.earlier_work import earlier_work
from launcher.sweeps.planner import Planner
from launcher.sweeps.tuning.candidates import (
    Candidate,
    TunedGroup,
    comparable_parts,
    finalists,
    values_text,
    why_apart,
)
from launcher.sweeps.tuning.edges import edges
from launcher.sweeps.tuning.importance import importances
from launcher.sweeps.tuning.scores import Score, mean_score, no_such_metric, outcome
from launcher.sweeps.unreceived import unreceived_keys

_LEAST_SHARE_TO_NAME = 0.05


@dataclass(frozen=True)
class _Standing:
    """How one group has ended. Without a `best`, the `refusal` says why."""

    group: TunedGroup
    records: Sequence[Record]
    scores: Mapping[Candidate, Score] = field(default_factory=dict)
    best: Candidate | None = None
    value: float = math.nan
    is_stale: bool = False
    edges: Mapping[str, str] = field(default_factory=dict)
    refusal: str = ""
    lacks_metric: bool = False


def _standing(group: TunedGroup, planner: Planner, staleness: Staleness) -> _Standing:
    """Reads the runs again, since they may have been redone, or their data changed, while the sweep ran."""
    aim, own = group.aim, planner.look([id for id in group.ids if id in planner.points], staleness)
    works, versions, changes = {}, {}, set[str]()
    for id in group.ids:
        work = own.get(id) or earlier_work(planner.output_dir / id, staleness)
        if (record := work.record) and not (
            staleness.is_superseded(work.place, record) or (id in own and unreceived_keys(record, planner))
        ):
            works[id], versions[id] = work, staleness.version(work.place, record)
            changes.update(staleness.changes(work.place, record) if versions[id] else ())
    records = {id: work.record for id, work in works.items() if work.record}
    outcomes = {id: outcome(aim, work) for id, work in works.items()}
    whole = [each for each in group.candidates if each.trials.keys() <= works.keys()]
    scores = {each: mean_score(aim, [outcomes[id] for id in each.trials]) for each in whole}
    version_of = {each: max(versions[id] for id in each.trials) for each in whole}
    losses = finalists(scores)
    runs = [
        Contender(aim.loss(value) if is_finite(value) else math.inf, versions[id])
        for id, (value, _) in outcomes.items()
        if records[id].status == "done" and isinstance(value, int | float)
    ]
    if not runs and (done := [work for id, work in works.items() if records[id].status == "done"]):
        return _Standing(group, [], refusal=str(no_such_metric(aim, done)), lacks_metric=True)
    settings = [Contender(loss, version_of[each]) for each, loss in losses.items()]
    if refusal := why_no_winner(aim.metric, runs, settings, sorted(changes)):
        return _Standing(group, [], refusal=refusal)
    if len(set(versions.values())) > 1:
        scores = {each: score for each, score in scores.items() if not version_of[each]}
    if not losses:
        refusal = f"No setting has given a finite {aim.metric}."
        if any(score.loss is not None for score in scores.values()):
            refusal = (
                "No setting has run to its end. Trials are also compared with those of earlier sweeps in this "
                "folder. Add those settings to this command, or finish the pruned trials with --rerun pruned."
            )
        return _Standing(group, list(records.values()), scores, refusal=refusal)
    best = min(losses, key=lambda each: (losses[each], version_of[each]))
    # Nothing is to be gained beyond an edge, if a value further in is as good.
    tied = (edges(each, group.candidates).items() for each in losses if losses[each] == losses[best])
    at_edge = dict(sorted(set.intersection(*map(set, tied))))
    value, is_stale = aim.loss(losses[best]), bool(version_of[best])
    return _Standing(group, list(records.values()), scores, best, value, is_stale, at_edge)


def summary(groups: Sequence[TunedGroup], planner: Planner) -> str:
    staleness = planner.staleness()
    standings = [_standing(part, planner, staleness) for group in groups for part in comparable_parts(group)]
    if not planner.per and all(each.lacks_metric for each in standings):
        raise UsageError(standings[0].refusal)
    parts = _table(standings) if planner.per or len(standings) > 1 else _sentences(standings[0])
    pruned = pruning_summary([record for each in standings for record in each.records], planner.pruning)
    return "\n".join(filter(None, [pruned, *parts, why_apart(groups)]))


def _edge_advice(group: TunedGroup) -> str:
    if group.search_seed is None:
        return "Widen the range and give the command again."
    return "Give the command again with a higher --samples, and widen the range if it ends near there."


def _sentences(standing: _Standing) -> list[str]:
    scores, best = standing.scores, standing.best
    shares = importances([each.values for each in scores], [each.rank for each in scores.values()])
    named = [f"{key} ({share:.0%})" for key, share in shares.items() if share >= _LEAST_SHARE_TO_NAME]
    mattered = f"Mattered most, by the share of the ranking that each explains: {', '.join(named[:5])}."
    if best is None:
        return [mattered * bool(named), standing.refusal]
    ids = list(best.trials)
    source = f"run {ids[0]}" if len(ids) == 1 else f"the mean of {len(ids)} runs"
    at_edge = [
        f"The best {key} lies at the {side} edge of the values tried." for key, side in standing.edges.items()
    ]
    return [
        mattered * bool(named),
        " ".join([*at_edge, "A better value may lie beyond.", _edge_advice(standing.group)]) * bool(at_edge),
        f"Best of {len(scores.keys() | {best})} settings: {standing.group.aim.metric} = {standing.value:.6g} "
        f"({source}{', stale' * standing.is_stale}) at\n    {values_text(best.values)}",
    ]


def _table(standings: Sequence[_Standing]) -> list[str]:
    keys = list(dict.fromkeys(key for each in standings for key in each.group.values))
    rows = [[*keys, "settings", standings[0].group.aim.metric, "best", ""]]
    refusals: dict[str, list[str]] = {}
    for each in standings:
        values = each.group.values
        cells = [values_text({"": values[key]}).removeprefix(": ") if key in values else "" for key in keys]
        notes = ["stale"] * each.is_stale + [f"{key} at its {side} edge" for key, side in each.edges.items()]
        best = (
            {key: value for key, value in each.best.values.items() if key not in values} if each.best else {}
        )
        result = [f"{each.value:.6g}", values_text(best)] if each.best else ["", "none"]
        rows.append([*cells, str(len(each.group.candidates)), *result, f"({', '.join(notes)})" * bool(notes)])
        if each.refusal:
            refusals.setdefault(each.refusal, []).append(f"({values_text(values)})")
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "The best setting of each group:",
        *(f"    {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows),
        f"A better value may lie beyond an edge. {_edge_advice(standings[0].group)}"
        * any(each.edges for each in standings),
        *(f"{listing(names, 5)}: {refusal}" for refusal, names in refusals.items()),
    ]

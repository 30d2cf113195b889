"""The flags that say which trials a sweep has and what it aims at, checked against each other."""

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.runs.choice import PARENT_KEY
from launcher.runs.spec import Parent, Pruning, ResolvedJob
from launcher.sweeps.groups import check_per, read_per
from launcher.sweeps.options import SpaceOptions, SweepOptions
from launcher.sweeps.planner import Points
from launcher.sweeps.spaces.axes import MAX_POINTS, too_many
from launcher.sweeps.spaces.space import collect_points
from launcher.sweeps.tuning.scores import Aim
from launcher.sweeps.tuning.search import Search, parse_search


@dataclass(frozen=True)
class SweepRequest:
    """With a `search`, each of its settings is tried at all of `points`."""

    points: Points
    options: SweepOptions
    search: Search | None
    aim: Aim | None
    deadline: float | None
    per: tuple[str, ...] = ()


def _aim(minimize: Any, maximize: Any) -> Aim | None:
    if minimize is None and maximize is None:
        return None
    metric = minimize if maximize is None else maximize
    if (minimize is not None and maximize is not None) or not isinstance(metric, str) or not metric:
        raise UsageError("A sweep needs one aim. Give either --minimize METRIC or --maximize METRIC.")
    return Aim(metric, maximize is not None)


def read_sweep(
    space: Iterable[Mapping[str, Any]] | None, keywords: Mapping[str, Any], parents: Sequence[Parent]
) -> SweepRequest:
    """`keywords` are those of `launcher.sweep`."""
    given, options = SpaceOptions.among(keywords), SweepOptions.among(keywords)
    if options.vmap and (keywords.get("fuse") or keywords.get("processes", 1) > 1):
        other = "--fuse" if keywords.get("fuse") else "--processes"
        raise UsageError(f"--vmap makes the whole job one program in one process. Leave it or {other} out.")
    deadline = None if options.budget is None else time.time() + options.budget_seconds
    aim = _aim(given.minimize, given.maximize)
    if options.prune and aim is None:
        raise UsageError(
            "--prune needs a logged metric to go by. Add --minimize METRIC or --maximize METRIC."
        )
    flags = {"samples": given.samples, "random": given.random, "case": given.case}
    search = parse_search(given.search, aim, sampler=given.sampler, has_budget=bool(deadline), **flags)
    if aim and not search and not options.prune:
        raise UsageError(
            f"{str(aim).split()[0]} is the aim of a search or of --prune. Add --prune or "
            "--search 'lr: loguniform(1e-5, 1e-1)', or drop it."
        )
    if search:
        flags.update(samples=None, case=() if any(search.cases) else given.case)
    points = collect_points(space, **flags, grid=given.grid, zip=given.zip, points=given.points)
    if len(parents) * len(points) > MAX_POINTS:
        raise too_many("The space, times the parents,", len(parents) * len(points))
    points = [{PARENT_KEY: parent, **point} for parent in parents for point in points] or points
    check_per(per := read_per(given.per), points)
    return SweepRequest(points, options, search, aim, deadline, per)


def pruning_of(resolved: ResolvedJob, sweep: SweepRequest) -> Pruning | None:
    options, aim, request = sweep.options, sweep.aim, resolved.request
    if not options.prune or aim is None:
        return None
    pruning = Pruning(aim.metric, aim.maximize, options.pruner or "halving", options.prune_after)
    # Trials compete only with those of the same shared bindings. A `Review` takes out those of other code.
    layers = [untyped(dict(layer)) for _, layer in request.hparams]
    gin = (
        sorted(text for _, text in resolved.gin_texts.values()),
        request.gin_bindings,
        request.caller.ambient,
    )
    shared = repr([resolved.job.name, layers, gin, pruning])
    return replace(pruning, contest=hashlib.sha256(shared.encode(errors="backslashreplace")).hexdigest()[:16])

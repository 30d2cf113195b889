"""The flags that say which trials a sweep has and what it aims at, checked against each other."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.job.pruning.points import digest_of
from launcher.runs.choice import PARENT_KEY
from launcher.runs.metrics.reduction import parse_reduction
from launcher.runs.spec import Parent, Pruning, ResolvedJob
from launcher.storage.files.paths import Location
from launcher.sweeps.groups import check_per, find_key, read_per
from launcher.sweeps.options import SpaceOptions, SweepOptions
from launcher.sweeps.planner import Points
from launcher.sweeps.spaces.axes import MAX_POINTS, too_many
from launcher.sweeps.spaces.distributions import Distribution, parse_distributions
from launcher.sweeps.spaces.space import as_items, collect_points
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
    ranges: Mapping[str, Distribution] = field(default_factory=dict)
    """What `--random` has drawn from."""
    winners: Location | None = None


def _aim(minimize: Any, maximize: Any) -> Aim | None:
    if minimize is None and maximize is None:
        return None
    metric = minimize if maximize is None else maximize
    if (minimize is not None and maximize is not None) or not isinstance(metric, str) or not metric:
        raise UsageError("A sweep needs one aim. Give either --minimize METRIC or --maximize METRIC.")
    parse_reduction(metric)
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
    if options.prune and aim and (reduction := parse_reduction(aim.metric)) and reduction.reported:
        raise UsageError(
            f"--prune cannot go by {aim.metric}, which is known only once a trial has ended. "
            f"Tune by '{reduction.function}({reduction.curve})', or leave --prune out."
        )
    per, seed = read_per(given.per), given.search_seed or 0
    if given.winners is not None and (aim or per or as_items(given.search)):
        raise UsageError(
            "--winners goes by the metric and the --per that the tuning has recorded, and chooses nothing anew. "
            "Leave out --minimize, --maximize, --per and --search."
        )
    if per and aim is None:
        raise UsageError(
            "--per finds a best setting for each group. Add --minimize METRIC or --maximize METRIC."
        )
    flags = {"samples": given.samples, "random": given.random, "case": given.case, "seed": seed}
    search = parse_search(given.search, aim, sampler=given.sampler, has_budget=bool(deadline), **flags)
    if given.search_seed is not None and not (search or as_items(given.random)):
        raise UsageError("--search_seed changes the draws of --search or --random. Add one, or leave it out.")
    if not 0 <= seed < 2**32:
        raise UsageError(f"--search_seed {seed}: give a whole number from 0 to {2**32 - 1}.")
    if search:
        flags.update(samples=None, case=() if any(search.cases) else given.case)
    points = collect_points(space, **flags, grid=given.grid, zip=given.zip, points=given.points)
    if len(parents) * len(points) > MAX_POINTS:
        raise too_many("The space, times the parents,", len(parents) * len(points))
    points = [{PARENT_KEY: parent, **point} for parent in parents for point in points] or points
    check_per(per, points, search.keys if search else ())
    ranges = {key: each for item in as_items(given.random) for key, each in parse_distributions(item).items()}
    if drawn := [key for key in per if find_key(key, ranges)]:
        raise UsageError(f"--per {drawn[0]}: --random draws that key. Move it to a --grid.")
    return SweepRequest(points, options, search, aim, deadline, per, ranges, given.winners)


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
    return replace(pruning, contest=digest_of([resolved.job.name, layers, gin, pruning]))

"""What a run counts for among the runs of its study, which its own record does not tell."""

import contextlib
import math
from collections.abc import Sequence
from functools import cached_property

from launcher.runs.record import DamagedRecord
from launcher.runs.run import Run
from launcher.runs.spec import Job
from launcher.runs.stale.staleness import Staleness
from launcher.study.defaults import defaults_of, read_each
from launcher.study.hparams.bound import is_part_of, one_of_each_kind
from launcher.study.hparams.held import HeldFields
from launcher.study.hparams.replaced import ReplacedRuns
from launcher.study.hparams.seeds import MissedSeeds
from launcher.study.hparams.unused import Keys, UnusedBindings, only_the_parents
from launcher.study.quality import Quality, quality_of


def _read_parent(child: Run) -> Run | None:
    with contextlib.suppress(OSError, DamagedRecord):
        return child.parent
    return None


class Assessment:
    """Every subset of `runs` shares it, so that a filter changes no answer. It also judges runs that come later."""

    def __init__(self, runs: Sequence[Run], job: Job | None = None) -> None:
        """`job` is the present one, if it is at hand."""
        peers = ((each.dir, each._record) for run in runs for each in (run, *run._children))
        self._runs, self.staleness = runs, Staleness(job, peers=peers)
        self._seeds, self._unused = MissedSeeds(runs), UnusedBindings(runs)
        self._replaced, self.held = ReplacedRuns(runs), HeldFields(runs)
        self._versions: dict[Run, frozenset[str]] = {}

    @cached_property
    def _parents(self) -> dict[str, Run]:
        children = {link.dir: run for run in self._runs if (link := run._record.parent)}
        found = zip(children, read_each(_read_parent, list(children.values())), strict=True)
        return {place: parent for place, parent in found if parent}

    def _parent(self, run: Run) -> Run | None:
        return self._parents.get(link.dir) if (link := run._record.parent) else None

    @cached_property
    def _of_parents(self) -> "Assessment":
        return Assessment(list(self._parents.values()))

    def changes(self, run: Run) -> list[str]:
        """What has changed since the run, or since a child whose metrics it was given."""
        names = (
            name for each in (run, *run._children) for name in self.staleness.changes(each.dir, each._record)
        )
        return list(dict.fromkeys(names))

    def _version(self, run: Run) -> frozenset[str]:
        if run not in self._versions:
            versions = (self.staleness.version(each.dir, each._record) for each in (run, *run._children))
            self._versions[run] = frozenset(filter(None, versions))
        return self._versions[run]

    @cached_property
    def _ages(self) -> dict[frozenset[str], int]:
        latest_first = sorted(self._runs, key=lambda run: run._record.started or "", reverse=True)
        versions = dict.fromkeys(filter(None, map(self._version, latest_first)))
        return {version: age for age, version in enumerate(versions, 1)}

    def why_superseded(self, run: Run) -> str:
        """Empty for a run that counts."""
        if self.staleness.is_former_winner(run.dir, run._record):
            return "the tuning has a new winner"
        if self.staleness.is_superseded(run.dir, run._record):
            return f"replaced by {run._record.superseded or 'a later attempt that was pruned'}"
        if field := self._seeds.field(run._record):
            return f"the seed did not reach {field}, as it will if you give the same command again"
        if reason := self._replaced.why(run._record):
            return reason
        parent = self._parent(run)
        return "the parent is superseded" if parent and self._of_parents.why_superseded(parent) else ""

    def quality(self, run: Run) -> Quality:
        record, version = run._record, self._version(run)
        non_finite = bool(record.non_finite)
        for value in record.metrics.values():
            if type(value) is float and not math.isfinite(value):
                non_finite = True
        age = self._ages.setdefault(version, len(self._ages) + 1) if version else 0
        later = run._later.status if run._later else ""
        return quality_of(record.status, non_finite, age, bool(self.why_superseded(run)), later)

    def unused(self, run: Run) -> Keys:
        """The keys of the bindings that did not apply to the run, nor to the parent that it has them from."""
        own, parent = self._unused.of(run), self._parent(run)
        if not parent or not (unused := self._of_parents.unused(parent)):
            return own
        inherited = only_the_parents(run, parent)
        return own | {key for key in unused if is_part_of(key, inherited)}

    @cached_property
    def parents_keys(self) -> dict[str, bool]:
        """The keys that some child has only from its parent, each with whether that holds for all runs with the key."""
        if not any(run._record.parent for run in self._runs):
            return {}
        inherited, own = set[str](), set[str]()
        for run in one_of_each_kind(self._runs).values():
            keys = only_the_parents(run, self._parent(run)) if run._record.parent else frozenset()
            inherited |= keys
            own |= {*run._record.hparams, *defaults_of(run)} - keys
        return {key: key not in own for key in inherited}

    def namesakes(self, keys: Sequence[str]) -> set[str]:
        """The children's own unbound parameters that have the name of one of their parents' `keys`."""
        names = {key.lstrip("%").rpartition(".")[2] for key in keys}
        children = one_of_each_kind(
            [run for run in self._runs if run._record.parent] if names else []
        ).values()
        unbound = {key for run in children for key in defaults_of(run)} - self.parents_keys.keys()
        return {key for key in unbound if key.rpartition(".")[2] in names - {"seed"}}

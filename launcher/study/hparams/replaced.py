"""Finds the runs from before format 3 whose command now binds a field differently, once that command has been run.

Then a base file's `seed` field beat the run's seed, and a field that the default object spells out could be computed
again. Such a record looks like that of a run which was meant so, and only its replacement tells the two apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from launcher.config.values import DEFAULT
from launcher.runs.record import Record
from launcher.runs.run import Run
from launcher.study.hparams.bound import bindings_of
from launcher.study.hparams.seeds import SEED_MACRO, is_seed_field

_KEPT = repr(DEFAULT)


def _setting(record: Record) -> Hashable:
    bound = (
        (key, value)
        for key, value in bindings_of(record)
        if key != "seed" and not is_seed_field(key, record) and value != _KEPT
    )
    return record.job.name, record.parent and record.parent.id, frozenset(bound)


class ReplacedRuns:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs

    @cached_property
    def _by_setting(self) -> dict[Hashable, tuple[set[tuple[str, Hashable]], list[Record]]]:
        """The bindings of the finished runs of format 3 or later, and the older records."""
        found: dict[Hashable, tuple[set[tuple[str, Hashable]], list[Record]]] = defaultdict(
            lambda: (set(), [])
        )
        records = [run._record for run in self._runs if run._record.by_field]
        for record in records if any(each.defaults is not None for each in records) else ():
            if record.defaults is None:
                found[_setting(record)][1].append(record)
            elif record.status == "done":
                found[_setting(record)][0].update(bindings_of(record))
        return dict(found)

    def why(self, record: Record) -> str:
        """Empty for a run that nothing has replaced."""
        if record.defaults is not None or not record.by_field or not self._by_setting:
            return ""
        newer, older = self._by_setting.get(_setting(record), (set(), []))
        own = dict(bindings_of(record))
        for key, value in sorted(newer, key=lambda pair: pair[0]):
            if value == _KEPT and key not in own:
                return f"{key} was computed again, and newer runs keep the default's"
            is_fixed = value == SEED_MACRO and is_seed_field(key, record) and type(own.get(key)) is int
            if is_fixed and ("seed" in record.point or record.seed):
                seeded = (each for each in older if "seed" in each.point or each.seed)
                if {dict(bindings_of(each)).get(key, own[key]) for each in seeded} <= {own[key], SEED_MACRO}:
                    return f"{key} stayed {own[key]} whatever the seed, and follows it in newer runs"
        return ""

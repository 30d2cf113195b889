"""The values that config objects held, where a constructor changed the bound value or the default."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from launcher.runs.record import Record
from launcher.runs.run import Run
from launcher.study.hparams.bound import bindings_of
from launcher.study.hparams.seeds import is_seed_name
from launcher.study.values import distinct_texts, identity


def _setting(record: Record, without: Sequence[str] = ()) -> Hashable:
    bound = (pair for pair in bindings_of(record, without) if not is_seed_name(pair[0]))
    return record.job.name, record.code.fingerprint, frozenset(bound)


class HeldFields:
    """The seeds of a setting get one answer, so that they stay together even if some have an older record."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs

    @cached_property
    def keys(self) -> set[str]:
        return {key for run in self._runs for key in run._record.held if not is_seed_name(key)}

    def shown(self, key: str, runs: Sequence[Run], given: Sequence[Any]) -> dict[Run, Any]:
        """What to show for `runs` in place of the values that they were `given` for the field `key`.

        It is text such as `50→20` if the held value alone would make two settings one, and `50→…` if the seeds of
        a setting held different values, such as a name with the time in it.
        """
        held: dict[Hashable, dict[Hashable, Any]] = defaultdict(dict)
        for record in (run._record for run in self._runs if key in run._record.held):
            held[_setting(record)][identity(record.held[key])] = record.held[key]
        sources, rows = defaultdict(set), []
        first_given: dict[Hashable, Any] = {}  # Records of different formats may differ in a default.
        for run, own in zip(runs, given, strict=True):
            setting = _setting(run._record)
            value, values = first_given.setdefault(setting, own), held.get(setting, {})
            place = _setting(run._record, [key]), next(iter(values), identity(value))
            sources[place].add(setting)
            rows += [(run, value, list(values.values()), place)] if values else []
        shown = {}
        for run, value, (first, *others), place in rows:
            if others or len(sources[place]) > 1:
                before, after = distinct_texts([value, first])
                first = f"{before}→{'…' if others else after}"
            shown[run] = first
        return shown

"""Finds the bindings that did not apply to a run, such as a momentum under Adam, and those that were its parent's."""

import re
from collections.abc import Hashable, Sequence
from functools import cached_property

from launcher.runs.folder import OPERATIVE_CONFIG, PREVIOUS
from launcher.runs.record import Record
from launcher.runs.run import Run
from launcher.storage.files.paths import read_text
from launcher.study.defaults import defaults_of
from launcher.study.hparams.bound import bindings_of
from launcher.study.hparams.seeds import is_seed_name

Keys = frozenset[str]
_WRITTEN_KEY = re.compile(r"^(?:# )?([\w./]+) =", re.MULTILINE)


def _listed(record: Record) -> Keys:
    return frozenset(str(each.get("key")) for each in record.unused if isinstance(each, dict))


def _tells(run: Run) -> bool:
    """Whether the record lists just what did not apply. A job that resumed may have skipped its set-up."""
    record = run._record
    if not record.unused:
        return record.status == "done" and not record.resumed
    is_older = record.defaults is None
    return not record.resumed and not (is_older and (record.parent or (run._folder / PREVIOUS).exists()))


def _setting(record: Record, without: Keys = frozenset()) -> Hashable:
    return record.job.name, frozenset(
        pair for pair in bindings_of(record, without) if not is_seed_name(pair[0])
    )


class UnusedBindings:
    """The seeds of a setting get one answer, so that they stay together.

    A binding applies if any of them used it. A run that crashed, was pruned or is still going has no list of its own,
    and gets that of a finished run which differs from it only in the seed and in what did not apply.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._is_needed = any(run._record.unused for run in runs)

    @cached_property
    def _known(self) -> tuple[dict[Hashable, Keys], dict[Keys, set[Hashable]]]:
        """The unused keys of each setting, and for each such set of keys the settings without them."""
        by_setting: dict[Hashable, Keys] = {}
        records = {}
        for run in filter(_tells, self._runs):
            setting, keys = _setting(run._record), _listed(run._record)
            by_setting[setting], records[setting] = by_setting.get(setting, keys) & keys, run._record
        by_keys: dict[Keys, set[Hashable]] = {}
        for setting, keys in by_setting.items():
            if keys:
                by_keys.setdefault(keys, set()).add(_setting(records[setting], keys))
        return by_setting, by_keys

    def of(self, run: Run) -> Keys:
        if not self._is_needed:
            return frozenset()
        by_setting, by_keys = self._known
        if (known := by_setting.get(_setting(run._record))) is not None:
            return known
        alike = (keys for keys, settings in by_keys.items() if _setting(run._record, keys) in settings)
        return frozenset().union(*alike)


def only_the_parents(child: Run, parent: Run | None) -> Keys:
    """The keys of a child's hparams and defaults that came from its parent, and that the child did not use."""

    def ending(key: str) -> tuple[str, ...]:
        return tuple(key.lstrip("%").rpartition("/")[2].split(".")[-2:])

    record = child._record
    used = {*map(ending, _WRITTEN_KEY.findall(read_text(child.dir / OPERATIVE_CONFIG) or "")), ("seed",)}
    keys = {*record.hparams, *defaults_of(child)} - {*record.point, *_listed(record)}
    if parent:
        keys &= {*parent._record.hparams, *defaults_of(parent)}
    return frozenset(
        key for key in keys if ending(key) not in used and record.job.function not in key.split(".")[:-1]
    )

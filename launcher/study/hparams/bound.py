"""The value that each of some runs had for an hparam: bound, through a macro, or by default."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from launcher.config.values import DEFAULT, entries_of
from launcher.runs.record import SETTLED, Record
from launcher.runs.run import Run, fields_in, followed
from launcher.study.defaults import defaults_of, inherited_from, read_each
from launcher.study.values import ABSENT, identity


def bindings_of(record: Record, without: Collection[str] = ()) -> Iterator[tuple[str, Hashable]]:
    """The keys, field by field, and the identities of their values."""
    for key, value in record.hparams.items():
        for name, entry in entries_of(key, value).items() if key in record.by_field else [(key, value)]:
            if not (without and is_part_of(name, without)):
                yield name, identity(entry)


def is_part_of(key: str, keys: Iterable[str]) -> bool:
    """Whether `key` is one of `keys`, or a field of one."""
    return any(key == each or key.startswith(f"{each}.") for each in keys)


def kind_of(record: Record) -> Hashable:
    """Equal for the runs that have one job and code, and bind the same keys and top-level fields."""
    fields = (tuple(value) for key in record.by_field if type(value := record.hparams.get(key)) is dict)
    return record.job.name, record.code.fingerprint, not record.parent, tuple(record.hparams), *fields


def one_of_each_kind(runs: Sequence[Run]) -> dict[Hashable, Run]:
    """A finished one if possible. To read a file of every run would be slow."""
    return {kind_of(run._record): run for run in sorted(runs, key=lambda run: run.status == "done")}


class BoundValues:
    """`parent` is that of a larger set of runs."""

    def __init__(self, runs: Sequence[Run], parent: "BoundValues | None") -> None:
        self._runs, self._parent = runs, parent
        self._records = [run._record for run in runs]
        self._written: dict[str, list[Any]] = {}
        self._known_defaults: dict[Run, Mapping[str, Any]] = parent._known_defaults if parent else {}

    def _defaults(self, rows: Iterable[int]) -> list[Mapping[str, Any]]:
        runs = [self._runs[row] for row in rows]
        new = [run for run in runs if run not in self._known_defaults]
        self._known_defaults.update(zip(new, read_each(defaults_of, new), strict=True))
        return [self._known_defaults[run] for run in runs]

    @cached_property
    def fields(self) -> dict[str, str]:
        """For each field that has a column, the key of its parameter."""
        keys = {key for record in self._records for key in record.by_field}
        fields = {
            name: key
            for key in keys
            for record in self._records
            for name in entries_of(key, record.hparams.get(key))
            if name != key
        }
        return {**self._parent.fields, **fields} if self._parent else fields

    def is_told_by_fields(self, key: str) -> bool:
        """Whether `key` has fields with columns of their own, and is never bound to anything else, such as None."""
        has_fields = any(name.startswith(f"{key}.") for name in self.fields)
        return has_fields and all(
            each is ABSENT or (type(each) is dict and each) for each in self.written(key)
        )

    def changed_defaults(self, bound: Collection[str]) -> list[str]:
        """The parameters that no run binds, and whose default differs between versions of the code."""
        versions: dict[str, dict[tuple[str, str], list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, record in enumerate(self._records):
            if record.status in SETTLED:
                version = record.code.fingerprint, record.parent.code if record.parent else ""
                versions[record.job.name][version].append(row)
        changed = set()
        for of_job in (of_job for of_job in versions.values() if len(of_job) > 1):
            steady = [_steady(self._defaults(rows)) for rows in of_job.values()]
            for key in set().union(*steady):
                values = (_look_up(defaults, key) for defaults in steady)
                if len({identity(value) for value in values if value is not ABSENT}) > 1:
                    changed.add(key)
        return [
            key
            for key in changed
            if key not in bound and not any(key.endswith(f".{other}") for other in (*bound, *changed))
        ]

    def written(self, key: str) -> list[Any]:
        """As the records have it."""
        if key not in self._written and (whole := self.fields.get(key)):
            entries = (dict(fields_in(whole, value)) for value in self.written(whole))
            self._written[key] = [each.get(key, ABSENT) for each in entries]
        elif key not in self._written:
            self._written[key] = [record.hparams.get(key, ABSENT) for record in self._records]
        return self._written[key]

    def used(self, key: str) -> list[Any]:
        values, whole = list(self.written(key)), self.fields.get(key)
        if not {str, type(ABSENT)} & set(map(type, values)):
            return values
        unbound = []
        for row, value in enumerate(values):
            if value is ABSENT or (whole and value == repr(DEFAULT)):
                unbound.append(row)
            elif type(value) is str and value.startswith("%"):
                values[row] = followed(value, self._records[row].hparams)
        for row, defaults in zip(unbound, self._defaults(unbound), strict=True):
            record = self._records[row]
            values[row] = _field(record, defaults, whole, key) if whole else _unbound(record, defaults, key)
        return values


def _steady(of_runs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The defaults on which all runs agree. That leaves out a timestamp, say."""
    first: dict[str, Any] = {}
    varying = set()
    for defaults in of_runs:
        for key, value in defaults.items():
            if (known := first.setdefault(key, value)) != value and identity(known) != identity(value):
                varying.add(key)
    return {key: value for key, value in first.items() if key not in varying}


def _look_up(defaults: Mapping[str, Any], key: str) -> Any:
    """A run may spell `key` with more of its module's name, as older runs did under dynamic registration."""
    if key in defaults:
        return defaults[key]
    scope, _, name = key.rpartition("/")
    ending = f".{name}"
    for spelled, value in defaults.items():
        if spelled.endswith(ending) and spelled.rpartition("/")[0] == scope:
            return value
    return _look_up(defaults, name) if scope else ABSENT


def _unbound(record: Record, defaults: Mapping[str, Any], key: str) -> Any:
    """The value that a run used for the unbound `key`, or ABSENT if there is no sign that it used one."""
    if key.startswith("%"):
        return ABSENT
    if outer := inherited_from(key, record.hparams):
        return followed(record.hparams[outer], record.hparams)
    return _look_up(defaults, key)


def _field(record: Record, defaults: Mapping[str, Any], parameter: str, key: str) -> Any:
    """The value that a run used for the field `key` of `parameter`, which may be bound or not."""
    bound = record.hparams
    value = bound[parameter] if parameter in bound else _unbound(record, defaults, parameter)
    for name in key.removeprefix(f"{parameter}.").split("."):
        value = followed(value, bound)
        if value is not ABSENT and type(value) is not dict and value != repr(DEFAULT):
            return ABSENT
        value = value.get(name, ABSENT) if type(value) is dict else ABSENT
    return _look_up(defaults, key) if value is ABSENT or value == repr(DEFAULT) else followed(value, bound)

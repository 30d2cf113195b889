"""The value that each of some runs had for an hparam: bound, through a macro, or by default."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from launcher.analysis.load.defaults import Defaults
from launcher.analysis.load.values import ABSENT
from launcher.config.values import DEFAULT, entries_of
from launcher.runs.record import SETTLED
from launcher.runs.run import Run, fields_in, followed


class BoundValues:
    """`parent` is that of a larger set of runs."""

    def __init__(self, runs: Sequence[Run], parent: "BoundValues | None") -> None:
        self._runs, self._parent = runs, parent
        self._records = [run._record for run in runs]
        self._written: dict[str, list[Any]] = {}
        self._defaults: Defaults = parent._defaults if parent else Defaults()

    @cached_property
    def fields(self) -> dict[str, str]:
        """For each field that has a column, the key of its parameter."""
        keys = {key for record in self._records for key in record.get("by_field") or ()}
        fields = {
            name: key
            for key in keys
            for record in self._records
            for name in entries_of(key, record["hparams"].get(key))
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
        versions: dict[tuple[Any, ...], list[Run]] = defaultdict(list)
        for run, record in zip(self._runs, self._records, strict=True):
            if record["status"] in SETTLED:
                versions[
                    record["job"]["name"],
                    record["code"].get("fingerprint"),
                    (record.get("parent") or {}).get("code"),
                ].append(run)
        texts = defaultdict(set)
        for (job, *_), runs in versions.items() if len(versions) > 1 else ():
            for key, text in self._defaults.steady(runs).items():
                texts[job, key].add(text)
        keys = {key for (_, key), found in texts.items() if len(found) > 1}
        return [key for key in keys if not any(f".{key}".endswith(f".{other}") for other in bound)]

    def written(self, key: str) -> list[Any]:
        """As the records have it."""
        if key not in self._written and (whole := self.fields.get(key)):
            entries = (dict(fields_in(whole, value)) for value in self.written(whole))
            self._written[key] = [each.get(key, ABSENT) for each in entries]
        elif key not in self._written:
            self._written[key] = [record["hparams"].get(key, ABSENT) for record in self._records]
        return self._written[key]

    def used(self, key: str) -> list[Any]:
        values, whole = list(self.written(key)), self.fields.get(key)
        if not {str, type(ABSENT)} & set(map(type, values)):
            return values

        def default(run: Run) -> Any:
            if whole:
                return self._defaults.field(run, whole, key.removeprefix(f"{whole}.").split("."))
            return self._defaults.value(run, key)

        unbound = []
        for row, value in enumerate(values):
            if value is ABSENT or (whole and value == repr(DEFAULT)):
                unbound.append(row)
            elif type(value) is str and value.startswith("%"):
                values[row] = followed(value, self._records[row]["hparams"])
        # Fill the cache of defaults from finished runs first, since they used the most parameters.
        for row in sorted(unbound, key=lambda row: self._records[row]["status"] != "done"):
            default(self._runs[row])
        for row in unbound:
            values[row] = default(self._runs[row])
        return values

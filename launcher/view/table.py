"""A study as the rows and columns that the page shows, kept up to date."""

import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from launcher.errors import UsageError
from launcher.runs.folder import RUN_ID
from launcher.runs.run import Run
from launcher.storage.files.paths import list_names
from launcher.study.columns import Column, Frame
from launcher.study.ranking.pools import own_seeds, seed_columns
from launcher.study.scan import find_run, scan, without_collections
from launcher.study.values import ABSENT, as_text, result_digits
from launcher.study.where import parse_conditions, select
from launcher.view.details import kept_inside

_FACTS = ("step", "seconds", "tags", "note", "error", "last_attempt")
_LARGEST_EXACT = 2**53
_REST_FACTOR = 20

Row = dict[str, Any]


def _cell(value: Any) -> float | str:
    is_exact = (type(value) is float and math.isfinite(value)) or (
        type(value) is int and abs(value) < _LARGEST_EXACT
    )
    return value if is_exact else as_text(value, 17)


def columns_of(frame: Frame) -> list[Column]:
    named = [column for column in frame.telling_apart() if column.kind == "run" and column.key != "job"]
    return [frame.fact("job"), *named, *frame.hparams, *frame.metrics, *map(frame.fact, _FACTS)]


def describe_columns(frame: Frame, columns: Sequence[Column]) -> list[dict[str, Any]]:
    """`hidden` is for one that varies, and that `ls` leaves out all the same."""
    shown, seeds = frame.telling_apart(), seed_columns(frame) if frame.runs else []
    return [
        {
            "name": column.label,
            "key": column.key,
            "kind": "setting" if column.is_setting else "metric" if column.kind == "metrics" else "fact",
            "digits": None if column.is_setting else result_digits(column.values),
            "hidden": column.is_setting and len(column.distinct) > 1 and column not in shown,
            "seed": column in seeds,
        }
        for column in columns
    ]


def rows_of(frame: Frame, columns: Sequence[Column]) -> list[Row]:
    """The page averages the runs of a setting that have its least `pool`, and one run for each `seed`."""
    seeds = own_seeds(frame, columns)
    values = {column.label: frame.counterpart(column).values for column in columns}
    return [
        {
            "id": run.id,
            "status": run.status,
            "stale": quality.stale,
            "superseded": quality.superseded,
            "pool": quality.pool,
            "seed": seeds[row],
            "non_finite": quality.non_finite,
            "started": run._record.started or "",
            "code": run._record.code.fingerprint,
            "parent": run._record.parent and run._record.parent.id,
            "cells": {name: _cell(each[row]) for name, each in values.items() if each[row] is not ABSENT},
        }
        for row, (run, quality) in enumerate(zip(frame.runs, frame.qualities, strict=True))
    ]


def _names(runs: Iterable[Run]) -> set[tuple[str, str]]:
    """What decides the columns."""
    records = [run._record for run in runs]
    return (
        {("unused", str(entry)) for record in records for entry in record.unused}
        | {("hparams", name) for record in records for name in record.hparams}
        | {("metrics", name) for record in records for name in record.metrics}
        | {("code", record.code.fingerprint) for record in records}
    )


class LiveTable:
    """A refresh reads only the runs that are new or running.

    Now and then it reads all, which finds edits, tags and runs that were started again. That gets a twentieth of
    the time at most.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.runs: dict[str, Run] = {}
        self._rows: dict[str, tuple[int, Row]] = {}
        """By id: the version that last changed it, and the row."""
        self._removed: dict[str, int] = {}
        self._version, self._next_whole = 0, 0.0
        self.refresh()

    def refresh(self) -> None:
        self._version += 1
        with without_collections():
            if time.monotonic() >= self._next_whole or not self._read_changes():
                self._read_all()

    def _read_all(self) -> None:
        start, problems = time.monotonic(), list[str]()
        self._listed = set(list_names(self._directory))
        runs = scan(self._directory, problems.append, brief=True)
        self._frame = frame = Frame(kept_inside(runs, self._directory, problems.append))
        self.runs = {run.id: run for run in frame.runs}
        self._columns, self._names = columns_of(frame), _names(frame.runs)
        self._about = {"columns": describe_columns(frame, self._columns), "problems": problems}
        self._take(rows_of(frame, self._columns))
        self._drop(self._rows.keys() - self.runs.keys())
        self._next_whole = time.monotonic() + _REST_FACTOR * (time.monotonic() - start)

    def _read_changes(self) -> bool:
        """False if they change the columns."""
        listed = set(list_names(self._directory))
        running = {id for id, run in self.runs.items() if (run._later or run._record).status == "running"}
        runs = []
        for id in filter(RUN_ID.fullmatch, (listed - self._rows.keys()) | (running & listed)):
            try:
                runs.append(find_run(str(self._directory / id), self._directory))
            except UsageError:  # It is only just starting. If it is damaged, the next whole reading says so.
                listed.remove(id)
        runs = kept_inside(runs, self._directory, lambda problem: None)
        if not _names(runs) <= self._names:
            return False
        self.runs.update({run.id: run for run in runs})
        self._take(rows_of(Frame(runs, self._frame), self._columns))
        self._drop((self._listed - listed) & self._rows.keys())
        self._listed = listed
        return True

    def _take(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._removed.pop(row["id"], None)
            if self._rows.get(row["id"], (0, None))[1] != row:
                self._rows[row["id"]] = self._version, row

    def _drop(self, ids: Iterable[str]) -> None:
        for id in ids:
            del self._rows[id]
            self.runs.pop(id, None)
            self._removed[id] = self._version

    def since(self, version: int) -> dict[str, Any]:
        """What a page that has seen `version` lacks."""
        return {
            **self._about,
            "version": self._version,
            "rows": [row for changed, row in self._rows.values() if changed > version],
            "removed": [id for id, changed in self._removed.items() if changed > version],
        }

    def matching(self, where: str) -> list[str]:
        conditions, frame = parse_conditions(where, "Filter"), Frame(list(self.runs.values()))
        return [run.id for run in select(frame, conditions, "Filter").runs] if frame.runs else []

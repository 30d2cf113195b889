"""A run's metrics, each the datasets NAME/step and NAME/value, and how a resumed attempt continues them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from launcher.storage.files.hdf5 import BadFile, open_h5
from launcher.storage.metrics import growing_file
from launcher.storage.metrics.columns import Columns
from launcher.storage.pytrees.encoding import blaming
from launcher.storage.results.leaves import TEXT

Series = dict[str, np.ndarray]
_ANY_STEP = np.zeros((), np.int64)


def read(path: Path) -> dict[str, Series]:
    """Every metric in the file; none if there is no file."""
    try:
        file = open_h5(path)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    with file, blaming(path):
        if growing_file.MARK not in file.attrs:
            raise BadFile(f"{path} is an HDF5 file, but not a run's log. Try launcher.h5_to_dict.")
        if (version := int(file.attrs[growing_file.MARK])) > growing_file.FORMAT:
            raise BadFile(f"{path} has format {version}, from a newer launcher. Upgrade launcher to read it.")
        found: dict[str, Series] = {}
        _collect(file, found, path)
        return found


def _collect(group: h5py.Group, found: dict[str, Series], path: Path) -> None:
    items = dict(group.items())
    datasets = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
    if datasets:
        if datasets.keys() != {"step", "value"}:
            raise BadFile(
                f"{path} is not a run's log: {group.name} holds {list(datasets)}. Try launcher.h5_to_dict."
            )
        step, value = datasets["step"], datasets["value"]
        count = min(len(step), len(value))  # Ctrl-C can come between the two.
        values = value.asstr()[:count] if h5py.check_string_dtype(value.dtype) else value[:count]
        found[group.name[1:]] = {"step": step[:count], "value": values}
    for item in items.values():
        if isinstance(item, h5py.Group):
            _collect(item, found, path)


def declare(columns: Columns, row: Mapping[str, Any]) -> None:
    """Checks a row of metrics, which may still be on a device, against the rows declared before it."""
    datasets = {}
    for name, value in row.items():
        datasets[f"{name}/value"], datasets[f"{name}/step"] = value, _ANY_STEP
    columns.declare(datasets, label=lambda dataset: dataset.rpartition("/")[0])


class History:
    """The rows of an attempt, joined metric by metric to those of the interrupted attempt before it.

    An inherited metric stays whole until it is logged again, for only then is it known where the job resumed.
    The rows that the restored checkpoint covers are never dropped or changed.
    """

    def __init__(self, inherited: dict[str, Series]) -> None:
        self.columns = Columns()
        self.last: dict[str, np.ndarray] = {}
        self.changed = False
        self._inherited = inherited
        self._unjoined: set[str] = set()
        self._covered: dict[str, int] = {}  # The inherited rows that the restored checkpoint came after.
        self._held: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        self._next_step: dict[str, Any] = {}
        self._has_restored = self._is_under_way = False
        for name in inherited:
            self._reinstate(name)

    def add(self, name: str, step: np.ndarray | None, value: np.ndarray) -> None:
        self.changed = True
        self._is_under_way |= self._has_restored
        if name in self._unjoined:
            old = self._inherited[name]["value"]
            if old.shape[1:] != value.shape or old.dtype.hasobject != value.dtype.hasobject:
                self._keep(name, 0)  # The code has changed.
                self._unjoined.remove(name)
            elif step is not None and self._hold(name, step, value):
                return
            self._release(name)
        self._append(name, step, value)

    def settle(self, saved_step: int | None) -> None:
        """Stores the held rows, except those that tell nothing new and those of a step saved once more."""
        for name, held in list(self._held.items()):
            last_covered = self._inherited[name]["step"][self._covered[name] - 1]
            if not (held[-1][0] == last_covered == saved_step or self._are_copies(name)):
                self._release(name)

    def checkpoint(self) -> dict[str, int]:
        """The number of rows of each metric that the job's present state comes after."""
        self._is_under_way = True
        return {
            name: self._covered.get(name, 0) if name in self._unjoined else self.columns.count(f"{name}/step")
            for name in self.last
        }

    def restored(self, counts: Mapping[str, int]) -> None:
        """Notes that the job resumes from a checkpoint with these counts."""
        if self._is_under_way:  # Loading the best state to evaluate it does not turn back the log.
            return
        self._has_restored = True
        for name, old in self._inherited.items():
            self._covered[name] = min(max(counts.get(name, 0), self._covered.get(name, 0)), len(old["step"]))
            # What the job logs before it restores, such as an initial score, it has logged before.
            if name not in self._unjoined and self.columns.count(f"{name}/step") <= self._covered[name]:
                self._reinstate(name)

    def last_scalars(self) -> dict[str, bool | int | float | str]:
        values = {name: value.item() for name, value in self.last.items() if not value.shape}
        return {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}

    def _append(self, name: str, step: np.ndarray | None, value: np.ndarray) -> None:
        if name in self._unjoined:
            self._join(name, step)
        if step is None:
            step = np.asarray(self._next_step.get(name, 0))
        self.columns.append({f"{name}/step": step, f"{name}/value": value})
        self._next_step[name] = step.item() + 1
        self.last[name] = value

    def _reinstate(self, name: str) -> None:
        self._unjoined.add(name)
        self._keep(name, len(self._inherited[name]["step"]))

    def _keep(self, name: str, count: int) -> None:
        steps, values = self._inherited[name]["step"][:count], self._inherited[name]["value"][:count]
        self.columns.replace(f"{name}/step", steps)
        self.columns.replace(f"{name}/value", values.astype(TEXT) if values.dtype.hasobject else values)
        self._next_step[name] = steps[-1].item() + 1 if count else 0
        if count:
            self.last[name] = values[-1, ...]
        else:
            self.last.pop(name, None)

    def _join(self, name: str, step: np.ndarray | None) -> None:
        """Drops the rows after the checkpoint that a job which goes on at `step` is about to redo."""
        covered = self._covered.get(name, 0)
        steps = self._inherited[name]["step"]
        self._keep(name, covered if step is None else _first_redone(steps, covered, step))
        self._unjoined.remove(name)

    def _hold(self, name: str, step: np.ndarray, value: np.ndarray) -> bool:
        """Sets aside a row at a covered step, until it shows whether the job repeats it or counts anew."""
        steps = self._inherited[name]["step"]
        covered = steps[: self._covered.get(name, 0)]
        held = self._held.get(name, [])
        if not len(covered) or not (held or np.all(steps[1:] > steps[:-1])):
            return False
        if step > covered[-1]:
            # The count goes on, so those were repeats; unless one row is all there is to tell by.
            if held and (len(covered) > 1 or self._are_copies(name)):
                del self._held[name]
            return False
        counts_anew = held and (step <= held[-1][0] or step <= covered[1])
        if counts_anew or covered[np.searchsorted(covered, step)] != step:
            return False
        self._held.setdefault(name, []).append((step, value))
        return True

    def _are_copies(self, name: str) -> bool:
        """Whether the held rows have the values that their steps have already."""
        old = self._inherited[name]
        return all(
            np.array_equal(
                old["value"][np.searchsorted(old["step"], step)], value, equal_nan=value.dtype.kind in "fc"
            )
            for step, value in self._held[name]
        )

    def _release(self, name: str) -> None:
        """Takes the held rows for new ones."""
        for step, value in self._held.pop(name, []):
            self._append(name, step, value)


def _first_redone(steps: np.ndarray, covered: int, step: np.ndarray) -> int:
    start = covered
    if covered and step < steps[covered - 1]:  # The count starts anew: look from where it did so before.
        falls = np.flatnonzero(steps[covered:] < steps[covered - 1 : -1])
        start = covered + int(falls[0]) if len(falls) else len(steps)
    redone = np.flatnonzero(steps[start:] >= step)
    return start + int(redone[0]) if len(redone) else len(steps)

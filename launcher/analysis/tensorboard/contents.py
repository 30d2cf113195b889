"""Chooses what TensorBoard is shown of a run: its name, its hparams and its curves."""

import re
import sys
from typing import Any, NamedTuple

import numpy as np

from launcher.runs.folder import METRICS, RESULTS
from launcher.runs.run import Run
from launcher.storage.metrics.run_log import read_history
from launcher.study.columns import Column, Frame
from launcher.study.result_leaves import read_leaf, result_leaves
from launcher.study.series import Series, last_at_each_step
from launcher.study.values import ABSENT, is_number, printable, setting_text

_LONGEST_NAME = 80

Settings = dict[str, bool | float | str]


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def names_of(frame: Frame) -> list[str]:
    """Each run's folder name: the values that tell it apart, and its id."""
    columns, names = frame.telling_apart(), []
    for row, run in enumerate(frame.runs):
        text = ",".join(f"{c.label}={c.texts[c.codes[row]]}" for c in columns if c.values[row] is not ABSENT)
        safe = re.sub(r"[^\w=,.+-]+", "-", text, flags=re.ASCII)[:_LONGEST_NAME].strip(".-")
        names.append(f"{safe or 'run'}_{run.id}")
    return names


def hparams_of(frame: Frame) -> list[Settings]:
    columns = [*(column for column in frame.telling_apart() if column.kind == "run"), *frame.hparams]
    columns += [each for each in map(frame.fact, ("stale", "superseded")) if True in each.values]
    typed = {printable(column.label): _of_one_type(column) for column in columns}
    return [
        {name: values[row] for name, values in typed.items() if values[row] is not ABSENT}
        for row in range(len(frame.runs))
    ]


def _of_one_type(column: Column) -> list[Any]:
    """TensorBoard gives an hparam one type, and its filters hide the runs with another."""
    present = [value for value in column.distinct if value is not ABSENT]
    if all(type(value) is bool for value in present):
        return column.values
    are_numbers = all(is_number(value) and abs(value) <= sys.float_info.max for value in present)
    convert = float if are_numbers else setting_text
    return [value if value is ABSENT else convert(value) for value in column.values]


def curves_of(run: Run) -> dict[str, Curve]:
    """The logged scalars, and the returned scalars and vectors, by tag."""
    logs = read_history(run.dir / METRICS)
    found = {name: Series(log["value"], log["step"]) for name, log in logs.items()}
    if (run.dir / RESULTS).exists():
        with result_leaves(run) as leaves:
            for name, leaf in leaves.items():
                # A vector deep in the results is more likely a layer's bias than a curve.
                if leaf.ndim <= ("/" not in name):
                    found[f"results.{name}" if name in logs else name] = Series(read_leaf(leaf).reshape(-1))
    return {
        name: _curve(series)
        for name, series in found.items()
        if series.values.ndim == 1 and series.values.size and series.values.dtype.kind in "biuf"
    }


def _curve(series: Series) -> Curve:
    steps, values = last_at_each_step(series)
    with np.errstate(all="ignore"):
        whole, values = steps.astype("<i8"), values.astype("<f4")
    return Curve(whole if np.array_equal(whole, steps) else np.arange(len(steps), dtype="<i8"), values)

"""Compares two runs for `launcher diff` and `rerun`: their results, bindings, code and environment."""

import difflib
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.analysis.reports.recover_sources import recorded_source
from launcher.config.secrets import Secrets
from launcher.runs.code import SENT
from launcher.runs.run import Run
from launcher.runs.stale.staleness import Staleness
from launcher.study.columns import Frame
from launcher.study.result_leaves import read_leaf, result_leaves, type_text
from launcher.study.series import Series, last_at_each_step
from launcher.study.values import ABSENT, as_text, distinct_texts, identity, printable

_MAX_DIFF_LINES = 60
_MAX_LEAVES = 40
_CACHE_SETTING = re.compile(r"JAX_\w*CACHE")  # Sweeps set these, and they change no number.
SAME_INPUTS = "Nothing differs in the bindings, code, inputs, versions, devices or JAX settings."

Sections = dict[str, list[str]]


@dataclass(frozen=True)
class Comparison:
    compared: int
    """The number of leaves and logged metrics that either run has."""
    differences: dict[str, str]

    @property
    def lines(self) -> list[str]:
        lines = [f"{printable(name)}: {text}" for name, text in self.differences.items()]
        return first_lines(lines, _MAX_LEAVES)


def first_lines(lines: list[str], limit: int, unit: str = "") -> list[str]:
    """The first `limit` lines, and one that counts the rest."""
    return [*lines[:limit], f"and {len(lines) - limit:,} more{unit}"] if len(lines) > limit else lines


def compare_results(old: Run, new: Run) -> Comparison:
    """Compares results and logs bit for bit, treating all NaNs as equal. Raises OSError for a damaged file."""
    with result_leaves(old) as old_leaves, result_leaves(new) as new_leaves:
        verdicts = _verdicts(old_leaves, new_leaves, lambda a, b: difference(read_leaf(a), read_leaf(b)))
    for name, verdict in _verdicts(old.history, new.history, _log_difference).items():
        verdicts[f"{name} (logged)"] = verdict
    return Comparison(len(verdicts), {name: verdict for name, verdict in verdicts.items() if verdict})


def _verdicts(
    old: Mapping[str, Any], new: Mapping[str, Any], judge: Callable[[Any, Any], str | None]
) -> dict[str, str | None]:
    """How each name differs between the runs, or None where it does not."""
    verdicts = {name: judge(old[name], new[name]) if name in new else "only in the first run" for name in old}
    return verdicts | {name: "only in the second run" for name in new if name not in old}


def _log_difference(old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> str | None:
    if not np.array_equal(old["step"], new["step"]):
        text = f"logged at other steps ({len(old['step']):,} -> {len(new['step']):,} rows)"
        (old_steps, before), (new_steps, after) = (
            last_at_each_step(Series(log["value"], log["step"])) for log in (old, new)
        )
        shared, at_old, at_new = np.intersect1d(old_steps, new_steps, return_indices=True)
        verdict = difference(before[at_old], after[at_new], shared) or "identical"
        return f"{text}; at the {len(shared):,} that both have, {verdict}" if len(shared) else text
    return difference(old["value"], new["value"], old["step"])


def difference(old: np.ndarray, new: np.ndarray, steps: np.ndarray | None = None) -> str | None:
    """How two arrays differ, if they do."""
    types = f"{type_text(old)} -> {type_text(new)}"
    numeric = old.dtype.kind in "biufc" and new.dtype.kind in "biufc"
    if old.shape != new.shape or (old.dtype != new.dtype and not numeric):
        return types
    retyped = f"{types}, " if old.dtype != new.dtype else ""
    unequal = _unequal(old, new)
    if not unequal.any():
        return f"{retyped}with equal values" if retyped else None
    gap = _gap(old[unequal], new[unequal]) if numeric else ""
    if not old.shape:
        return f"{retyped}{_scalar_text(old)} -> {_scalar_text(new)}{f', by {gap}' if gap else ''}"
    first = [int(index) for index in np.unravel_index(np.argmax(unequal), old.shape)]
    start = f"step {steps[first[0]]}" if steps is not None else str(first)
    text = f"{retyped}{int(unequal.sum()):,} of {old.size:,} values differ, from {start}"
    if numeric and (odd := int((~(np.isfinite(old) & np.isfinite(new)) & unequal).sum())):
        text += f", {odd:,} in NaN or inf"
    return f"{text}, by up to {gap}" if gap else text


def _unequal(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    if old.dtype.kind == new.dtype.kind == "c":
        return np.asarray(_unequal(old.real, new.real) | _unequal(old.imag, new.imag))
    if old.dtype.kind == new.dtype.kind == "f":
        both_nan = np.isnan(old) & np.isnan(new)
        return np.asarray(((old != new) | (np.signbit(old) != np.signbit(new))) & ~both_nan)
    return np.asarray(old != new)


def _gap(old: np.ndarray, new: np.ndarray) -> str:
    """The largest absolute and relative difference between finite values."""
    finite = np.isfinite(old) & np.isfinite(new)
    old, new = old[finite], new[finite]
    if not old.size or old.dtype.kind == "b":
        return ""
    wide = np.result_type(old, new, np.float64)
    with np.errstate(all="ignore"):
        if old.dtype.kind in "iu" and old.dtype == new.dtype:
            # Subtract as integers: two large ones that are close would round to the same float.
            high, low = np.maximum(old, new).astype(np.uint64), np.minimum(old, new).astype(np.uint64)
            gaps = (high - low).astype(float)
        else:
            gaps = np.abs(old.astype(wide) - new.astype(wide))
        sizes = np.maximum(np.abs(old.astype(wide)), np.abs(new.astype(wide)))
        return f"{gaps.max():.3g} (relative {np.max(gaps / sizes, where=sizes > 0, initial=0):.2g})"


def _scalar_text(array: np.ndarray) -> str:
    return printable(f"{array.item()!r:.200}" if array.dtype.kind == "O" else str(array[()]))


def compare_inputs(old: Run, new: Run) -> Sections:
    """The differences that could change a result. A field that one record lacks is not compared."""
    a, b = old._record, new._record

    def changes(before: Mapping[str, Any] | None, after: Mapping[str, Any] | None) -> list[str]:
        return [] if before is None or after is None else _changes(before, after)

    def change(name: str, before: Any, after: Any) -> list[str]:
        return [] if before is None or after is None else _changes({name: before}, {name: after})

    devices = (None if record.devices is None else list(record.devices) for record in (a, b))
    frame = Frame([old, new])
    bindings = [
        f"{printable(column.key)}: {_change(*column.values)}"
        for column in (frame.fact("job"), frame.fact("parent"), *map(frame.as_bound, frame.hparams))
        if len(column.distinct) > 1
    ]
    sections = {
        "Bindings": bindings,
        "Code": _code_changes(old, new, frame.masks.secrets)
        + [f"git {line}" for line in changes(a.git, b.git)],
        "Inputs": _input_changes(old, new),
        "Versions": change("python", a.python, b.python)
        + _version_changes(a.packages or {}, b.packages or {}),
        "Devices": change("devices", *devices) + change("host", a.host, b.host),
        "JAX settings": [
            line
            for line in changes(a.jax, b.jax) + changes(a.environment, b.environment)
            if not _CACHE_SETTING.match(line)
        ],
        "Execution": change("fused", a.fused, b.fused)
        + changes(a.fusion, b.fusion)
        + changes(a.storage, b.storage),
    }
    return {title: lines for title, lines in sections.items() if lines}


def _input_digests(run: Run) -> dict[str, str]:
    lists = Staleness().inputs_of(run.dir, run._record)
    return {name: digest for inputs in reversed(lists) for name, digest in inputs.digests().items()}


def _input_changes(old: Run, new: Run) -> list[str]:
    before, after, lines = _input_digests(old), _input_digests(new), []
    now = _present_names([*before, *old._record.code.files], [*after, *new._record.code.files])
    after = {name: after[present] for name, present in now.items() if present in after}
    for name in sorted({*before, *after}):
        if name not in before or name not in after:
            lines.append(
                f"{printable(name)}: recorded only for the {'first' if name in before else 'second'} run"
            )
        elif before[name] != after[name]:
            lines.append(f"{printable(name)}: changed")
    return first_lines(lines, _MAX_LEAVES)


def _version_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Compares packages that both runs loaded, which depends on the launch, and all of JAX's packages."""
    names = [name for name in {**old, **new} if (name in old and name in new) or name.startswith("jax")]
    before, after = ({name: versions.get(name, ABSENT) for name in names} for versions in (old, new))
    return _changes(before, after) if old and new else []


def compare_outcomes(old: Run, new: Run) -> list[str]:
    def outcome(run: Run) -> dict[str, Any]:
        return {"status": run.status, "error": str(run._record.error or "") or ABSENT}

    return _changes(outcome(old), outcome(new))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    pairs = {key: (old.get(key, ABSENT), new.get(key, ABSENT)) for key in {**old, **new}}
    return [
        f"{printable(key)}: {_change(a, b)}" for key, (a, b) in pairs.items() if identity(a) != identity(b)
    ]


def _change(old: Any, new: Any) -> str:
    texts = distinct_texts([old, new]) if type(old) is not float else [as_text(old, 17), as_text(new, 17)]
    return " -> ".join(
        "(none)" if value is ABSENT else text for value, text in zip((old, new), texts, strict=True)
    )


def _code_changes(old: Run, new: Run, secrets: Secrets) -> list[str]:
    before, after = old._record.code.files, new._record.code.files
    if not before or not after:
        return []
    lines = []
    now = _present_names(before, after)
    for name in sorted({*before, *now}):
        if name not in before or name not in now:
            which = "first" if name in before else "second"
            lines.append(f"{printable(name)}: loaded only by the {which} run")
        elif before[name] != after[now[name]]:
            texts = recorded_source(old, name), recorded_source(new, now[name])
            lines += [f"{printable(name)}: changed", *_source_diff(*texts, secrets)]
    return lines


def _present_names(before: Collection[str], after: Collection[str]) -> dict[str, str]:
    """Maps old file names to new. A script's file names start with its folder, which may have been renamed."""
    old, new = ({name.partition("/")[0] for name in names if name[:1] != "/"} for names in (before, after))
    renamed = len(old) == len(new) == 1
    return {
        f"{min(old)}/{name.partition('/')[2]}" if renamed and name.find("/") > 0 else name: name
        for name in after
    }


def source_changes(
    before: Mapping[str, bytes | None],
    after: Mapping[str, bytes | None],
    secrets: Secrets,
    withheld: Collection[str] = (),
) -> list[str]:
    """The whole difference between two sets of files. None stands for a file of which there is no copy."""
    lines = []
    for name in sorted({*before, *after} - {SENT}):
        old, new = before.get(name, b""), after.get(name, b"")
        if old is None or new is None:
            lines.append(f"{printable(name)}: the run's copy is gone")
        elif name in withheld:
            lines += [f"{printable(name)}: changed, and only its owner may read it"] * (old != new)
        elif diff := _source_diff(
            old.decode(errors="replace"), new.decode(errors="replace"), secrets, sys.maxsize
        ):
            lines += [printable(name), *diff]
    return lines


def _source_diff(
    before: str | None, after: str | None, secrets: Secrets, most: int = _MAX_DIFF_LINES
) -> list[str]:
    if before is None or after is None or before.splitlines() == after.splitlines():
        return []
    old, new = (secrets.mask_text(text).splitlines() for text in (before, after))
    lines = list(difflib.unified_diff(old, new, lineterm="", n=1))[2:] or ["Only a secret has changed."]
    return [f"  {printable(line.expandtabs(4))}" for line in first_lines(lines, most, " lines")]


def sections_text(sections: Sections) -> str:
    blocks = [
        "\n".join([title, *(f"  {line}".rstrip() for line in lines)])
        for title, lines in sections.items()
        if lines
    ]
    return "\n\n".join(blocks)


def diff_text(old: Run, new: Run) -> str:
    try:
        results = compare_results(old, new)
        same = f"identical ({results.compared:,} compared)" if results.compared else "neither has any"
        lines = results.lines or [same]
    except OSError as error:
        lines = [f"Cannot be compared: {error}"]
    inputs = compare_inputs(old, new)
    heading = f"First   {old.dir}\nSecond  {new.dir}"
    if not inputs:
        heading += f"\n\n{SAME_INPUTS}"
    sections = {**inputs, "Outcome": compare_outcomes(old, new), "Results": lines}
    return Secrets([old._record.hparams, new._record.hparams]).mask_text(
        f"{heading}\n\n{sections_text(sections)}"
    )

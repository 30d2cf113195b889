"""Builds the table of `launcher ls`, with a row for each run, or with --over for each setting."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from launcher.errors import UsageError
from launcher.runs.choice import GIN_FILE
from launcher.study.columns import Column, Frame
from launcher.study.quality import quality_of, tally
from launcher.study.ranking.order import (
    Group,
    SortKey,
    best_first,
    distinct_runs,
    groups,
    ranked,
    sort_keys,
    spread,
)
from launcher.study.values import ABSENT, counted, is_finite, listing

_SOUND = quality_of("done", False, False).tier


@dataclass(frozen=True)
class Field:
    name: str
    values: Sequence[Any]
    style: Literal["id", "text", "setting", "result", "spread", "size"]
    essential: bool = False
    """Whether this column is among the last to be hidden on a narrow terminal."""
    is_result: bool = False
    """Whether it holds a metric's numbers, or the time taken."""
    tells_flaws: bool = False
    """Whether it says nothing while no row has a flaw."""
    best: Any = ABSENT
    """For a name in `Query.best`, the best value among the sound rows, before --top is applied."""
    contenders: Collection[int] = ()
    """The sound rows that are listed."""


@dataclass(frozen=True)
class Listing:
    fields: list[Field]
    total: int
    """The number of rows before --top is applied."""
    summary: str
    groups: Sequence[list[int]] = ()
    """For settings, the runs that each averages, in order and before --top is applied."""
    reordered: str = ""
    """A sentence, if something other than the sorted values has decided that order."""
    flaws: Sequence[str] = ()
    """For each row, what is wrong with its runs, if anything."""
    unfinished: Collection[int] = ()
    """The rows whose values are those of a run that has not finished."""
    caption: str = ""
    """What the numbers are."""


@dataclass(frozen=True)
class Query:
    sort: Sequence[str] = ()
    top: int | None = None
    columns: Sequence[str] = ()
    complete: bool = field(default=False, kw_only=True)
    """For export: include every hparam, and give `stale` and `non_finite` their own columns."""
    best: Sequence[str] = field(default=(), kw_only=True)
    """The results whose best value is wanted: the lowest, or the highest for `-NAME`."""


def list_runs(frame: Frame, query: Query, rows: Sequence[int] | None = None) -> Listing:
    keys = sort_keys(frame, query.sort)
    qualities = frame.qualities
    if rows is None:
        rows = best_first(frame, query.sort)
    rows = rows[: query.top]
    sorted_by = [key.column for key in keys]
    if query.columns:
        columns = [frame.column(name, "--columns") for name in query.columns]
    elif query.complete:
        settings = [
            frame.fact("job"),
            *(each for each in frame.telling_apart() if each.kind == "run"),
            *frame.hparams,
        ]
        columns = [*settings, *frame.metrics, *map(frame.fact, ("seconds", "error"))]
    else:
        columns = [*frame.telling_apart(), *_step(frame), *frame.metrics]
    if not query.columns:
        extra = ("parent", "tags", "note", "last_attempt") if query.complete else ("tags", "note")
        columns += [each for each in map(frame.fact, extra) if each.distinct not in ([], [ABSENT])] + _step(
            frame
        )
    leading = ("id", "status", "stale", "non_finite") if query.complete else ("id", "status")
    facts = [frame.fact(name) for name in leading]
    columns = _each_once([*facts, *columns, *(() if query.columns else sorted_by)])

    def field_of(column: Column) -> Field:
        if column is facts[1] and not query.complete:
            texts = {quality: quality.text for quality in set(qualities)}
            return Field("status", [texts[qualities[row]] for row in rows], "text", True, tells_flaws=True)
        values = column.values
        style: Any = "id" if column is facts[0] else "setting" if column.is_setting else "result"
        style = "size" if (column.kind, column.key) == ("run", "size") else style
        essential, is_result = style == "id" or column in sorted_by, column.is_result and _is_numeric(column)
        return Field(column.label, [values[row] for row in rows], style, essential, is_result)

    def sound_values(column: Column) -> dict[int, Any]:
        return {row: value for row, value in enumerate(column.values) if qualities[row].tier == _SOUND}

    summary = f"{counted(len(frame.runs), 'run')}: {tally(frame.qualities)}" if frame.runs else "No runs"
    if keys and keys[0].column.is_result and rows and _has_hidden_winner(frame, keys[0], rows[0]):
        summary += ". A non-finite run has a better value, and ranks after the others"
    fields = _with_best(frame, query, list(map(field_of, columns)), rows, sound_values)
    flaws = [", ".join(qualities[row].flaws) for row in rows]
    unfinished = {place for place, row in enumerate(rows) if qualities[row].unfinished}
    return Listing(fields, len(frame.runs), summary, flaws=flaws, unfinished=unfinished)


def _step(frame: Frame) -> list[Column]:
    """The column of the running runs' steps, if any has logged one."""
    return [frame.fact("step")] if any(run._step is not None for run in frame.runs) else []


def _with_best(
    frame: Frame,
    query: Query,
    fields: list[Field],
    rows: Sequence[int],
    sound_values: Callable[[Column], dict[int, Any]],
) -> list[Field]:
    places = {each.name: place for place, each in enumerate(fields) if each.is_result}
    for name in query.best:
        column = frame.column(name.removeprefix("-"), "--best", "metrics")
        if column.label not in places:
            raise UsageError(f"--best: name one of the table's metrics: {listing(places) or 'none'}.")
        values = {row: value for row, value in sound_values(column).items() if is_finite(value)}
        fields[places[column.label]] = replace(
            fields[places[column.label]],
            best=(max if name.startswith("-") else min)(values.values(), default=ABSENT),
            contenders={place for place, row in enumerate(rows) if row in values},
        )
    return fields


def _has_hidden_winner(frame: Frame, key: SortKey, first: int) -> bool:
    values, sign = key.column.values, -1 if key.descending else 1
    rivals = (values[row] for row, quality in enumerate(frame.qualities) if quality.non_finite)
    return is_finite(values[first]) and any(
        is_finite(each) and sign * each < sign * values[first] for each in rivals
    )


def list_settings(frame: Frame, over: Sequence[str], query: Query) -> Listing:
    """The mean and spread of each result over the hparams `over`, for each setting of the others."""
    pooled_over = [frame.setting(name, "--over") for name in over]
    by = [column for column in frame.telling_apart(pooled_over) if column not in pooled_over]
    found = groups(frame, by, distinct_runs(frame))
    qualities = frame.qualities
    counts = [0 if qualities[group.pooled[0]].unfinished else len(group.pooled) for group in found]

    keys = sort_keys(frame, query.sort)
    sorted_by = [key.column for key in keys]
    constant = [column for column in (frame.fact("job"), *frame.hparams) if column not in frame.varied]
    if query.complete and frame.fact(GIN_FILE) in by:
        constant += frame.varied  # What the files decide is the same for a row's runs.
    default = [*by, *(constant if query.complete else ()), *filter(_is_numeric, frame.metrics), *sorted_by]
    columns = _each_once([frame.column(name, "--columns") for name in query.columns] or default)
    columns = [column for column in columns if query.columns or column not in pooled_over]
    if not any(column.is_setting for column in columns):  # Without an id, only hparams identify a row.
        columns = [*by, *columns]
    cells: dict[Column, list[Any]] = {}
    for column in (*columns, *sorted_by):
        values = column.values
        if column.is_setting and all(len({column.codes[row] for row in group.rows}) == 1 for group in found):
            cells[column] = [values[group.rows[0]] for group in found]
        elif not column.is_setting and _is_numeric(column):
            cells[column] = [
                spread([values[row] for row in group.pooled[:count]])
                for group, count in zip(found, counts, strict=True)
            ]
        else:
            raise UsageError(f"--over: '{column.label}' has no mean over {', '.join(over)}. Leave it out.")

    def sort_values(column: Column) -> list[Any]:
        return cells[column] if column.is_setting else [cell.mean for cell in cells[column]]

    def lacking(row: int, column: Column) -> int:
        """How many of a setting's runs have no value for `column`."""
        return counts[row] - size if not column.is_setting and (size := cells[column][row].size) else 0

    def trust(row: int, column: Column) -> tuple[Any, ...]:
        """Ranks a setting lower if any seed crashed, diverged or gave no value, whatever the others' mean."""
        own = [qualities[run] for run in found[row].rows]
        lost = any(each.non_finite or each.status not in ("done", "running") for each in own)
        return min(each.tier for each in own), lost or lacking(row, column) > 0

    everything = ranked(range(len(found)), keys, sort_values, trust)
    rows = everything[: query.top]
    expected = _expected_sizes(frame, found)
    fields = []
    for column in columns:
        style: Any = "setting" if column.is_setting else "spread"
        listed = [cells[column][row] for row in rows]
        fields.append(Field(column.label, listed, style, column in sorted_by, not column.is_setting))

    def sound_values(column: Column) -> dict[int, Any]:
        column = next(each for each in cells if each.label == column.label)
        means = enumerate(sort_values(column))
        return {row: mean for row, mean in means if trust(row, column) == (_SOUND, False)}

    fields = _with_best(frame, query, fields, rows, sound_values)
    sizes = [counts[row] if query.complete else f"{counts[row]}/{expected[row]}" for row in rows]
    notes = [
        _shortfall(frame, found[row], expected[row], {column: lacking(row, column) for column in cells})
        for row in rows
    ]
    place = sum(column.is_setting for column in columns)
    fields.insert(place, Field("count", sizes, "result", True, tells_flaws=True))
    if query.complete or any(notes):
        fields.append(Field("notes", [note or ABSENT for note in notes], "text", True))
    source = f"over {', '.join(over)}, from {counted(len(frame.runs), 'run')}"
    summary = f"{counted(len(found), 'setting')} {source}: {tally(qualities)}" if frame.runs else "No runs"
    reordered = ""
    if keys and rows != ranked(range(len(found)), keys, sort_values, lambda *_: 0)[: query.top]:
        reordered = "Settings with a lost or non-finite run rank after the others, whatever their mean"
        summary += f". {reordered}"
    full = " or ".join(map(str, sorted({expected[row] for row in rows})))
    caption = f"Mean ± standard deviation over {', '.join(over)} (n = {full}{', unless noted' * any(notes)})."
    pools = [found[row].pooled for row in everything]
    return Listing(fields, len(found), summary, pools, reordered, notes, caption=caption)


def _each_once(columns: Sequence[Column]) -> list[Column]:
    first: dict[tuple[str, str], Column] = {}
    for column in columns:
        first.setdefault((column.kind, column.key), column)
    return list(first.values())


def _is_numeric(column: Column) -> bool:
    present = [value for value in column.values if value is not ABSENT]
    return not present or any(isinstance(value, int | float) for value in present)


def _expected_sizes(frame: Frame, found: Sequence[Group]) -> list[int]:
    """For each setting, the most runs that any setting of its job has."""
    jobs = [frame.fact("job").codes[group.rows[0]] for group in found]
    most = Counter[int]()
    for job, group in zip(jobs, found, strict=True):
        most[job] = max(most[job], len(group.rows))
    return [most[job] for job in jobs]


def _shortfall(frame: Frame, group: Group, expected: int, lacking: dict[Column, int]) -> str:
    flaws = Counter(flaw for row in group.rows for flaw in frame.qualities[row].flaws)
    flaws["missing"] = expected - len(group.rows)
    flaws.update({f"without {column.label}": count for column, count in lacking.items()})
    return ", ".join(f"{count} {flaw}" for flaw, count in flaws.items() if count)

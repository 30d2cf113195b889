"""Builds the table of `launcher ls`, with a row for each run, or with --over for each setting."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from launcher.errors import UsageError
from launcher.runs.choice import GIN_FILE
from launcher.study.columns import MARKS, Column, Frame
from launcher.study.quality import tally
from launcher.study.ranking.order import LOST_RANK_LAST, Ranking, SettingRanking, sort_keys
from launcher.study.ranking.pools import outdated
from launcher.study.values import ABSENT, counted, is_finite, listing, printable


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
    flaws: Sequence[str] = ()
    """For each row, what is wrong with its runs, if anything."""
    unfinished: Collection[int] = ()
    """The rows whose values are those of a run that has not finished."""
    caption: str = ""
    """What the numbers are."""
    no_winners: Sequence[str] = ()
    """For each result that was to have a best value and has none, the reason and the remedies."""


@dataclass(frozen=True)
class Query:
    sort: Sequence[str] = ()
    top: int | None = None
    columns: Sequence[str] = ()
    complete: bool = field(default=False, kw_only=True)
    """For export: include every hparam, and give each mark a column of its own."""
    best: Sequence[str] = field(default=(), kw_only=True)
    """The results whose best value is wanted: the lowest, or the highest for `-NAME`."""


def list_runs(frame: Frame, query: Query, rows: Sequence[int] | None = None) -> Listing:
    keys = sort_keys(frame, query.sort)
    qualities, ranking = frame.qualities, Ranking(frame)
    if rows is None:
        rows = ranking.order(keys)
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
        columns = [*frame.telling_apart(frame.tuned), *_step(frame), *frame.metrics]
    if not query.columns:
        extra = ("parent", "tags", "note", "last_attempt") if query.complete else ("tags", "note")
        columns += [each for each in map(frame.fact, extra) if each.distinct not in ([], [ABSENT])] + _step(
            frame
        )
    leading = ("id", "status", *MARKS) if query.complete else ("id", "status")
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

    summary = f"{counted(len(frame.runs), 'run')}: {_tally(frame)}" if frame.runs else "No runs"
    flaws = [", ".join(qualities[row].flaws) for row in rows]
    unfinished = {place for place, row in enumerate(rows) if qualities[row].unfinished}
    table = Listing(
        list(map(field_of, columns)), len(frame.runs), summary, flaws=flaws, unfinished=unfinished
    )
    return _with_best(table, ranking, query, rows)


def _tally(frame: Frame) -> str:
    superseded = (run for run, quality in zip(frame.runs, frame.qualities, strict=True) if quality.superseded)
    reasons = "; ".join(dict.fromkeys(map(frame.assessment.why_superseded, superseded)))
    return tally(frame.qualities) + (
        reasons and f". Superseded runs are not ranked or averaged: {printable(reasons)}"
    )


def _step(frame: Frame) -> list[Column]:
    """The column of the running runs' steps, if any has logged one."""
    return [frame.fact("step")] if any(run._step is not None for run in frame.runs) else []


def _with_best(table: Listing, ranking: Ranking, query: Query, rows: Sequence[int]) -> Listing:
    fields, keys = list(table.fields), sort_keys(ranking.frame, query.sort)
    places = {each.name: place for place, each in enumerate(fields) if each.is_result}
    reasons = [ranking.why_no_winner(keys)] if keys and keys[0].column.is_result else []
    for key in sort_keys(ranking.frame, query.best, "--best"):
        if (place := places.get(key.column.label)) is None:
            raise UsageError(f"--best: name one of the table's metrics: {listing(places) or 'none'}.")
        values = ranking.competing(key, range(len(ranking.qualities)))
        fields[place] = replace(
            fields[place],
            best=(max if key.descending else min)(values.values(), default=ABSENT),
            contenders={place for place, row in enumerate(rows) if row in values},
        )
        reasons.append(ranking.why_no_winner([key]))
    return replace(table, fields=fields, no_winners=list(dict.fromkeys(filter(None, reasons))))


def list_settings(everything: Frame, over: Sequence[str], query: Query) -> Listing:
    """The mean and spread of each result over the hparams `over`, for each setting of the others."""
    ranking = SettingRanking(everything, over)
    frame, found, keys = ranking.frame, ranking.groups, sort_keys(ranking.frame, query.sort)
    names = ", ".join([column.label for column in ranking.over if column in frame.varied] or over)
    sorted_by = [key.column for key in keys]
    columns = _setting_columns(ranking, query, sorted_by)
    cells = {column: _cells(ranking, column, names) for column in _each_once([*columns, *sorted_by])}
    results = [column for column in cells if not column.is_setting]
    rows, expected = ranking.order(keys)[: query.top], ranking.expected

    fields = []
    for column in columns:
        style: Any = "setting" if column.is_setting else "spread"
        listed = [cells[column][row] for row in rows]
        fields.append(Field(column.label, listed, style, column in sorted_by, not column.is_setting))
    counts = [_count(ranking, row, results) for row in rows]
    sizes = (
        counts
        if query.complete
        else [f"{count}/{expected[row]}" for count, row in zip(counts, rows, strict=True)]
    )
    place = sum(column.is_setting for column in columns)
    fields.insert(place, Field("count", sizes, "result", True, tells_flaws=True))
    notes = [_notes(ranking, row, expected[row], results, query.complete) for row in rows]
    if query.complete or any(notes):
        fields.append(Field("notes", [note or ABSENT for note in notes], "text", True))

    source = f"over {names}, from {counted(len(everything.runs), 'run')}"
    summary = (
        f"{counted(len(found), 'setting')} {source}: {_tally(everything)}" if everything.runs else "No runs"
    )
    if repeats := len(frame.runs) - sum(len(group.rows) for group in found):
        summary += f". Not counted: {counted(repeats, 'run')} with the setting and the seed of another"
    if keys and rows != ranking.order(keys, by_trust=False)[: query.top]:
        summary += f". {LOST_RANK_LAST}"
    full = " or ".join(map(str, sorted({expected[row] for row in rows})))
    caption = f"Mean ± standard deviation over {names} (n = {full}{', unless noted' * any(notes)})."
    return _with_best(Listing(fields, len(found), summary, notes, caption=caption), ranking, query, rows)


def _setting_columns(ranking: SettingRanking, query: Query, sorted_by: Sequence[Column]) -> list[Column]:
    frame, by = ranking.frame, ranking.by
    constant = [column for column in (frame.fact("job"), *frame.hparams) if column not in frame.varied]
    if query.complete and frame.fact(GIN_FILE) in by:
        constant += frame.varied  # What the files decide is the same for a row's runs.
    default = [*by, *(constant if query.complete else ()), *filter(_is_numeric, frame.metrics), *sorted_by]
    columns = _each_once([frame.column(name, "--columns") for name in query.columns] or default)
    columns = [column for column in columns if query.columns or column not in ranking.over]
    # Without an id, only hparams identify a row.
    return columns if any(column.is_setting for column in columns) else [*by, *columns]


def _cells(ranking: SettingRanking, column: Column, over: str) -> Sequence[Any]:
    if not column.is_setting and _is_numeric(column):
        return ranking.spreads(column)
    # A value may have applied to only some of a setting's runs.
    for each in (column, ranking.frame.as_bound(column)) if column.is_setting else ():
        if all(len({each.codes[row] for row in group.rows}) == 1 for group in ranking.groups):
            return ranking.values(each)
    raise UsageError(f"--over: '{column.label}' has no mean over {over}. Leave it out.")


def _each_once(columns: Sequence[Column]) -> list[Column]:
    first: dict[tuple[str, str], Column] = {}
    for column in columns:
        first.setdefault((column.kind, column.key), column)
    return list(first.values())


def _is_numeric(column: Column) -> bool:
    present = [value for value in column.values if value is not ABSENT]
    return not present or any(isinstance(value, int | float) for value in present)


def _count(ranking: SettingRanking, row: int, results: Sequence[Column]) -> int:
    """How many of a setting's runs are in some mean."""
    return max((ranking.spreads(column)[row].size for column in results), default=0) or len(
        ranking.averaged[row]
    )


def _notes(
    ranking: SettingRanking, row: int, expected: int, results: Sequence[Column], is_export: bool
) -> str:
    """What a setting's means lack. An export's cells are numbers, so its notes also tell of identical values."""
    frame, group = ranking.frame, ranking.groups[row]
    left_out, runs = outdated(frame, group), ranking.averaged[row]
    flaws = Counter(
        flaw
        for run in ranking.own_runs(row)
        for flaw in frame.qualities[run]._replace(non_finite=False).flaws
    )
    for run in runs:
        numbers = {
            each.label: value for each in results if isinstance(value := each.values[run], int | float)
        }
        if diverged := [label for label, value in numbers.items() if not is_finite(value)]:
            flaws["non-finite" + f" in {' and '.join(diverged)}" * (len(diverged) < len(numbers))] += 1
    flaws[f"{'older' if ranking.qualities[row].stale else 'stale'} left out"] = len(left_out)
    flaws["missing"] = max(expected - len(group.rows), 0)
    for column in results:
        if (spread := ranking.spreads(column)[row]).size:
            flaws[f"without {column.label}"] = sum(
                not isinstance(column.values[run], int | float) for run in runs
            )
        if is_export and spread.is_identical:
            flaws[f"identical in {column.label}"] = spread.size
    notes = [f"{count} {flaw}" for flaw, count in flaws.items() if count]
    return ", ".join(notes + [f"lacks {listing(ranking.uncovered[row], 3)}"] * bool(ranking.uncovered[row]))

"""Finds the best value of a table's column, among the rows that may compete."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.analysis.tables.fields import Field, Listing
from launcher.errors import UsageError
from launcher.study.ranking.order import Ranking, SortKey, sort_keys
from launcher.study.values import ABSENT, listing


def directions(table: Listing, names: Sequence[str]) -> dict[str, SortKey]:
    """The keys of `--best`, by the names of their fields."""
    results = [field.name for field in table.fields if field.is_result]
    keys = {key.column.label: key for key in sort_keys(table.ranking.frame, names, "--best")}
    if not keys.keys() <= set(results):
        raise UsageError(f"--best: name one of the table's metrics: {listing(results) or 'none'}.")
    return keys


def marked(field: Field, key: SortKey, competing: Mapping[int, Any], rows: Sequence[int | None]) -> Field:
    """`rows` has the row of each cell, and `competing` the values of the rows that may be the best."""
    best = (max if key.descending else min)(competing.values(), default=ABSENT)
    return replace(field, best=best, contenders={place for place, row in enumerate(rows) if row in competing})


def contest(
    field: Field, key: SortKey, ranking: Ranking, rows: Sequence[int | None], among: Collection[int]
) -> tuple[Field, str]:
    """`field` with the best of the rows `among`, and the reason if a stale result leaves no winner."""
    return marked(field, key, ranking.competing(key, among), rows), ranking.why_no_winner([key], among)


def with_best(table: Listing, names: Sequence[str]) -> Listing:
    keys, fields, reasons = directions(table, names), list(table.fields), list(table.no_winners)
    for place, field in enumerate(fields):
        if field.is_result and (key := keys.get(field.name)):
            fields[place], reason = contest(field, key, table.ranking, table.rows, range(table.total))
            reasons.append(reason)
    return replace(table, fields=fields, no_winners=list(dict.fromkeys(filter(None, reasons))))

"""The table of a report that does not tell who made the runs, or where. It holds only what is listed here."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from launcher.study.columns import MARKS, Frame
from launcher.study.values import ABSENT
from launcher.view.table import describe_columns, rows_of

_ROW_FIELDS = ("id", "status", *MARKS, "pool", "seed", "parent")
_PLACE = re.compile(
    r"""(?<![\w.])(?:\w+://[^/\s"]*|(?:~\w*|\.\.)(?=/)|(?=/[^\s"]))((?:/[^/"]*?)*)(?=$|"| \+ )"""
)
"""A URL, or a path that leads out of the project. The group lacks the URL's host."""


def _without_places(texts: list[Any], own_names: set[str], *, is_job: bool) -> dict[str, str]:
    """For each text, that text with paths cut to their last part. Texts that then look alike are numbered."""

    def last_part(match: re.Match[str]) -> str:
        name = match[1].rstrip("/").rpartition("/")[2]
        return f"…/{'' if name in own_names else name}"

    counts, shown = Counter[str](), {}
    for text in sorted({text for text in texts if isinstance(text, str)}):
        # The name of a job in a loose script begins with that of its folder.
        short = text.rpartition("/")[2] if is_job else _PLACE.sub(last_part, text)
        counts[short] += 1
        shown[text] = short if counts[short] == 1 else f"{short} ({counts[short]})"
    return shown


def anonymous_table(frame: Frame, study: Path) -> dict[str, Any]:
    records, settings = [run._record for run in frame.runs], frame.telling_apart()
    numbers = [
        column
        for column in (*frame.metrics, frame.fact("step"), frame.fact("seconds"))
        if all(value in (ABSENT, None) or isinstance(value, int | float) for value in column.distinct)
    ]
    columns, error = [*settings, *numbers], frame.fact("error")
    # The page needs to know which of two runs is the later, but not when they ran.
    order = {time: rank for rank, time in enumerate(sorted({record.started or "" for record in records}))}
    rows = [
        {**{name: row[name] for name in _ROW_FIELDS}, "started": order[row["started"]], "cells": row["cells"]}
        for row in rows_of(frame, columns)
    ]
    # A folder above the project or the study may be named after its owner.
    places = {str(study), *(place for each in records for place in (each.cwd, each.code.root) if place)}
    own_names = {name for place in places for name in place.split("/")}
    for column in settings:
        cells = [row["cells"] for row in rows if column.label in row["cells"]]
        texts = [each[column.label] for each in cells]
        shown = _without_places(texts, own_names, is_job=column is frame.fact("job"))
        for each in cells:
            each[column.label] = shown.get(each[column.label], each[column.label])
    for row, record in zip(rows, records, strict=True):
        if record.error:
            row["cells"][error.label] = record.error.type
    return {"columns": describe_columns(frame, [*columns, error]), "rows": rows}

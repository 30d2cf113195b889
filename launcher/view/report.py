"""The page as one file."""

import itertools
from pathlib import Path
from typing import Any

from launcher.errors import UsageError
from launcher.runs.record import now
from launcher.study.columns import Frame
from launcher.study.ranking import warn_of_mixed_code
from launcher.view.curves import BUCKETS, read_curves, thinned
from launcher.view.details import details, source_diff
from launcher.view.page import page
from launcher.view.table import columns_of, describe_columns, rows_of

_MOST_BUCKETS_IN_ALL = 400_000
_LEAST_BUCKETS = 20
_MOST_VERSIONS_COMPARED = 20


def report(frame: Frame, study: Path, problems: list[str]) -> str:
    """`problems` are shown on the page, and those of single runs are added to them."""
    runs, curves, diffs = {}, {}, {}
    for run in frame.runs:
        try:
            runs[run.id] = details(run, study)
        except (OSError, UsageError) as error:
            problems.append(f"Run {run.id}: {error}")
            continue
        found, unread = read_curves(run)
        problems += unread
        buckets = _MOST_BUCKETS_IN_ALL // (len(frame.runs) * max(len(found), 1))
        curves[run.id] = {
            name: thinned(each, min(max(buckets, _LEAST_BUCKETS), BUCKETS)) for name, each in found.items()
        }
    latest = sorted(frame.runs, key=lambda run: run._record.started or "", reverse=True)
    versions = {run._record.code.fingerprint: run for run in latest}
    for one, other in itertools.permutations(list(versions)[:_MOST_VERSIONS_COMPARED], 2):
        try:
            diffs[f"{one} {other}"] = source_diff(versions[one], versions[other], study)
        except UsageError as error:
            diffs[f"{one} {other}"] = [str(error)]
    warn_of_mixed_code(frame, problems.append)
    columns = columns_of(frame)
    table: dict[str, Any] = {"columns": describe_columns(frame, columns), "rows": rows_of(frame, columns)}
    table.update(version=1, removed=[], problems=problems)
    return page(study.name, {"table": table, "runs": runs, "curves": curves, "diffs": diffs, "made": now()})

"""Gives runs the metrics of their children."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.runs.run import Run
from launcher.storage.files.paths import Location
from launcher.study.columns import Frame
from launcher.study.scan import Report, scan
from launcher.study.values import counted


def _prefixes(frame: Frame) -> list[str]:
    """For each child, what tells it from the other children of one parent, such as `split_test/`."""
    parents, jobs = frame.fact("parent"), frame.fact("job")
    own = [
        column
        for column in frame.varied
        if column is not parents and len(set(frame.settings([parents, column]))) > len(parents.distinct)
    ]
    return [
        "".join(
            f"{run._record.job.function}/"
            if column is jobs
            else re.sub(r"[^\w.+-]+", "_", f"{column.label}_{column.texts[column.codes[row]]}") + "/"
            for column in own
        )
        for row, run in enumerate(frame.runs)
    ]


def with_children(runs: Sequence[Run], studies: Iterable[Location], report: Report) -> list[Run]:
    """A name that a run has itself gets the child's function in front, as in `evaluate/loss`."""
    attempts = {run.id: run._record.attempt for run in runs}
    found = [
        (child, link)
        for study in studies
        for child in scan(study, report, brief=True)
        if child.status == "done" and (link := child._record.parent) and link.id in attempts
    ]
    current = {child: link.id for child, link in found if link.attempt == attempts[link.id]}
    if outdated := len(found) - len(current):
        report(
            f"Left out: {counted(outdated, 'child run')} whose parent has been run again. Use --rerun stale."
        )
    elif not found:
        report("--children: none of these runs has a finished child there.")
    frame, taken = Frame(list(current)), {name for run in runs for name in run.metrics}
    if stale := sum(quality.stale for quality in frame.qualities):
        report(f"Included: {counted(stale, 'child run')} whose code has changed since.")
    added: dict[str, dict[str, object]] = defaultdict(dict)
    for child, prefix in zip(current, _prefixes(frame), strict=True):
        for name, value in child.metrics.items():
            owner = f"{child._record.job.function}/" if prefix + name in taken else ""
            added[current[child]][f"{owner}{prefix}{name}"] = value
    return [
        replace(run, _record=replace(run._record, metrics={**added[run.id], **run.metrics})) for run in runs
    ]

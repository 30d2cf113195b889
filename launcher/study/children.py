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
    """A name that a run has itself gets the child's function in front, as in `evaluate/loss`.

    A run is stale if one of those children is, so that their values are not averaged with current ones.
    """
    attempts = {run.id: run._record.attempt for run in runs}
    found = [
        (child, link)
        for study in studies
        for child in scan(study, report, brief=True)
        if child.status == "done" and (link := child._record.parent) and link.id in attempts
    ]
    current = [child for child, link in found if link.attempt == attempts[link.id]]
    if outdated := len(found) - len(current):
        report(
            f"Left out: {counted(outdated, 'child run')} whose parent has been run again. "
            "Give the children's command again."
        )
    elif not found:
        report("--children: none of these runs has a finished child there.")
    frame, taken = Frame(current).in_force, {name for run in runs for name in run.metrics}
    prefixes, qualities = _prefixes(frame), frame.qualities
    if stale := sum(quality.stale for quality in qualities):
        report(
            f"Included: {counted(stale, 'stale child run')}. The rows with their metrics are marked stale."
        )
    sources: dict[str, dict[str, tuple[Run, object]]] = defaultdict(dict)
    for row in sorted(range(len(frame.runs)), key=lambda row: qualities[row].pool):
        child, parent = frame.runs[row], frame.fact("parent").values[row]
        for name, value in child.metrics.items():
            owner = f"{child._record.job.function}/" if prefixes[row] + name in taken else ""
            sources[parent].setdefault(f"{owner}{prefixes[row]}{name}", (child, value))

    def joined(run: Run) -> Run:
        added = {name: value for name, (_, value) in sources[run.id].items()}
        children = tuple(dict.fromkeys(child for child, _ in sources[run.id].values()))
        return replace(
            run, _record=replace(run._record, metrics={**added, **run.metrics}), _children=children
        )

    return list(map(joined, runs))

"""Compares a sweep's trials with its output folder, to find what is left to run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import UsageError
from launcher.runs.code import changed_files
from launcher.runs.folder import earlier_record, true_record
from launcher.runs.spec import Job, Setup, Trial
from launcher.storage.files.paths import as_path, list_names


@dataclass
class SweepPlan:
    points: dict[str, Mapping[str, Any]]
    """By id, in the order given."""
    states: dict[str, str] = field(default_factory=dict)
    """By id: `new`, `stale`, or the status of the run that is there."""
    trials: list[Trial] = field(default_factory=list)
    """What is to be run."""
    changed: set[str] = field(default_factory=set)
    """The files that make runs stale."""


def parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    """Shard N of N is shard 0, so that counting from 0 and counting from 1 both cover the sweep."""
    match = re.fullmatch(
        r"(\d+)/(\d+)", "/".join(map(str, shard)) if isinstance(shard, tuple) else shard or "0/1"
    )
    if not match or not 0 <= int(match[1]) <= int(match[2]) or int(match[2]) < 1:
        raise UsageError(f"--shard {shard}: write I/N with I from 0 to N-1, or from 1 to N, such as 2/4.")
    return int(match[1]) % int(match[2]), int(match[2])


def plan_sweep(
    setup: Setup,
    points: Sequence[Mapping[str, Any]],
    ids: Sequence[str],
    *,
    rerun: str | None = None,
    shard: tuple[int, int] = (0, 1),
) -> SweepPlan:
    assert isinstance(setup.job, Job)
    own = set(
        sorted(set(ids))[shard[0] :: shard[1]]
    )  # By id, so that the order of the points does not matter.
    plan = SweepPlan({})
    for id, point in zip(ids, points, strict=True):
        if id in own:
            plan.points.setdefault(id, point)

    output_dir = as_path(setup.output_dir)
    present = set(list_names(output_dir))
    changes: dict[str, list[str]] = {}
    for id, point in plan.points.items():
        record = earlier_record(output_dir / id) if id in present else None
        state, replaces, changed = "new", None, []
        if record:
            replaces = None if record["status"] == "running" else record.get("attempt")
            state = true_record(output_dir / id, record)["status"]
            fingerprint = record["code"].get("fingerprint")
            if fingerprint not in changes:
                changes[fingerprint] = changed_files(record["code"], setup.job.root, setup.job.session)
            changed = changes[fingerprint]
        if state == "done" and changed:
            state = "stale"
            plan.changed.update(changed)
        plan.states[id] = state
        redo = rerun == "all" or (rerun == "stale" and bool(changed))
        if redo or state not in ("done", "stale"):
            plan.trials.append(Trial(id, point, replaces, resume=not redo))
    return plan

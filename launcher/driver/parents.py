"""The runs that `--parent` names."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher.errors import UsageError, warn
from launcher.runs.folder import CONFIG, study_of
from launcher.runs.parent_links import note_children
from launcher.runs.record import DamagedRecord
from launcher.runs.run import Run
from launcher.runs.spec import Parent
from launcher.storage.files.paths import Location, absolute, read_text

if TYPE_CHECKING:
    from launcher.study.columns import Frame
    from launcher.study.ranking.order import Ranking


def _older_configs(run: Run) -> tuple[str, ...]:
    with contextlib.suppress(OSError, DamagedRecord):
        if parent := run.parent:
            return *_older_configs(parent), read_text(parent.dir / CONFIG) or ""
    return ()


def as_parent(run: Run) -> Parent:
    from launcher.study.defaults import defaults_of

    record = run._record
    if run.status == "running":
        raise UsageError(f"--parent: run {run.id} is still running. Wait for it.")
    if (config := read_text(run.dir / CONFIG)) is None:
        raise UsageError(f"--parent: {run.dir} has no {CONFIG}, so its bindings are lost.")
    return Parent(
        id=run.id,
        attempt=record.attempt or "",
        dir=str(run._folder),
        job=record.job.name,
        code=record.code.fingerprint,
        config=config,
        hparams=record.hparams,
        by_field=tuple(record.by_field),
        older_configs=_older_configs(run),
        defaults=defaults_of(run),
    )


def read_parents(
    given: Any,
    output_dir: Location,
    where: Sequence[str] = (),
    sort: Sequence[str] = (),
    top: int | None = None,
    *,
    branch: bool = False,
) -> list[Parent]:
    """A run that is named by itself may have ended in any way. Of several, only those whose results count are taken."""
    if given is None:
        if where or sort or top:
            raise UsageError(
                "--where, --sort and --top choose among the runs of --parent. Add it, or leave them out."
            )
        if branch:
            raise UsageError(
                "--branch goes on from the checkpoint of a --parent. Add it, or leave --branch out."
            )
        return []
    from launcher.job.naming import job_name_in
    from launcher.study.named_runs import choose, is_study
    from launcher.study.ranking.order import Ranking, SettingRanking, sort_keys
    from launcher.study.values import counted
    from launcher.study.where import parse_conditions

    if top and not sort:
        raise UsageError("--top needs an order. Add --sort METRIC, or --sort=-METRIC for the highest first.")
    frame = choose(given, warn, where, output_dir)
    named, count = frame, len(frame.runs)
    if is_study(given) or not isinstance(given, Run | str) and not hasattr(given, "__fspath__"):
        # Children that share their parents' folder must not become parents when the command is repeated.
        is_shared = is_study(given) and absolute(given) == absolute(output_dir)
        frame = frame.subset(
            row
            for row, run in enumerate(frame.runs)
            if run.status == "done" and not (is_shared and _is_beside_its_parent(run))
        )
        tested = {condition.name for text in where for condition in parse_conditions(text, "--where")}
        if frame.runs and "superseded" not in tested and not (frame := frame.in_force).runs:
            raise UsageError(
                "--parent: those runs are superseded. To build on them anyway, name one run's folder, "
                "or add --where 'superseded: true'."
            )
    if not frame.runs:
        raise UsageError(
            f"--parent: {'none of those runs has finished' if count else 'there is no such run'}."
        )
    keys = sort_keys(frame, sort)
    ranking = Ranking(frame)
    if keys and keys[0].column.is_result and frame.in_force is frame:
        # A seed that crashed counts against its setting.
        taken = set(frame.runs)
        rows = [row for row, run in enumerate(named.runs) if run in taken or run.status != "done"]
        ranking = SettingRanking(named.subset(rows), ["seed"])
    if top:
        if reason := ranking.why_no_winner(sort_keys(ranking.frame, sort)):
            raise UsageError(f"--top: {reason}")
        if not (rows := _by_settings(ranking, sort, frame, Ranking(frame).top(keys, len(frame.runs)))[:top]):
            raise UsageError(f"--top: no run has a finite value to sort by ({', '.join(sort)}).")
    else:
        rows = _by_settings(ranking, sort, frame, Ranking(frame).order(keys))
    runs = [frame.runs[row] for row in rows]
    if inside := next((run for run in runs if absolute(output_dir).is_relative_to(run._folder)), None):
        raise UsageError(
            f"--output_dir is inside the parent {inside._folder}, and would go with it. Choose another."
        )
    if stale := sum(frame.qualities[row].stale for row in rows):
        warn(
            f"--parent: {counted(stale, 'stale run')}, whose model the present code may not rebuild. "
            "Their children will be stale too. Give the parents' command again first, or use launcher accept."
        )
    for study in {study_of(run.dir) for run in runs}:
        note_children(study, absolute(output_dir))
    # A child goes on from its parent if the job is the same, and two studies may name one script differently.
    one_of = {run._record.job: run for run in runs}
    names = {job: job_name_in(run, output_dir) for job, run in one_of.items()}
    return [replace(as_parent(run), job=names[run._record.job], keeps_seed=not branch) for run in runs]


def _by_settings(ranking: "Ranking", sort: Sequence[str], frame: "Frame", rows: list[int]) -> list[int]:
    """The `rows` of `frame` in the order of their settings, so that a lucky seed does not put a worse one first."""
    from launcher.study.ranking.order import sort_keys

    order = ranking.order(sort_keys(ranking.frame, sort))
    places = {
        ranking.frame.runs[run]: place for place, row in enumerate(order) for run in ranking.runs_of(row)
    }
    return sorted(rows, key=lambda row: places.get(frame.runs[row], len(order)))


def _is_beside_its_parent(run: Run) -> bool:
    parent = run._record.parent
    return parent is not None and (study_of(run.dir) / parent.id).exists()


def one_parent(parents: Sequence[Parent]) -> Parent | None:
    if len(parents) > 1:
        raise UsageError(
            f"--parent names {len(parents)} runs. Choose one with --where or with --sort and --top 1, or use sweep."
        )
    return parents[0] if parents else None

"""What a single run says, and asks, before it takes the place of an earlier attempt."""

from launcher.errors import say
from launcher.runs.folder import earlier_record, repeat_remark, true_record
from launcher.runs.spec import Parent, ResolvedJob
from launcher.runs.stale.staleness import Staleness
from launcher.runs.stale.time_spent import seconds_spent
from launcher.storage.files.paths import as_path
from launcher.storage.files.primary_process import is_first_process
from launcher.sweeps.consent import accept_text, changes_text, require_consent, rerun_text, time_text
from launcher.sweeps.earlier_work import would_resume


def announce_run(
    resolved: ResolvedJob, id: str, parent: Parent | None, rerun: str | None, *, may_ask: bool = True
) -> None:
    """Raises `UsageError` if stale progress that took long would be given up, and the user does not agree."""
    folder, is_speaker = as_path(resolved.request.output_dir) / id, is_first_process()
    if (remark := repeat_remark(folder)) and is_speaker:
        say(remark)
    latest = earlier_record(folder)
    if not latest or (latest := true_record(folder, latest)).status == "running":
        return
    staleness = Staleness.at_launch(resolved)
    if not would_resume(folder, latest) or not (changes := staleness.reasons_to_redo(folder, latest, parent)):
        return
    seconds = seconds_spent(folder, latest)
    if is_speaker:
        say(
            f"The unfinished attempt of this run is stale: {changes_text(changes)}. It took {time_text(seconds)}, "
            "and the run will start again from the beginning."
        )
    if rerun is None:
        remedies = f"Add {rerun_text('stale')} to go ahead.{accept_text(resolved.job, folder, changes)}"
        require_consent(seconds, "Start again?", remedies, may_ask=may_ask)

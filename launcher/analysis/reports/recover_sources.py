"""Finds the saved copy of a run's source files, and the commands that restore it."""

import re
import shlex
from pathlib import Path

from launcher.runs.code import sources_folder, stored_source
from launcher.runs.folder import study_of
from launcher.runs.run import Run
from launcher.storage.files.paths import is_remote
from launcher.study.values import printable

_DIGEST = re.compile(r"[0-9a-f]+")


def _sources_folder(run: Run) -> Path | None:
    """The folder with the run's sources, unless the run was copied without it."""
    fingerprint = run._record.code.fingerprint
    if not _DIGEST.fullmatch(fingerprint) or not run._record.code.files:
        return None
    folder = sources_folder(study_of(run.dir), fingerprint)
    return folder if folder.exists() else None


def recorded_source(run: Run, name: str) -> str | None:
    content = stored_source(study_of(run.dir), run._record.code, name)
    return None if content is None else content.decode(errors="replace")


def recovery(run: Run) -> list[str]:
    """Commands that bring the recorded code back, into a new folder so that no work is overwritten."""
    lines = []
    target = f"code-{run.id if _DIGEST.fullmatch(run.id) else 'recorded'}"[:13]
    if folder := _sources_folder(run):
        tool = "aws s3" if str(folder).startswith("s3") else "gcloud storage"
        copy = f"{tool} cp --recursive" if is_remote(folder) else "cp -R"
        lines.append(f"{copy} {printable(shlex.quote(str(folder)))} {target}")
    git = run._record.git or {}
    if _DIGEST.fullmatch(commit := str(git.get("commit"))):
        note = "  # The run had uncommitted changes too." if git.get("dirty") else ""
        lines.append(f"git worktree add {target}-git {commit}{note}")
    return lines

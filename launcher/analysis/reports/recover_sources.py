"""Getting back the sources that a run was made with."""

import re
import shlex
from pathlib import Path

from launcher.analysis.load.values import printable
from launcher.runs.code import sources_folder, stored_name
from launcher.runs.folder import PREVIOUS
from launcher.runs.run import Run
from launcher.storage.files.paths import is_remote

_DIGEST = re.compile(r"[0-9a-f]+")


def output_dir_of(run: Run) -> Path:
    """An earlier attempt lies two folders deeper than its run."""
    return (
        run.dir.parents[2] if run.dir.parent.name == PREVIOUS and run.dir.name.isdecimal() else run.dir.parent
    )


def kept_sources(run: Run) -> Path | None:
    """The folder with the run's sources, unless the run was copied without it."""
    fingerprint = run._record["code"].get("fingerprint", "")
    if not _DIGEST.fullmatch(fingerprint) or not run._record["code"]["files"]:
        return None
    folder = sources_folder(output_dir_of(run), fingerprint)
    return folder if folder.exists() else None


def recorded_source(run: Run, name: str) -> str | None:
    folder = kept_sources(run)
    if folder is None or ".." in Path(name).parts:
        return None
    try:
        return (folder / stored_name(name)).read_bytes().decode(errors="replace")
    except OSError:
        return None


def recovery(run: Run) -> list[str]:
    """Commands that bring the recorded code back, into a new folder so that no work is overwritten."""
    lines = []
    target = f"code-{run.id if _DIGEST.fullmatch(run.id) else 'recorded'}"[:13]
    if folder := kept_sources(run):
        copy = "cp -R"
        if is_remote(folder):
            copy = (
                "aws s3 cp --recursive" if str(folder).startswith("s3") else "gcloud storage cp --recursive"
            )
        lines.append(f"{copy} {printable(shlex.quote(str(folder)))} {target}")
    git = run._record.get("git") or {}
    if _DIGEST.fullmatch(commit := str(git.get("commit"))):
        note = "  # The run had uncommitted changes too." if git.get("dirty") else ""
        lines.append(f"git worktree add {target}-git {commit}{note}")
    return lines

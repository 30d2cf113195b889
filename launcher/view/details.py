"""What the page shows of one run, and of the code of two. Nothing comes from outside the study's folder."""

import base64
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launcher.analysis.reports.compare import source_changes
from launcher.analysis.reports.describe import sections_of
from launcher.config.secrets import Secrets
from launcher.errors import UsageError
from launcher.runs import folder
from launcher.runs.code import is_private_source, sources_folder, stored_name, stored_source
from launcher.runs.record import RECORD
from launcher.runs.run import Run
from launcher.storage.files.paths import is_remote
from launcher.storage.files.trees import file_sizes
from launcher.study.scan import Report

_FILES = (RECORD, folder.CONFIG, folder.OPERATIVE_CONFIG, folder.LOG, folder.RESULTS, folder.METRICS)
_IMAGE_TYPES = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "gif": "gif", "webp": "webp", "svg": "svg+xml"}
_MOST_IMAGES = 12
_MOST_IMAGE_BYTES = 4 * 2**20


def _is_inside(path: Path, study: Path) -> bool:
    return is_remote(path) or Path(os.path.realpath(path)).is_relative_to(os.path.realpath(study))


def check_inside(paths: Iterable[Path], study: Path) -> None:
    for path in paths:
        if not _is_inside(path, study):
            raise UsageError(f"{path} is a link that leads out of the study, so it is not shown.")


def check_run(run: Run, study: Path) -> None:
    check_inside((run.dir / name for name in _FILES), study)


def kept_inside(runs: Iterable[Run], study: Path, report: Report) -> list[Run]:
    """Leaves out the runs whose row of the table was read through a link that leads out of the study."""
    kept = []
    for run in runs:
        read = ("", f"/{RECORD}", f"/{folder.METRICS}")[: 3 if run.status == "running" else 2]
        try:
            if any(os.path.islink(f"{run.dir}{name}") for name in read):  # Resolving every path is slow.
                check_run(run, study)
            kept.append(run)
        except UsageError as error:
            report(str(error))
    return kept


def _images(run: Run, study: Path) -> tuple[list[dict[str, str]], int]:
    """As data URLs, so that they need no address of their own. Also how many are left out."""
    sizes = {
        name: size
        for name, size in sorted(file_sizes(run.dir).items())
        if name.rpartition(".")[2].lower() in _IMAGE_TYPES and not name.startswith(f"{folder.PREVIOUS}/")
    }
    images = []
    for name in [name for name in sizes if sizes[name] <= _MOST_IMAGE_BYTES][-_MOST_IMAGES:]:
        if _is_inside(path := run.dir / name, study) and path.is_file():
            kind, data = (
                _IMAGE_TYPES[name.rpartition(".")[2].lower()],
                base64.b64encode(path.read_bytes()).decode(),
            )
            images.append({"name": name, "url": f"data:image/{kind};base64,{data}"})
    return images, len(sizes) - len(images)


def details(run: Run, study: Path, secrets: Secrets) -> dict[str, Any]:
    check_run(run, study)
    images, more = _images(run, study)
    (_, about), *sections = sections_of(run, secrets, with_log=True).items()
    texts = [[title, "\n".join(lines)] for title, lines in [("About", about), *sections] if lines]
    return {"sections": texts, "images": images, "more_images": more}


def source_diff(first: Run, second: Run, study: Path, secrets: Secrets, *, with_private: bool) -> list[str]:
    """`with_private` also shows the lines of files that only their owner may read."""
    sources, withheld = [], set()
    for code in (first._record.code, second._record.code):
        names, kept = code.files, folder.study_of(first.dir)
        check_inside((sources_folder(kept, code.fingerprint) / stored_name(name) for name in names), study)
        sources.append({name: stored_source(kept, code, name) for name in names})
        withheld |= {name for name in names if not with_private and is_private_source(kept, code, name)}
    return source_changes(sources[0], sources[1], secrets, withheld)

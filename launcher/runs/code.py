"""Fingerprints and stores a job's source files, and detects whether they have changed since a run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.runs.folder import HIDDEN
from launcher.storage.files.atomic import write_bytes

SESSION = "<session>"
"""Stands for the code of a notebook or a prompt, which has no file."""
OLDER_CODE = "<the code that wrote its checkpoints>"
"""A pseudo-file of a run that resumed after its code was edited. It always counts as changed."""


def digest(content: bytes) -> str:
    """A short hash that ignores line endings, since a git checkout may change them."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


@dataclass(frozen=True)
class Code:
    root: str
    contents: Mapping[str, bytes]
    """The files by their paths relative to `root`, or by absolute path if they are outside the project."""
    _kept: set[Path] = field(default_factory=set)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The record's `code` field."""
        files = {name: digest(self.contents[name]) for name in sorted(self.contents)}
        return {"fingerprint": digest(json.dumps(files).encode()), "root": self.root, "files": files}

    def keep(self, output_dir: Path) -> None:
        """Stores the sources under `output_dir`, unless they are there already."""
        folder = sources_folder(output_dir, self.summary["fingerprint"])
        complete = folder / ".complete"
        if output_dir not in self._kept and not complete.exists():
            for name, content in self.contents.items():
                write_bytes(folder / stored_name(name), content)
            write_bytes(complete, b"")
        self._kept.add(output_dir)


def sources_folder(output_dir: Path, fingerprint: str) -> Path:
    return output_dir / HIDDEN / "sources" / fingerprint


def stored_name(name: str) -> str:
    """The path of the copy of file `name`, relative to a sources folder."""
    if name == SESSION:
        return "_session.py"
    if name == OLDER_CODE:
        return "_edited_before_resuming.txt"
    return f"_outside{name}" if name.startswith("/") else name


def changed_files(code: Mapping[str, Any], root: str | None = None, session: str | None = None) -> list[str]:
    """The files in a record's `code` that have changed since the run.

    They are looked for under `root`, by default the recorded one. If none is found, as with runs copied from another
    machine, none counts as changed. Notebook code is compared only if its current text is given as `session`.
    """
    files = dict(code.get("files", {}))
    changed, missing = [OLDER_CODE] if files.pop(OLDER_CODE, None) else [], []
    for name, recorded in files.items():
        try:
            if name != SESSION:
                content = (Path(root or code["root"]) / name).read_bytes()
            elif session is not None:
                content = session.encode()
            else:
                continue
        except OSError:
            if not name.startswith("/"):
                missing.append(name)
        else:
            if digest(content) != recorded:
                changed.append(name)
    in_project = [name for name in files if name != SESSION and not name.startswith("/")]
    return changed if missing == in_project else sorted(changed + missing)

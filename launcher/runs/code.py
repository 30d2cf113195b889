"""Fingerprints and stores a job's source files."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from launcher.runs.folder import HIDDEN
from launcher.runs.record import CodeSummary
from launcher.storage.files.atomic import write_bytes

SESSION = "<session>"
"""The text of a job from a notebook or a prompt, which has no file. It is only for people to read."""
SENT = "<what the job takes along>"
"""For such a job, a digest of each object that it uses. This says whether the job has changed."""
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
    def summary(self) -> CodeSummary:
        """The record's `code` field."""
        files = {name: digest(self.contents[name]) for name in sorted(self.contents)}
        return CodeSummary(digest(json.dumps(files).encode()), self.root, files)

    def keep(self, output_dir: Path) -> None:
        """Stores the sources under `output_dir`, unless they are there already."""
        folder = sources_folder(output_dir, self.summary.fingerprint)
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
    if name == SENT:
        return "_globals.json"
    if name == OLDER_CODE:
        return "_edited_before_resuming.txt"
    return f"_outside{name}" if name.startswith("/") else name


def stored_source(output_dir: Path, code: CodeSummary, name: str) -> bytes | None:
    """The copy of one file of a record's `code`, unless it is gone or damaged."""
    if not code.fingerprint.isalnum() or ".." in Path(name).parts:
        return None
    try:
        content = (sources_folder(output_dir, code.fingerprint) / stored_name(name)).read_bytes()
    except OSError:
        return None
    return content if digest(content) == code.files[name] else None


def meaning(source: bytes) -> str:
    """A hash of Python code that ignores comments, docstrings and formatting. It may differ between Pythons."""
    import ast

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant):
                node.kind = None
            for name, body in ast.iter_fields(node):
                if isinstance(body, list):
                    idle = (
                        each
                        for each in body
                        if isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)
                    )
                    dropped = {*map(id, idle), *(id(each) for each in body if isinstance(each, ast.Pass))}
                    setattr(node, name, [each for each in body if id(each) not in dropped])
        return digest(ast.dump(tree).encode(errors="backslashreplace"))
    except (SyntaxError, ValueError, RecursionError):
        return digest(source)

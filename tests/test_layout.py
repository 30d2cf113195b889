"""Rules of the source's layout that import-linter cannot state."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import launcher

ROOT = Path(launcher.__file__).parent
TEXTS = {file.relative_to(ROOT): file.read_text() for file in ROOT.rglob("*.py")}


def test_a_folder_has_about_a_dozen_files():
    counts = Counter(file.parent for file in TEXTS if file.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > 13} == {}


@pytest.mark.parametrize(
    ("marks", "folder"), [(["jax._src"], "jax_compat"), (["from gin import", "gin.config._"], "config")]
)
def test_one_folder_uses_a_librarys_private_names(marks, folder):
    assert {file.parts[0] for file, text in TEXTS.items() if any(mark in text for mark in marks)} == {folder}


def test_two_classes_do_not_share_a_public_name():
    nodes = (
        node for file, text in TEXTS.items() if file.parts[0] != "examples" for node in ast.parse(text).body
    )
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and node.name[0] != "_")
    assert [name for name, count in names.items() if count > 1] == []

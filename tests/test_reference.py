"""Holds the pages of flags and of signatures equal to what docs/generate.py makes from the code."""

import re
import runpy
from pathlib import Path

import pytest

from launcher.cli.app import COMMANDS

DOCS = Path(__file__).parents[1] / "docs"


def test_the_generated_pages_are_up_to_date():
    for path, text in runpy.run_path(str(DOCS / "generate.py"))["pages"]().items():
        assert path.read_text() == text, f"{path.name} is out of date. Run: python docs/generate.py"


@pytest.mark.parametrize("command", ["sweep", "ls"])
def test_the_page_has_every_flag_that_the_help_has(project, command):
    page = (DOCS / "reference" / "commands.md").read_text()
    names = re.findall(r"^  (--\w+)$", project.launcher(command, "--help").stdout, re.MULTILINE)
    assert names and [name for name in names if f"- `{name}`" not in page] == []
    assert re.findall(r"^## `launcher (\w+)`$", page, re.MULTILINE) == list(COMMANDS)

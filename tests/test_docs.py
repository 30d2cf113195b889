"""Runs the examples of the README and of every page, in order, in an empty project.

A block whose first line is a comment with a file name is written to that file. Other Python blocks of a page
share one interpreter. `<!-- exit N -->` before a shell block expects that status, and `<!-- not run: why -->`
skips a block. `<!-- needs PROGRAM -->` skips it where that program is missing.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"[#%] ([\w/.-]+\.\w+)\n")
READER = """
import json as _json, pathlib as _pathlib, subprocess as _subprocess, sys as _sys
for _kind, _text, _detail in _json.load(_sys.stdin):
    print(_text, flush=True)
    if _kind == "file":
        _pathlib.Path(_detail).parent.mkdir(parents=True, exist_ok=True)
        _pathlib.Path(_detail).write_text(_text)
    elif _kind == "bash":
        assert _subprocess.run(["bash", "-ec", _text]).returncode == _detail
    else:
        exec(compile(_text, "<page>", "exec"))
"""


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def steps(page):
    for remark, language, text in BLOCK.findall(page.read_text()):
        if remark.startswith("not run") or language == "text":
            continue
        if remark.startswith("needs ") and not shutil.which(remark.removeprefix("needs ")):
            continue
        if name := FILE_NAME.match(text):
            yield "file", text, name[1]
        else:
            assert language in ("bash", "python"), (
                f"{name_of(page)}: a {language!r} block is neither run nor text"
            )
            yield language, text, int(remark.removeprefix("exit ")) if remark.startswith("exit ") else 0


@pytest.mark.parametrize("page", [page for page in PAGES if list(steps(page))], ids=name_of)
def test_the_examples_run(project, page):
    project.python("-c", READER, input=json.dumps(list(steps(page))), timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text().partition("\n## Manual\n")[2]
    assert [name for name in map(name_of, PAGES[1:]) if f"]({name})" not in manual] == []

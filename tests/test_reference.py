"""Holds docs/reference complete and true: every flag and public name is there, with its real signature.

In commands.md, a flag is documented in the first cell of a table row. It belongs to the commands that the
section's heading names. In python.md and toolkit.md, a name is documented as `owner.name` or
`owner.name(parameters)`, in the first cell of a row or as a text block.
"""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path

import pytest

import launcher
from launcher import toolkit
from launcher.cli.app import COMMANDS

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
FLAG = re.compile(r"--[\w.]*\w")
ENTRY = re.compile(r"^(?:\| `|```text\n)(\w+)\.(\w+)(\([^`]*\))?\n?`", re.MULTILINE)
ENTRIES = [
    entry for page in ("python.md", "toolkit.md") for entry in ENTRY.findall((REFERENCE / page).read_text())
]


def documented_flags(command):
    """Each flag of `command` in commands.md, with the default that its row gives."""
    found = {}
    for section in (REFERENCE / "commands.md").read_text().split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        if "every command" in heading or re.search(rf"`(launcher )?{command}`", heading):
            for names, text in re.findall(r"^\| (`--.*?) \| (.*)", section, re.MULTILINE):
                default = re.search(r"Default: `(.*?)`", text)
                found |= dict.fromkeys(FLAG.findall(names), default and default[1])
    return found


def real_flags(help_text):
    """Each flag in a command's --help, other spellings included, with its default."""
    found = {}
    for name, lines in re.findall(r"^  (--\w+)\n((?: {6}.*\n)*)", help_text, re.MULTILINE):
        text = " ".join(lines.split())
        default = re.search(r"Default: (.*)\.$", text)
        spellings = FLAG.findall(text.partition("Also ")[2])
        found |= dict.fromkeys([name, *spellings], default and default[1])
    return found


def test_every_command_has_a_section():
    sections = re.findall(r"^## `launcher (\w+)`$", (REFERENCE / "commands.md").read_text(), re.MULTILINE)
    assert sorted(sections) == sorted(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_documented_flags_and_defaults_are_the_real_ones(project, command):
    assert documented_flags(command) == real_flags(project.launcher(command, "--help").stdout)


@pytest.fixture
def owners(project):
    """Real objects, under the names that the reference gives them."""
    project.write("job.py", "def job(): return {'loss': 1.0}")
    project.launcher("run", "job.py:job")
    runs = launcher.load_runs("runs")
    checkpoints = launcher.Checkpoints("checkpoints")
    checkpoints.save(0, {})
    return {
        "launcher": [launcher],
        "toolkit": [toolkit],
        "here": [launcher.current_run()],
        "runs": [runs],
        "run": [runs[0]],
        "space": [launcher.grid(a=[1]), launcher.zipped(a=[1]), launcher.sampled(a=[1], samples=1)],
        "checkpoints": [checkpoints],
        "saved": [checkpoints.restore()],
        "logger": [launcher.H5Logger("log.h5")],
        "keep": [launcher.BufferIdSet()],
        "schedule": [toolkit.StepSchedule({}, 0), toolkit.CyclicTemperatureSchedule(1, 1, 0)],
    }


def public_names(thing):
    if inspect.ismodule(thing):
        return set(thing.__all__)
    inherited = dir(Sequence) if isinstance(thing, Sequence) else []
    return {name for name in dir(thing) if not name.startswith("_") and name not in inherited}


def test_the_documented_names_are_the_public_ones(owners):
    real = {f"{owner}.{name}" for owner in owners for thing in owners[owner] for name in public_names(thing)}
    assert {f"{owner}.{name}" for owner, name, _ in ENTRIES} == real


def signature_of(function):
    """The parameters' names, kinds and defaults, without annotations."""
    if function is launcher.YAMLDictParser:  # absl's metaclass hides the signature behind (*args, **kwargs).
        return "()" if function.__init__ is object.__init__ else signature_of(function().__init__)
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_documented_signatures_are_the_real_ones(owners):
    for owner, name, parameters in ENTRIES:
        documented = parameters and signature_of(eval(f"lambda {parameters[1:-1]}: None".replace("\n", " ")))
        for thing in owners[owner]:
            is_property = isinstance(
                getattr(type(thing), name, None), property
            )  # `here.key` would import JAX.
            member = None if is_property else getattr(thing, name)
            assert documented == (signature_of(member) if callable(member) else ""), f"{owner}.{name}"

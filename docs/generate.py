"""Writes the reference pages of flags and of signatures from the code: `python docs/generate.py`."""

import functools
import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

from absl import flags

import launcher
from launcher import toolkit
from launcher.analysis.study import Runs
from launcher.cli import app
from launcher.job.current import CurrentRun
from launcher.runs.run import Run
from launcher.storage.checkpoints import Checkpoint

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate.py. Edit the help text or the docstring, and run it again. -->"
RETURNED = {"current_run": CurrentRun, "load_runs": Runs, "run": Run, "Checkpoints": Checkpoint}
"""The classes that users get without importing them, by the public name after which each is listed."""


def wrapped(text, indent=""):
    return textwrap.fill(
        " ".join(text.split()), 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def bullets(items):
    return "\n".join(wrapped(f"- {item}", "  ") for item in items)


def paragraphs(docstring):
    """A docstring as blocks of Markdown."""
    for text in docstring.split("\n\n"):
        if text.startswith("Usage: "):  # Without the optional flags, which are listed below it.
            yield "    " + re.sub(r"\s*\[--[^]]*]", "", text.removeprefix("Usage: "))
        elif text.startswith("Args:"):
            items = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", text, re.MULTILINE)
            yield bullets(f"`{name}`: {meaning}" for name, meaning in items)
        elif text.startswith("    "):
            yield text
        else:
            yield wrapped(text)


def summary(thing):
    """The first paragraph of a docstring, and its list of arguments."""
    first, *rest = inspect.getdoc(thing).split("\n\n")
    return paragraphs("\n\n".join([first, *(text for text in rest if text.startswith("Args:"))]))


def flag_lines(command):
    values = app._flags_of(app._module(command))
    for name in values:
        if name == (flag := values[name]).name:
            text = flag.help.partition(";\n")[0]  # absl appends a remark of its own to repeatable flags.
            text = re.sub(r"^<(.*?)>", lambda choices: choices[1].replace("|", ", "), text)
            if flag.default and not flag.boolean:
                text += (
                    f" Default: `{','.join(flag.default) if type(flag.default) is list else flag.default}`."
                )
            shown = f"--{'no' if flag.boolean and flag.default else ''}{name}"
            yield f"`{shown}`{' (repeatable)' if isinstance(flag, flags.MultiFlag) else ''}: {text}"


def commands_page():
    owners = defaultdict(list)
    for command in app.COMMANDS:
        for line in flag_lines(command):
            owners[line].append(command)
    groups = defaultdict(list)
    for line, commands in owners.items():
        groups[tuple(commands)].append(line)

    yield "# Commands and flags"
    yield NOTICE
    yield (
        "`launcher COMMAND --help` prints the same. Every command also takes\n"
        "[`--flagfile` and absl's flags](gin.md#flagfiles-and-absls-flags)."
    )
    for commands, lines in groups.items():
        if len(commands) > 1:
            names = ", ".join(f"`{command}`" for command in commands)
            yield f"## Flags of {'every command' if len(commands) == len(app.COMMANDS) else names}"
            yield bullets(lines)
    for command in app.COMMANDS:
        yield f"## `launcher {command}`"
        yield from paragraphs(inspect.getdoc(app._module(command)))
        yield bullets(groups.get((command,), ()))


def signature(function):
    """The parameters, without `self` and annotations."""
    if function is launcher.YAMLDictParser:  # absl's metaclass hides the signature behind (*args, **kwargs).
        return "()"
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


def inherited(kind):
    """The attributes that `kind` has from the launcher's own classes."""
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("launcher.")]
    return {name: member for base in bases for name, member in vars(base).items()}


def members(kind):
    if kind is launcher.YAMLDictParser:  # Its methods are for absl to call.
        return
    if fields := [name for name in getattr(kind, "__dataclass_fields__", ()) if not name.startswith("_")]:
        yield "Fields: " + ", ".join(f"`{name}`" for name in fields)
    for name, member in inherited(kind).items():
        is_property = isinstance(member, property | functools.cached_property)
        if not name.startswith("_") and (is_property or inspect.isfunction(member)):
            text = re.sub(r"^- ", "", "\n".join(summary(member)), flags=re.MULTILINE)
            yield f"`{name}{'' if is_property else signature(member)}`: {text}"


def entry(name, thing, call=""):
    yield f"### {name}"
    yield wrapped(call)
    yield from summary(thing)
    if inspect.isclass(thing):
        yield bullets(members(thing))


def python_page():
    yield "# Python API"
    yield NOTICE
    yield (
        "These are all the public names. `help()` prints the whole docstring of each. The keywords of `run`\n"
        "and `sweep` are the [flags](commands.md) of the same names."
    )
    for module in (launcher, toolkit):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=str.lower):
            thing = getattr(module, name)
            yield from entry(name, thing, f"`{name}{signature(thing)}`")
            if kind := RETURNED.get(name):
                yield from entry(f"The {kind.__name__} object", kind)


def pages():
    """The text of each page, by its path."""
    blocks = {"commands.md": commands_page(), "python.md": python_page()}
    return {REFERENCE / name: "\n\n".join(filter(None, each)) + "\n" for name, each in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)

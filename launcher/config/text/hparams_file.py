"""Reads an `--hparams_file`, and refuses the parts of Hydra's syntax that would pass for ordinary data."""

import re
from collections.abc import Iterator

from launcher.config.text.files import file_name, read_file
from launcher.config.text.parse import parse_entries
from launcher.config.text.yaml_loader import TextSource
from launcher.config.values import Typed
from launcher.errors import UsageError
from launcher.storage.files.paths import Location

_PACKAGE = re.compile(r"(?:[ \t]*+(?:#.*+)?\n)*?[ \t]*#[ \t]*@package[ \t]+(?!_global_\s)(\S+)")
_INSTANTIATE = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")


def read_hparams(location: Location) -> tuple[str, dict[str, Typed]]:
    """The name and the entries of a YAML or JSON file that holds one mapping."""
    name, text = file_name(location), read_file(location, "--hparams_file", megabytes=1)
    if package := _PACKAGE.match(text + "\n"):
        line = package[0].count("\n") + 1
        raise UsageError(
            f"{name}, line {line}: Hydra's @package is not supported. Remove the comment, and nest the "
            f"entries under {package[1]} if they belong there."
        )
    entries = parse_entries(text, TextSource(name, is_file=True))
    for problem, value in _hydra_syntax(entries):
        raise UsageError(f"{value.where.strip().removeprefix('in ')}: {problem}")
    return name, entries


def _hydra_syntax(entries: dict[str, Typed]) -> Iterator[tuple[str, Typed]]:
    """Each use of Hydra's syntax, with what to write instead."""
    if "defaults" in entries and isinstance(entries["defaults"].value, list):
        advice = (
            "Give each of its files its own --hparams_file. A parameter of this name is FUNCTION.defaults."
        )
        yield f"Hydra's defaults list is not supported. {advice}", entries["defaults"]
    if "hydra" in entries and isinstance(entries["hydra"].value, dict):
        yield (
            "Hydra's own settings mean nothing here. Remove them; --output_dir sets the folder.",
            entries["hydra"],
        )
    for key, value in _nested(Typed(entries, "")):
        if key in _INSTANTIATE:
            advice = "Register the class or function with Gin, and write @name, or @name() to call it."
            yield f"Hydra's {key} is not supported. {advice}", value
        elif value.value == "???":
            yield "Hydra's ??? is not supported. Give a value, or write %gin.REQUIRED to demand one.", value
        elif isinstance(value.value, str) and "${" in value.value:
            advice = (
                "To share a value, define a macro, as in '%LR: 0.1' and 'lr: %LR'. "
                "If this is meant as text, give it with --hparams."
            )
            yield f"the interpolation in {value.value!r:.80} is not supported. {advice}", value


def _nested(outer: Typed) -> Iterator[tuple[object, Typed]]:
    """The values inside `outer` at any depth, each with its key or index."""
    inner = outer.value
    if isinstance(inner, dict | list | tuple):
        for key, value in inner.items() if isinstance(inner, dict) else enumerate(inner):
            yield key, value
            yield from _nested(value)

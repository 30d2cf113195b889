"""Which trials of a sweep are compared with each other."""

import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from launcher.config.convert.converters import plain_data
from launcher.config.values import entries_of
from launcher.runs.choice import GIN_FILE, chosen_files
from launcher.runs.code import digest
from launcher.runs.spec import Pruning


def without_seeds(point: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in point.items() if re.split(r"[./%]", key)[-1].lower() != "seed"}


def name_of(value: Any) -> str:
    """A name for a file, or for an entry in one."""
    return digest(repr(value).encode(errors="backslashreplace"))


def flat(point: Mapping[str, Any]) -> dict[str, Any]:
    """The plain values of `point`, with a key for each entry of a dict, in the order of their keys."""
    plain = {key: plain_data(value) for key, value in point.items() if key != GIN_FILE}
    if files := chosen_files(point):
        plain[GIN_FILE] = files
    entries = {name: leaf for key, value in plain.items() for name, leaf in entries_of(key, value).items()}
    return dict(sorted(entries.items()))


def in_group(
    pruning: Pruning, point: Mapping[str, Any], searched: Mapping[str, Any] | None = None, per: str = ""
) -> Pruning:
    """`pruning` for the trial at `point`, of which a search has chosen `searched`. `per` names its `--per` group.

    A value that is not a number may be a task, whose losses say nothing about another task's. With `--per`, the
    user has said which keys those are. A search tries each setting at every given point, so all keys must agree.
    """
    if searched is None:
        shared = flat({} if per else without_seeds(point))
        shared = {key: value for key, value in shared.items() if not _is_number(value)}
    else:
        given = {key: value for key, value in without_seeds(point).items() if key not in searched}
        shared = flat({**given, GIN_FILE: chosen_files(point)[len(chosen_files(searched)) :]})
    return replace(pruning, contest=f"{pruning.contest}/{name_of([per, shared])}")


def contest_and_group(pruning: Pruning) -> tuple[str, str]:
    """The groups of a contest share its folder, since a setting of a search has trials in several groups."""
    contest, _, group = pruning.contest.partition("/")
    return contest, group


def seeds_of(point: Mapping[str, Any]) -> dict[str, Any]:
    others = without_seeds(point)
    return flat({key: value for key, value in point.items() if key not in others})


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)

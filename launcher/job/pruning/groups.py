"""Which trials of a sweep are compared with each other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.job.pruning.points import digest_of, flat, labels, without_seeds
from launcher.runs.choice import GIN_FILE, chosen_files
from launcher.runs.spec import Pruning


def in_group(
    pruning: Pruning, point: Mapping[str, Any], searched: Mapping[str, Any] | None = None, per: str = ""
) -> Pruning:
    """`pruning` for the trial at `point`, of which a search has chosen `searched`. `per` names its `--per` group.

    A search tries each setting at every given point, so there the given numbers must agree too.
    """
    if searched is None:
        shared = labels(point)
    else:
        given = {key: value for key, value in without_seeds(point).items() if key not in searched}
        shared = flat({**given, GIN_FILE: chosen_files(point)[len(chosen_files(searched)) :]})
    return replace(pruning, contest=f"{pruning.contest}/{digest_of([per, shared])}")


def contest_and_group(pruning: Pruning) -> tuple[str, str]:
    """The groups of a contest share its folder, since a setting of a search has trials in several groups."""
    contest, _, group = pruning.contest.partition("/")
    return contest, group

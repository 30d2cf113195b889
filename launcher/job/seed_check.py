"""Refuses a seed that would pass for an independent run, and is none."""

from collections.abc import Mapping
from typing import Any

from launcher.config.configuration import Configuration
from launcher.config.render import hparams_of
from launcher.config.values import entries_of
from launcher.errors import UsageError
from launcher.runs.spec import Parent, Tuned
from launcher.study.hparams.seeds import SEED_MACRO, is_seed_name
from launcher.study.values import listing


def _seeds(hparams: Mapping[str, Any]) -> dict[str, Any]:
    entries = (pair for key, value in hparams.items() for pair in entries_of(key, value).items())
    return {
        key: hparams["seed"] if value == SEED_MACRO else value for key, value in entries if is_seed_name(key)
    }


def check_seeds(configuration: Configuration, tuned: Tuned, resumed: Parent | None) -> None:
    """`resumed` is the parent, if it is of the same job."""
    if configuration.seed in tuned.seeds:
        free = (max(tuned.seeds) // 100 + 1) * 100 % 2**32
        raise UsageError(
            f"--winners: the tuning has used seed {configuration.seed}, and a winner owes part of its lead to its luck "
            f"there. Give other seeds than {listing(map(str, sorted(tuned.seeds)))}, as in "
            f"--grid 'seed: range({free}, {free + 10})'."
        )
    if resumed and resumed.keeps_seed:
        before = _seeds({**resumed.defaults, **resumed.hparams})
        for key, seed in _seeds(hparams_of(configuration)).items():
            if before.get(key, seed) != seed:
                raise UsageError(
                    f"--parent: {key} is {seed!r} and the parent's is {before[key]!r}, but a child of the same job "
                    "goes on from its parent's checkpoint, so this would be no independent run. To run a tuning's "
                    "best settings with new seeds, use launcher sweep --winners DIR in place of --parent. To go on "
                    "from the checkpoint all the same, add --branch."
                )

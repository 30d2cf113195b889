"""The flags and arguments that choose among a study's runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags

from launcher.cli.flags.name_lists import define_names
from launcher.errors import UsageError, say

if TYPE_CHECKING:
    from launcher.runs.run import Run
    from launcher.runs.spec import Parent


def define_where(values: flags.FlagValues, whose: str = "the runs") -> None:
    flags.DEFINE_multi_string(
        "where", [], f"Conditions on {whose}, such as 'lr < 0.01, opt: adam'.", flag_values=values
    )


def define_parent(values: flags.FlagValues) -> None:
    flags.DEFINE_string("parent", None, "A run to build on, or a folder of runs.", flag_values=values)
    define_where(values, "the parents")
    define_names("sort", [], "Names to sort the parents by; --sort=-NAME for highest first.", values)
    flags.DEFINE_integer("top", None, "Takes only the first N parents.", lower_bound=1, flag_values=values)
    flags.DEFINE_bool(
        "branch",
        False,
        "Go on from the parent's checkpoint although the seed is another.",
        flag_values=values,
    )


def parents(values: flags.FlagValues) -> "list[Parent]":
    from launcher.driver.parents import read_parents

    return read_parents(
        values.parent, values.output_dir, values.where, values.sort, values.top, branch=values.branch
    )


def named_runs(args: list[str], values: flags.FlagValues, command: str) -> "Sequence[Run]":
    from launcher.study.named_runs import choose

    if len(args) != 1:
        raise UsageError(
            f"expected one folder or run: launcher {command} DIR_OR_RUN. Narrow a folder with --where."
        )
    runs = choose(args[0], say, values.where, values.output_dir, to_change=True).runs
    if not runs:
        raise UsageError(f"{args[0]} has no run{' that meets --where' if values.where else ''}.")
    return runs

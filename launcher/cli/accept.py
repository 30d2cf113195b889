"""Shows how the code has changed since some runs, and records that they stand for the present code.

Usage: launcher accept DIR_OR_RUN [--where CONDITIONS] [--check N] [--undo]

The runs stop being stale, and keep the sources that made them.
"""

import sys

from absl import flags

from launcher.analysis.tables.render import write
from launcher.cli.flags.run_flags import define_where, named_runs
from launcher.errors import UsageError


def define(values: flags.FlagValues) -> None:
    define_where(values)
    text = "First runs N of them again, and accepts only if the results are identical."
    flags.DEFINE_integer("check", None, text, lower_bound=1, flag_values=values)
    flags.DEFINE_bool("undo", False, "Takes the acceptance back.", flag_values=values)


def _show(text: str) -> None:
    write(text, sys.stdout)
    sys.stdout.flush()


def main(args: list[str], values: flags.FlagValues) -> int:
    from launcher.driver.upkeep.accept import accept_runs, undo_runs

    if values.undo and values.check:
        raise UsageError("--undo has nothing to --check. Leave one out.")
    runs = named_runs(args, values, "accept")
    undo_runs(runs, _show) if values.undo else accept_runs(runs, values.check or 0, _show)
    return 0

"""Shows what has changed since some runs, and records that they stand for the present code and data.

Usage: launcher accept DIR_OR_RUN [--where CONDITIONS] [--check N] [--ignore NAMES] [--undo]

The runs stop being stale, and keep the sources that made them. An unfinished run can then resume.
"""

import functools

from absl import flags

from launcher.cli.flags.name_lists import define_names
from launcher.cli.flags.run_flags import define_where, named_runs


def define(values: flags.FlagValues) -> None:
    define_where(values)
    text = (
        "First runs at least N of them again, with one for each value of every hparam that is not a number, "
        "and accepts only if the results are identical."
    )
    flags.DEFINE_integer("check", None, text, lower_bound=1, flag_values=values)
    define_names("ignore", [], "Results or metrics that --check leaves out, such as timings.", values)
    flags.DEFINE_bool("undo", False, "Takes the acceptance back.", flag_values=values)


def main(args: list[str], values: flags.FlagValues) -> int:
    from launcher.driver.upkeep.accept import accept_runs, check_options, undo_runs

    check, show = values.check or 0, functools.partial(print, flush=True)
    check_options(check, values.ignore, undo=values.undo)
    runs = named_runs(args, values, "accept")
    undo_runs(runs, show) if values.undo else accept_runs(runs, check, values.ignore, show)
    return 0

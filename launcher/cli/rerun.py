"""Runs a recorded configuration again, with the code as it is now, and compares the results.

Usage: launcher rerun RUN [--ignore NAMES] [--keep DIR]

RUN is a run's folder, or a unique prefix of its id under --output_dir. Nothing there is changed.
The exit status is 0 if every result is identical, and 1 if one differs or the job fails.
"""

from absl.flags import DEFINE_string, FlagValues

from launcher.cli.flags.name_lists import define_names
from launcher.errors import UsageError, warn
from launcher.storage.files.paths import absolute
from launcher.study.scan import find_run


def define(values: FlagValues) -> None:
    define_names("ignore", [], "Results or metrics to leave out of the comparison, such as timings.", values)
    DEFINE_string("keep", None, "A new folder in which the rerun is made and kept.", flag_values=values)


def main(args: list[str], flags: FlagValues) -> int:
    if len(args) != 1:
        raise UsageError("expected one run: launcher rerun RUN. List the runs with: launcher ls")
    from launcher.driver.rerun import rerun

    keep = None if flags.keep is None else absolute(flags.keep)
    identical, report = rerun(find_run(args[0], flags.output_dir), warn, flags.ignore, keep)
    print(report)
    return 0 if identical else 1

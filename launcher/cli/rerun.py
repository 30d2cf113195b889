"""Runs a recorded configuration again, with the code as it is now, and compares the results.

Usage: launcher rerun RUN

RUN is a run's folder, or a unique prefix of its id under --output_dir. Nothing there is changed.
The exit status is 0 if every result is identical, and 1 if one differs or the job fails.
"""

import sys

from absl.flags import FlagValues

from launcher.analysis.tables.render import write
from launcher.errors import UsageError, warn
from launcher.study.scan import find_run


def main(args: list[str], flags: FlagValues) -> int:
    if len(args) != 1:
        raise UsageError("expected one run: launcher rerun RUN. List the runs with: launcher ls")
    from launcher.driver.rerun import rerun

    identical, report = rerun(find_run(args[0], flags.output_dir), warn)
    write(report, sys.stdout)
    return 0 if identical else 1

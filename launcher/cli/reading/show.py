"""Shows one run: its config, results, provenance and, if it failed, the error and the log's end.

Usage: launcher show RUN

RUN is a run's folder, or a unique prefix of its id under --output_dir.
"""

from absl.flags import FlagValues

from launcher.analysis.reports.describe import describe
from launcher.errors import UsageError
from launcher.study.scan import find_run


def main(args: list[str], flags: FlagValues) -> int:
    if len(args) != 1:
        raise UsageError("expected one run: launcher show RUN. List the runs with: launcher ls")
    print(describe(find_run(args[0], flags.output_dir)))
    return 0

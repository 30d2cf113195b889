"""Shows what differs between two runs: bindings, code, versions, devices, JAX settings and results.

Usage: launcher diff RUN RUN

RUN is a run's folder, or a unique prefix of its id under --output_dir. An earlier attempt is a folder too:
runs/ID/previous/1. The exit status is 0 whether or not the runs differ.
"""

from absl.flags import FlagValues

from launcher.analysis.reports.compare import diff_text
from launcher.errors import UsageError
from launcher.study.scan import find_run


def main(args: list[str], flags: FlagValues) -> int:
    if len(args) != 2:
        raise UsageError("expected two runs: launcher diff RUN RUN. List the runs with: launcher ls")
    print(diff_text(*(find_run(text, flags.output_dir) for text in args)))
    return 0

"""The flags that absl gives every program. They stay absl's own objects, so absl acts on them."""

from collections.abc import Callable

from absl import app, flags

from launcher.job.process.absl_logging import logging_flags

HELP = "absl's own flags work too, such as --flagfile, --verbosity and --logtostderr."
AROUND_THE_JOB = ("run_with_pdb", "run_with_profiling", "profile_file", "use_cprofile_for_profiling")
"""These need the job to be in this process."""


def define(values: flags.FlagValues, command: str) -> None:
    for flag in logging_flags():
        values[flag.name] = flag
    for name in ("only_check_args", *(AROUND_THE_JOB if command == "run" else ())):
        values[name] = flags.FLAGS[name]
    if "pdb_post_mortem" in values:
        values["pdb"] = values["pdb_post_mortem"]


def call(main: Callable[[], int], values: flags.FlagValues) -> int:
    """Calls `main`, in absl's debugger or profiler if a flag asks for that."""
    if values.only_check_args:
        return 0
    if any(name in values and values[name].present for name in AROUND_THE_JOB):
        app.run(lambda argv: main(), flags_parser=lambda argv: argv)
    return main()

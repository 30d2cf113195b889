"""Carries absl's logging flags, such as `--verbosity`, to whichever process runs the job.

Importing this also makes absl's logger. If `getLogger` made it first, it would give the wrong file and line.
"""

from collections.abc import Mapping
from typing import Any

from absl import flags, logging


def logging_flags() -> list[flags.Flag]:
    """A flag that the job has redefined is not among them."""
    return list(flags.FLAGS.flags_by_module_dict().get("absl.logging", ()))


def given_logging() -> dict[str, Any]:
    """The values of the logging flags that this process's command line has."""
    return {flag.name: flag.value for flag in logging_flags() if flag.present}


def set_up_logging(given: Mapping[str, Any]) -> None:
    """Sets logging up as `app.run` does with these flags. Without any, it is left to the job."""
    for flag in logging_flags():
        flag.allow_override = True  # A job may define a flag of any name.
    if not given:
        return
    logging.use_absl_handler()
    values = {"verbosity": logging.INFO, **given}
    for flag in logging_flags():
        if flag.name in values:
            flag.value = values[flag.name]

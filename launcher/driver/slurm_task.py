"""The names that Slurm jobs queued by the first release hold in their pickles."""

import sys

from launcher.backends.slurm.task import run_task as run_task
from launcher.sweeps.options import SweepOptions as Control  # noqa: F401

sys.modules["launcher.driver.control"] = sys.modules[__name__]

"""How far a running run has got. Its record has no metrics until it ends, so this reads the end of its log."""

from pathlib import Path
from typing import Any, NamedTuple

from launcher.runs.folder import METRICS


class Latest(NamedTuple):
    step: float | None
    """The highest of the metrics' last steps."""
    metrics: dict[str, Any]
    """The last value of each scalar metric."""


def latest(folder: Path) -> Latest:
    """Empty if the run has logged nothing, or if its log cannot be read just now."""
    try:
        if not (folder / METRICS).exists():
            return Latest(None, {})
        from launcher.storage.metrics.history import read  # It imports NumPy and h5py.

        logs = {name: log for name, log in read(folder / METRICS, last=True).items() if len(log["step"])}
    except OSError:
        return Latest(None, {})
    values = {name: log["value"].item() for name, log in logs.items() if log["value"].ndim == 1}
    return Latest(
        max((log["step"].item() for log in logs.values()), default=None),
        {name: value for name, value in values.items() if isinstance(value, int | float | str)},
    )

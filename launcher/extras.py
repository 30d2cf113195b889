"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from launcher.errors import UsageError

_PACKAGES = {
    "analysis": "matplotlib pandas xarray",
    "tensorboard": "tensorboard",
    "dask": "'dask[distributed]'",
    "slurm": "submitit",
    "optuna": "optuna",
    "view": "plotly starlette uvicorn",
    "s3": "s3fs",
    "gcs": "gcsfs",
    "examples": "optax scikit-learn",
}


class MissingExtra(UsageError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name or module}, from launcher's '{extra}' extra. Install it with:\n"
            f"    python -m pip install {_PACKAGES[extra]}"
        ) from None

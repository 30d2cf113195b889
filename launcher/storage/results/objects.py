"""Keeps the returned objects that HDF5 cannot hold, in a pickle beside the results.

The file is one ordinary pickle of `{"launcher_objects_format": 1, "objects": {path: object}}`.
"""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from launcher.errors import BadFile, UsageError
from launcher.storage.files.atomic import write_bytes
from launcher.storage.results.tree import describe

FORMAT = 1
_MARK = "launcher_objects_format"


def _pickled(objects: Mapping[str, Any]) -> bytes:
    return cloudpickle.dumps({_MARK: FORMAT, "objects": objects}, protocol=5)


def save_objects(path: Path, objects: Mapping[str, Any]) -> dict[str, str]:
    """Writes the objects that can be pickled, if any can. Returns the error of each of the others."""
    refused = {}
    try:
        data = _pickled(objects)  # Together, so that what they share is stored once.
    except Exception:
        for name, value in objects.items():
            try:
                _pickled({name: value})
            except Exception as error:
                refused[name] = describe(error)
        data = _pickled({name: value for name, value in objects.items() if name not in refused})
    if len(refused) < len(objects):
        write_bytes(path, data)
    return refused


def load_objects(path: Path) -> dict[str, Any]:
    """The objects by their paths in the result; none if there is no file. This runs what the file says."""
    try:
        stored = pickle.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"{path} needs the code that made its objects: {error}. Put the job's folder on sys.path, and install "
            "the packages that the job used."
        ) from error
    except (EOFError, pickle.UnpicklingError) as error:
        raise BadFile(f"{path} is damaged: {error}") from None
    if (version := stored[_MARK]) > FORMAT:
        raise BadFile(
            f"{path} has format {version} and this launcher reads up to {FORMAT}. Upgrade launcher."
        )
    return stored["objects"]

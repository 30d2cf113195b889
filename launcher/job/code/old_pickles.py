"""Loads the pickles of a queued Slurm job, which may name our classes and functions as an earlier release did."""

import io
import pickle
from typing import Any

import launcher

_MOVED = {
    "launcher.backends.shipment": ("launcher.backends.source_bundle", {"_Shipment": "Bundle"}),
    "launcher.backends.snapshot": ("launcher.backends.source_files", {"Snapshot": "SourceFiles"}),
    "launcher.runtime.shipping": ("launcher.job.code.pickling", {}),
    "launcher.runtime.current": ("launcher.job.current", {}),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _MOVED:
            module, renamed = _MOVED[module]
            name = renamed.get(name, name)
        elif module.startswith("launcher.") and name in launcher.__all__:  # Among a notebook's globals.
            module = "launcher"
        return super().find_class(module, name)


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()

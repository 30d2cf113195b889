"""A Gin-configured experiment launcher for JAX.

The names in `__all__` and in `launcher.toolkit` are the public interface. Each is imported on first use, so
`import launcher` loads neither JAX nor absl.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher import toolkit as toolkit
    from launcher.analysis.study import load_runs as load_runs
    from launcher.cli.app import main as main
    from launcher.config.bind import bind_hparams as bind_hparams
    from launcher.config.flag import YAMLDictParser as YAMLDictParser
    from launcher.driver.run import run as run
    from launcher.driver.sweep import sweep as sweep
    from launcher.runtime.buffers import BufferIdSet as BufferIdSet
    from launcher.runtime.buffers import delete_device_buffers as delete_device_buffers
    from launcher.runtime.cached import cached as cached
    from launcher.runtime.current import current_run as current_run
    from launcher.storage.checkpoints import Checkpoints as Checkpoints
    from launcher.storage.logger import H5Logger as H5Logger
    from launcher.storage.plain import h5_to_dict as h5_to_dict
    from launcher.storage.plain import load_h5py as load_h5py
    from launcher.storage.plain import save_h5py as save_h5py
    from launcher.storage.pytree import load_pytree as load_pytree
    from launcher.storage.pytree import save_pytree as save_pytree
    from launcher.sweeps.spaces import grid as grid
    from launcher.sweeps.spaces import sampled as sampled
    from launcher.sweeps.spaces import zipped as zipped

_HOMES = {
    "BufferIdSet": "runtime.buffers",
    "Checkpoints": "storage.checkpoints",
    "H5Logger": "storage.logger",
    "YAMLDictParser": "config.flag",
    "bind_hparams": "config.bind",
    "cached": "runtime.cached",
    "current_run": "runtime.current",
    "delete_device_buffers": "runtime.buffers",
    "grid": "sweeps.spaces",
    "h5_to_dict": "storage.plain",
    "load_h5py": "storage.plain",
    "load_pytree": "storage.pytree",
    "load_runs": "analysis.study",
    "main": "cli.app",
    "run": "driver.run",
    "sampled": "sweeps.spaces",
    "save_h5py": "storage.plain",
    "save_pytree": "storage.pytree",
    "sweep": "driver.sweep",
    "zipped": "sweeps.spaces",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "toolkit":
        return importlib.import_module("launcher.toolkit")
    if name not in _HOMES:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"launcher.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "toolkit"]

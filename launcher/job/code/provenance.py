"""The facts for a run's record: commit, host, packages, devices and JAX settings."""

import enum
import functools
import os
import platform
import subprocess
import sys
from typing import Any

from launcher.config.secrets import Secrets
from launcher.jax_compat import internals
from launcher.jax_compat.settings import NUMERIC_SETTINGS
from launcher.job.code.user_files import module_file, site_folder

_DISTRIBUTIONS = {"absl": "absl_py", "gin": "gin_config", "sklearn": "scikit_learn", "yaml": "pyyaml"}
_ALWAYS = ("h5py", "launcher", "numpy")


def git_state(root: str) -> dict[str, Any] | None:
    """The commit, and whether tracked files differ from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    if not os.path.exists(os.path.join(root, ".git")):
        return None
    try:
        status = subprocess.run(command, cwd=root, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.splitlines()
    commit = lines[0].split()[-1].decode()
    dirty = any(not line.startswith(b"#") for line in lines)
    return {"commit": None if commit == "(initial)" else commit, "dirty": dirty}


@functools.cache
def _installed() -> dict[str, str]:
    """Versions from the names of the `.dist-info` folders; reading their metadata would slow every start."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                versions.setdefault(name.lower(), version)
    return versions


@functools.lru_cache(maxsize=8)
def _packages(module_count: int) -> dict[str, str]:
    installed = _installed()
    versions = {
        name: installed[name] for name in installed if name in _ALWAYS or name.startswith(("jax", "libtpu"))
    }
    for name, module in list(sys.modules.items()):
        if "." in name or name in sys.stdlib_module_names:
            continue
        distribution = _DISTRIBUTIONS.get(name, name.lower())
        version = installed.get(distribution)
        if version is None and site_folder(module_file(module) or ""):
            version = object.__getattribute__(module, "__dict__").get("__version__")
        if isinstance(version, str):
            versions[distribution] = version
    return {name.replace("_", "-"): versions[name] for name in sorted(versions)}


def environment() -> dict[bytes, bytes]:
    """A copy, made in a hundredth of the time that `os.environ.copy` takes."""
    return os.environ._data.copy()  # type: ignore[attr-defined]


def is_device_variable(name: str) -> bool:
    return name.startswith(("JAX_", "XLA_")) or name.endswith(("_VISIBLE_DEVICES", "_VISIBLE_CHIPS"))


@functools.lru_cache(maxsize=4)
def _device_variables(environment: tuple[tuple[bytes, bytes], ...]) -> dict[str, str]:
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in sorted(environment)}
    return {name: value for name, value in variables.items() if is_device_variable(name)}


def device_variables() -> dict[str, str]:
    return _device_variables(tuple(environment().items()))


def process_facts() -> dict[str, Any]:
    """Facts of this process as it is now. JAX is neither imported nor started for their sake."""
    jax: Any = sys.modules.get("jax")
    settings = jax.config.values if jax else {}
    numeric = {name: settings[name] for name in NUMERIC_SETTINGS if name in settings}
    devices = jax.devices() if internals.has_started() else []
    return {
        "host": platform.node(),
        "pid": os.getpid(),
        "python": platform.python_version(),
        "packages": _packages(len(sys.modules)),
        "devices": [f"{device.platform}:{device.id} {device.device_kind}" for device in devices],
        "jax": {name: item.value if isinstance(item, enum.Enum) else item for name, item in numeric.items()},
        "environment": Secrets().mask("", device_variables()),
    }

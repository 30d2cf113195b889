"""Tells a researcher's data from the files of the system, of installed packages, of caches and of studies."""

import os
import sys

import platformdirs

import launcher
from launcher.job.files import audit
from launcher.runs.folder import HIDDEN
from launcher.runs.stale.input_files import is_run_folder

_SYSTEM = (
    *(
        "/bin",
        "/boot",
        "/dev",
        "/etc",
        "/lib",
        "/lib64",
        "/nix",
        "/proc",
        "/run",
        "/sbin",
        "/snap",
        "/sys",
        "/usr",
    ),
    *("/var/cache", "/var/log", "/var/run", "/var/spool"),
    *("/Library", "/System", "/opt/homebrew", "/private/etc", "/private/var/db"),
)
_NOT_SYSTEM = ("/dev/shm", "/run/media")
_FOLDERS_OF_TOOLS = {HIDDEN, ".cache", ".git", ".hg", "__pycache__", "dist-packages", "site-packages"}
_SUFFIXES_OF_TOOLS = (".dist-info", ".egg-info")


class ForeignFiles:
    def __init__(self) -> None:
        pythons = sys.prefix, sys.base_prefix, *launcher.__path__, os.path.dirname(os.__file__)
        self._home = os.path.expanduser("~")
        self._cache = audit.cache_folder()
        self._known = dict.fromkeys((*_SYSTEM, *pythons, platformdirs.user_cache_dir()), True)
        self._known |= dict.fromkeys(("/", *_NOT_SYSTEM), False)

    def exempt(self, project: str) -> None:
        """A project may lie where the system's files do, as in a container's `/usr/src/app`."""
        self._known[project] = False

    def holds(self, path: str) -> bool:
        """`path` is absolute and normal."""
        folder, name = os.path.split(path)
        return (
            self._is_setting(folder, name)
            or self._holds_folder(folder)
            or audit.is_incidental(path, self._cache)
        )

    def _is_setting(self, folder: str, name: str) -> bool:
        """Programs keep their settings and credentials in the hidden files of the home folder."""
        return folder == self._home and name.startswith(".")

    def _holds_folder(self, folder: str) -> bool:
        if folder not in self._known:
            outer, name = os.path.split(folder)
            self._known[folder] = (
                name in _FOLDERS_OF_TOOLS
                or name.endswith(_SUFFIXES_OF_TOOLS)
                or name.startswith("launcher-cached-")
                or self._is_setting(outer, name)
                or is_run_folder(folder)
                or (outer != folder and self._holds_folder(outer))
            )
        return self._known[folder]

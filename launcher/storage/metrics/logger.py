"""`H5Logger`, which streams values to an HDF5 file that other processes can read meanwhile."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from launcher.storage.files.paths import Location, absolute
from launcher.storage.files.primary_process import is_first_process
from launcher.storage.metrics.columns import Columns
from launcher.storage.metrics.growing_file import Change, GrowingFile, keep_as_old
from launcher.storage.metrics.rows import flatten, to_host


class H5Logger:
    """Collects arrays, scalars, strings and nested dicts of them, and writes one dataset per name.

    Each `write()` is atomic, so readers never see part of one. Leaving a `with` block writes too.

    Args:
        output: The file. An existing one is renamed to `output.old` at the first write.
        blacklist: Names to leave out. A nested one is 'outer/inner', and 'outer' stands for all inside it.
        verbose: Whether to print each value as it is given.
    """

    def __init__(self, output: Location, blacklist: Iterable[str] = (), verbose: bool = False) -> None:
        self._path = absolute(output)
        names = [blacklist] if isinstance(blacklist, str) else blacklist or ()
        self._blacklist = tuple(f"{name.strip('/')}/" for name in names)
        self._verbose = verbose
        self._columns = Columns()
        self._unsaved: list[Change] = []
        self._file = GrowingFile(self._path)
        self._lock = threading.RLock()

    def append(self, /, **values: Any) -> None:
        """Adds each value as a row of its dataset. If one is refused, none is added."""
        self._record(self._columns.append, values)

    def set(self, /, **values: Any) -> None:
        """Stores each value as a whole dataset, replacing its previous value."""
        self._record(self._columns.set, values)

    def write(self) -> None:
        """Brings the file up to date, atomically. After an error, the next write tries those rows again."""
        with self._lock:
            self._columns.drain(self._unsaved)
            if (self._unsaved or not self._file.exists) and is_first_process():
                if not self._file.exists:
                    keep_as_old(self._path)
                self._file.update(self._unsaved)
            self._unsaved.clear()

    def append_and_write(self, /, **values: Any) -> None:
        """`append`, then `write`."""
        self.append(**values)
        self.write()

    def set_and_write(self, /, **values: Any) -> None:
        """`set`, then `write`."""
        self.set(**values)
        self.write()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self.write()
            self._file.remove_spare()

    def _record(self, store: Callable[[Mapping[str, np.ndarray]], None], values: Mapping[str, Any]) -> None:
        leaves = flatten(values, self._is_blacklisted if self._blacklist else None)
        row = {name: to_host(name, value) for name, value in leaves.items()}
        with self._lock:
            store(row)
        if self._verbose and row and is_first_process():
            print("  ".join(f"{name}={_summary(value)}" for name, value in row.items()), flush=True)

    def _is_blacklisted(self, name: str) -> bool:
        return f"{name}/".startswith(self._blacklist)


def _summary(value: np.ndarray) -> str:
    return f"{value.dtype}{list(value.shape)}" if value.ndim else str(value[()])

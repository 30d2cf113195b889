"""Times whole processes, each in a new folder with cold caches."""

import atexit
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
LAUNCHER = (sys.executable, "-m", "launcher")


@contextlib.contextmanager
def scratch(*files: str) -> Iterator[Path]:
    """An empty project that holds copies of the named files of this folder."""
    folder = Path(tempfile.mkdtemp())
    # Only at the end, since ext4 makes files slowly for a minute after many were deleted.
    atexit.register(shutil.rmtree, folder)
    (folder / "pyproject.toml").touch()
    for file in files:
        shutil.copy(HERE / file, folder)
    yield folder


def environment(folder: Path) -> dict[str, str]:
    return {**os.environ, "XDG_CACHE_HOME": str(folder / "cache"), "JAX_PLATFORMS": "cpu"}


def timed(command: Sequence[object], folder: Path, **variables: str) -> float:
    os.sync()  # So that no run pays for the writes of the one before.
    start = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment(folder) | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - start


def rates(count: int) -> list[float]:
    return [float(f"{rate:.6g}") for rate in np.geomspace(1e-4, 1e-1, count)]


@dataclass(frozen=True)
class Sweep:
    """The `train` of a module in this folder, over a grid."""

    module: str
    grid: Mapping[str, Sequence[float]]

    @property
    def size(self) -> int:
        return len(list(itertools.product(*self.grid.values())))

    def _checked(self, seconds: float, folder: Path) -> float:
        written = len(list(folder.glob("runs/*/results.h5")))
        if written != self.size:
            sys.exit(f"Expected {self.size} results and found {written}.")
        return seconds

    def time_launcher(self, *flags: str, way: str | None = None) -> float:
        """`way` is how the last trial must have been fused."""
        with scratch(f"{self.module}.py") as folder:
            grid = ", ".join(f"{name}: {list(values)}" for name, values in self.grid.items())
            seconds = timed([*LAUNCHER, "sweep", f"{self.module}.py:train", "--grid", grid, *flags], folder)
            last = max(folder.glob("runs/*/run.json"), key=os.path.getmtime)
            if way and json.loads(last.read_text())["fusion"]["way"] != way:
                sys.exit(f"Expected {flags} to fuse by way of {way}.")
            return self._checked(seconds, folder)

    def _time_hydra(self, hydra_launcher: str, with_cache: bool) -> float:
        with scratch(f"{self.module}.py", "hydra_peer.py") as folder:
            space = [f"+{name}={','.join(map(str, values))}" for name, values in self.grid.items()]
            options = f"hydra/launcher={hydra_launcher}", "hydra.sweep.dir=runs"
            cache = {
                "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
                "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
            }
            command = [sys.executable, "hydra_peer.py", "--multirun", *space, *options]
            return self._checked(
                timed(command, folder, JOB=self.module, **cache if with_cache else {}), folder
            )

    def time_hydra(self) -> dict[str, float]:
        """Once with each launcher, of which `joblib` uses every core, without and with JAX's persistent cache."""
        return {
            f"Hydra, {name} launcher{', persistent cache' * with_cache}": self._time_hydra(name, with_cache)
            for name in ("basic", "joblib")
            for with_cache in (False, True)
        }


def print_speeds(title: str, hydra: Mapping[str, float], others: Mapping[str, float]) -> None:
    peer, name = (
        (min(hydra.values()), "the fastest Hydra") if hydra else (next(iter(others.values())), "the first")
    )
    rows = [(way, f"{seconds:.1f}", f"{peer / seconds:.2f}") for way, seconds in {**hydra, **others}.items()]
    print_table((title, "seconds", f"speed against {name}"), rows)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()

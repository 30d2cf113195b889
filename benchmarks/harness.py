"""Times whole processes, each in a new folder with cold caches."""

import atexit
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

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


def cold_environment(folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return inherited | {"XDG_CACHE_HOME": str(folder / "cache")}


def environment(folder: Path) -> dict[str, str]:
    return cold_environment(folder) | {"JAX_PLATFORMS": "cpu"}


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


def medians(ways: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The ways take turns, so that a change in the machine's speed reaches them all."""
    rounds = [[measure() for measure in ways.values()] for _ in range(repeats)]
    return dict(zip(ways, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()

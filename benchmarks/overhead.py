"""What a sweep costs when the job does nothing, beside a loop that only writes as many files as durably."""

import argparse
import sys
from pathlib import Path

from harness import LAUNCHER, medians, print_table, scratch, timed

import launcher

EMPTY = """
import numpy

def job(index=0):
    return {"value": numpy.float32(index)}
"""
WITH_JAX = """
import jax, os, psutil
jax.numpy.zeros(())  # A started backend, as in a real worker.

def job(index=0):
    return {"resident": psutil.Process().memory_info().rss, "pid": os.getpid()}
"""
WITH_DATA = """
import flax, gin, jax, numpy, os, psutil
DATA = numpy.ones((25_000, 1000), "float32")

@gin.configurable
@flax.struct.dataclass
class Scale:
    by: float = 1.0

@jax.jit
def total(scale, rows):
    return scale.by * jax.numpy.asarray(DATA[:10])[rows].sum()

def job(index=0):
    return {"total": total(Scale(), 0), "resident": psutil.Process().memory_info().rss, "pid": os.getpid()}
"""
BARE = """
import os, sys
for index in range(int(sys.argv[1])):
    os.makedirs(f"bare/{index}")
    for name in range(5):
        with open(f"bare/{index}/tmp", "wb", buffering=0) as file:
            file.write(bytes(2000))
            os.fsync(file.fileno())
        os.rename(f"bare/{index}/tmp", f"bare/{index}/{name}")
"""


def sweep(job: str, count: int, *flags: str) -> tuple[float, Path]:
    """The seconds on one worker, and the study."""
    with scratch() as folder:
        (folder / "job.py").write_text(job)
        command = [*LAUNCHER, "sweep", "job.py:job", "--grid", f"index: range({count})", "--workers=1"]
        return timed([*command, *flags], folder), folder / "runs"


def files_alone(count: int) -> float:
    with scratch() as folder:
        return timed([sys.executable, "-c", BARE, count], folder)


def print_costs(count: int, repeats: int) -> None:
    ways = {
        "files alone": lambda: files_alone(count),
        "`launcher sweep`": lambda: sweep(EMPTY, count)[0],
        "`launcher sweep --fuse`": lambda: sweep(EMPTY, count, "--fuse")[0],
    }
    times = medians(ways, repeats)
    rows = [
        (way, f"{seconds / count * 1000:.1f}", f"{seconds / times['files alone']:.1f}")
        for way, seconds in times.items()
    ]
    print_table((f"{count:,} empty NumPy trials, one worker", "ms a trial, with start-up", "ratio"), rows)


def memory_growth(name: str, job: str, count: int) -> tuple[object, ...]:
    runs = sorted(launcher.load_runs(sweep(job, count, "--fuse")[1]), key=lambda run: run.hparams["index"])
    resident = (f"{runs[index].metrics['resident'] / 2**20:.0f}" for index in (10, count // 2, -1))
    return name, f"{count:,}", len({run.metrics["pid"] for run in runs}), ", ".join(resident)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few trials, to check that this runs")
    quick = parser.parse_args().quick
    print_costs(*((24, 1) if quick else (500, 3)))
    jobs = ("does nothing", WITH_JAX, 5_000), ("has 100 MB of module-level data", WITH_DATA, 200)
    print_table(
        ("with `--fuse`, a JAX job that", "trials", "processes", "worker MiB: start, middle, end"),
        [memory_growth(name, job, 24 if quick else count) for name, job, count in jobs],
    )


if __name__ == "__main__":
    main()

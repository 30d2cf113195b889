"""What a sweep costs when the job does nothing, beside a loop that only writes as many files as durably."""

import argparse
import sys
from pathlib import Path

from harness import LAUNCHER, print_table, scratch, timed

import launcher

JOB = """
import jax, psutil
jax.numpy.zeros(())  # A started backend, as in a real worker.

def nothing(index=0):
    return {"resident": psutil.Process().memory_info().rss}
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


def resident_mib(folder: Path) -> str:
    runs = sorted(launcher.load_runs(folder / "runs"), key=lambda run: run.hparams["index"])
    return ", ".join(f"{runs[index].metrics['resident'] / 2**20:.0f}" for index in (10, len(runs) // 2, -1))


def measure_with_data(count: int) -> tuple[object, ...]:
    with scratch() as folder:
        (folder / "job.py").write_text(WITH_DATA)
        timed([*LAUNCHER, "sweep", "job.py:job", "--grid", f"index: range({count})", "--workers=1"], folder)
        workers = {run.metrics["pid"] for run in launcher.load_runs(folder / "runs")}
        return count, len(workers), resident_mib(folder)


def measure(count: int) -> tuple[str, ...]:
    with scratch() as folder:
        (folder / "job.py").write_text(JOB)
        bare = timed([sys.executable, "-c", BARE, count], folder)
        seconds = timed(
            [*LAUNCHER, "sweep", "job.py:nothing", "--grid", f"index: range({count})", "--workers=1"], folder
        )
        memory = resident_mib(folder)
    per_trial = (f"{total / count * 1000:.1f}" for total in (seconds, bare))
    return f"{count:,}", *per_trial, f"{seconds / bare:.1f}", memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    counts = (100,) if quick else (1_000, 10_000)
    header = "trials, one worker", "ms a trial", "files alone", "ratio", "worker MiB: start, middle, end"
    print_table(header, map(measure, counts))
    header = "trials with 100 MB of module-level data", "processes", "worker MiB: start, middle, end"
    print_table(header, [measure_with_data(20 if quick else 200)])


if __name__ == "__main__":
    main()

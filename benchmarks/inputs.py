"""What it costs to watch a run's inputs and lines, beside the same job as a bare script."""

import argparse
import os
import shutil
import statistics
import sys
import time

from harness import LAUNCHER, print_table, scratch, timed

JOB = """
import os

def images():
    total = 0
    for folder in os.scandir("images"):
        for entry in os.scandir(folder):
            with open(entry, "rb") as file:
                total += len(file.read())
    return total

def huge():
    with open("huge.bin", "rb") as file:
        return len(file.read(2**20))

def array():
    with open("array.bin", "rb") as file:
        return len(file.read())

def loop():
    total = 0
    for step in range(30_000_000):
        if step % 3:
            total += 1
    return total

def nothing():
    return 0
"""


def make_data(folder, count):
    for index in range(count):
        if index % 1000 == 0:
            (inner := folder / "images" / str(index)).mkdir(parents=True)
        (inner / f"{index}.jpg").write_bytes(b"%d" % index)
    with open(folder / "huge.bin", "wb") as file:
        file.truncate(100 * 10**9)
    (folder / "array.bin").write_bytes(os.urandom(2**20) * 500)
    time.sleep(2)  # The digest of a file that has just been written is not remembered.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options, rows = parser.parse_args(), []
    jobs = {
        "nothing": "does nothing",
        "loop": "loops 30 million times",
        "array": "reads a file of 500 MiB",
        "huge": "opens a file of 100 GB",
        "images": f"reads {options.files:,} small files",
    }
    with scratch() as folder:
        (folder / "job.py").write_text(JOB)
        make_data(folder, options.files)
        for name, title in jobs.items():
            commands = [
                [sys.executable, "-c", f"import job; job.{name}()"],
                [*LAUNCHER, "run", f"job.py:{name}"],
                [*LAUNCHER, "ls"],
            ]
            rounds = [[timed(command, folder) for command in commands] for _ in range(options.repeats + 1)]
            bare, run, ls = map(statistics.median, zip(*rounds[1:], strict=True))
            rows.append((title, *(f"{each:.2f}" for each in (bare, rounds[0][1], run, run - bare, ls))))
            shutil.rmtree(folder / "runs")
    print_table(("a job that", "bare, seconds", "first run", "later runs", "more than bare", "`ls`"), rows)


if __name__ == "__main__":
    main()

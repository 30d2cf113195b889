"""`launcher run` beside a bare script that calls the job and saves with h5py. Whole processes, alternating."""

import argparse
import statistics
import sys

from harness import LAUNCHER, print_table, scratch, timed

COMMANDS = {
    "bare script": [sys.executable, "bare.py", "sweep_job", '{"lr": 1e-3}', "."],
    "`launcher run`": [*LAUNCHER, "run", "sweep_job.py:train", "--hparams", "lr: 1e-3"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    times = {name: [] for name in COMMANDS}
    for _ in range(parser.parse_args().repeats):
        for name, command in COMMANDS.items():
            with scratch("sweep_job.py", "bare.py") as folder:
                times[name].append(timed(command, folder))
    bare = statistics.median(times["bare script"])
    rows = [
        (
            name,
            f"{statistics.median(each):.2f}",
            f"{min(each):.2f} to {max(each):.2f}",
            f"{statistics.median(each) / bare:.2f}",
        )
        for name, each in times.items()
    ]
    print_table(("", "median seconds", "range", "against bare"), rows)


if __name__ == "__main__":
    main()

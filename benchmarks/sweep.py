"""A sweep of 16 rates by 4 seeds beside Hydra's multirun. Whole processes, cold caches."""

import argparse

from harness import Sweep, print_speeds, rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2 rates by 2 seeds")
    count, seeds = (2, 2) if parser.parse_args().quick else (16, 4)
    sweep = Sweep("sweep_job", {"lr": rates(count), "seed": range(seeds)})
    ours = {
        "`launcher sweep`": sweep.time_launcher(),
        "`launcher sweep --workers 1`": sweep.time_launcher("--workers=1"),
    }
    print_speeds(f"{sweep.size} trials", sweep.time_hydra(), ours)


if __name__ == "__main__":
    main()

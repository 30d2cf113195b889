"""Sweeps by default, with `--fuse` and with `--vmap`, beside Hydra and beside jobs run or ported by hand.

Whole processes with cold caches. Hydra runs once, and the other rows are medians of 3 that take turns.
"""

import argparse
import json
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial

from harness import medians, print_table
from timed_sweep import Sweep

Ways = Mapping[str, Callable[[], float]]
SAMPLE_RATES = 16
"""How many rates decide which configuration of Hydra is timed on a large sweep."""


def compare(
    sweep: Sweep, ours: Ways, by_hand: Ways, hydra: Mapping[str, float], options: argparse.Namespace
) -> None:
    times = {**hydra, **medians({**ours, **by_hand}, 1 if options.quick else 3)}
    peer = min(times[way] for way in by_hand)
    columns = {
        "seconds": [f"{seconds:.1f}" for seconds in times.values()],
        "time against the fastest by hand": [f"{seconds / peer:.2f}" for seconds in times.values()],
    }
    if hydra:
        speeds = [f"{min(hydra.values()) / seconds:.2f}" for seconds in times.values()]
        columns["speed against the fastest Hydra"] = speeds
    title = f"{sweep.size:,} trials of `{sweep.module}.py`"
    print_table((title, *columns), zip(times, *columns.values(), strict=True))


def fastest_hydra(sweep: Sweep, options: argparse.Namespace) -> dict[str, float]:
    return {} if options.nohydra else sweep.time_fastest_hydra(2 if options.quick else SAMPLE_RATES)


def fused(sweep: Sweep, options: argparse.Namespace) -> Ways:
    ways = {"`launcher sweep --fuse`": partial(sweep.time_launcher, "--fuse", way="shared programs")}
    if options.also:
        ways["`--fuse`, the other installation"] = partial(sweep.time_launcher, "--fuse", python=options.also)
    return ways


def vmapped(sweep: Sweep) -> Ways:
    return {"`launcher sweep --vmap`": partial(sweep.time_launcher, "--vmap", way="vmap")}


def default(options: argparse.Namespace) -> None:
    sweep = Sweep("loop_job", 2 if options.quick else options.trials)
    bare = {"by hand: the bare script for each trial, on every core, persistent cache": sweep.time_bare}
    hydra = {} if options.nohydra else sweep.time_every_hydra()
    compare(sweep, {"`launcher sweep`": sweep.time_launcher}, bare, hydra, options)


def loop(options: argparse.Namespace) -> None:
    sweep = Sweep("loop_job", 2 if options.quick else 128)
    ported = partial(sweep.time_script, "by_hand.py", sweep.module, json.dumps(sweep.grid), saves=None)
    by_hand = {"by hand: compiled once, one process, nothing saved": ported}
    compare(sweep, fused(sweep, options), by_hand, fastest_hydra(sweep, options), options)


def scan(options: argparse.Namespace) -> None:
    sweep = Sweep("sweep_job", 4 if options.quick else 256, seeds=4)
    by_hand = {
        f"by hand: `jit(vmap(...))` in batches of {size:,}, saved with h5py": partial(
            sweep.time_script, "by_hand.py", sweep.module, json.dumps(sweep.grid | {"batch_size": size})
        )
        for size in (sweep.size, sweep.size // 16)
    }
    ours = {**fused(sweep, options), **vmapped(sweep)}
    compare(sweep, ours, by_hand, fastest_hydra(sweep, options), options)


def rl(options: argparse.Namespace) -> None:
    sweep = Sweep("rl_job", seeds=2 if options.quick else 64)
    script = partial(sweep.time_script, "rl_by_hand.py", sweep.seeds, "runs", saves="*.h5")
    compare(sweep, vmapped(sweep), {"by hand: `rl_by_hand.py`": script}, {}, options)


def program(name: str) -> str:
    """An absolute path, since commands run in other folders. Following links would leave a virtual environment."""
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return os.path.abspath(found)


def main() -> None:
    tables = {table.__name__: table for table in (default, loop, scan, rl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join(tables)}; by default all")
    parser.add_argument("--trials", type=int, default=SAMPLE_RATES, help="of the default sweep")
    parser.add_argument(
        "--also", type=program, metavar="PYTHON", help="also time --fuse with this Python's launcher"
    )
    parser.add_argument("--nohydra", action="store_true", help="leave out Hydra, which takes half the time")
    parser.add_argument("--quick", action="store_true", help="a few trials, once, to check that this runs")
    options = parser.parse_args()
    if options.trials < 2 or not set(options.tables) <= set(tables):
        parser.error(f"give at least 2 trials, and tables among {', '.join(tables)}")
    for name in options.tables or tables:
        tables[name](options)


if __name__ == "__main__":
    main()

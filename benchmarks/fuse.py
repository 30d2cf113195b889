"""`--fuse` beside Hydra's multirun and beside jobs ported by hand to compile once. Whole processes, cold caches."""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Mapping
from statistics import median

from harness import LAUNCHER, Sweep, print_speeds, print_table, rates, scratch, timed

REPEATS = 3  # Of all but Hydra, whose minutes average the noise out by themselves.
FUSED = "`launcher sweep --fuse`"
LONG_LOOP = """
import time
import jax

def train(lr=0.1, steps=1):
    step, w = jax.jit(lambda w: w - lr * jax.numpy.tanh(w) + 0.01), jax.numpy.ones(8)
    step(step(w))
    start = time.perf_counter()
    for _ in range(steps):
        w = step(w)
    w.block_until_ready()
    return {"microseconds": (time.perf_counter() - start) / steps * 1e6}
"""


def medians(ways: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The ways take turns, so that a change in the machine's speed reaches them all."""
    rounds = [[measure() for measure in ways.values()] for _ in range(REPEATS)]
    return dict(zip(ways, map(median, zip(*rounds, strict=True)), strict=True))


def time_by_hand(sweep: Sweep) -> float:
    with scratch(f"{sweep.module}.py", "by_hand.py") as folder:
        return timed([sys.executable, "by_hand.py", sweep.module, json.dumps(sweep.grid)], folder)


def short_trials(sweep: Sweep, way: str, with_hydra: bool) -> None:
    ours = {
        FUSED: lambda: sweep.time_launcher("--fuse", way=way),
        "by hand: compiled once, one process, nothing saved": lambda: time_by_hand(sweep),
    }
    print_speeds(
        f"{sweep.size:,} trials of `{sweep.module}.py`",
        sweep.time_hydra() if with_hydra else {},
        medians(ours),
    )


def long_trials(trials: int, steps: int, with_hydra: bool) -> None:
    sweep = Sweep("sweep_job", {"lr": rates(trials), "width": [512], "steps": [steps]})
    ours = {
        "`launcher sweep`": sweep.time_launcher,
        FUSED: lambda: sweep.time_launcher("--fuse"),
        "`launcher sweep --fuse --nofuse_check`": lambda: sweep.time_launcher(
            "--fuse", "--nofuse_check", way="whole job"
        ),
    }
    print_speeds(
        f"{trials} trials of {steps:,} steps at width 512",
        sweep.time_hydra() if with_hydra else {},
        medians(ours),
    )


def microseconds_a_step(steps: int, *flags: str) -> float:
    with scratch() as folder:
        (folder / "job.py").write_text(LONG_LOOP)
        timed([*LAUNCHER, "run", "job.py:train", f"--hparams=steps: {steps}", *flags], folder)
        [record] = folder.glob("runs/*/run.json")
        return json.loads(record.read_text())["metrics"]["microseconds"]


def long_loop(steps: int) -> None:
    measure = functools.partial(microseconds_a_step, steps)
    times = medians({"`launcher run`": measure, "`launcher run --fuse`": lambda: measure("--fuse")})
    rows = [(name, f"{each:.1f}", f"{each / times['`launcher run`']:.2f}") for name, each in times.items()]
    print_table((f"{steps:,} calls of a tiny `jit`", "µs a call", "ratio"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="some of loop, scan, compute and step; by default all")
    parser.add_argument("--nohydra", action="store_true", help="leave out Hydra, which takes half an hour")
    parser.add_argument("--quick", action="store_true", help="a few short trials")
    options = parser.parse_args()
    quick, hydra = options.quick, not options.nohydra
    loop = Sweep("loop_job", {"lr": rates(4 if quick else 128)})
    scan = Sweep("sweep_job", {"lr": rates(4 if quick else 256), "seed": [0, 1, 2, 3]})
    tables = {
        "loop": lambda: short_trials(loop, "shared programs", hydra),
        "scan": lambda: short_trials(scan, "whole job", hydra),
        "compute": lambda: long_trials(*((4, 10) if quick else (8, 20_000)), hydra),
        "step": lambda: long_loop(100 if quick else 500_000),
    }
    for name in options.tables or tables:
        tables[name]()


if __name__ == "__main__":
    main()

"""Tunes digits_job.py with and without pruning, and beside Optuna and Hydra's Optuna sweeper."""

import argparse
import statistics
import sys

import yaml
from digits_job import EPOCHS
from harness import LAUNCHER, print_table, scratch, timed

import launcher

SPACE = (
    "lr: loguniform(1e-5, 1e-1), decay: loguniform(1e-6, 1), b1: uniform(0.5, 0.99), noise: uniform(0, 0.5)"
)
HYDRA_SPACE = (
    "+lr=tag(log,interval(1e-5,1e-1))",
    "+decay=tag(log,interval(1e-6,1))",
    "+b1=interval(0.5,0.99)",
    "+noise=interval(0,0.5)",
)
SEEDS = 5


def sweep(*flags):
    with scratch("digits_job.py") as folder:
        seconds = timed([*LAUNCHER, "sweep", "digits_job.py:train", *flags], folder)
        return seconds, launcher.load_runs(folder / "runs")


def search(options, *flags, prune=True):
    """The seconds, the share of all epochs that ran, and the best run."""
    first_mark = [f"--prune_after={options.first_epoch}"] if options.first_epoch else []
    pruning = ("--prune", *first_mark) if prune else ()
    seconds, runs = sweep(
        f"--search={SPACE}", f"--samples={options.settings}", "--minimize=val/loss", *pruning, *flags
    )
    epochs = sum(len(run.history["val/loss"]["step"]) for run in runs)
    return seconds, epochs / (EPOCHS * options.settings), runs.best("loss")


def described(run):
    return f"{run.metrics['loss']:.4f} ({run.metrics['accuracy']:.1%})"


def pruned_only(options):
    """The columns of `quality` that depend on the pruning."""
    results = [search(options, "--fuse", f"--hparams=seed: {seed}") for seed in range(3)]
    rows = [(seed, f"{share:.0%}", described(best)) for seed, (_, share, best) in enumerate(results)]
    print_table(("seed", "epochs run", "best loss (accuracy), pruned"), rows)


def quality(options):
    rows = []
    for seed in range(3):
        flags = "--fuse", f"--hparams=seed: {seed}"
        (_, share, pruned), (_, _, whole) = search(options, *flags), search(options, *flags, prune=False)
        hparams = {key: value for key, value in whole.hparams.items() if key != "seed"}
        again = sweep(f"--hparams={hparams}", f"--grid=seed: range({SEEDS})", "--fuse")[1]
        noise = statistics.stdev(run.metrics["loss"] for run in again)
        rows.append((seed, f"{share:.0%}", described(pruned), described(whole), f"{noise:.4f}"))
    header = (
        "seed",
        "epochs run",
        "best loss (accuracy), pruned",
        "unpruned",
        f"its deviation over {SEEDS} seeds",
    )
    print_table(header, rows)


def by_optuna(options, threads):
    first_epoch = options.first_epoch or EPOCHS // 4
    with scratch("digits_job.py", "tune_peers.py") as folder:
        seconds = timed(
            [sys.executable, "tune_peers.py", "optuna", threads, options.settings, first_epoch],
            folder,
        )
        epochs, best = map(float, (folder / "outcome.txt").read_text().split())
        return seconds, epochs / (EPOCHS * options.settings), best


def by_hydra(options, hydra_launcher, jobs):
    with scratch("digits_job.py", "tune_peers.py") as folder:
        sweeper = f"hydra.sweeper.n_trials={options.settings}", f"hydra.sweeper.n_jobs={jobs}"
        flags = "hydra/sweeper=optuna", f"hydra/launcher={hydra_launcher}", "hydra.sweep.dir=runs", *sweeper
        seconds = timed([options.hydra_python, "tune_peers.py", "--multirun", *HYDRA_SPACE, *flags], folder)
        return (
            seconds,
            1,
            yaml.safe_load((folder / "runs/optimization_results.yaml").read_text())["best_value"],
        )


def speed(options):
    ways = {
        "Optuna script with the same pruner": by_optuna(options, 1),
        "the same, with `n_jobs=2`": by_optuna(options, 2),
    }
    script = min(seconds for seconds, _, _ in ways.values())
    if options.hydra_python:
        ways["Hydra's Optuna sweeper, joblib launcher, 2 jobs"] = by_hydra(options, "joblib", 2)
    for flags in ((), ("--fuse",)):
        seconds, share, best = search(options, *flags)
        ways[f"`launcher sweep --prune{' --fuse' * len(flags)}`"] = seconds, share, best.metrics["loss"]
    rows = [
        (way, f"{seconds:.1f}", f"{script / seconds:.2f}", f"{share:.0%}", f"{best:.4f}")
        for way, (seconds, share, best) in ways.items()
    ]
    print_table(
        (
            f"{options.settings} settings",
            "seconds",
            "speed against the faster script",
            "epochs run",
            "best loss",
        ),
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["quality", "speed"], help="Also: pruned.")
    parser.add_argument("--settings", type=int, default=64)
    parser.add_argument("--first_epoch", type=int, help="By default a quarter of the epochs.")
    parser.add_argument(
        "--hydra_python", help="A Python that has hydra-optuna-sweeper, which needs an old Optuna."
    )
    arguments = parser.parse_args()
    for part in arguments.parts:
        {"quality": quality, "pruned": pruned_only, "speed": speed}[part](arguments)

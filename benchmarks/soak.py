"""Kills runs and sweeps at seeded moments, and checks after each kill that nothing finished is lost or corrupt."""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from harness import LAUNCHER, environment, print_table, scratch

import launcher

STEPS = 40
JOB = f"""
import numpy as np
import launcher

def plain(x):
    return {{"y": np.full(50_000, x + {STEPS}, "float32")}}

def fused(x):
    import jax
    return {{"y": jax.numpy.full(1000, {STEPS}.0) + x}}

def checkpointed(x, place=lambda y: y):
    here = launcher.current_run()
    y, start = place(np.full(50_000, x, "float32")), 0
    if saved := here.checkpoints.restore(like=y):
        y, start = saved.state, saved.step + 1
    for step in range(start, {STEPS}):
        y = y + 1
        here.log(step=step, most=y.max())
        here.checkpoints.save(step, y)
    return {{"y": y}}

def sharded(x):
    import jax
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "rows"), jax.sharding.PartitionSpec("rows"))
    return checkpointed(x, lambda y: jax.device_put(y, rows))
"""
KINDS = {  # The share of the kills, the longest wait after a trial has begun, and the command.
    "plain": (0.4, 0.15, ["plain", "--grid=x: range(60)", "--workers=2"]),
    "checkpointed": (0.4, 0.25, ["checkpointed", "--grid=x: range(4)", "--workers=1"]),
    "fused": (0.1, 1.6, ["fused", "--grid=x: linspace(0, 299, 300)", "--workers=1", "--fuse"]),
    "two processes": (0.1, 1.2, ["sharded", "--grid=x: range(2)", "--workers=1", "--processes=2"]),
}
PARTS = 2


def check(runs: Path, finished: dict[str, str]) -> list:
    """Raises if a file is corrupt or wrong, or if a run in `finished` is no longer that attempt. Adds to it."""
    found = launcher.load_runs(runs)
    attempts = {run.id: json.loads((run.dir / "run.json").read_text())["attempt"] for run in found}
    done = {run.id: attempts[run.id] for run in found if run.status == "done"}
    assert finished.items() <= done.items(), "a finished result is lost"
    assert len(found) == len(list(runs.glob("*/run.json"))), "a record is damaged"
    for run in found:
        if run.id in finished:
            continue
        x, logged = run.hparams["x"], run.history.get("most", {"step": [], "value": []})
        assert list(logged["value"]) == [x + step + 1 for step in range(len(logged["step"]))], run.dir
        for file in run.dir.glob("checkpoints/*.h5"):
            step = int(file.stem.partition("_step")[2])
            saved = launcher.Checkpoints(file.parent).restore(step)
            assert (np.asarray(saved.state) == x + step + 1).all(), file
        if run.status == "done" or (run.dir / "results.h5").exists():
            assert (launcher.h5_to_dict(run.dir / "results.h5")["y"] == x + STEPS).all(), run.dir
        assert run.status != "done" or len(logged["step"]) in (0, STEPS), run.dir
    finished.update(done)
    return list(found)


def started(runs: Path) -> set[tuple[Path, float]]:
    stamps = set()
    for file in runs.glob("*/config.gin"):
        with contextlib.suppress(FileNotFoundError):
            stamps.add((file, file.stat().st_mtime))
    return stamps


def kill_once(command: list[str], folder: Path, longest: float, rng: random.Random) -> str | None:
    """Starts the sweep and kills part of it. Returns what, or None if the sweep has ended well before that."""
    before = started(folder / "runs")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    sweep = psutil.Popen(command, cwd=folder, env=environment(folder), **quiet)
    while sweep.poll() is None and started(folder / "runs") <= before:
        time.sleep(0.01)
    time.sleep(rng.uniform(0, longest))
    if (status := sweep.poll()) is not None:
        assert status == 0, f"the sweep in {folder} ended with {status}"
        return None
    workers = sweep.children()
    victim = rng.choice(["the sweep", "a worker"]) if workers else "the sweep"
    with contextlib.suppress(psutil.NoSuchProcess):
        if victim == "a worker":
            rng.choice(workers).kill()
            time.sleep(rng.uniform(0, 0.15))  # The sweep is then killed while it deals with that.
            workers += sweep.children()
        sweep.kill()
    sweep.wait()
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
    return victim


def soak(kind: str, kills: int, seed: int) -> Counter[str]:
    _, longest, (job, *flags) = KINDS[kind]
    command, rng = [*LAUNCHER, "sweep", f"job.py:{job}", *flags], random.Random(f"{kind} {seed}")
    counts: Counter[str] = Counter()
    while counts["kills"] < kills:
        with scratch() as folder:
            (folder / "job.py").write_text(JOB)
            finished: dict[str, str] = {}
            while counts["kills"] < kills and kill_once(command, folder, longest, rng):
                runs = check(folder / "runs", finished)
                counts.update(kills=1, unfinished=any(run.status != "done" for run in runs))
            subprocess.run(command, cwd=folder, env=environment(folder), check=True, capture_output=True)
            # Every run is read once more, now that the sweep has ended.
            assert all(run.status == "done" for run in check(folder / "runs", finished))
            counts.update(results=len(check(folder / "runs", {})))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = []
    with ThreadPoolExecutor(PARTS) as pool:
        for kind, (share, *_) in KINDS.items():
            kills, seeds = (
                max(round(share * options.kills / PARTS), 1),
                range(options.seed, options.seed + PARTS),
            )
            counts = sum(pool.map(soak, [kind] * PARTS, [kills] * PARTS, seeds), Counter())
            rows.append((kind, counts["kills"], counts["unfinished"], counts["results"]))
            print(*rows[-1], file=sys.stderr)
    print_table(("sweep", "kills", "that left a run unfinished", "results checked"), rows)


if __name__ == "__main__":
    main()

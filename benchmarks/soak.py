"""Kills runs and sweeps at seeded moments, and checks after each kill that nothing finished is lost or corrupt."""

import argparse
import contextlib
import json
import random
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from harness import LAUNCHER, environment, print_table, scratch, timed

import launcher
from launcher.runs.run import Run

STEPS = 40
JOB = f"""
import numpy as np
import launcher
from launcher.runs.run import Run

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
KINDS = {  # The share of the kills, the most trials or checkpoints that begin before one, and the command.
    "plain": (0.3, 8, ["plain", "--grid=x: range(60)", "--workers=2"]),
    "checkpointed": (0.4, 12, ["checkpointed", "--grid=x: range(4)", "--workers=1"]),
    "second attempts": (0.1, 12, ["checkpointed", "--grid=x: range(4)", "--workers=1", "--rerun=all"]),
    "fused": (0.1, 100, ["fused", "--grid=x: linspace(0, 299, 300)", "--workers=1", "--fuse"]),
    "two processes": (0.1, 12, ["sharded", "--grid=x: range(2)", "--workers=1", "--processes=2"]),
}
LONGEST_DELAY = 0.03
PARTS = 2


class Study:
    """The runs of one sweep, and what they must still hold after the next kill."""

    def __init__(self, runs: Path, has_steps: bool, is_redone: bool) -> None:
        self.runs, self._has_steps, self._is_redone = runs, has_steps, is_redone
        self._finished: dict[str, str] = {}
        self._saved_steps: Counter[str] = Counter()

    def check(self, *, again: bool = False) -> list:
        """Raises if anything is corrupt, wrong or lost. The files of a finished run are read once, or `again`."""
        found = list(launcher.load_runs(self.runs))
        folders = {file.parts[len(self.runs.parts)] for file in self.runs.rglob("run.json")}
        assert len(found) == len(folders), "a record is damaged"
        done = {
            run.id: json.loads((run.dir / "run.json").read_text())["started"]
            for run in found
            if run.status == "done"
        }
        for id, started in self._finished.items():
            is_replaced = self._is_redone and done.get(id, "") > started
            assert done.get(id) == started or is_replaced, "a finished result is lost"
        for run in found:
            if again or self._is_redone or run.id not in self._finished:
                self._check_files(run)
        self._finished = done
        return found

    def _check_files(self, run: Run) -> None:
        x, saved_steps = run.hparams["x"], 0
        if run.status == "done" or (run.dir / "results.h5").exists():
            assert (launcher.h5_to_dict(run.dir / "results.h5")["y"] == x + STEPS).all(), "a result is wrong"
        for file in run.dir.glob("checkpoints/*.h5"):
            step = int(file.stem.partition("_step")[2])
            saved = launcher.Checkpoints(file.parent).restore(step)
            assert (np.asarray(saved.state) == x + step + 1).all(), "a checkpoint is wrong"
            saved_steps = max(saved_steps, step + 1)
        assert saved_steps >= self._saved_steps[run.id], "a checkpoint is lost"
        self._saved_steps[run.id] = saved_steps
        logged = list(run.history.get("most", {"value": []})["value"])
        assert logged == [x + step + 1 for step in range(len(logged))], "a log is wrong"
        assert len(logged) >= saved_steps, "a log has lost rows"
        assert run.status != "done" or len(logged) == STEPS * self._has_steps, "a run is done too early"

    def marks(self) -> set[tuple[Path, int]]:
        """Has a new member whenever a trial begins or a checkpoint is saved."""
        marks = set()
        for file in (*self.runs.glob("*/config.gin"), *self.runs.glob("*/checkpoints/*.h5")):
            with contextlib.suppress(FileNotFoundError):
                marks.add((file, file.stat().st_mtime_ns))
        return marks

    def half_written(self) -> set[Path]:
        temporary = (*self.runs.glob("*/.*.tmp"), *self.runs.glob("*/checkpoints/.*.tmp"))
        return {file for file in temporary if file.name != ".reserve.tmp" and file.parent.name != ".launcher"}


def kill_once(command: list[str], study: Study, most: int, rng: random.Random) -> bool:
    """Starts the sweep, and kills it once it has done some work. Returns False if it has ended well before that."""
    folder, seen = study.runs.parent, study.marks()
    enough, delay = len(seen) + rng.randint(1, most), rng.uniform(0, LONGEST_DELAY)
    choice, second_delay = rng.random(), rng.uniform(0, 5 * LONGEST_DELAY)
    with (folder / "output.txt").open("w") as output:
        sweep = psutil.Popen(command, cwd=folder, env=environment(folder), stdout=output, stderr=output)
    while sweep.poll() is None and len(seen := seen | study.marks()) < enough:
        time.sleep(0.005)
    time.sleep(delay)
    if (status := sweep.poll()) is not None:
        assert status == 0, (folder / "output.txt").read_text()
        return False
    workers = sweep.children()
    with contextlib.suppress(psutil.NoSuchProcess):
        if workers and choice < 0.5:  # A worker goes first, and the sweep while it deals with that.
            workers[int(2 * choice * len(workers))].kill()
            time.sleep(second_delay)
            workers += sweep.children()
    with contextlib.suppress(psutil.NoSuchProcess):
        sweep.kill()  # The kernel then sends SIGKILL to its workers.
    status = sweep.wait()
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1:
                time.sleep(0.005)
    return status < 0


def soak(kind: str, kills: int, seed: int) -> Counter[str]:
    _, most, (job, *flags) = KINDS[kind]
    command, rng = [*LAUNCHER, "sweep", f"job.py:{job}", *flags], random.Random(f"{kind} {seed}")
    counts: Counter[str] = Counter()
    while counts["kills"] < kills:
        with scratch() as folder:
            (folder / "job.py").write_text(JOB)
            is_redone, left = "--rerun=all" in flags, set[Path]()
            study = Study(folder / "runs", job in ("checkpointed", "sharded"), is_redone)
            if is_redone:
                timed(command, folder)
                study.check()
            try:
                while counts["kills"] < kills and kill_once(command, study, most, rng):
                    unfinished = any(run.status != "done" or run.dir.name != run.id for run in study.check())
                    counts.update(kills=1, unfinished=unfinished, in_write=bool(study.half_written() - left))
                    left = study.half_written()
                timed(command, folder)
                runs = study.check(again=True)
                assert all(run.status == "done" for run in runs), "a run is left unfinished"
            except BaseException as error:
                kept = shutil.copytree(folder, f"{folder}-failed")
                error.add_note(f"After {counts['kills']} kills of {kind}, with seed {seed}. See {kept}")
                raise
            counts.update(results=len(runs))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=KINDS, help="make only this kind's share of the kills")
    options = parser.parse_args()
    rows, seeds = [], range(options.seed, options.seed + PARTS)
    with ThreadPoolExecutor(PARTS) as pool:
        for kind in [options.only] if options.only else KINDS:
            kills = max(round(KINDS[kind][0] * options.kills / PARTS), 1)
            counts = sum(pool.map(soak, [kind] * PARTS, [kills] * PARTS, seeds), Counter())
            rows.append((kind, *(counts[name] for name in ("kills", "unfinished", "in_write", "results"))))
            print(*rows[-1], file=sys.stderr)
    print_table(
        ("sweep", "kills", "that left a run unfinished", "that left a file half written", "results checked"),
        rows,
    )


if __name__ == "__main__":
    main()

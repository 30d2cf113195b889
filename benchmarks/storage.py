"""What saving a large pytree, and logging many rows, cost.

    python benchmarks/storage.py [--quick] [--directory DIR]

Each save runs in a fresh process, so that its peak memory is its own.
"""

import argparse
import io
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import launcher

MIB = 2**20
LEAVES = 16


def write_and_sync(path, buffers):
    with open(path, "wb") as file:
        file.writelines(buffers)
        file.flush()
        os.fsync(file.fileno())


def raw():
    return lambda path, tree: write_and_sync(path, (np.asarray(leaf).data for leaf in tree.values()))


def in_memory():
    def save(path, tree):
        buffer = io.BytesIO()
        with h5py.File(buffer, "w") as file:
            file.update({name: np.asarray(leaf) for name, leaf in tree.items()})
        write_and_sync(path, [buffer.getbuffer()])

    return save


def orbax():
    from orbax.checkpoint import StandardCheckpointer

    checkpointer = StandardCheckpointer()

    def save(path, tree):
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()

    return save


SAVERS = {
    "raw write and fsync": raw,
    "save_pytree": lambda: launcher.save_pytree,
    "HDF5 built in a memory buffer": in_memory,
    "Orbax StandardCheckpointer": orbax,
}


def peak_mib():
    if sys.platform == "linux":  # getrusage would remember the peak of the process that started this one.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)


def measure_save(name, mib, folder):
    import jax
    import psutil

    save = SAVERS[name]()
    generator = np.random.default_rng(0)
    size = mib * MIB // LEAVES // 4
    tree = {
        f"layer{index}": jax.device_put(generator.random(size, np.float32)).block_until_ready()
        for index in range(LEAVES)
    }
    save(folder / "warm", {"x": jax.numpy.ones(2)})
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of building the tree.
    before = psutil.Process().memory_info().rss / MIB
    began = time.perf_counter()
    save(folder / "tree", tree)
    print(json.dumps([time.perf_counter() - began, max(0, peak_mib() - before)]))


def report_saves(mib, repeats, directory):
    samples = {name: [] for name in SAVERS}
    for _ in range(repeats):  # In turns, so that a change in the disk's speed hits all alike.
        for name in list(samples):
            with tempfile.TemporaryDirectory(dir=directory) as folder:
                command = [sys.executable, __file__, "--measure", name, str(mib), os.path.abspath(folder)]
                done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                print(f"Skipped {name}: {done.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
                del samples[name]
            else:
                samples[name].append(json.loads(done.stdout.splitlines()[-1]))
    times = {name: [seconds for seconds, _ in rows] for name, rows in samples.items()}
    baseline = statistics.median(times["raw write and fsync"])
    print(f"Saving {mib} MiB in {LEAVES} JAX arrays of {mib / LEAVES:g} MiB, median of {repeats}:\n")
    print("| way | seconds | range | against raw | extra memory, MiB |\n|---|--:|--:|--:|--:|")
    for name, seconds in times.items():
        median, memory = statistics.median(seconds), max(memory for _, memory in samples[name])
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"| {name} | {median:.2f} | {spread} | {median / baseline:.2f} | {memory:.0f} |")


def with_logger(folder, rows):
    with launcher.H5Logger(folder / "log.h5") as logger:
        for step in range(rows):
            logger.append(step=step, loss=1 / (step + 1), position=np.full(16, step, np.float32))
            if step % 100 == 99:
                logger.write()


def with_h5py(folder, rows):
    """The usual way, which locks readers out and which a kill can ruin."""
    with h5py.File(folder / "log.h5", "w") as file:
        for step in range(rows):
            row = {"step": step, "loss": 1 / (step + 1), "position": np.full(16, step, np.float32)}
            for name, value in row.items():
                if not step:
                    file.create_dataset(name, data=[value], maxshape=(None, *np.shape(value)))
                dataset = file[name]
                dataset.resize(step + 1, axis=0)
                dataset[step] = value
            if step % 100 == 99:
                file.flush()


def with_run_log(folder, rows):
    from launcher.storage.run_outputs import RunOutputs

    outputs = RunOutputs(folder)  # What current_run().log calls.
    for step in range(rows):
        outputs.log(step=step, loss=1 / (step + 1), position=np.full(16, step, np.float32))
    outputs.close()


def report_logs(rows, repeats, directory):
    def seconds(log, count):
        with tempfile.TemporaryDirectory(dir=directory) as folder:
            began = time.perf_counter()
            log(Path(folder), count)
            return time.perf_counter() - began

    print(f"\nLogging rows of two scalars and 16 floats, median of {repeats}:\n")
    print(f"| way | {rows // 10:,} rows, s | {rows:,} rows, s | ratio | µs a row |\n|---|--:|--:|--:|--:|")
    ways = {
        "H5Logger, write() every 100 rows": with_logger,
        "current_run().log": with_run_log,
    }
    for name, log in ways.items():
        seconds(log, 10)
        pairs = [(seconds(log, rows // 10), seconds(log, rows)) for _ in range(repeats)]
        few, many = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {few:.2f} | {many:.2f} | {many / few:.1f} | {many / rows * 1e6:.0f} |")
    few = seconds(with_h5py, rows // 10)
    print(f"| h5py resize, flush every 100 rows, one run | {few:.2f} | | | {few / (rows // 10) * 1e6:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--directory", default=".", help="a folder on the disk to measure")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure_save(args.measure[0], int(args.measure[1]), Path(args.measure[2]))
    else:
        report_saves(*((16, 1) if args.quick else (512, 5)), args.directory)
        report_logs(*((2_000, 1) if args.quick else (100_000, 3)), args.directory)


if __name__ == "__main__":
    main()

"""SIGKILL leaves the old or the new content.

Run as a script, this file is the killer. It forks its victims, which is cheap, and safe only without JAX.
"""

import itertools
import os
import random
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from launcher import Checkpoints, H5Logger, h5_to_dict, load_pytree, save_h5py, save_pytree
from launcher.runs import folder as run_folder
from launcher.runs.record import Record, RecordedJob, write_record
from launcher.runs.run import read_run
from launcher.storage.files.atomic import write_bytes

MOMENTS = 50


def state(version):
    return {"version": version, "layers": [np.full(8192, version) for _ in range(3)]}


def version_of(tree):
    assert np.array_equal(tree["layers"], state(tree["version"])["layers"])
    return tree["version"]


def save(folder):
    return lambda version: save_pytree(folder / "tree.h5", state(version))


def read_save(folder):
    return version_of(load_pytree(folder / "tree.h5"))


def results(folder):
    return lambda version: save_h5py(folder / "results.h5", state(version))


def read_results(folder):
    found = h5_to_dict(folder / "results.h5")
    return version_of({"version": found["version"], "layers": list(found["layers"].values())})


def log(folder):
    logger = H5Logger(folder / "log.h5")

    def write(version):
        # Every third write finds a reader on the spare, and so makes a fresh copy.
        readers[:] = [open(folder / "log.h5", "rb")] if version % 3 == 1 else readers  # noqa: SIM115
        logger.set(last=version)
        logger.append_and_write(wide=np.full(20_000, version), text=str(version))

    readers = []
    return write


def read_log(folder):
    found = h5_to_dict(folder / "log.h5")
    versions = np.arange(found["last"] + 1)
    assert found["text"].tolist() == list(map(str, versions))
    assert np.array_equal(found["wide"], np.repeat(versions[:, None], 20_000, axis=1))
    return found["last"]


def checkpoint(folder):
    checkpoints = Checkpoints(folder, keep=1)
    return lambda version: checkpoints.save(version, state(version), metric=version)


def read_checkpoint(folder):
    checkpoints = Checkpoints(folder)
    assert version_of(checkpoints.restore("best").state) == 0
    return version_of(checkpoints.restore().state)


def attempt(folder):
    """The writes of one attempt after another. Each sets the last one aside, which has finished."""

    def write(version):
        run_folder.set_aside(folder, resume=True)
        assert not run_folder.has_progress(folder)
        record = Record(id="0" * 16, attempt=os.urandom(8).hex(), job=RecordedJob("job"))
        write_record(folder, record)
        for name in ("a", "own/b", "own/c"):
            write_bytes(folder / name, bytes([version]))
        save_h5py(folder / "results.h5", state(version))
        write_record(folder, replace(record, status="done", returned=True, metrics={"version": version}))

    return write


def read_attempt(folder):
    run = read_run(folder)
    version = read_results(run.dir)
    assert (run.status, run.metrics["version"]) == ("done", version)
    assert {(run.dir / name).read_bytes() for name in ("a", "own/b", "own/c")} == {bytes([version])}
    return version


def kill_while_writing(write, moment):
    """Returns the last version that was reported as written."""
    reports, victim_end = os.pipe()
    if not (victim := os.fork()):
        try:
            for version in itertools.count():
                write(version)
                os.write(victim_end, b".")
        finally:
            os._exit(1)
    os.close(victim_end)
    with open(reports, "rb", buffering=0) as pipe:
        times = [time.monotonic() for _ in range(3) if pipe.read(1)]
        time.sleep(moment * (times[-1] - times[0]))  # Somewhere in the next two writes, on any disk.
        os.kill(victim, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]) == -signal.SIGKILL
        return len(times) + len(pipe.read()) - 1


def main():
    moments = random.Random(0)
    kinds = [(save, read_save), (results, read_results), (log, read_log), (checkpoint, read_checkpoint)]
    for start, read in [*kinds, (attempt, read_attempt)]:
        caught_midway = 0
        for index in range(MOMENTS):
            folder = Path(f"{start.__name__}{index}")
            reported = kill_while_writing(start(folder), moments.random())
            assert read(folder) in (reported, reported + 1), folder
            if any(folder.glob(".*.tmp")):
                caught_midway += 1
                if start in (log, checkpoint):  # The next writer clears up.
                    start(folder)(0)
                    assert not any(folder.glob(".*")), folder
        assert caught_midway, f"no kill landed inside a {start.__name__}"
        print(start.__name__, caught_midway)
    assert "jax" not in sys.modules


def test_sigkill_at_50_moments_of_each_kind_of_write_leaves_the_old_or_the_new(project):
    done = project.python("-W", "error::UserWarning", __file__, env={"OPENBLAS_NUM_THREADS": "1"})
    assert done.stdout.split()[::2] == ["save", "results", "log", "checkpoint", "attempt"]


if __name__ == "__main__":
    main()

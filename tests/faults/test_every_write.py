"""Fails each write of a run in turn. One process makes all the runs, so it must also stay healthy throughout."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.runs.folder import true_record
from launcher.runs.record import read_record
from launcher.storage.metrics.run_log import read_history

JOB = """
    import os, launcher
    def f(x=0):
        here = launcher.current_run()
        print("first words")
        here.log(loss=1.0)
        here.checkpoints.save(0, "state")
        here.log(loss=2.0)
        os.write(2, b"last words\\n")
        with open("returned", "a") as file:
            print(here.dir, file=file)
        return {"answer": 42}
"""
MORE_THAN_ITS_WRITES = 120
RUN_AGAIN_AND_AGAIN = f"""
    import os, sys
    from launcher.cli.app import console
    for number in range({MORE_THAN_ITS_WRITES}):
        print(f"\\n=== {{number}}", file=sys.stderr, flush=True)
        sys.argv[1:] = ["run", "job.py:f", f"--output_dir=disk/{{number}}"]
        try:
            console()
        except SystemExit as exit:
            print("exit", exit.code, file=sys.stderr)
"""


def failed_writes():
    """The first write that failed in each folder of the disk."""
    failed = dict(line.split(" ", 1) for line in Path("trace").read_text().splitlines())
    assert 50 < len(failed) < MORE_THAN_ITS_WRITES  # So the last run had no write left to fail.
    calls = {call.split()[0] for call in failed.values()}
    assert calls >= {"open", "write", "fsync", "close", "rename", "mkdir", "unlink"}
    return failed


def check_attempt(folder, said):
    """`said` is what the user was shown about the attempt in `folder`. Returns whether it is recorded as done."""
    record = read_record(folder)
    status = record and true_record(folder, record).status
    losses = read_history(folder / "metrics.h5").get("loss", {"value": []})["value"]
    assert list(losses) == [1, 2][: len(losses)]
    for checkpoint in folder.glob("checkpoints/*.h5"):
        assert launcher.load_pytree(checkpoint) == "state"
    if status != "done":
        assert "No space left on device" in said and "disk/" in said
    if str(folder.resolve()) not in Path("returned").read_text().split():
        return False

    results = folder / "results.h5"
    if not results.exists():
        [results] = Path("rescued").resolve().glob(f"launcher-*-{record.attempt[:8]}-*/results.h5")
    assert launcher.h5_to_dict(results)["answer"] == 42
    if status != "done":
        assert str(results.resolve()) in said
        return False
    assert results.parent == folder
    log = (folder / "log.txt").read_text() if (folder / "log.txt").exists() else ""
    are_whole = {
        "log.txt": "first words" in log and "last words" in log,
        "metrics.h5": len(losses) == 2,
        "operative_config.gin": (folder / "operative_config.gin").exists(),
    }
    for name, is_whole in are_whole.items():
        assert is_whole or (name in record.unsaved and f"{name} is missing or incomplete" in said)
    return True


def files_of(folder):
    """The hidden ones, and a copy in `previous/` that was cut short, are no part of the attempt."""
    files = {file.relative_to(folder): file for file in folder.rglob("[!.]*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if name.parts[0] != "previous"}


@pytest.fixture(params=["once", "lasting"])
def environment(request, project, failing_disk):
    project.write("job.py", JOB)
    Path("rescued").mkdir()
    return {**failing_disk(request.param), "TMPDIR": str(project.path / "rescued")}


def test_a_run_that_replaces_a_finished_one(project, environment, subtests):
    earlier = Path(project.launcher("job.py:f", "--output_dir=finished").stdout.splitlines()[-1])
    for number in range(MORE_THAN_ITS_WRITES):
        shutil.copytree("finished", f"disk/{number}")
    project.write("again.py", RUN_AGAIN_AND_AGAIN)
    sections = project.python("again.py", env=environment).stderr.split("\n=== ")[1:]
    for number, write in failed_writes().items():
        with subtests.test(write):
            folder, said = Path("disk", number, earlier.name), sections[int(number)]
            kept = [path.read_bytes() for path in folder.rglob("results.h5")]
            assert (earlier / "results.h5").read_bytes() in kept
            is_done = check_attempt(folder, said)
            assert said.endswith("exit 0\n") == is_done
            [run] = launcher.load_runs(folder.parent)
            assert (run.status, run.results["answer"]) == ("done", 42)
            assert is_done or files_of(run.dir) == files_of(earlier)
            assert "/launcher/" not in said  # No traceback of ours.


def test_a_trial_in_a_worker(project, environment, subtests):
    sweep = (
        "sweep",
        "job.py:f",
        f"--grid=x: range({MORE_THAN_ITS_WRITES})",
        "--output_dir=disk",
        "--workers=1",
    )
    lines = project.launcher(*sweep, env=environment, status=1).stderr.splitlines()
    assert not [line for line in lines if "killed" in line or "Traceback" in line]
    for id, write in failed_writes().items():
        with subtests.test(write):
            check_attempt(Path("disk", id), "\n".join(line for line in lines if id in line))

    project.launcher(*sweep)
    records = [json.loads(path.read_text()) for path in Path("disk").glob("*/run.json")]
    assert [record["metrics"]["answer"] for record in records] == [42] * MORE_THAN_ITS_WRITES

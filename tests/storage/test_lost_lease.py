"""A process that has lost its lease stops, and changes nothing in the folder."""

import json
from pathlib import Path

import pytest

import launcher
from launcher.storage.files import atomic, object_store
from launcher.storage.files.locks import try_lock
from launcher.storage.files.paths import as_path, list_names

JOB = """
    import os, pathlib, time, launcher
    def f():
        here, who = launcher.current_run(), os.environ.get("WHO", "second")
        if who == "first":
            pathlib.Path("started").touch()
            while not os.path.exists("go"):
                time.sleep(0.01)
        here.log(size=len(who))
        print(who)
        return {"who": who}
"""


def expire(lease):
    """As if its holder were on another machine, and had been cut off for long. No fence sees this write."""
    fields = {**json.loads(lease.read_bytes()), "host": "elsewhere", "renewed": 0, "token": "other"}
    object_store.filesystem(lease).pipe_file(str(lease), json.dumps(fields).encode())


def contents(folder):
    return {name: (folder / name).read_bytes() for name in object_store.sizes(folder)}


def test_the_successors_result_stays_and_the_losers_is_rescued(project, s3_url, monkeypatch, wait_until):
    project.write("job.py", JOB)
    with monkeypatch.context() as patch:
        patch.setenv("WHO", "first")
        patch.setenv("TMPDIR", str(project.path))
        first = project.start("run", "job.py:f", f"--output_dir={s3_url}")
    try:
        wait_until(Path("started").exists, first)
        expire(launcher.load_runs(s3_url)[0].dir / ".lock")
        second = launcher.run("job.py:f", output_dir=s3_url)
        before = contents(second.dir)
    finally:
        Path("go").touch()
        said = first.communicate()[1]
    assert first.returncode and "has lost its lock" in said and "Traceback" not in said
    assert contents(second.dir) == before and second.results["who"] == "second"
    [rescued] = Path().glob("launcher-*/results.h5")
    assert launcher.h5_to_dict(rescued)["who"] == "first" and str(rescued) in said
    assert rescued.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_job_that_writes_nothing_is_stopped_too(project, s3_url, command):
    job = """
        import pathlib, time, launcher
        from launcher.storage.files import leases, object_store
        leases.HEARTBEAT_SECONDS = 0.2
        def f():
            lease = launcher.current_run().dir / ".lock"
            for _ in range(300):
                object_store.filesystem(lease).rm_file(str(lease))
                time.sleep(0.1)
            pathlib.Path("went on").touch()
    """
    project.write("job.py", job)
    done = project.launcher(command, "job.py:f", f"--output_dir={s3_url}", status=None)
    assert done.returncode > 0 and "has lost its lock" in done.stderr and "Traceback" not in done.stderr
    assert not Path("went on").exists()


def test_no_way_of_writing_gets_past_a_lost_lease(s3_url):
    folder = as_path(s3_url) / "run"
    with try_lock(folder / ".lock") as lock:
        lock.guard(lambda: None)
        (file := folder / "file").write_text("kept")
        opened = file.open("wb")
        opened.write(b"late")
        expire(folder / ".lock")
        changes = [
            opened.close,
            lambda: file.write_text("late"),
            lambda: launcher.Checkpoints(folder).save(0, 1),
            lambda: atomic.move(file, folder / "moved"),
            lambda: atomic.remove(folder),
            file.unlink,
        ]
        for change in changes:
            with pytest.raises(OSError, match="has lost its lock"):
                change()
        atomic.write_bytes(f"{folder}2/file", b"another folder")
    with pytest.raises(OSError, match="has lost its lock"):
        atomic.write_bytes(file, b"from a thread that the job left")
    assert list_names(folder) == [".lock", "file"] and file.read_text() == "kept"
    with try_lock(folder / ".lock"):
        atomic.write_bytes(file, b"under a new lease")
    assert file.read_text() == "under a new lease"


@pytest.mark.parametrize("existed", [False, True])
def test_an_upload_that_was_under_way_does_not_replace_the_successors(s3_url, monkeypatch, existed):
    folder = as_path(s3_url)
    store, file = object_store.filesystem(folder), folder / "file"
    put_file = store.put_file

    def slow(*args, **keywords):
        expire(folder / ".lock")
        store.pipe_file(str(file), b"the successor's")
        put_file(*args, **keywords)

    with try_lock(folder / ".lock") as lock:
        lock.guard(lambda: None)
        if existed:
            atomic.write_bytes(file, b"old")
        monkeypatch.setattr(store, "put_file", slow)
        with pytest.raises(OSError, match="has lost its lock"), atomic.atomic_write(file) as local:
            local.write_bytes(b"late")
    assert file.read_bytes() == b"the successor's"

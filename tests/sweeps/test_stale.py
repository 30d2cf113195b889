"""The same command after an edit: what is redone, what it says, and when it asks."""

import builtins
import os
import pty
import subprocess
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

import launcher
from launcher.errors import UsageError
from launcher.runs.record import Record, RecordedJob, read_record, write_record
from launcher.runs.stale.time_spent import seconds_spent
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import as_path

JOB = """
    import os, time, launcher
    STEP = 1

    def f(x=0):
        file = launcher.current_run().dir / "state"
        total = int(file.read_text()) if file.exists() else 0
        if os.environ.get("HOW") == "fail at once":
            raise ValueError("no good")
        file.write_text(str(total + STEP))
        while os.environ.get("HOW") == "wait" and os.path.exists("hold"):
            time.sleep(0.01)
        if os.environ.get("HOW") == "fail":
            raise ValueError("no good")
        return {"total": total + STEP}
"""
COMMAND = "sweep", "job.py:f", "--grid=x: [0, 1]", "--workers=1"


def edit(project, step=10):
    project.write("job.py", JOB.replace("STEP = 1", f"STEP = {step}"))


def change(**fields):
    for file in Path("runs").glob("*/run.json"):
        write_record(file.parent, replace(read_record(file.parent), **fields))


def sweep(**options):
    return [
        run.metrics.get("total") for run in launcher.sweep("job.py:f", grid="x: [0, 1]", workers=1, **options)
    ]


def totals():
    return [run.metrics.get("total") for run in launcher.load_runs("runs")]


@pytest.fixture
def long_and_stale(project):
    project.write("job.py", JOB)
    sweep()
    change(seconds=360)
    edit(project)


@pytest.fixture
def unfinished(project, monkeypatch):
    def unfinished(how="fail", **fields):
        project.write("job.py", JOB)
        with monkeypatch.context() as patch:
            patch.setenv("HOW", how)
            assert sweep() == [None, None]
        change(**fields)
        edit(project)

    return unfinished


def test_short_stale_trials_are_redone_unasked_and_only_once(project, capsys):
    project.write("job.py", JOB)
    sweep()
    change(seconds=300)
    edit(project)
    capsys.readouterr()
    assert sweep() == [10, 10]
    first, second, *_ = capsys.readouterr().err.splitlines()
    assert "0 already done, 2 to run (2 stale)" in first
    assert second.startswith(
        "2 trials are stale: job.py has changed. They took 10 min in all, and will start"
    )
    assert sweep() == [10, 10] and "2 already done, 0 to run" in capsys.readouterr().err


def test_without_a_terminal_long_trials_stop_the_sweep_and_the_remedies_work(project, long_and_stale, capsys):
    errors = project.launcher(*COMMAND, status=2, input="y\n").stderr
    assert "They took 12 min" in errors and "--rerun stale" in errors and "launcher accept runs\n" in errors
    assert sweep(dry_run=True) == [1, 1]
    listed = capsys.readouterr()
    assert listed.out.count("run   stale") == 2 and "will ask first" in listed.err
    assert sweep(rerun="none") == [1, 1] and "2 left stale, 0 to run" in capsys.readouterr().err
    with pytest.raises(UsageError, match="--rerun stale"):
        sweep(shard="0/2")
    assert "With those of the other shards, the stale trials took 12 min" in capsys.readouterr().err
    assert sweep(rerun="stale") == [10, 10]


def test_a_terminal_is_asked(long_and_stale):
    def answer(text):
        ours, theirs = pty.openpty()
        command = ["sh", "-c", 'exec "$@" <"$0" >"$0" 2>&1', os.ttyname(theirs), "launcher", *COMMAND]
        # As the leader of a session, the shell makes the terminal its own by opening it.
        process, screen = subprocess.Popen(command, start_new_session=True, pass_fds=[theirs]), b""
        os.close(theirs)
        with open(ours, "r+b", buffering=0) as terminal, pytest.raises(OSError):
            terminal.write(text)
            while True:
                screen += terminal.read(4096)
        assert b"Redo the stale trials? [y/N]" in screen, screen
        return process.wait(), totals()

    assert answer(b"\n") == (2, [1, 1])
    assert answer(b"y\n") == (0, [10, 10])


def test_a_notebook_is_asked_unless_nobody_is_there(long_and_stale, monkeypatch):
    def nobody(prompt):
        raise NotImplementedError("this frontend does not support input requests")

    monkeypatch.setattr(builtins, "input", nobody)
    with pytest.raises(UsageError, match=r"(?s)rerun='stale'.* launcher.accept\('runs'\)"):
        sweep()
    monkeypatch.setattr(builtins, "input", lambda prompt: "Yes")
    assert sweep() == [10, 10]


def test_unfinished_trials_start_again_or_are_left_or_are_accepted_and_resume(unfinished, capsys):
    unfinished(seconds=400)
    with pytest.raises(UsageError, match="launcher accept runs"):
        sweep()
    assert "2 trials are stale (2 unfinished)" in capsys.readouterr().err
    assert sweep(rerun="none") == [None, None] and "neither redone nor resumed" in capsys.readouterr().err
    launcher.accept(launcher.load_runs("runs").where(x=0))
    assert sweep() == [11, 10]


@pytest.mark.parametrize("rerun", [None, "none"])
def test_a_failure_that_saved_nothing_is_just_tried_again(unfinished, rerun):
    unfinished("fail at once", seconds=9999)
    assert sweep(rerun=rerun) == [10, 10]


def test_a_single_run_asks_before_it_gives_up_the_progress_of_a_killed_attempt(project, unfinished):
    started = datetime.fromtimestamp(time.time() - 7200, UTC).isoformat()
    unfinished(status="running", started=started, ended=None, seconds=None)
    errors = project.launcher("run", "job.py:f", "--hparams=x: 0", status=2).stderr
    assert "job.py has changed. It took 2.0 h" in errors and "launcher accept runs/" in errors
    with pytest.raises(UsageError, match="--rerun stale"):
        launcher.run("job.py:f", "x: 0", processes=2)
    with pytest.raises(UsageError, match="only --rerun stale"):
        launcher.run("job.py:f", "x: 0", rerun="none")
    assert "total: 10\n" in project.launcher("run", "job.py:f", "--hparams=x: 0", "--rerun=stale").stdout
    launcher.accept(launcher.load_runs("runs").where(x=1))
    assert launcher.run("job.py:f", "x: 1").metrics["total"] == 11


def test_a_runs_time_is_that_of_the_attempts_it_went_on_from_or_its_share_of_a_batch(tmp_path):
    def attempt(place, status, **fields):
        record = Record(id="id", status=status, job=RecordedJob("f"), returned=status == "done", **fields)
        write_record(tmp_path / place, record)
        return tmp_path / place, record

    first = attempt("previous/1", "done", seconds=4000, fusion={"size": 8})
    attempt("previous/2", "killed", started="2026-01-01T00:00:00+00:00", ended="2026-01-01T00:10:00+00:00")
    attempt("previous/3", "interrupted", seconds=30)
    last = attempt("", "done", seconds=2)
    assert (seconds_spent(*first), seconds_spent(*last)) == (500, 632)
    (tmp_path / "previous/2/checkpoints").mkdir()
    assert seconds_spent(*last) == 32


def test_a_killed_attempt_on_an_object_store_has_lasted_until_its_last_file(s3_url):
    started = datetime.fromtimestamp(time.time() - 7200, UTC).isoformat()
    write_bytes(f"{s3_url}/checkpoints/1.h5", b"saved")
    record = Record(id="id", job=RecordedJob("f"), started=started)
    assert seconds_spent(as_path(s3_url), record) == pytest.approx(7200, rel=0.1)


def test_a_trial_that_an_older_sweep_ends_meanwhile_is_redone_and_not_the_other_way(
    project, wait_until, monkeypatch
):
    project.write("job.py", JOB)
    project.write("hold", "")
    with monkeypatch.context() as patch:
        patch.setenv("HOW", "wait")
        older = project.start(*COMMAND)
    wait_until(lambda: list(Path("runs").glob("*/state")), older)
    edit(project)
    newer = project.start(*COMMAND)
    wait_until(lambda: 10 in totals(), newer)
    os.remove("hold")
    errors = [each.communicate(timeout=120)[1] for each in (older, newer)]
    assert (older.returncode, newer.returncode, totals()) == (0, 0, [10, 10]), errors
    assert "stale" not in errors[0] and "1 trial is stale (1 unfinished)" in errors[1]


def test_a_stage_whose_parents_are_stale_is_not_redone_and_names_the_first_stage(project, capsys):
    project.write("one.py", "def f(): return {'y': 1}")
    project.write("next.py", "import launcher\ndef f(): return launcher.current_run().parent.metrics")
    launcher.run("one.py:f", output_dir="s1")
    launcher.run("next.py:f", parent="s1", output_dir="s2")
    launcher.run("next.py:f", parent="s2", output_dir="s3")
    project.write("one.py", "def f(): return {'y': 2}")
    launcher.sweep("next.py:f", parent="s2", output_dir="s3", workers=1)
    errors = capsys.readouterr().err
    assert "1 already done, 0 to run" in errors and f"Redo {project.path / 's1'} first" in errors


OVERRIDING = """
    import gin

    @gin.configurable
    def model(width=1):
        return width

    def f():
        return {"y": model(width=8)}
"""


def test_a_sweep_stops_at_the_first_value_that_does_not_reach_the_job(project):
    project.write("job.py", OVERRIDING)
    flags = "--search=width: randint(1, 99)", "--samples=5", "--minimize=y", "--retries=2", "--workers=1"
    done = project.launcher("sweep", "job.py:f", *flags, status=1)
    assert "Stopped with 4 of 5 unfinished, since a value did not reach the job" in done.stderr
    [run] = launcher.load_runs("runs")
    assert run.status == "failed" and not (run.dir / "previous").exists() and "setting" not in done.stdout


def test_finished_runs_that_never_received_their_value_are_refused_until_the_job_is_mended(project, capsys):
    project.write("job.py", OVERRIDING)
    options = {"search": "width: [2]", "samples": 1, "minimize": "y", "workers": 1}
    for _ in range(2):
        [run] = launcher.sweep("job.py:f", gin_bindings="model.width = 2", workers=1)
    assert run.status == "done"
    with pytest.raises(UsageError, match="never received model.width"):
        launcher.sweep("job.py:f", hparams="model: {width: 2}", workers=1)
    with pytest.raises(UsageError, match="1 finished trial never received model.width"):
        launcher.sweep("job.py:f", grid="width: [2, 3]", workers=1)
    launcher.sweep("job.py:f", rerun="none", **options)
    errors = capsys.readouterr().err
    assert "not those of the values typed" in errors and "Best" not in errors
    project.write("job.py", OVERRIDING.replace("width=8", ""))
    assert launcher.sweep("job.py:f", **options)[0].metrics["y"] == 2

"""A running run's step and latest metrics."""

import contextlib
import os
import pty
import subprocess

from launcher import load_runs
from launcher.storage.files.locks import try_lock

WAITS = """
import os, time
import launcher

def train(lr=1):
    launcher.current_run().log(step=1200, **{"[b]loss": 0.25})
    for _ in range(2400):
        if os.path.exists("stop"):
            return
        time.sleep(0.05)
"""


def test_ls_shows_how_far_a_running_run_is_and_ranks_it_last(study):
    done = study.add({"lr": 1}, {}, log=[{"loss": 0.5}])
    (done / "metrics.h5").write_text("never opened")
    log = [{"step": 10, "loss": 0.3, "row": [1, 2], "phase": "a"}, {"step": 20, "loss": 0.25}]
    folder = study.add({"lr": 2}, log=log, status="running", metrics={})
    with try_lock(folder / ".lock"):
        assert [row[1:] for row in study.cli("ls", "--sort=loss").rows] == [
            ["status", "lr", "step", "loss", "phase"],
            ["done", "1", "-", "0.5", "-"],
            ["running", "2", "20", "0.25", "a"],
        ]
        assert study.listed("step", "--where=step > 5") == [20]
        assert study.listed("loss_mean", "--over=seed") == [0.5, None]
        assert load_runs().best("loss").dir == done
        study.cli("plot", "--y=loss", "--x=step", "--out=plot.svg")
        (folder / "metrics.h5").write_text("cut")
        assert study.listed("status") == ["done", "running"]
    assert "step" not in study.cli("ls", "--format=csv").out


def test_a_sweep_shows_its_trials_latest_metrics_on_a_terminal_and_in_a_pipe(project):
    project.write("job.py", WAITS)
    ends = [pty.openpty(), os.pipe()]
    sweeps = []
    for lr, (_, writer) in enumerate(ends):
        command = ["launcher", "sweep", "job.py:train", "--workers=1", f"--grid=lr: [{lr}]"]
        env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
        sweeps.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=writer, env=env))
        os.close(writer)
    try:
        for reader, _ in ends:
            text = b""
            while b"step 1,200  [b]loss 0.25" not in text:
                assert (more := os.read(reader, 65536)), text
                text += more
    finally:
        project.write("stop", "")
        with contextlib.suppress(OSError):  # The terminal must be emptied until the sweep closes it.
            while os.read(ends[0][0], 65536):
                pass
        statuses = [sweep.wait() for sweep in sweeps]
        for reader, _ in ends:
            os.close(reader)
    assert statuses == [0, 0]

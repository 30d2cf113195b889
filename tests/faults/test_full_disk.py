"""Logs that cannot grow, under a real limit on the size of files and on a really full disk."""

import os
import resource
import subprocess
import sys

import pytest

import launcher

LIMIT = 200_000
JOB = """
    import ctypes, os, sys, numpy, launcher
    KEPT = sys.stderr
    def f(how):
        for step in range(1000):
            line = "x" * 999 + "\\n"
            if how == "print": print(line)
            if how == "kept stream": KEPT.write(line)
            if how == "descriptor": os.write(1, line.encode())
            if how == "C": ctypes.CDLL(None).puts(line.encode())
            if how == "metrics": launcher.current_run().log(row=numpy.random.rand(100), last=step)
        return {"answer": 42}
"""


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, LIMIT))


def check(run, said, name, record):
    assert run.status == ("failed" if name == "metrics.h5" else "done") and run.results["answer"] == 42
    assert list(record(run)["unsaved"]) == ([name] if name else [])
    assert (f"{run.dir}/{name} is missing or incomplete" in said) == bool(name)


@pytest.mark.parametrize(("how", "name"), [("print", "log.txt"), ("C", "log.txt"), ("metrics", "metrics.h5")])
def test_a_run_outlives_its_log(project, record, how, name):
    project.write("job.py", JOB)
    done = project.launcher(
        "job.py:f", f"--hparams=how: {how}", preexec_fn=limit_files, status=int(how == "metrics")
    )
    [run] = launcher.load_runs("runs")
    check(run, done.stderr, name, record)
    assert "File too large" in done.stderr
    assert run.metrics["last"] == 999 if how == "metrics" else done.stdout.count("x" * 999) == 1000


def test_a_trial_outlives_its_log_and_the_next_is_not_blamed(project, record):
    project.write("job.py", JOB)
    grid = "--grid=how: [print, kept stream, descriptor, C, metrics, quiet]"
    done = project.launcher(
        "sweep", "job.py:f", grid, "--workers=1", "--fuse", preexec_fn=limit_files, status=1
    )
    runs = launcher.load_runs("runs")
    assert len({record(run)["pid"] for run in runs}) == 1 and len(runs) == 6
    for run in runs:
        name = {"metrics": "metrics.h5", "quiet": None}.get(run.hparams["how"], "log.txt")
        check(run, done.stderr, name, record)


def test_a_run_outlives_its_log_in_a_notebook(project, record):
    project.write("job.py", JOB)
    notebook = "import io, sys, launcher; sys.stdout = io.StringIO(); launcher.run('job.py:f', 'how: print')"
    done = project.python("-c", notebook, preexec_fn=limit_files)
    check(launcher.load_runs("runs")[0], done.stderr, "log.txt", record)


def test_a_run_outlives_both_its_log_and_the_file_that_its_output_is_sent_to(project, record):
    project.write("job.py", JOB)
    command = "launcher job.py:f --hparams='how: print' > out"
    done = project.call("sh", "-c", command, preexec_fn=limit_files, status=None)
    check(launcher.load_runs("runs")[0], done.stderr, "log.txt", record)


def test_a_log_that_fills_the_disk_leaves_room_for_a_small_result(project):
    project.write("job.py", JOB)
    os.mkdir("small")
    mount = "mount -t tmpfs -o size=400k none small"
    if sys.platform != "linux" or subprocess.run(f"unshare -rm {mount}", shell=True).returncode:
        pytest.skip("cannot mount a small file system here")
    script = f"{mount} && launcher job.py:f --hparams='how: print' --output_dir small && cp -r small copy"
    done = project.call("unshare", "-rm", "sh", "-c", script)
    assert "log.txt is missing or incomplete" in done.stderr and "No space left" in done.stderr
    assert launcher.load_runs("copy")[0].results["answer"] == 42


def test_a_logger_recovers_from_a_failure_at_any_size_and_its_process_exits_cleanly(project):
    project.write(
        "log.py",
        """
        import errno, resource, numpy, launcher
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        logger = launcher.H5Logger("log.h5")
        for step in range(30):
            logger.append(wide=numpy.full(5000, step), text=str(step), changing=0.5 if step > 20 else step)
            resource.setrlimit(resource.RLIMIT_FSIZE, (step * 30_000, unlimited[1]))
            try:
                logger.write()
            except OSError as error:
                print(errno.errorcode[error.errno], error.filename.endswith("/log.h5"))
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
            if step % 3:
                logger.write()
        """,
    )
    done = project.python("log.py")
    assert (done.stdout, done.stderr) == ("EFBIG True\n" * 30, "")
    log = launcher.h5_to_dict("log.h5")
    assert log["wide"][:, -1].tolist() == list(map(int, log["text"])) == list(range(30))

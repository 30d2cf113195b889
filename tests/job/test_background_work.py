"""Work that a job leaves in the background ends with its run."""

from pathlib import Path

import launcher

SAVING = """
    import concurrent.futures as futures, json, multiprocessing, threading, time, launcher

    def save(folder, fails):
        time.sleep(0.3)
        if fails:
            raise OSError("the disk is full")
        (folder / "saved").write_text(json.loads((folder / "run.json").read_text())["status"])

    def f(how, fails):
        arguments = launcher.current_run().dir, fails
        if how == "pool":
            futures.ThreadPoolExecutor().submit(save, *arguments)
        else:
            {"thread": threading.Thread, "process": multiprocessing.Process}[how](target=save, args=arguments).start()
        return 1
"""


def test_a_save_in_the_background_lands_before_the_run_is_done_or_its_failure_is_shown(project, capsys):
    project.write("job.py", SAVING)
    runs = launcher.sweep(
        "job.py:f", grid={"how": ["thread", "pool", "process"], "fails": [False, True]}, workers=1
    )
    assert [run.status for run in runs] == ["done"] * 6
    assert capsys.readouterr().err.count("left in the background failed with") == 3
    assert [(run.dir / "saved").read_text() for run in runs[::2]] == ["running"] * 3
    for run in runs[1::2]:
        assert "the disk is full" in (run.dir / "log.txt").read_text() and run.results["value"] == 1


def test_an_orbax_save_lands_in_a_single_run(project):
    job = """
        import numpy, launcher, orbax.checkpoint as ocp
        def f():
            manager = ocp.CheckpointManager(launcher.current_run().dir / "orbax")
            manager.save(0, args=ocp.args.StandardSave({"w": numpy.ones(3)}))
    """
    project.write("job.py", job)
    assert (Path(project.launcher("job.py:f").stdout.splitlines()[-1]) / "orbax/0").is_dir()


def test_a_thread_that_never_ends_is_given_up_and_named(project, capsys):
    job = """
        import os, threading
        from launcher.job.process import pending_work
        pending_work.MOST_IDLE_SECONDS = 1
        def f():
            stop = threading.main_thread().join
            threading.Thread(target=stop, name="idler").start()
            threading.Thread(target=monitor, name="monitor").start()
        def monitor():
            while threading.main_thread().is_alive(): pass
    """
    project.write("job.py", job)
    [run] = launcher.sweep("job.py:f")
    errors = capsys.readouterr().err
    assert run.status == "done" and "did not wait for the thread idler" in errors
    assert "Waiting for the thread idler" in errors and "monitor" not in errors

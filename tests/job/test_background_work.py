"""Work that a job leaves in the background ends with its run."""

import signal
from pathlib import Path

import psutil
import pytest

import launcher

SAVING = """
    import concurrent.futures as futures, json, multiprocessing, subprocess, threading, time, launcher

    def save(folder, fails):
        while not (folder / "results.h5").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        if fails:
            raise OSError("the disk is full")
        (folder / "saved").write_text(json.loads((folder / "run.json").read_text())["status"])

    def f(how, fails):
        arguments = folder, _ = launcher.current_run().dir, fails
        if how == "program":
            write = "echo the disk is full; exit 1" if fails else "grep -o running run.json | tr -d '[:space:]' > saved"
            subprocess.Popen(f"until [ -e results.h5 ]; do sleep .01; done; sleep .1; {write}", shell=True, cwd=folder)
        elif how == "Pool":
            multiprocessing.Pool(1).apply_async(save, arguments)
        elif how.endswith("Executor"):
            getattr(futures, how)(1).submit(save, *arguments)
        else:
            {"thread": threading.Thread, "process": multiprocessing.Process}[how](target=save, args=arguments).start()
        return 1
"""
WAYS = ["thread", "ThreadPoolExecutor", "ProcessPoolExecutor", "Pool", "process", "program"]


@pytest.mark.parametrize("fuse", [False, True])
def test_a_background_save_lands_after_the_result_and_before_done_or_fails_the_run(project, record, fuse):
    project.write("job.py", SAVING)
    runs = launcher.sweep("job.py:f", grid={"how": WAYS, "fails": [False, True]}, workers=1, fuse=fuse)
    assert [run.status for run in runs] == ["done", "failed"] * len(WAYS)
    assert [(run.dir / "saved").read_text() for run in runs[::2]] == ["running"] * len(WAYS)
    for run in runs[1::2]:
        assert "the disk is full" in (run.dir / "log.txt").read_text() and run.results["value"] == 1
        assert "In the background" in record(run)["error"]["message"]


def test_a_failed_background_save_fails_a_single_run(project):
    project.write("job.py", SAVING)
    done = project.launcher("job.py:f", "--hparams=how: program, fails: true", status=1)
    assert "ended with status 1. The results are in" in done.stderr


def test_a_failure_during_the_job_counts_unless_the_job_has_seen_it(project):
    job = """
        import concurrent.futures as futures, contextlib, multiprocessing, os, subprocess, sys, threading, time
        KEPT = []
        def f(how):
            if how in ("dropped", "reaped", "kept", "polled"):
                pid = (program := subprocess.Popen("sleep .05; false", shell=True)).pid
                if how == "reaped": del program
                if how == "kept": KEPT.append(program)
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
                if how == "polled": program.poll()
                subprocess.run(["true"])
            if how in ("thread", "exit"):
                (thread := threading.Thread(target=int if how == "thread" else sys.exit, args="x")).start()
                thread.join()
            if how == "terminated":
                subprocess.Popen(["sleep", "600"]).terminate()
            if how.startswith("Pool"):
                with multiprocessing.Pool(1) as pool, contextlib.suppress(ValueError):
                    if how == "Pool unread": pool.map_async(int, "x").wait()
                    if how == "Pool read": pool.map(int, "x")
                    if how == "Pool terminated": pool.apply_async(time.sleep, [100])
            if how == "status":
                subprocess.run(["false"])
            with futures.ThreadPoolExecutor(1) as pool, contextlib.suppress(ValueError):
                if how == "unread": pool.submit(int, "x")
                if how == "unread map": pool.map(int, "x")
                if how == "prefetch": pool.submit(next, iter([]))
                if how == "result": pool.submit(int, "x").result()
                if how == "exception": pool.submit(int, "x").exception()
                if how == "map": list(pool.map(int, "xyz"))
            return 1
    """
    project.write("job.py", job)
    unseen, seen = (
        ["thread", "unread", "unread map", "dropped", "reaped", "kept", "Pool unread"],
        [
            "exit",
            "terminated",
            "status",
            "result",
            "exception",
            "map",
            "polled",
            "prefetch",
            "Pool read",
            "Pool terminated",
        ],
    )
    runs = launcher.sweep("job.py:f", grid={"how": unseen + seen}, workers=1)
    assert [run.status for run in runs] == ["failed"] * len(unseen) + ["done"] * len(seen)
    assert [run.results["value"] for run in runs] == [1] * len(runs)


def test_a_background_save_to_the_launchers_file_name_keeps_both_files(project):
    job = """
        import threading, time, launcher
        def save(path):
            while not path.exists(): time.sleep(0.01)
            time.sleep(0.2)
            path.write_text("own")
        def f():
            threading.Thread(target=save, args=[launcher.current_run().dir / "results.h5"]).start()
            return 1
    """
    project.write("job.py", job)
    run = launcher.run("job.py:f")
    assert (run.results["value"], (run.dir / "job_results.h5").read_text()) == (1, "own")


def test_children_that_serve_the_job_are_not_waited_for(project):
    job = """
        import concurrent.futures as futures, multiprocessing, subprocess
        KEPT = []
        def f():
            context = multiprocessing.get_context("forkserver")
            KEPT.extend([multiprocessing.Manager(), multiprocessing.Pool(1), futures.ProcessPoolExecutor(1, context)])
            KEPT[-1].submit(int).result()
            KEPT.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    """
    project.write("job.py", job)
    said = project.launcher("sweep", "job.py:f").stderr
    assert "1/1 done" in said and "left running" not in said


def test_an_idle_child_is_named_and_outlives_the_sweep(project, wait_until):
    job = """
        import os, subprocess, time
        from launcher.job.process import idleness
        idleness.MOST_IDLE_SECONDS = 0.3
        def f():
            if (fork := os.fork()) == 0:
                time.sleep(100)
                os._exit(0)
            return {"fork": fork, "program": subprocess.Popen(["sleep", "100"]).pid}
    """
    project.write("job.py", job)
    said = project.launcher("sweep", "job.py:f").stderr
    for pid in launcher.load_runs("runs")[0].metrics.values():
        child = psutil.Process(pid)
        assert child.status() == psutil.STATUS_SLEEPING and f"(pid {pid}), which the job left running" in said
        child.kill()


SLOW_ORBAX = """
    import asyncio, launcher, numpy, orbax.checkpoint as ocp

    class Slow(ocp.type_handlers.NumpyHandler):
        async def _background_serialize(self, *arguments, **keywords):
            await asyncio.sleep(0.8)
            if self.fails:
                raise OSError("the disk is full")
            return await super()._background_serialize(*arguments, **keywords)

    def f(fails):
        Slow.fails = fails
        registry = ocp.type_handlers.create_type_handler_registry((numpy.ndarray, Slow()))
        saver = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))
        saver.save(launcher.current_run().dir / "orbax", {"w": numpy.ones(8)})
        return 1
"""


def test_an_orbax_save_that_failed_in_its_commit_fails_the_run_unless_the_job_has_seen_it(project):
    job = """
        import contextlib, threading, launcher, numpy, orbax.checkpoint as ocp
        def refuse():
            raise OSError("the disk is full")
        def f(how):
            options = ocp.options.AsyncOptions(post_finalization_callback=refuse)
            saver = ocp.StandardCheckpointer(async_options=options)
            saver.save(launcher.current_run().dir / "orbax", {"w": numpy.ones(8)})
            if how == "early":
                [each.join() for each in threading.enumerate() if each.name == "async_save"]
            if how == "seen":
                with contextlib.suppress(OSError):
                    saver.wait_until_finished()
            return 1
    """
    project.write("job.py", job)
    runs = launcher.sweep("job.py:f", grid={"how": ["early", "late", "seen"]}, workers=1)
    assert [(run.status, run.results["value"]) for run in runs] == [("failed", 1), ("failed", 1), ("done", 1)]


def test_a_command_that_a_shell_put_in_the_background_outlives_the_sweep(project, wait_until):
    project.write(
        "job.py", "import os\ndef f(): os.system('(until [ -e go ]; do sleep .05; done; touch copied) &')"
    )
    try:
        project.launcher("sweep", "job.py:f")
    finally:
        Path("go").touch()
    wait_until(Path("copied").exists)


def test_a_slow_orbax_save_decides_the_status_and_the_result_is_kept(project):
    project.write("job.py", SLOW_ORBAX)
    runs = launcher.sweep("job.py:f", grid={"fails": [False, True]}, workers=1)
    outcomes = [(run.status, run.results["value"], (run.dir / "orbax").exists()) for run in runs]
    assert outcomes == [("done", 1, True), ("failed", 1, False)]


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize(("grace", "status"), [(100, "done"), (0.1, "interrupted")])
def test_a_background_save_gets_the_grace_period(project, wait_until, command, grace, status):
    project.write("job.py", "import subprocess\ndef f():\n    subprocess.Popen(['sleep', '2'])\n    return 1")
    process = project.start(command, "job.py:f", f"--grace={grace}")
    wait_until(lambda: list(Path().glob("runs/*/results.h5")), alive=process)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=100)
    [run] = launcher.load_runs("runs")
    assert (run.status, run.results["value"]) == (status, 1)


def test_an_exit_handler_is_waited_for_while_it_works_and_a_failed_or_idle_one_is_named(
    project, capsys, monkeypatch
):
    job = """
        import atexit, time
        def work():
            end = time.monotonic() + 2
            while time.monotonic() < end: pass
            open("uploaded", "w")
        def f(how): atexit.register(*{"works": [work], "fails": [int, "x"], "idles": [time.sleep, 600]}[how])
    """
    monkeypatch.setattr("launcher.job.process.idleness.MOST_IDLE_SECONDS", 0.4)
    project.write("job.py", job)
    launcher.sweep("job.py:f", grid={"how": ["fails", "idles", "works"]}, workers=1)
    said = capsys.readouterr().err
    assert Path("uploaded").exists() and "invalid literal for int" in said and "did not exit" in said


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
        from launcher.job.process import idleness
        idleness.MOST_IDLE_SECONDS = 1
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


def test_a_late_failure_in_any_process_of_a_group_fails_the_run(project):
    job = """
        import subprocess, jax
        def f():
            subprocess.Popen(f"sleep {jax.process_index()}; exit {jax.process_index()}", shell=True)
            return 1
    """
    project.write("job.py", job)
    assert "ended with status 1" in project.launcher("job.py:f", "--processes=2", status=1).stderr
    [run] = launcher.load_runs("runs")
    assert (run.status, run.results["value"]) == ("failed", 1)


def test_a_callback_that_fails_after_the_job_has_returned_fails_the_run(project):
    job = """
        import jax, jax.numpy as jnp

        def save(total):
            raise OSError("no room")

        def f():
            mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
            rows = jax.device_put(jnp.ones(4), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
            jax.jit(lambda x: jax.debug.callback(save, x.sum()))(rows)
            return 1
    """
    project.write("job.py", job)
    project.launcher("run", "job.py:f", env={"JAX_NUM_CPU_DEVICES": "2"}, status=1)
    [run] = launcher.load_runs("runs")
    assert run.results["value"] == 1 and run._record.error.type == "LostWork"
    assert "no room" in run._record.error.message

"""Sweeps on a real Slurm. `tests/with_slurm.sh` starts one, whose arrays hold at most four tasks."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import launcher

pytestmark = pytest.mark.slurm

GATED = """
    import os, time
    def f(x, text=""):
        open(f"started_{x}", "w")
        while os.path.exists(f"hold_{x}"): time.sleep(0.05)
        import late
        if os.path.exists(f"fail_{x}"): raise ValueError("no good")
        return {"y": x * late.FACTOR, "pid": os.getpid(), "task": int(os.environ.get("SLURM_JOB_ID", 0))}
"""
CHECKPOINTED = """
    import os, time, launcher
    def f():
        checkpoints = launcher.current_run().checkpoints
        if (saved := checkpoints.restore()) is None:
            checkpoints.save(5, {"total": 15})
            open("saved", "w")
            time.sleep(600)
        return {"resumed_at": saved.step, "total": saved.state["total"]}
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queue(*flags):
    return slurm("squeue", "--array", "--noheader", "--format=%i", *flags).split()


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not (result := condition()):
        assert time.monotonic() < deadline, slurm("squeue")
        time.sleep(0.2)
    return result


def launch(*args):
    command = ["launcher", "sweep", "job.py:f", "--backend", "slurm", *args]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(sweep, status):
    errors = sweep.communicate(timeout=240)[1]
    assert sweep.returncode == status, errors
    return errors


def statuses():
    return [run.status for run in launcher.load_runs("runs")]


@pytest.fixture(autouse=True)
def empty_queue(project):
    if "LAUNCHER_TEST_SLURM" not in os.environ:
        pytest.fail(
            "These tests cancel jobs, so they need a Slurm of their own: run them by tests/with_slurm.sh."
        )
    project.write("job.py", GATED)
    project.write("late.py", "FACTOR = 2")
    yield
    slurm("scancel", "--user=root")
    wait_until(lambda: not queue())


def test_arrays_are_split_at_the_limit_and_give_the_local_ids_and_results(project):
    text = "$(touch owned); `touch owned` 'a' \"b\"\n#SBATCH --partition=none"
    keywords = {"grid": "x: range(10)", "hparams": {"text": text}}
    options = 'time: 10, cpus_per_task: 1, job_name: study, comment: "it\'s $(touch owned)"'
    runs = launcher.sweep("job.py:f", backend="slurm", slurm=options, trials_per_task=2, **keywords)
    local = launcher.sweep("job.py:f", output_dir="local", workers=1, **keywords)
    assert [(run.id, run.metrics["y"]) for run in runs] == [(run.id, run.metrics["y"]) for run in local]
    assert len(runs) == 10 and len({run.metrics["task"] for run in runs}) == 5
    assert len({run.metrics["pid"] for run in runs}) == 10
    assert all(run.hparams["text"] == text for run in runs) and not runs.where(stale=True)
    manifests = Path("runs/.launcher/slurm").glob("study-*/manifest.json")
    assert sorted(len(json.loads(file.read_text())["tasks"]) for file in manifests) == [1, 4]
    scripts = [file.read_text() for file in Path("runs/.launcher/slurm").glob("*/*_submission.sh")]
    assert len(scripts) == 2 and not any("`" in script for script in scripts)
    assert not Path("owned").exists()


def test_a_failing_trial_is_reported_and_alone_is_submitted_again(project):
    project.write("fail_1", "")
    errors = finish(launch("--grid", "x: range(3)", "--trials_per_task=3", "--retries=1"), 1)
    failed = launcher.load_runs("runs")[1]
    assert statuses() == ["done", "failed", "done"] and os.listdir(failed.dir / "previous") == ["1"]
    assert "ValueError: no good" in errors and str(failed.dir / "log.txt") in errors
    os.remove("fail_1")
    assert "2 already done, 1 to run (1 failed)" in finish(launch("--grid", "x: range(3)"), 0)
    assert statuses() == ["done"] * 3


def test_a_detached_sweep_prunes_and_keeps_to_its_budget(project):
    job = """
        import launcher
        def f(x):
            for step in range(9):
                launcher.current_run().log(step=step, loss=x)
    """
    project.write("job.py", job)
    flags = "--prune", "--minimize=loss", "--prune_after=2", "--workers=1"
    finish(launch("--grid", "x: range(3)", *flags, "--detach"), 0)
    wait_until(lambda: not queue())
    assert statuses() == ["done", "pruned", "pruned"]
    late = "--slurm", "begin: now+12", "--budget=10s"
    errors = finish(launch("--grid", "x: range(4)", *flags, *late), 0)
    assert "2 pruned, 1 to run" in errors and "1 trial was not started" in errors and len(statuses()) == 3


def test_queued_trials_with_the_code_of_before_an_edit_are_redone_when_they_end(project):
    project.write("hold_0", "")
    flags = "--grid", "x: range(2)", "--trials_per_task=2"
    finish(launch(*flags, "--detach"), 0)
    project.write("job.py", GATED.replace("x * late", "(x + 1) * late"))
    sweep = launch(*flags)
    assert any("scancel --name launcher-" in line for line in sweep.stderr)
    os.remove("hold_0")
    assert "2 trials are stale: job.py has changed" in finish(sweep, 0)
    assert [run.metrics["y"] for run in launcher.load_runs("runs")] == [2, 4]


def test_a_value_that_does_not_reach_the_job_ends_a_detached_array(project):
    job = """
        import gin
        model = gin.external_configurable(lambda width=1: width, "model")
        def f(): return model(width=8)
    """
    project.write("job.py", job)
    flags = "--grid=width: range(6)", "--trials_per_task=2", "--workers=1", "--retries=1"
    finish(launch(*flags, "--detach"), 0)
    wait_until(lambda: not queue())
    assert statuses() == ["failed"]
    assert "Stopped with 5 of 6 unfinished" in finish(launch(*flags), 1)


def test_a_task_cancelled_with_scancel_stays_cancelled(project):
    project.write("hold_0", "")
    sweep = launch("--grid", "x: range(4)", "--trials_per_task=2")
    wait_until(Path("started_0").exists)
    [task] = [id for id in queue() if id.endswith("_0")]
    slurm("scancel", task)
    errors = finish(sweep, 1)
    assert f"Slurm task {task} was cancelled" in errors and "(x: 1) not run" in errors
    assert statuses() == ["interrupted", "done", "done"] and task not in queue()


@pytest.mark.parametrize("how", ["time_limit", "preemption"])
def test_a_requeued_trial_goes_on_from_its_checkpoint(project, how):
    project.write("job.py", CHECKPOINTED)
    sweep = launch("--slurm", f"cpus_per_task: 2, time: {2 if how == 'time_limit' else 60}")
    wait_until(Path("saved").exists)
    [task] = queue()
    if how == "time_limit":  # Slurm's own warning, brought forward.
        slurm("scontrol", "update", f"JobId={task}", "TimeLimit=1")
    else:
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    finish(sweep, 0)
    [run] = launcher.load_runs("runs")
    assert run.metrics == {"resumed_at": 5, "total": 15}
    assert json.loads((run.dir / "previous/1/run.json").read_text())["status"] == "interrupted"
    assert "Restarts=1" in slurm("scontrol", "show", "job", task)


def test_a_trial_that_saves_nothing_is_not_requeued_for_ever(project):
    project.write("hold_0", "")
    sweep = launch("--grid", "x: [0]")
    for _ in range(3):
        wait_until(Path("started_0").exists)
        os.remove("started_0")
        slurm("scancel", "--signal=USR2", *queue())
    assert "3 times in a row with no new checkpoint" in finish(sweep, 1)
    wait_until(lambda: not queue())


def test_a_detached_sweep_resumes_with_what_is_neither_done_nor_queued(project):
    def detach(count):
        return finish(launch("--grid", f"x: range({count})", "--detach", "--workers=1"), 0)

    project.write("hold_1", "")
    job = re.search(r"Submitted Slurm job (\d+)", detach(4))[1]
    wait_until(Path("started_1").exists)
    slurm("scancel", f"{job}_3")
    wait_until(lambda: sorted(queue()) == [f"{job}_1", f"{job}_2"])
    assert "1 already done, 2 still queued, 2 to run" in detach(5)
    assert "Submitted" not in detach(5)
    project.write("late.py", "FACTOR = 1000")
    project.write("job.py", GATED.replace("x * late", "-x * late"))
    sweep = launch("--grid", "x: range(5)", "--rerun=none")
    assert "0 to run" in sweep.stderr.readline()
    os.remove("hold_1")
    finish(sweep, 0)
    runs = launcher.load_runs("runs")
    assert [run.metrics["y"] for run in runs] == [0, 2, 4, 6, 8] and len(runs.where(stale=True)) == 5
    assert not list(Path("runs").glob("*/previous"))


def test_ctrl_c_cancels_what_this_command_submitted_and_nothing_else(project):
    for x in range(7):
        project.write(f"hold_{x}", "")
    finish(launch("--grid", "x: [0]", "--detach"), 0)
    earlier = queue()
    sweep = launch("--grid", "x: range(7)")
    wait_until(lambda: len(list(Path().glob("started_*"))) == 2 and len(queue()) == 7)
    sweep.send_signal(signal.SIGINT)
    finish(sweep, 130)
    wait_until(lambda: queue() == earlier)
    assert statuses() == ["running", "interrupted"]


def test_a_relaunch_right_after_a_cancellation_submits_the_trial_again(project):
    job = """
        import os, signal, time
        def f():
            if not os.path.exists("started"):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                open("started", "w")
                time.sleep(600)
    """
    project.write("job.py", job)
    finish(launch("--detach"), 0)
    wait_until(Path("started").exists)
    slurm("scancel", *queue())
    assert queue("--states=COMPLETING")
    [run] = launcher.sweep("job.py:f", backend="slurm")
    assert run.status == "done"


def test_a_task_imports_nothing_from_the_working_directory(project):
    job = """
        import enum
        Mode = enum.Enum("Mode", "FAST SLOW")
        def f(mode: Mode):
            return mode.value
    """
    project.write("src/job.py", job)
    project.write("queue.py", "raise SystemExit('a script of the user')")
    script = """
        import launcher
        from job import Mode, f
        launcher.sweep(f, [{"mode": Mode.SLOW}], "it's a $(touch owned) \\"folder\\"", backend="slurm")
    """
    done = project.python(project.write("src/go.py", script))
    [folder] = Path().glob("it's*")
    assert [run.metrics for run in launcher.load_runs(folder)] == [{"value": 2}], done.stderr
    assert not Path("owned").exists()


def test_workers_caps_the_tasks_of_all_arrays_and_fail_fast_cancels_the_rest(project):
    project.write("hold_0", "")
    project.write("fail_0", "")
    project.write("hold_1", "")
    sweep = launch("--grid", "x: range(6)", "--workers=1", "--fail_fast")
    wait_until(lambda: Path("started_0").exists() and len(queue()) == 6)
    assert len(queue("--states=RUNNING")) == 1
    os.remove("hold_0")
    assert "--fail_fast: stopped with 5 of 6 unfinished" in finish(sweep, 1)
    wait_until(lambda: not queue())
    assert "done" not in statuses()


def test_a_task_cancelled_before_it_starts_is_reported(project):
    sweep = launch("--grid", "x: [0]", "--slurm", "hold: true")
    slurm("scancel", *wait_until(queue))
    errors = finish(sweep, 1)
    assert "(x: 0) not run" in errors and "Traceback" not in errors


def test_a_task_that_another_version_queued_stops_and_the_command_then_runs_it(project):
    sweep = launch("--grid", "x: [0]", "--slurm", "hold: true")
    [task] = wait_until(queue)
    [manifest] = Path("runs/.launcher/slurm").glob("*/manifest.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "launcher": "another"}))
    slurm("scontrol", "release", task)
    errors = finish(sweep, 1)
    assert "(x: 0) not run" in errors and "Give the sweep's command again" in errors
    assert "Traceback" not in errors and not Path("started_0").exists()
    finish(launch("--grid", "x: [0]"), 0)
    assert statuses() == ["done"]


def test_options_that_slurm_refuses_are_a_usage_error(project):
    errors = finish(launch("--grid", "x: range(2)", "--slurm", "partition: absent"), 2)
    assert "nvalid partition" in errors and "Traceback" not in errors and not queue()


@pytest.mark.parametrize(("flag", "way"), [("--fuse", "shared programs"), ("--vmap", "vmap")])
def test_trials_that_differ_only_in_floats_are_one_task(project, record, flag, way):
    project.write("job.py", "import jax.numpy as jnp\ndef f(x=1.0):\n    return {'y': jnp.float32(2) * x}")
    errors = finish(launch("--grid", "x: linspace(0, 7, 8)", flag), 0)
    runs = launcher.load_runs("runs")
    assert ": 1 task," in errors and [run.metrics["y"] for run in runs] == [2 * x for x in range(8)]
    assert [record(run)["fusion"]["way"] for run in runs] == [way] * 8
    assert len({record(run)["pid"] for run in runs}) == 1


def test_a_search_keeps_a_few_tasks_queued_and_goes_on_as_a_local_one(project):
    job = """
        import os, subprocess
        def f(x: float, seed=0):
            queued = subprocess.run(["squeue", "--array", "--noheader", "--states=PD,R"], capture_output=True).stdout
            return {"y": (x - 0.3) ** 2 + seed, "task": "SLURM_JOB_ID" in os.environ, "queued": queued.count(b"\\n")}
    """
    project.write("job.py", job)
    keywords = {"search": "x: uniform(0, 1)", "minimize": "y", "grid": "seed: range(2)", "workers": 1}
    launcher.sweep("job.py:f", backend="slurm", samples=2, **keywords)
    runs = launcher.sweep("job.py:f", backend="slurm", samples=3, **keywords)
    local = launcher.sweep("job.py:f", samples=3, output_dir="local", **keywords)
    assert [(run.id, run.metrics["y"]) for run in runs] == [(run.id, run.metrics["y"]) for run in local]
    assert len(runs) == 6 and not list(Path("runs").glob("*/previous"))
    # The task before may still be leaving the queue.
    assert all(run.metrics["task"] and run.metrics["queued"] in (1, 2) for run in runs)


def test_runs_can_go_to_an_object_store(project, s3_url):
    runs = launcher.sweep(
        "job.py:f", grid="x: range(2)", backend="slurm", trials_per_task=2, output_dir=s3_url
    )
    assert [run.results["y"] for run in runs] == [0, 2]
    assert list(Path(".launcher/slurm").glob("*/*/manifest.json"))


def test_a_trial_of_two_tasks_loses_one_and_resumes(project, sharded):
    project.write("fault", "SIGKILL")
    command = "sweep", "job.py:train", "--backend=slurm", "--processes=2"
    project.launcher(*command, status=1)
    assert sharded.run.status in ("killed", "failed")
    Path("fault").unlink()
    project.launcher(*command)
    sharded.assert_trained(4)
    wait_until(lambda: not queue())


def test_two_tasks_go_on_after_a_death_and_after_the_warning_of_the_time_limit(project):
    job = """
        import os, jax.experimental.multihost_utils, launcher
        def f(x):
            here = launcher.current_run()
            if x == 0 and jax.process_index() == 1:
                os._exit(7)
            if x == 1 and not here.checkpoints.restore():
                while not here.stopping:
                    open(f"started_{jax.process_index()}", "w").close()
                    jax.experimental.multihost_utils.sync_global_devices("step")
                here.checkpoints.save(3, {})
            return {"restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)), "size": jax.process_count()}
    """
    project.write("job.py", job)
    sweep = launch("--grid", "x: range(2)", "--processes=2", "--trials_per_task=2")
    wait_until(lambda: len(list(Path().glob("started_*"))) == 2)
    slurm("scancel", "--signal=USR2", *queue())
    assert "process 1: its process exited with status 7" in finish(sweep, 1)
    assert statuses() == ["killed", "done"]
    assert launcher.load_runs("runs")[1].metrics == {"restarts": 1, "size": 2}


def test_srun_starts_a_group_that_loses_one_process_and_resumes(project, sharded):
    project.write("fault", "SIGKILL")
    addresses = dict.fromkeys(["JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"], "127.0.0.1:29500")
    command = "srun", "--ntasks=2", "launcher", "run", "job.py:train", "--distributed"
    assert project.call(*command, env=addresses, status=None).returncode
    assert sharded.run.status in ("killed", "failed")
    Path("fault").unlink()
    project.call(*command, env=addresses)
    sharded.assert_trained(4)


def test_a_job_saves_at_a_warning_of_the_clusters_choice_and_is_requeued_by_a_flaky_scontrol(
    project, monkeypatch
):
    job = """
        import time, launcher
        def f():
            here = launcher.current_run()
            if saved := here.checkpoints.restore():
                return saved.step
            while not here.stopping:
                open("started", "w").close()
                time.sleep(0.05)
            time.sleep(3)
            here.checkpoints.save(7, {})
    """
    project.write("job.py", job)
    fails_once = (
        f'#!/bin/sh\n[ "$1" = requeue ] && mkdir failed && exit 1\nexec {shutil.which("scontrol")} "$@"\n'
    )
    project.write("bin/scontrol", fails_once).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "USR1")
    sweep = launch()
    wait_until(Path("started").exists)
    slurm("scancel", "--signal=USR1", *queue())
    finish(sweep, 0)
    assert [run.metrics for run in launcher.load_runs("runs")] == [{"value": 7}] and Path("failed").exists()


def test_groups_are_tuned_and_their_winners_run(tune_and_run_winners):
    tune_and_run_winners(backend="slurm", workers=2)

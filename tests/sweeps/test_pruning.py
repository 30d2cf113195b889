"""`--prune`, `--budget`, and the runs that they leave."""

import json
import os
import random
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import optuna
import pytest

import launcher
from launcher.job.pruning.pruner import Pruned, Pruner
from launcher.job.pruning.state import MOST_ENTRIES, PruningState
from launcher.runs.spec import Pruning, Trial
from launcher.storage.run_outputs import RunOutputs
from launcher.sweeps.tuning.importance import importances

GOLDEN = Path(__file__).parents[1] / "golden" / "pruned_v2"
JOB = """
    import os, time
    import launcher

    def f(x=0.0, seed=0, steps=40, y=0):
        here, start = launcher.current_run(), 0
        if saved := here.checkpoints.restore():
            start = saved.step + 1
        for step in range(start, steps):
            try:
                here.log(step=step, val={"loss": x + (x * 7 + seed * 3) % 5 * (seed > 0) + 1 / (step + 1)})
            except Exception:
                pass
            if step in (2, 10):
                here.checkpoints.save(step, {})
            while step == 3 and os.path.exists("hold") and len(os.listdir("runs")) > 7:
                time.sleep(0.01)
        return {"start": start}
"""
PRUNE = "--prune", "--minimize=val/loss", "--prune_after=4"


def ending(folder, pruning, name, rows, setting=""):
    """The step at which a trial that logs `rows` is pruned, or None."""
    record, log = {}, RunOutputs(folder / name)
    pruner = Pruner(folder, Trial(name, {}, pruning=pruning, setting=setting), log, record.update)
    try:
        for step, value in rows:
            pruner.after_log(step, log.log(step, loss=value))
    except Pruned:
        return record["pruned"].step
    finally:
        log.close()
    pruner.finish()


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    ("rule", "pruner", "steps"),
    [
        ("halving", optuna.pruners.SuccessiveHalvingPruner(min_resource=2), range(40)),
        ("median", optuna.pruners.MedianPruner(n_warmup_steps=2), [1, 2, 3, 4, 6, 8, 12, 16]),
    ],
)
def test_the_rules_decide_as_optunas_do(tmp_path, rule, pruner, steps, maximize):
    generator, endings = random.Random(0), []
    study = optuna.create_study(direction="maximize" if maximize else "minimize", pruner=pruner)
    for number in range(30):
        level, slope = generator.random(), generator.random() * (1 if maximize else -1)
        rows = [(step, level + slope * (step - 2) + generator.gauss(0, 0.2)) for step in steps]
        trial, expected = study.ask(), None
        for step, value in rows:
            trial.report(value, step)
            if step != steps[-1] and trial.should_prune():
                expected = step
                break
        state = optuna.trial.TrialState.PRUNED if expected else optuna.trial.TrialState.COMPLETE
        study.tell(trial, None if expected else value, state)
        endings.append(ending(tmp_path, Pruning("loss", maximize, rule, 2, "c"), f"t{number}", rows))
        assert endings[-1] == expected
    assert len(set(endings)) > 2


def test_without_a_first_step_halving_spares_the_first_hundredth_and_the_last_step(tmp_path):
    def end(name, level, steps=range(1025)):
        return ending(
            tmp_path, Pruning("loss", contest="c"), name, [(step, level(step)) for step in steps[::4]]
        )

    assert end("first", lambda step: 1.0) is None
    assert end("worse", lambda step: 2.0) == 16
    assert end("worse at the end", lambda step: 0.0 if step < 1024 else 9.0) is None


def test_seeds_follow_one_that_has_finished_early_or_diverged(tmp_path):
    def end(name, losses):
        return ending(tmp_path, Pruning("loss", after=1, contest="c"), name, enumerate(losses), name[0])

    assert end("a0", [0.0] * 9) is None
    assert [end("b0", [0.0] * 3), end("b1", [1.0] * 9)] == [None, None]
    assert [end("c0", [0.0, 0.0, np.nan]), end("c1", [0.0] * 9)] == [2, 1]


def test_a_steps_files_stay_small_and_damaged_ones_stop_nothing(tmp_path):
    pruning = Pruning("loss", after=1)
    (tmp_path / "mark-0.json").write_text(
        json.dumps({"format": 1, "entries": dict.fromkeys(range(999), 0.0)})
    )
    assert PruningState(tmp_path, pruning, "late").objection("id", 0, 1, 1.0, 1.0)
    assert len(json.loads((tmp_path / "mark-0.json").read_text())["entries"]) == MOST_ENTRIES
    (tmp_path / "mark-0.json").write_text("{")
    assert PruningState(tmp_path, pruning, "later").objection("id", 0, 1, 1.0, 1.0) is None


def test_a_grid_is_pruned_by_setting_resumed_shown_and_taken_to_its_end(project, record):
    project.write("job.py", JOB)
    command = "sweep", "job.py:f", "--grid=x: range(8), y: [0, 1], seed: range(2)", *PRUNE, "--workers=2"
    done = project.launcher(*command)
    runs = launcher.load_runs("runs")
    pruned = runs.where(status="pruned")
    assert len(pruned) >= 20 and len(pruned) + len(runs.where(status="done")) == 32
    assert all(len({run.status for run in runs.where(x=x, y=y)}) == 1 for x in range(8) for y in (0, 1))
    assert "failed" not in done.stdout and f"{len(pruned)} pruned, 0 failed" in done.stderr
    saved = sum(39 - record(run)["pruned"]["step"] for run in pruned)
    assert (
        f"Pruning ended {len(pruned)} of 32 trials, and saved about {saved:,} of 1,248 steps" in done.stdout
    )
    assert (
        "that each explains: x (" in done.stdout and "(the mean of 2 runs) at\n    x: 0, y: " in done.stdout
    )
    worst = runs.where(x=7, y=0, seed=0)[0]
    assert list(worst.history["val/loss"]["step"]) == [0, 1, 2, 3, 4] and record(worst)["format"] == 3
    assert record(runs.best("val/loss", "max"))["format"] == 3

    assert "0/2" in project.launcher("ls", "--over=seed", "--sort=-val/loss").stdout.splitlines()[-3]
    project.launcher("plot", "--y=val/loss", "--x=x", "--out=plot.svg")
    assert "pruned" in Path("plot.svg").read_text()
    assert project.launcher("rerun", worst.id).stdout.startswith("Identical")

    assert f"{len(pruned)} pruned, 0 to run" in project.launcher(*command).stderr
    more = "sweep", "job.py:f", "--grid=x: range(8), y: [0, 1], seed: range(3)", *PRUNE
    project.launcher(*more, "--hparams=x: 0")  # The same ids, but none of the earlier comparisons.
    runs = launcher.load_runs("runs")
    assert all(len({run.status for run in runs.where(x=x, y=y)}) == 1 for x in range(8) for y in (0, 1))

    project.launcher(*command, "--rerun=pruned")
    runs = launcher.load_runs("runs").where(seed=[0, 1])
    assert {run.status for run in runs} == {"done"}
    [worst] = runs.where(id=worst.id)
    assert worst.metrics["start"] == 3 and list(worst.history["val/loss"]["step"]) == list(range(40))


def test_a_new_seed_is_taken_to_its_end_with_the_pruned_ones(project):
    project.write("job.py", JOB)
    options = {"prune": True, "minimize": "val/loss", "workers": 1}
    assert launcher.sweep("job.py:f", grid="x: [0, 1], seed: 0", **options)[1].status == "pruned"
    runs = launcher.sweep("job.py:f", grid="x: [0, 1], seed: [0, 1]", rerun="pruned", **options)
    assert {run.status for run in runs} == {"done"}


def test_verdicts_do_not_outlive_the_runs_that_they_came_from(project, capfd):
    def statuses(grid, **options):
        runs = launcher.sweep("job.py:f", grid=grid, prune=True, minimize="loss", workers=1, **options)
        return [run.status for run in runs]

    job = """
        import launcher

        def f(x):
            from late import SIGN
            for step in range(3):
                launcher.current_run().log(loss=SIGN * x)
    """
    project.write("job.py", job)
    project.write("late.py", "SIGN = 1")
    assert statuses("x: [0, 1]") == ["done", "pruned"]
    project.write("late.py", "SIGN = -1")
    assert statuses("x: [0, 1]") == ["done", "done"]
    assert statuses("x: -1") == ["pruned"] and "earlier sweeps" in capfd.readouterr().err
    for run in launcher.load_runs("runs"):
        shutil.rmtree(run.dir)
    assert statuses("x: -1") == ["done"]


def test_a_pruned_search_that_is_killed_loses_no_trial(project, wait_until, record):
    project.write("job.py", JOB)
    project.write("hold", "")
    command = "sweep", "job.py:f", "--search=x: uniform(0, 9)", "--samples=12", *PRUNE, "--workers=1"
    sweep = project.start(*command)
    wait_until(
        lambda: len(list(Path("runs").glob("*/checkpoints/*.h5"))) > 6 and len(os.listdir("runs")) > 7, sweep
    )
    sweep.send_signal(signal.SIGKILL)
    sweep.communicate()
    ended = {run.id: record(run) for run in launcher.load_runs("runs") if run.status in ("done", "pruned")}
    assert Counter(each["status"] for each in ended.values()).keys() == {"done", "pruned"} and len(ended) == 6
    os.remove("hold")
    assert "Best of 12 settings" in project.launcher(*command).stdout
    runs = launcher.load_runs("runs")
    assert len(runs) == 12 and ended.items() <= {run.id: record(run) for run in runs}.items()


def test_jax_values_are_judged_from_a_loop_a_callback_or_without_steps_also_when_fused(project, record):
    job = """
        import jax, launcher

        def f(x, way):
            log = launcher.current_run().log
            if way == "callback":
                def body(_, step):
                    jax.debug.callback(lambda step, loss: log(step=step, loss=loss), step, x / (step + 1), ordered=True)
                    return None, None
                return jax.block_until_ready(jax.lax.scan(body, None, jax.numpy.arange(10))), jax.effects_barrier()
            slow = jax.jit(lambda step: jax.lax.fori_loop(0, 99_999, lambda _, y: abs(y), x / (step + 1)))
            after = jax.jit(lambda loss, step: step + (jax.numpy.sin(loss * jax.numpy.arange(2e6)).max() > 1))
            for step in range(10):
                loss = slow(step)
                log(step={"loop": step, "no steps": None, "late steps": after(loss, step)}[way], loss=loss)
    """
    project.write("job.py", job)
    ways = ["loop", "callback", "no steps", "late steps"]
    points = [{"x": 1.0, "way": "loop"}, *launcher.grid(x=[2.0], way=ways)]
    options = {"minimize": "loss", "prune": True, "prune_after": 4, "fuse": True, "workers": 1}
    runs = launcher.sweep("job.py:f", points, **options)
    assert [record(run).get("pruned", {}).get("step") for run in runs] == [None, 4, 4, 4, 4]
    assert all(run.history["loss"]["step"][-1] == 4 for run in runs.where(way=["no steps", "late steps"]))
    assert all(record(run)["fused"] for run in runs)


def test_nan_prunes_at_once_and_a_job_can_prune_itself(project, record):
    job = """
        import launcher

        def f(way):
            here = launcher.current_run()
            for step in range(5):
                here.log(step=step, loss=float(way) if step == 1 and way in ("nan", "-inf") else 1.0)
                if step == 2 and way == "itself":
                    here.prune("too slow")
                if step == 2 and way == "optuna":
                    import optuna
                    raise optuna.TrialPruned("no good")
    """
    project.write("job.py", job)
    grid = {"way": ["nan", "-inf", "itself", "optuna", "fine"]}
    runs = launcher.sweep(
        "job.py:f", grid=grid, prune=True, prune_after=99, minimize="loss", retries=1, workers=1
    )
    verdicts = [(each["step"], each["reason"]) for each in (record(run)["pruned"] for run in runs[:4])]
    assert verdicts == [(1, "loss was nan"), (1, "loss was -inf"), (2, "too slow"), (2, "no good")]
    assert not list(Path("runs").glob("*/previous"))
    runs = launcher.sweep("job.py:f", grid=grid, rerun="pruned", workers=1)
    assert [run.status for run in runs] == ["done", "done", "done", "pruned", "done"]
    alone = project.launcher("run", "job.py:f", "--hparams=way: itself")
    assert "Pruned at step 2: too slow." in alone.stderr and "Traceback" not in alone.stderr
    assert launcher.run("job.py:f", "way: optuna").status == "pruned"
    assert launcher.current_run().prune() is None


def test_trials_on_an_object_store_are_pruned(project, s3_url):
    project.write("job.py", JOB)
    runs = launcher.sweep(
        "job.py:f", None, s3_url, grid="x: [0, 1]", prune=True, minimize="val/loss", workers=1
    )
    assert [run.status for run in runs] == ["done", "pruned"]


def test_a_metric_that_is_never_logged_is_reported_after_the_first_trial(project):
    project.write("job.py", JOB)
    with pytest.raises(ValueError, match="--minimize start: the job logs no number .* It logs: val/loss"):
        launcher.sweep("job.py:f", grid="x: range(9)", prune=True, minimize="start", workers=1)
    assert [run.status for run in launcher.load_runs("runs")] == ["done"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prune": True}, "--prune needs a logged metric"),
        ({"prune_after": 4}, "has no effect without --prune"),
        ({"prune": True, "minimize": "loss", "pruner": "medain"}, "Did you mean 'median'"),
        ({"prune": True, "minimize": "loss", "prune_after": -1}, "give a step"),
        *(({"budget": text}, "give a time with its unit") for text in ("10", "2 weeks", "0s", "-1h", "1:30")),
        ({"sampler": "qmc"}, "Add --search"),
        (
            {"search": "x: uniform(0, 1)", "minimize": "y", "samples": 1, "sampler": "cma"},
            "Did you mean 'cmaes'",
        ),
        ({"case": "x: uniform(0, 1)"}, "A --case with a distribution is a search, which needs one aim"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(project, keywords, message):
    with pytest.raises(ValueError, match=message):
        launcher.sweep("job.py:f", **keywords)
    assert not Path("runs").exists()


LATE = """
    import os, pathlib, time
    real = time.time
    time.time = lambda: real() + 3600 * len(list(pathlib.Path("runs").glob("*/results.h5")))
    from launcher.cli.app import console
    console()
"""


def test_no_trial_starts_after_the_budget_and_the_same_command_goes_on(project):
    """For the command, each trial takes an hour."""
    project.write("job.py", "def f(x=0.0): return {'loss': x}")
    project.write("late.py", LATE)
    command = "late.py", "sweep", "job.py:f", "--workers=1", "--budget=2h30m"
    assert "--budget: 2 trials were not started" in project.python(*command, "--grid=x: range(5)").stderr
    assert "3 already done, 2 to run" in project.python(*command, "--grid=x: range(5)").stderr
    shutil.rmtree("runs")
    assert (
        "Best of 3 settings"
        in project.python(*command, "--search=x: uniform(0, 1)", "--minimize=loss").stdout
    )


def test_a_budget_leaves_whole_settings_to_choose_from(project):
    project.write("job.py", JOB)
    project.write("late.py", LATE)
    flags = (
        "--grid=x: range(6), seed: range(2)",
        *PRUNE[:2],
        "--prune_after=99",
        "--workers=2",
        "--budget=90m",
    )
    project.python("late.py", "sweep", "job.py:f", *flags)
    assert len(launcher.load_runs("runs").where(x=0)) == 2


def test_importance_finds_the_hparam_that_decides_also_in_one_case():
    points = list(launcher.sampled(a="uniform(0, 1)", b="uniform(0, 1)", c=["x", "y"], samples=60))
    points = [{**point, **({"d": point["b"] * 77 % 1} if point["c"] == "x" else {})} for point in points]
    shares = importances(points, [abs(point["a"] - 0.5) + point.get("d", 0.5) / 2 for point in points])
    assert list(shares)[:2] == ["a", "d"] and shares["b"] < 0.1 and shares["c"] < 0.1 and shares["a"] > 0.4


def test_a_pruned_run_and_its_contest_of_the_stored_formats_are_read(project):
    shutil.copytree(GOLDEN, "runs")
    [run] = launcher.load_runs("runs")
    assert run.status == "pruned" and np.array_equal(run.history["val/loss"]["step"], range(5))
    assert "at step 4, with val/loss = 1.2: it was number 2 of 2" in project.launcher("show", run.id).stdout
    [folder] = Path("runs/.launcher/pruning").iterdir()
    assert "number 3 of 3" in PruningState(folder, Pruning("val/loss", after=4), "new").objection(
        "id", 0, 4, 9, 9
    )

"""`--search`, from the flags to the run folders."""

import os
import statistics
from pathlib import Path

import pytest

import launcher
from launcher.sweeps.tuning.optuna_proposer import OptunaProposer
from launcher.sweeps.tuning.scores import Aim, Score
from launcher.sweeps.tuning.search import parse_search

BOWL = """
    import math
    def f(lr=0.1, depth=1, act="relu", seed=0):
        return {"loss": (math.log10(lr) + 3) ** 2 + (depth - 2) ** 2 + (act != "tanh") + seed}
"""
SPACE = "lr: loguniform(1e-5, 1e-1), depth: randint(1, 4), act: choice(relu, tanh)"


def proposer_of(text, **options):
    search = parse_search(text, Aim("loss", False), samples=1, **options)
    return search, OptunaProposer(search)


@pytest.mark.parametrize("pruned_at", [None, 4])
def test_search_beats_random_sampling_at_an_equal_budget_in_the_median_over_ten_seeds(pruned_at):
    """A seed names the keys, which gives other random draws, and places the optimum."""
    searched, drawn = [], []
    for seed in range(10):
        text = ", ".join(f"{key}{seed}: uniform(0, 1)" for key in "xyz")
        [optimum] = launcher.sampled({f"best_{key}{seed}": "uniform(0, 1)" for key in "xyz"}, samples=1)

        def loss(point, optimum=optimum):
            return sum((value - optimum[f"best_{key}"]) ** 2 for key, value in point.items())

        search, proposer = proposer_of(text)
        losses = []
        for _ in range(30):
            setting = proposer.ask()
            losses.append(loss(search.point(setting)))
            proposer.tell(setting, Score(losses[-1], pruned_at))
        searched.append(min(losses))
        drawn.append(min(map(loss, launcher.sampled(text, samples=30))))
    assert statistics.median(searched) < statistics.median(drawn) / 2


def test_search_turns_away_from_settings_that_fail():
    _, proposer = proposer_of("x: uniform(0, 1)")
    tried = []
    for _ in range(40):
        tried.append((setting := proposer.ask())[1])
        proposer.tell(setting, Score(None if tried[-1] < 0.5 else abs(tried[-1] - 0.8)))
    assert sum(x < 0.5 for x in tried[10:]) < 8


def test_a_relaunch_goes_on_as_one_long_search_would(project):
    project.write("job.py", BOWL)
    keywords = {"search": SPACE, "minimize": "loss", "workers": 1, "fuse": True}
    first = launcher.sweep("job.py:f", samples=4, **keywords)
    launcher.sweep("job.py:f", samples=12, **keywords)
    resumed = launcher.sweep("job.py:f", samples=16, **keywords)
    whole = launcher.sweep("job.py:f", samples=16, output_dir="whole", **keywords)
    assert [run.id for run in resumed] == [run.id for run in whole] and len(launcher.load_runs("runs")) == 16
    assert [run.id for run in resumed[:4]] == [run.id for run in first]
    assert not list(Path("runs").glob("*/previous"))
    assert {run.hparams["depth"] for run in whole} == {1, 2, 3}


def test_the_mean_over_a_grid_is_optimised_and_the_best_setting_is_named(project):
    job = """
        def f(name: str, seed=0):
            scores = {"1.10": [0, 0, 9], "steady": [4, 4, 4], "fragile": [99, 99, float("nan")]}
            return {"eval": {"score": scores[name][seed]}}
    """
    project.write("job.py", job)
    args = "sweep", "job.py:f", "--search", "name: choice(1.10, steady, fragile)", "--grid", "seed: range(3)"
    done = project.launcher(*args, "--maximize", "eval/score", "--samples=50", "--workers=2")
    assert done.stdout.endswith(
        "Best of 3 settings: eval/score = 4 (the mean of 3 runs) at\n    name: steady\n"
    )
    assert "only 3 different settings" in done.stderr and len(launcher.load_runs("runs")) == 9
    again = project.launcher(*args, "--minimize", "eval/score", "--samples=3")
    assert again.stdout.endswith("= 3 (the mean of 3 runs) at\n    name: 1.10\n")
    assert "3 settings so far, 0 more to try" in again.stderr


def test_failed_killed_and_nan_trials_count_and_a_relaunch_mends_them(project):
    job = """
        import os
        def f(x):
            if os.path.exists("broken") and x < 2: raise ValueError
            if os.path.exists("broken") and x == 2: os._exit(1)
            return {"loss": float("nan") if x == 3 else x}
    """
    project.write("job.py", job)
    project.write("broken", "")
    args = (
        "sweep",
        "job.py:f",
        "--search",
        "x: randint(0, 8)",
        "--minimize=loss",
        "--samples=8",
        "--workers=2",
    )
    assert project.launcher(*args, status=1).stdout.endswith("x: 4\n")
    assert [run.status for run in launcher.load_runs("runs")] == ["failed"] * 2 + ["killed"] + ["done"] * 5
    os.remove("broken")
    assert project.launcher(*args).stdout.endswith("x: 0\n")
    assert len(list(Path("runs").glob("*/previous"))) == 3


def test_only_runs_of_this_very_configuration_join_the_study(project, capsys):
    project.write("job.py", BOWL)
    points = [{"lr": 1e-3, "depth": 2}, {"lr": 1e-3, "depth": 3}, {"lr": 0.5, "depth": 2}, {"depth": 2}]
    [member, *_] = launcher.sweep("job.py:f", points, workers=1)
    keywords = {"search": {"f.lr": "loguniform(1e-5, 1e-1)"}, "minimize": "loss", "hparams": "depth: 2"}
    launcher.sweep("job.py:f", samples=3, dry_run=True, **keywords)
    assert "1 settings so far, 2 more to try" in capsys.readouterr().err
    runs = launcher.sweep("job.py:f", samples=3, workers=1, **keywords)
    assert len(runs) == 3 and runs[0].id == member.id and len(launcher.load_runs("runs")) == 6


@pytest.mark.parametrize(
    "keys",
    [[f"layer{n}/dense.width" for n in range(6)], [f"layer{n}.width" for n in range(6)]],
    ids=["scopes", "configurables"],
)
def test_a_setting_is_read_back_from_keys_that_end_alike(keys):
    search, proposer = proposer_of(dict.fromkeys(keys, "uniform(0, 1)"))
    setting = proposer.ask()
    assert list(search.readings({**search.point(setting), "other.width": 0.5})) == [setting]


def test_a_relaunch_finds_numbers_that_the_job_took_as_text(project, capsys):
    project.write("job.py", "def f(fold: str):\n    return {'loss': int(fold)}")
    keywords = {"search": "fold: randint(0, 99)", "minimize": "loss", "samples": 3}
    launcher.sweep("job.py:f", workers=1, **keywords)
    launcher.sweep("job.py:f", dry_run=True, **keywords)
    assert "3 settings so far, 0 more to try" in capsys.readouterr().err


def test_a_mistyped_metric_stops_the_search_early_and_loses_nothing(project, capsys):
    project.write("job.py", BOWL)
    with pytest.raises(ValueError, match="--minimize los: .* Did you mean 'loss'"):
        launcher.sweep("job.py:f", search=SPACE, minimize="los", samples=50, workers=1)
    assert [run.status for run in launcher.load_runs("runs")] == ["done"] * 3
    project.write("job.py", BOWL.replace('"loss"', '"los"'))
    runs = launcher.sweep("job.py:f", search=SPACE, minimize="los", samples=3, workers=1)
    assert all("los" in run.metrics for run in runs) and "Best of 3 settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"minimize": None}, "needs one aim"),
        ({"maximize": "accuracy"}, "needs one aim"),
        ({"search": ()}, "--samples counts the draws"),
        ({"samples": None}, "Add --samples"),
        ({"random": "depth: randint(1, 3)"}, "both count by --samples"),
        ({"grid": "lr: [1, 2]"}, "lr is in --search and in another space"),
        ({"search": ["lr: uniform(0, 1)"] * 2}, "given twice"),
        ({"search": "lr: 0.1"}, "--search: lr: expected uniform"),
        ({"search": "lrr: uniform(0, 1)"}, "no parameter 'lrr'"),
        ({"backend": "slurm", "trials_per_task": 2}, "leave --trials_per_task out"),
        ({"shard": "0/2"}, "cannot be split"),
        ({"backend": "slurm", "detach": True}, "queues them all at once"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_anything_runs(project, keywords, message):
    project.write("job.py", BOWL)
    with pytest.raises(ValueError, match=message):
        launcher.sweep("job.py:f", **{"search": SPACE, "minimize": "loss", "samples": 2, **keywords})
    assert not Path("runs").exists()


@pytest.mark.parametrize("sampler", ["tpe", "cmaes", "qmc", "gp"])
def test_each_sampler_goes_on_from_earlier_settings_as_if_it_had_chosen_them(sampler):
    if sampler == "gp":
        pytest.importorskip("torch")
    text = "x: uniform(-1, 1), n: lograndint(1, 1000), k: range(100, 0, -10)"
    (search, proposer), (_, resumed) = (proposer_of(text, sampler=sampler) for _ in range(2))
    for count in range(24):
        setting = proposer.ask()
        assert count < 15 or resumed.ask() == setting
        if count < 15:
            resumed.add(setting)
        point = search.point(setting)
        assert 1 <= point["n"] < 1000 and point["k"] in range(10, 101, 10)
        assert list(search.readings(point)) == [setting]
        for each in (proposer, resumed):
            each.tell(setting, Score(point["x"] ** 2, 4 if count % 3 else None))


def test_a_search_chooses_among_cases_and_resumes(project):
    job = """
        def f(opt, lr, momentum=None, b1=None):
            assert (momentum is None) == (opt == "adam") == (b1 is not None)
            return {"loss": lr + (momentum + 5 if opt == "sgd" else b1)}
    """
    project.write("job.py", job)
    cases = ["opt: sgd, momentum: uniform(0, 1)", "opt: adam, b1: [0.8, 0.9]"]
    keywords = {"case": cases, "search": "lr: uniform(0, 1)", "minimize": "loss", "workers": 1, "fuse": True}
    first = launcher.sweep("job.py:f", samples=10, **keywords)
    runs = launcher.sweep("job.py:f", samples=24, **keywords)
    assert [run.id for run in runs[:10]] == [run.id for run in first] and len(
        launcher.load_runs("runs")
    ) == 24
    assert {run.status for run in runs} == {"done"} and first.where(opt="sgd")
    assert len(runs[10:].where(opt="adam")) > 9

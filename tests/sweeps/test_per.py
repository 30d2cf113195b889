"""`--per`, `--search_seed`, and what the summary says of the best settings."""

import sys
from collections import Counter
from pathlib import Path

import pytest

import launcher
from launcher.errors import UsageError
from launcher.sweeps.spaces.distributions import parse_distributions
from launcher.sweeps.tuning.candidates import Candidate
from launcher.sweeps.tuning.edges import edges
from launcher.sweeps.tuning.optuna_proposer import OptunaProposer
from launcher.sweeps.tuning.scores import Aim, Score
from launcher.sweeps.tuning.search import parse_search

JOB = """
    import launcher
    def sgd(x):
        return (x - 0.2) ** 2
    def adam(x):
        return (x - 0.8) ** 2
    def f(task="a", method="sgd", x=0.0, momentum=None, seed=0):
        loss = {"sgd": sgd, "adam": adam}[method](x) + 10 * (task == "b")
        launcher.current_run().log(val=loss)
        launcher.current_run().log(val=99 - loss)
        return {"loss": loss}
"""


def tune(**keywords):
    return launcher.sweep("job.py:f", **{"minimize": "loss", "workers": 1, **keywords})


def ids(runs):
    return [run.id for run in runs]


def test_a_group_searches_as_it_would_alone_and_resumes(project, capsys):
    project.write("job.py", JOB)
    flags = {"search": "x: uniform(0, 1)", "grid": "method: [sgd, adam]", "per": "method", "fuse": True}
    tune(samples=3, **flags)
    runs = tune(samples=12, **flags)
    assert "for 2 groups: 6 settings so far, 18 more to try" in (errors := capsys.readouterr().err)
    alone = tune(search=flags["search"], samples=12, hparams="method: adam", output_dir="alone", fuse=True)
    assert ids(runs.where(method="adam")) == ids(alone) and len(launcher.load_runs("runs")) == 24
    assert runs.where(method="sgd")[-1].hparams["x"] != alone[-1].hparams["x"]
    for method in ("sgd", "adam"):
        best = runs.where(method=method).best("loss")
        row = [method, "12", f"{best.metrics['loss']:.6g}", "x:", repr(best.hparams["x"])]
        assert row in [line.split() for line in errors.splitlines()]


def test_each_case_has_its_own_space_and_samples(project, capsys):
    project.write("job.py", JOB)
    cases = ["method: sgd, x: uniform(0, 1), momentum: [0, 0.9]", "method: adam"]
    flags = {"case": cases, "grid": "task: [a, b]", "per": ["task", "f.method"], "samples": 2}
    runs = tune(**flags)
    counts = Counter((run.hparams["task"], run.hparams["method"], "momentum" in run.hparams) for run in runs)
    assert counts == {
        ("a", "sgd", True): 2,
        ("b", "sgd", True): 2,
        ("a", "adam", False): 1,
        ("b", "adam", False): 1,
    }
    assert sorted(ids(tune(**flags))) == sorted(ids(runs))
    assert "6 already done, 0 to run" in capsys.readouterr().err


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Only then are the executed lines known.")
def test_a_fix_of_one_method_redoes_only_its_groups(project):
    project.write("job.py", JOB)
    flags = {"search": "x: uniform(0, 1)", "grid": "method: [sgd, adam]", "per": "method", "samples": 2}
    final = {"winners": "runs", "grid": "seed: [7]", "output_dir": "final", "workers": 1}
    tune(**flags)
    launcher.sweep("job.py:f", **final)
    project.write("job.py", JOB.replace("(x - 0.8) ** 2", "-(x - 0.8) ** 2"))
    with pytest.raises(UsageError, match=r"has to be redone for \(method: adam\), since job.py has changed"):
        launcher.sweep("job.py:f", **final)
    assert [run.hparams["method"] for run in tune(**flags) if (run.dir / "previous").exists()] == ["adam"] * 2
    launcher.sweep("job.py:f", **final)
    runs = launcher.load_runs("final")
    assert len(runs) == 3 and [run.hparams["method"] for run in runs.where(superseded=True)] == ["adam"]
    assert not list(Path("final").glob("*/previous"))


def test_a_plain_grid_is_ranked_by_a_reduction_and_its_edge_is_named(project, capsys):
    project.write("job.py", JOB)
    tune(grid="method: [sgd, adam], x: [0.1, 0.2, 0.5]", per="method", minimize="min(val)")
    lines = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
    assert lines[-4:-1] == [
        "method settings min(val) best",
        "sgd 3 0 x: 0.2",
        "adam 3 0.09 x: 0.5 (x at its upper edge)",
    ]
    tune(grid="x: [0.1, 0.2, 0.5]", hparams="method: adam")
    assert "The best x lies at the upper edge of the values tried." in capsys.readouterr().err


def test_the_edge_of_a_search_is_named_until_its_advice_has_been_followed(project, capsys):
    project.write("job.py", JOB)
    for values, samples, is_at_edge in (("", 3, True), (", 0.5", 3, True), (", 0.5", 4, False)):
        tune(search=f"x: choice(0.01, 0.1, 0.2{values})", samples=samples)
        errors = capsys.readouterr().err
        assert ("upper edge" in errors) == ("a higher --samples" in errors) == is_at_edge


@pytest.mark.parametrize(
    ("space", "tried", "side"),
    [
        ("loguniform(1e-4, 1)", [0.9, 0.95, 0.01], "upper"),
        ("loguniform(1e-4, 1)", [0.3, 0.01, 0.001], "upper"),
        ("loguniform(1e-4, 1)", [0.3, 0.9, 0.01], None),
        ("loguniform(1e-4, 1)", [0.01, 0.1, 0.5], "lower"),
        ("loguniform(1e-4, 1)", [0.01, 0.1], None),
        ("loguniform(1e-4, 1)", [1.2e-4, 1.1e-4, 0.1], "lower"),
        ("uniform(0, 1)", [0.01, 0.5, 0.7], None),
        ("randint(1, 5)", [4, 2, 1], "upper"),
        ("randint(1, 3)", [2, 1], None),
        ("choice(1, 2, 4)", [2, 1, 4], None),
        ("choice(1, 2, 4, 8)", [4, 1, 2], "upper"),
        ("geomspace(1, 100, 3)", [1.0, 10.0, 100.0], "lower"),
        (None, [0, 1, 2], None),
        (None, [4, 1, 2], "upper"),
        (None, [4, 1], None),
        (None, ["c", "a", "b"], None),
    ],
)
def test_the_edge_of_a_range(space, tried, side):
    ranges = parse_distributions({"x": space}) if space else {}
    candidates = [Candidate({"x": value}, {}, ranges) for value in tried]
    assert edges(candidates[0], candidates).get("x") == side


@pytest.mark.parametrize("sampler", ["tpe", "cmaes", "qmc"])
def test_each_search_seed_has_its_own_settings_every_time(sampler):
    def settings(seed):
        search = parse_search(
            "x: uniform(0, 1), y: uniform(0, 1)", Aim("y", False), samples=1, sampler=sampler, seed=seed
        )
        proposer, tried = OptunaProposer(search), []
        for _ in range(12):
            tried.append(proposer.ask())
            proposer.tell(tried[-1], Score(tried[-1][1]))
        return tried

    assert settings(1) == settings(1) and len({*settings(0), *settings(1), *settings(2)}) == 36


def test_another_search_seed_draws_anew_and_does_not_go_on_from_an_earlier_search(project):
    project.write("job.py", JOB)
    for flag in ("random", "search"):
        flags = {flag: "x: uniform(0, 1)", "samples": 1}
        first = tune(output_dir=flag, **flags)
        assert ids(tune(output_dir=f"{flag}1", search_seed=1, **flags)) != ids(first)
    with pytest.raises(UsageError, match="has a search with --search_seed 0"):
        tune(output_dir="search", search_seed=1, **flags)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"per": "tsk"}, "no --grid, --case or parent has that key. Did you mean 'task'"),
        ({"per": "task,"}, "empty name"),
        ({"per": "seed"}, "cannot have a seed"),
        ({"per": 3}, "give the names"),
        ({"per": "task", "minimize": None}, "Add --minimize"),
        ({"per": "x", "search": "x: choice(1, 2)", "samples": 1}, "--search chooses that key"),
        ({"per": "x", "random": "x: choice(1, 2)", "samples": 1}, "--random draws that key"),
        ({"per": "x", "case": "x: uniform(1, 2)", "samples": 1}, "draws it at random"),
        ({"search_seed": 1}, "changes the draws"),
        ({"search_seed": -1, "search": "x: choice(1, 2)", "samples": 1}, "give a whole number"),
        ({"minimize": "a@mean(b)"}, "a mean lies at no step"),
        ({"winners": "tune"}, "chooses nothing anew"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(project, keywords, message):
    project.write("job.py", JOB)
    with pytest.raises(UsageError, match=message):
        tune(grid="task: [a, b]", **keywords)
    assert not Path("runs").exists()

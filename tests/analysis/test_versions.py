"""Stale and superseded runs in tables, plots and rankings."""

import math
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import load_runs
from launcher.driver.parents import read_parents
from launcher.errors import UsageError
from launcher.study.ranking.winner import Contender, why_no_winner

NO_WINNER = "No winner by acc: a stale result beats every current one."


def add(study, method, seeds, acc, **fields):
    results = ({"acc": acc + seed / 100, "curve": [acc + seed / 100] * 2} for seed in seeds)
    return [
        study.add({"method": method, "seed": seed}, each, **fields)
        for seed, each in zip(seeds, results, strict=True)
    ]


def means(study, *flags):
    rows = study.cli("ls", "--over=seed", "--format=json", *flags).json
    return [(row["method"], row["acc_mean"] and round(row["acc_mean"], 6), row["notes"]) for row in rows]


def bold(study, *flags):
    table = study.cli("ls", "--format=markdown", "--best=-acc", *flags).out
    return table.split("**")[1::2]


def parents(study, **choice):
    for folder in study.dir.glob("*/run.json"):
        folder.with_name("config.gin").touch()
    return [
        (each.hparams["train.method"], each.hparams["seed"]) for each in read_parents("runs", "out", **choice)
    ]


@pytest.fixture
def fixed(study):
    """A leak gave Adam 0.9. After the fix it has two more seeds, and SGD is better."""
    add(study, "adam", [0, 1], 0.9)
    study.edit_code()
    add(study, "adam", [2, 3], 0.5)
    add(study, "sgd", [0, 1, 2, 3], 0.7)
    return study


def test_a_setting_uses_its_current_runs_wherever_it_is_averaged(fixed):
    assert means(fixed) == [("adam", 0.525, "2 stale left out"), ("sgd", 0.715, None)]
    runs = load_runs()
    table = runs.to_dataframe()
    assert table.groupby("method")["acc"].mean().tolist() == pytest.approx([0.525, 0.715])
    assert table["uncounted.acc"].dropna().tolist() == [0.9, 0.91] and len(table) == 8
    with pytest.warns(UserWarning, match="leaves out 2 stale runs") as caught:
        assert runs.to_xarray("acc").mean("seed").values == pytest.approx([0.525, 0.715])
        curves, points = runs.plot("curve").axes[0].lines, runs.plot("acc", "method").axes[0].lines
        assert "without 2 stale runs" in runs.plot("curve").get_supxlabel()
    assert len(caught) == 4
    assert [line.get_ydata()[0] for line in curves] == pytest.approx([0.525, 0.715])
    assert points[-1].get_ydata() == pytest.approx([0.525, 0.715])


def test_no_winner_is_named_while_a_stale_run_beats_every_current_one(fixed):
    for over in ([], ["--over=seed"]):
        for style, mark in (("markdown", "**"), ("latex", "textbf")):
            output = fixed.cli("ls", f"--format={style}", "--best=-acc", *over)
            assert mark not in output.out and NO_WINNER in output.out
            assert "train.py" in output.err and "launcher accept" in output.err
        for style in ("table", "csv", "json"):
            assert NO_WINNER in fixed.cli("ls", f"--format={style}", "--sort=-acc", *over).err
    for over in ((), "seed"):
        with pytest.raises(UsageError, match=NO_WINNER):
            load_runs().best("acc", "max", over=over)
    with pytest.raises(UsageError, match=NO_WINNER):
        parents(fixed, sort=["-acc"], top=1)

    assert bold(fixed, "--over=seed", "--where=stale: false") == ["0.7150 ± 0.0129"]
    assert parents(fixed, sort=["-acc"], top=1, where=["stale: false"]) == [("sgd", 3)]
    assert load_runs().best("acc", "min", over="seed").metrics["acc"] == 0.52
    assert not fixed.cli("ls", "--sort=acc").err


def test_a_stale_mean_that_leads_is_no_winner_though_a_current_run_is_the_best(study):
    add(study, "adam", [0, 1], 0.7)
    study.edit_code()
    add(study, "sgd", [0, 20], 0.55)
    assert bold(study) == ["0.750"] and bold(study, "--over=seed") == []
    with pytest.raises(UsageError, match=NO_WINNER):
        load_runs().best("acc", "max", over="seed")


def test_a_tie_goes_to_the_current_run(study):
    add(study, "adam", [0], 0.7)
    study.edit_code()
    add(study, "sgd", [0], 0.7)
    assert load_runs().best("acc", "max").hparams["method"] == "sgd"
    assert len(bold(study)) == 1 and parents(study, sort=["-acc"], top=1) == [("sgd", 0)]


def test_a_stale_run_does_not_win_because_the_current_code_diverges(study):
    add(study, "adam", [0], 0.7)
    study.edit_code()
    add(study, "adam", [1], math.nan)
    assert study.cli("ls", "--over=seed").rows[1][:2] == ["1/1", "nan"]
    with pytest.raises(UsageError, match=NO_WINNER):
        load_runs().best("acc", "max")


def test_a_study_of_one_older_version_reads_as_usual_with_its_mark(study, capsys):
    add(study, "adam", [0, 1], 0.9)
    add(study, "sgd", [0, 1], 0.7)
    study.edit_code()
    assert means(study) == [("adam", 0.905, "2 stale"), ("sgd", 0.705, "2 stale")]
    assert bold(study, "--over=seed") == ["0.9050 ± 0.0071"]
    assert parents(study, sort=["-acc"], top=1) == [("adam", 1)] and "1 stale run" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="stale"):
        assert load_runs().best("acc", "max").metrics["acc"] == 0.91
        assert load_runs().to_xarray("acc").stale.all()
        assert "red ring: stale" in load_runs().plot("acc", "method").get_supxlabel()


def test_older_versions_are_not_averaged_or_ranked_together(study):
    add(study, "adam", [0, 1], 0.9, started="2030-01-01")
    study.edit_code()
    add(study, "adam", [2], 0.5, started="2030-01-02")
    study.edit_code()
    study.add({"method": "adam", "seed": 3}, status="failed")
    assert means(study) == [("adam", 0.52, "1 stale, 1 failed, 2 older left out")]
    with pytest.raises(UsageError, match="several older versions"):
        load_runs().best("acc")


def test_a_copy_without_the_code_does_not_average_across_a_fix(study):
    add(study, "adam", [0, 1], 0.9, started="2030-01-01")
    study.edit_code()
    add(study, "adam", [2, 3], 0.5, started="2030-01-02")
    study.source.unlink()
    assert means(study) == [("adam", 0.525, "2 stale left out")]


def test_the_curves_of_pruned_runs_are_of_one_version_too(study):
    verdict = dict.fromkeys(["rule", "step", "metric", "value", "reason"])
    for seed in range(2):
        study.edit_code()
        study.add({"seed": seed}, log=[{"loss": seed}] * 2, status="pruned", pruned=verdict)
    assert "1 pruned, 1 pruned (stale)" in study.cli("ls").out
    with pytest.warns(UserWarning):
        assert load_runs().plot("loss").axes[0].lines[0].get_ydata().tolist() == [1, 1]


def test_the_metrics_of_stale_children_are_not_averaged_with_current_ones(study):
    folders = add(study, "adam", [0, 1], 0.5)
    first, study.dir = study.dir, study.dir.with_name("evals")
    for seed, folder in enumerate(folders):
        link = {"id": folder.name, "attempt": None, "dir": str(folder), "relative": None}
        study.source.write_text(study.source.read_text() + "OLD = 1\n" * (1 - seed))
        study.add({"seed": seed}, {"test": 9.0 - 8 * seed}, job="train.py:evaluate", parent=link)
        study.source.write_text(study.source.read_text().replace("OLD = 1\n", ""))
    assert study.listed("stale", first) == [False, False]
    assert study.listed("test_mean", first, "--children=evals", "--over=seed") == [1.0]
    with (
        pytest.warns(UserWarning, match="1 stale child"),
        pytest.raises(UsageError, match="No winner by test"),
    ):
        load_runs(first, children="evals").best("test", "max")


@pytest.fixture
def replaced(study):
    add(study, "old", [0, 1], 0.9, superseded="a newer search")
    add(study, "sgd", [2], 0.95, superseded="a newer search")
    study.edit_code()
    add(study, "sgd", [0, 1], 0.7)
    return study


def test_superseded_runs_are_listed_and_chosen_but_never_ranked_or_averaged(replaced):
    listed = replaced.cli("ls", "--sort=-acc")
    assert "2 done, 3 done (superseded)" in listed.out and "a newer search" in listed.out and not listed.err
    assert replaced.listed("superseded", "--sort=-acc") == [False, False, True, True, True]
    assert means(replaced) == [("sgd", 0.705, None)]
    assert bold(replaced) == ["0.710"]
    assert replaced.listed("acc_mean", "--over=seed", "--where=superseded: true") == []
    runs = load_runs()
    assert (
        runs.best("acc", "max").metrics["acc"] == runs.best("acc", "max", over="seed").metrics["acc"] == 0.71
    )
    assert runs.to_xarray("acc").values.tolist() == [0.7, 0.71]
    assert runs.to_dataframe()["acc"].mean() == pytest.approx(0.705)
    with pytest.warns(UserWarning, match="leaves out 3 superseded runs"):
        assert [line.get_ydata()[0] for line in runs.plot("curve").axes[0].lines] == pytest.approx([0.705])

    old = runs.where(superseded=True)
    assert old.to_dataframe()["acc"].notna().all()
    with pytest.warns(UserWarning, match="includes 3 superseded"):
        assert len(old.plot("curve").axes[0].lines) == 3
    with pytest.raises(UsageError, match="superseded"):
        old.best("acc")
    replaced.cli("rm", "runs", "--where=superseded: true", "--yes")
    assert replaced.listed("acc") == [0.7, 0.71]


def test_a_superseded_run_is_a_parent_only_on_request_and_its_child_is_superseded(replaced):
    assert parents(replaced) == [("sgd", 0), ("sgd", 1)]
    assert len(parents(replaced, where=["superseded: true"])) == 3
    with pytest.raises(UsageError, match="those runs are superseded"):
        parents(replaced, where=["method: old"])
    runs, replaced.dir = load_runs(), replaced.dir.with_name("evals")
    for run in runs:
        link = {"id": run.id, "attempt": None, "dir": str(run.dir), "relative": None}
        replaced.add(dict(run.hparams), {"test": run.metrics["acc"]}, job="train.py:evaluate", parent=link)
    assert replaced.listed("test_mean", "evals", "--over=seed") == pytest.approx([0.705])


def test_top_takes_no_parent_that_diverged_or_lacks_the_metric(study):
    add(study, "adam", [0], math.nan)
    study.add({"method": "none"}, {"other": 1})
    with pytest.raises(UsageError, match="no run has a finite value"):
        parents(study, sort=["acc"], top=1)
    add(study, "sgd", [0], 0.5)
    assert parents(study, sort=["acc"], top=3) == [("sgd", 0)]


def test_each_mean_is_one_that_a_single_version_gives(study):
    random, versions = np.random.default_rng(0), []
    for day in (1, 2, 3):
        study.edit_code()
        versions.append({})
        for method in range(12):
            seeds = [seed for seed in range(3 * day, 3 * day + 3) if random.random() < 0.35]
            add(study, method, seeds, day, started=f"2030-01-0{day}")
            versions[-1] |= {method: statistics.mean(day + seed / 100 for seed in seeds)} if seeds else {}
    newest = versions[0] | versions[1] | versions[2]
    assert {method: mean for method, mean, _ in means(study)} == pytest.approx(newest)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.builds(Contender, st.integers(0, 3), st.sampled_from(["", "a", "b"])), min_size=1))
def test_a_winner_is_current_or_all_runs_are_of_its_version(runs):
    least = min(run.loss for run in runs)
    may_win = Contender(least, "") in runs or len({run.version for run in runs}) == 1
    assert bool(why_no_winner("loss", runs)) != may_win

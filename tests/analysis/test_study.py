import math
import pickle
from pathlib import Path

import numpy as np
import pytest

from launcher import load_runs
from launcher.errors import UsageError


def test_runs_are_a_sequence_in_the_order_of_what_varies(study):
    for lr in (10, 2, 1):
        for seed in (1, 0):
            study.add(
                {"lr": lr, "seed": seed},
                {"loss": lr + seed, "curve": [1.0, 2.0]},
                log=[{"step": 5, "acc": 0.5}],
            )
    runs = load_runs("runs")
    assert [(run.hparams["lr"], run.hparams["seed"]) for run in runs[1:4]] == [(1, 1), (2, 0), (2, 1)]
    assert runs[-1].results["curve"].tolist() == [1.0, 2.0]
    assert runs[-1].history["acc"]["step"].tolist() == [5]
    assert pickle.loads(pickle.dumps(runs.where(seed=1))).best("loss").metrics["loss"] == 2


def test_where_takes_keywords_a_dict_or_text(study):
    for lr in np.geomspace(1e-4, 1e-2, 3).tolist():
        study.add({"lr": lr, "eval/opt.b1": lr * 2, "sizes": [1, 2], "data": "a/b"}, metrics={"loss": lr})
    runs = load_runs()
    assert [run.id for run in runs.where(lr=1e-3)] == [runs[1].id]
    assert len(runs.where({"eval/opt.b1": 2e-4}, sizes=(1, 2), data=Path("a/b"))) == 1
    assert len(runs.where("lr > 1e-4").where(lr=np.array([1e-4, 1e-2]))) == 1
    assert len(runs.where(lr=5).where(lr=1e-3)) == 0
    with pytest.raises(UsageError, match="Did you mean 'sizes'"):
        runs.where(sizess=1)
    with pytest.raises(UsageError, match="expected text"):
        runs.where(lambda run: True)


def test_a_subset_still_knows_a_key_that_it_left_at_the_default(study):
    study.add({"seed": 1}, defaults={"train.lr": 0.01})
    study.add({"lr": 0.1})
    assert len(load_runs().where(seed=1).where(lr=0.01)) == 1


def test_best_passes_over_flawed_runs(flawed):
    runs = load_runs()
    with pytest.raises(UsageError, match="a stale result beats every current one"):
        runs.best("loss")
    assert runs.best("loss", "max").hparams["lr"] == 5
    assert runs.where(stale=False, non_finite=False).best("loss").hparams["lr"] == 6
    with pytest.warns(UserWarning, match="is stale: train.py changed since"):
        assert runs.where(lr=1).best("loss").hparams["lr"] == 1
    with pytest.raises(UsageError, match="'min' or 'max'"):
        runs.best("loss", mode="lowest")
    with pytest.raises(UsageError, match=r"no run has finished \(1 failed\)"):
        runs.where(lr=3).best("loss")
    with pytest.raises(UsageError, match="no finished run has a finite number"):
        runs.where(lr=4).best("loss")


@pytest.mark.filterwarnings("error")
def test_a_nan_in_another_result_changes_no_rank_and_no_mean(study):
    for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
        precision = math.nan if (lr, seed) == (1, 0) else 0.5
        study.add({"lr": lr, "seed": seed}, {"loss": lr + seed, "precision": precision, "all": [precision]})
    runs = load_runs()
    assert runs.best("loss") is runs.best("loss", over="seed") is runs[0]
    row = study.cli("ls", "--over=seed", "--sort=loss", "--format=json").json[0]
    assert (row["loss_mean"], row["loss_count"], row["precision_count"]) == (1.5, 2, 1)
    assert row["notes"] == "1 non-finite in precision"
    assert study.listed("lr", "--over=seed", "--sort=precision") == [2, 1]


def test_a_crashed_runs_last_value_is_not_among_the_final_values(study):
    study.add({"seed": 0}, log=[{"acc": 0.9}])
    study.add({"seed": 1}, log=[{"acc": 0.1}], status="failed")
    runs = load_runs()
    frame = runs.to_dataframe("max(acc)")
    assert frame[["acc", "max(acc)"]].mean().tolist() == [0.9, 0.9]
    assert frame[["uncounted.acc", "uncounted.max(acc)"]].mean().tolist() == [0.1, 0.1]
    assert runs[1:].to_dataframe()["acc"].isna().all()
    assert runs.where(status="failed").to_dataframe()["acc"].tolist() == [0.1]


def test_an_hparam_and_a_metric_of_one_name_both_survive(study):
    study.add({"steps": 10}, {"steps": 9, "status": "ok", "seed": 7, "error": 0.5}, seconds=2.0)
    study.add({"steps": 20}, {"steps": 8, "status": "ok", "seed": 7, "error": 0.5}, seconds=2.0)
    runs = load_runs()
    row = runs.to_dataframe().iloc[0]
    assert (row["train.steps"], row["metrics.steps"]) == (10, 9)
    assert (row["status"], row["metrics.status"], row["seed"], row["metrics.seed"]) == ("done", "ok", 0, 7)
    assert (row["error"], row["run.error"], row["seconds"]) == (0.5, None, 2.0)
    assert runs.best("steps") is runs[1]
    assert list(runs.where({"train.steps": 10})) == list(runs.where("metrics.steps: 9")) == [runs[0]]
    with pytest.raises(UsageError, match="Write 'train.steps' or 'metrics.steps'"):
        runs.where(steps=10)
    assert runs.to_xarray("steps").sel({"train.steps": 20}) == 8


def test_the_dataframe_has_a_row_for_every_run(flawed):
    frame = load_runs().to_dataframe()
    assert frame["lr"].tolist() == [1, 2, 3, 4, 5, 6]
    assert frame.query("status == 'done' and not stale and not non_finite")["loss"].tolist() == [0.7, 0.5]


def test_xarray_is_labelled_by_the_swept_keys_with_nan_for_missing_and_failed_runs(study):
    for lr, seed in [(0.1, 0), (0.1, 1), (0.2, 0), (0.3, 1)]:
        results = {"curve": np.float32([lr, seed, 7]), "w": np.full((2, 4), seed), "loss": lr}
        study.add(
            {"%LR": lr, "lr": "%LR", "seed": seed, "steps": 3},
            results,
            status="failed" if lr == 0.3 else "done",
        )
    runs = load_runs()
    curve = runs.to_xarray("curve")
    assert (curve.dims, curve.shape, curve.dtype) == (("LR", "seed", "step"), (3, 2, 3), np.float32)
    assert curve.sel(LR=0.1, seed=1).values.tolist() == np.float32([0.1, 1, 7]).tolist()
    assert curve.isnull().all("step").values.tolist() == [[False, False], [False, True], [True, True]]
    np.testing.assert_array_equal(runs.to_xarray("loss"), [[0.1, 0.1], [0.2, math.nan], [math.nan] * 2])
    weights = runs.where(lr=0.1).to_xarray("w")
    assert (weights.dims, weights.dtype.kind, int(weights.sum())) == (("seed", "dim_0", "dim_1"), "i", 8)
    assert runs[:1].to_xarray("loss").item() == 0.1


def test_xarray_aligns_logged_steps_and_pads_short_curves(study):
    study.add({"every": 1}, {"curve": [1, 2, 3], "acc": 9}, log=[{"step": n, "acc": n} for n in (0, 1, 2)])
    study.add({"every": 2}, {"curve": [4], "acc": 8}, log=[{"step": n, "acc": -n} for n in (0, 2, 4)])
    runs = load_runs()
    logged = runs.to_xarray("history.acc")
    assert logged.step.values.tolist() == [0, 1, 2, 4]
    np.testing.assert_array_equal(logged, [[0, 1, 2, math.nan], [0, math.nan, -2, -4]])
    np.testing.assert_array_equal(runs.to_xarray("curve"), [[1, 2, 3], [4, math.nan, math.nan]])
    assert runs.to_xarray("acc").values.tolist() == [9, 8]


def test_zipped_keys_share_an_axis_and_any_value_is_a_label(study):
    for depth, sizes in [(1, [8]), (2, [8, 8])]:
        for act in ("relu", None):
            study.add({"depth": depth, "sizes": sizes, "act": act}, {"name": f"{act}{depth}"})
    names = load_runs().to_xarray("name")
    assert names.dims == ("act", "depth")
    assert names.sel(act="relu", depth=1).item() == "relu1"
    assert names.sel(act="None", sizes="[8, 8]").item() == "None2"


def test_padding_never_rounds_an_integer(study):
    study.add({"lr": 1}, {"count": 2**53 + 1})
    study.add({"lr": 2}, status="failed")
    assert load_runs().to_xarray("count").values[0] == 2**53 + 1


def test_xarray_reports_damaged_and_stale_runs(study):
    (study.add({"lr": 1}, {"curve": [1.0]}) / "results.h5").write_bytes(b"junk")
    study.add({"lr": 2}, {"curve": [2.0]})
    study.edit_code()
    with pytest.warns(UserWarning) as caught:
        np.testing.assert_array_equal(load_runs().to_xarray("curve"), [[math.nan], [2]])
    assert "not an HDF5 file" in str(caught[0].message)
    assert "1 stale run" in str(caught[1].message)


@pytest.mark.parametrize(
    ("name", "message"),
    [("curv", "Did you mean 'curve'"), ("params", "Name one: params/w"), ("curve", "1 axes in some runs")],
)
def test_xarray_explains_a_name_that_it_cannot_use(study, name, message):
    study.add({"lr": 1}, {"curve": np.ones(2), "params": {"w": 1}})
    study.add({"lr": 2}, {"curve": np.ones((2, 2))})
    with pytest.raises(UsageError, match=message):
        load_runs().to_xarray(name)


def test_runs_display_as_a_table_with_their_text_escaped(study):
    for seed in range(35):
        study.add({"tag": f"<b>{seed % 2}", "seed": seed}, metrics={"loss": 0.25})
    runs = load_runs()
    for html in (runs._repr_html_(), runs[0]._repr_html_()):
        assert "&lt;b&gt;0" in html and "<b>" not in html and "0.25" in html
    assert runs._repr_html_().count("<tr>") == 31
    assert "35 runs: 35 done" in repr(runs)
    assert repr(runs[:0]) == "No runs."


def test_a_runs_hparams_follow_macros_into_lists_and_prefer_the_jobs_own_key(study):
    study.add({"%W": 8, "%LOOP": ["%LOOP"], "sizes": ["%W", {"out": "%seed"}], "lr": 1, "opt.lr": 2})
    hparams = pickle.loads(pickle.dumps(load_runs()[0].hparams))
    assert (hparams["sizes"], hparams["lr"]) == ([8, {"out": 0}], 1)


def test_xarray_takes_a_columns_name_and_has_no_axes_for_other_jobs(study):
    for steps in (1, 2):
        study.add({"steps": steps}, {"steps": steps + 10})
        study.add({"alpha": steps}, {"score": 1.0}, job="train.py:evaluate")
    array = load_runs().to_xarray("metrics.steps")
    assert (array.dims, array.values.tolist()) == (("train.steps",), [11, 12])

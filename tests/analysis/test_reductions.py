import math
import sys

import pytest

from launcher import load_runs
from launcher.errors import UsageError
from launcher.runs.metrics.reduction import logged_names

NAN = math.nan


def epochs(val, test):
    return [
        {"step": 10 * step, "val": v, "test": t} for step, (v, t) in enumerate(zip(val, test, strict=True))
    ]


@pytest.fixture
def curves(study):
    """The run that ends best is not the one that peaks best, and the one that crashed peaks highest."""
    study.add({"lr": 1}, {}, log=epochs([0.25, 0.5, 0.75], [1, 2, 3]))
    study.add({"lr": 2}, {}, log=epochs([0.875, 0.875, NAN, 0.5], [4, 5, 6, 7]))
    study.add({"lr": 3}, log=epochs([1.0], [8]), status="failed")
    return study


def test_a_peak_is_the_first_of_its_equals_and_only_a_mean_takes_a_nan(curves):
    steady, peaked, crashed = load_runs()
    assert [
        peaked.metric(name) for name in ("max(val)", "min(val)", "test@max(val)", "test @ min( val )")
    ] == [0.875, 0.5, 4, 7]
    assert steady.metric("mean(val)") == 0.5 and math.isnan(peaked.metric("mean(val)"))
    assert (crashed.metric("max(val)"), steady.metric("val")) == (1, 0.75)
    with pytest.raises(KeyError, match="val, test|test, val"):
        steady.metric("max(vel)")


def test_a_reduction_goes_wherever_a_metric_does(curves):
    assert curves.listed("lr", "--sort=-val") == [1, 2, 3]
    assert curves.listed("max(val)", "--sort=-max(val)") == [0.875, 0.75, 1]
    assert curves.listed("lr", "--where=max(val) > 0.8, test@max(val): 4") == [2]
    assert curves.listed("test@max(val)_mean", "--over=seed", "--columns=test@max(val)") == [3, 4, None]
    assert "**4**" in curves.cli("ls", "--format=markdown", "--best=-test@max(val)").out
    runs = load_runs()
    assert runs.best("max(val)", "max") is runs.best("max(val)", "max", over="seed") is runs[1]
    assert runs.to_dataframe("test@max(val)")["test@max(val)"].dropna().tolist() == [3, 4]
    assert runs.to_xarray("max(val)").dropna("lr").values.tolist() == [0.75, 0.875]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ([{"step": 0, "val": 1, "test": 5}, {"step": 1, "val": 2}, {"step": 2, "val": 0, "test": 6}], None),
        ([{"step": 0, "val": 1}, {"step": 1, "val": 2}, {"step": 0, "test": 5}, {"step": 1, "test": 6}], 6),
        ([{"val": 1}, {"val": 2}, {"val": 0, "test": 5}, {"val": 0}, {"val": 0, "test": 6}], None),
        ([{"val": 1}, {"val": 0}, {"val": 2, "test": 5}], 5),
        (
            [
                {"step": 0, "val": 1, "test": 5},
                {"step": 0, "val": 2, "test": 6},
                {"step": 0, "val": 0, "test": 7},
            ],
            6,
        ),
    ],
)
def test_a_value_is_never_taken_from_another_step(study, log, expected):
    study.add({"lr": 1}, {}, log=log)
    study.add({"lr": 2}, {}, log=epochs([1], [9]))
    assert study.listed("test@max(val)", "--columns=test@max(val)") == [expected, 9]


def test_a_seed_without_the_value_is_noted(study):
    study.add({"seed": 0}, {}, log=epochs([1], [9]))
    study.add({"seed": 1}, {}, log=[{"step": 0, "val": 1, "test": 5}, {"step": 1, "val": 2}])
    assert study.listed("notes", "--over=seed", "--columns=test@max(val)") == ["1 without test@max(val)"]


def test_returned_vectors_are_curves_and_pair_only_at_equal_lengths(study):
    study.add(
        {},
        {"val": {"acc": [1, 3, 2]}, "test": [4, 5, 6], "rare": [7, 8], "max(test)": -1},
        log=epochs([1, 2], [3, 4]),
    )
    (run,) = load_runs()
    assert run.metric("results.test@max(val/acc)") == 5 and run.metric("min(test)") == 3
    assert run.metric("max(test)") == -1
    for name in ("rare@max(val/acc)", "test@max(val/acc)"):
        with pytest.raises(KeyError):
            run.metric(name)


def test_a_mistake_is_explained(curves):
    assert "Did you mean 'val'" in curves.cli("ls", "--sort=max(vall)", status=2).err
    assert "curve 'lr'" in curves.cli("ls", "--sort=max(lr)", status=2).err
    with pytest.raises(UsageError, match="a mean lies at no step"):
        load_runs().best("test@mean(val)")


def test_a_damaged_log_is_reported_and_the_other_runs_are_listed(curves):
    (load_runs()[0].dir / "metrics.h5").write_bytes(b"not HDF5")
    output = curves.cli("ls", "--format=json", "--sort=-max(val)")
    assert [row["max(val)"] for row in output.json] == [0.875, None, 1] and "metrics.h5" in output.err


def test_the_logged_names_behind_a_name():
    assert logged_names("mAP@0.5") == ("mAP@0.5",) == logged_names("max(mAP@0.5)")
    assert logged_names("mAP@0.5@min(val/loss(x))") == ("mAP@0.5", "val/loss(x)")


def test_a_table_without_a_reduction_opens_no_hdf5(curves, project):
    program = (
        "import sys, launcher\n"
        "launcher.load_runs().table(over='seed', across='lr', best='-val')\n"
        "assert not {'h5py', 'scipy', 'jax'} & set(sys.modules)"
    )
    project.call(sys.executable, "-c", program)

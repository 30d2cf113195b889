"""Mean curves, their x axes, and the figure of a paper."""

import math
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from matplotlib.colors import to_hex
from scipy import stats

from launcher import load_runs
from launcher.analysis.mean_curve import RunCurve, mean_curve
from launcher.errors import UsageError
from launcher.storage.metrics.run_log import read_history

GOLDEN = Path(__file__).parents[1] / "golden"


def curve(steps, y, x=None):
    return RunCurve(np.array(steps), np.array(y), x and np.array(x))


def legend(page):
    return [text.get_text() for text in page.legends[0].get_texts()]


def caption(page):
    return page.get_supxlabel().replace("\n", " ")


def colours(page):
    return [[to_hex(line.get_color()) for line in axes.lines] for axes in page.axes]


def test_the_mean_and_each_band_are_those_of_numpy_and_scipy():
    values = np.random.default_rng(0).normal(1e6, size=(5, 40))
    curves, sem = [curve(range(40), each) for each in values], stats.sem(values)
    bands = {"std": values.std(0, ddof=1), "sem": sem, "ci95": stats.t.interval(0.95, 4, scale=sem)[1]}
    for spread, band in bands.items():
        mean = mean_curve(curves, spread)
        np.testing.assert_allclose(mean.mean, values.mean(0), rtol=1e-14)
        np.testing.assert_allclose(mean.band, band, rtol=1e-8)


def test_runs_are_averaged_at_equal_x_over_the_range_that_they_share():
    mean = mean_curve([curve(range(3), [0, 1, 2], [0, 1, 2]), curve(range(3), [1, 3, 5], [0.5, 2.5, 4.5])])
    assert (mean.x.tolist(), mean.mean.tolist(), mean.is_cut) == ([0.5, 1, 2], [0.75, 1.25, 2.25], True)


@pytest.mark.parametrize("xs", [([3, 1, 2], [5, 3, 4]), ([1, 2, 3], [7, 8, 9]), ([1, 2, 3], [2.5, 4, 5])])
def test_an_x_that_turns_back_or_is_not_shared_is_averaged_at_equal_steps(xs):
    mean = mean_curve([curve(range(3), [seed, 1, 2], x) for seed, x in enumerate(xs)])
    assert (mean.x.tolist(), mean.mean.tolist(), mean.by_step) == (np.mean(xs, 0).tolist(), [0.5, 1, 2], True)


def test_all_lines_of_a_figure_are_averaged_in_one_way(study):
    for method, delay in (("a", 0.5), ("b", 5)):
        for seed in (0, 1):
            study.add(
                {"method": method, "seed": seed},
                {},
                log=[{"acc": i, "t": i + seed * delay} for i in range(3)],
            )
    page = load_runs().plot("acc", "t")
    assert [line.get_ydata().tolist() for line in page.axes[0].lines] == [[0, 1, 2]] * 2
    assert "at equal steps" in caption(page)


def test_steps_that_restart_or_repeat_are_all_drawn(study):
    for seed in range(2):
        rows = [{"step": step, "loss": at + seed} for at, step in enumerate([0, 1, 1, 0, 1])]
        study.add({"seed": seed}, {}, log=rows)
    drawn = load_runs().plot("loss").axes[0].lines[0].get_xydata()
    np.testing.assert_equal(drawn, [[0, 0.5], [1, 1.5], [1, 2.5], [0, math.nan], [0, 3.5], [1, 4.5]])


def test_flat_curves_that_stop_at_different_steps_do_not_collapse(study):
    for seed, (length, acc) in enumerate([(10, 0.9), (20, 0.6), (40, 0.3)]):
        study.add({"seed": seed}, {}, log=[{"acc": acc}] * length)
    page = load_runs().plot("acc")
    assert page.axes[0].lines[0].get_ydata() == pytest.approx([0.6] * 10)
    assert "ends with its shortest run" in caption(page)


def test_a_value_is_drawn_at_the_x_of_its_call(study):
    study.add({}, {}, log=[{"samples": 32 * i, "acc": None if i % 10 else i / 100} for i in range(1, 101)])
    assert load_runs().plot("acc", "samples").axes[0].lines[0].get_xydata()[-1].tolist() == [3200, 1]


def test_an_old_log_is_paired_by_its_steps_or_refused(study):
    rows = [{"step": i, "samples": 32 * i, "acc": None if i % 2 else 1} for i in range(5)]
    folder = study.add({}, {}, log=[*rows, {"counted": 1}, {"counted": 2}])
    with h5py.File(folder / "metrics.h5", "r+") as file:
        for metric in file.values():
            del metric["launcher_stamp"]
    assert load_runs().plot("acc", "samples").axes[0].lines[0].get_xdata().tolist() == [0, 64, 128]
    with pytest.raises(UsageError, match="cannot tell which values belong together"):
        load_runs().plot("counted", "samples")


def test_time_is_the_logs_unless_the_job_logs_its_own(study):
    folder = study.add({"lr": 1}, {"vector": [1, 2]}, log=[{"loss": 2}, {"loss": 1}])
    (axes,) = load_runs().plot("loss", "time").axes
    times = read_history(folder / "metrics.h5", stamps=True)["loss"]["time"]
    assert axes.lines[0].get_xdata().tolist() == times.tolist() and axes.get_xlabel().endswith("(s)")
    assert "only logged rows have a time" in study.cli("plot", "--y=vector", "--x=time", status=2).err
    shutil.copy(GOLDEN / "run_v1" / "metrics.h5", folder)
    assert "the rows have no time" in study.cli("plot", "--y=loss", "--x=time", status=2).err
    study.add({"lr": 2}, {}, log=[{"loss": 2, "time": 700}, {"loss": 1, "time": 800}])
    runs = load_runs().where(lr=2)
    assert runs.plot("loss", "time").axes[0].lines[0].get_xdata().tolist() == [700, 800]
    assert runs.plot("loss", "run.time").axes[0].lines[0].get_xdata().max() < 700


def test_a_batch_has_calls_and_no_time_and_times_are_not_compared(project, study):
    job = """
        import jax, launcher
        def f(lr=1.0):
            def body(_, i):
                launcher.current_run().log({"samples": 32 * i})
                jax.lax.cond(i % 2, lambda: launcher.current_run().log(samples=32 * i + 1, acc=lr * i), lambda: None)
                return None, None
            jax.lax.scan(body, None, jax.numpy.arange(4))
            return {"lr": lr}
    """
    project.write("job.py", job)
    assert project.start("sweep", "job.py:f", "--grid=lr: [1.0, 2.0]", "--vmap", "--workers=1").wait() == 0
    lines = load_runs().plot("acc", "samples").axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [[[33, 1], [97, 3]], [[33, 2], [97, 6]]]
    assert "--vmap" in study.cli("plot", "--y=acc", "--x=time", status=2).err
    one, other = (study.add({"copy": each}, {}, log=[{"loss": 1}]) for each in "ab")
    assert "identical" in study.cli("diff", one.name, other.name).out


@pytest.fixture(params=[["train.lr"], []], ids=["tuned", "typed"])
def final(study, request):
    """Each task and method has its own rate."""
    for index, (task, method) in enumerate((task, method) for task in "ab" for method in ("adam", "sgd")):
        for seed in range(3):
            hparams = {"task": task, "method": method, "lr": 0.1 * (index + 1), "seed": seed}
            last = math.nan if (index, seed) == (3, 2) else index + seed
            study.add(hparams, {}, log=[{"acc": seed}, {"acc": last}], tuned=request.param)
    return request.param


@pytest.mark.filterwarnings("ignore:The plot leaves out 1 non-finite run")
def test_each_method_has_one_colour_and_one_entry_in_all_panels(final):
    for panels in ("task", ()):
        page = load_runs().plot("acc", by="method", panels=panels)
        first, second = colours(page)
        assert first == second and len(set(first)) == 2 and legend(page) == ["adam", "sgd"]
        assert "b: 2 of 3 runs" in caption(page)
    if final:
        page = load_runs().plot("acc", by="method", over=["seed", "task"])
        assert legend(page) == ["adam", "sgd (5 of 6 runs)"] and len(page.axes[0].lines) == 2
        assert "lr" not in str(legend(load_runs().plot("acc")))


@pytest.mark.filterwarnings("ignore:The plot leaves out 1 non-finite run")
def test_spread_rename_and_order_reach_curves_and_points(final, study):
    words = {"rename": {"acc": "Accuracy", "sgd": "SGD", "b": "Task B"}, "order": ["sgd", "b"]}
    page = load_runs().plot("acc", by="method", panels="task", spread="sem", **words)
    assert ([axes.get_title() for axes in page.axes], legend(page)) == (["Task B", "a"], ["SGD", "adam"])
    assert page.axes[0].get_ylabel() == "Accuracy" and "mean ± standard error over seed" in caption(page)
    assert page.axes[1].collections[1].get_paths()[0].vertices[:, 1].max() == pytest.approx(1 + 3**-0.5)
    page = load_runs().plot("max(acc)", "method", panels="task", spread="ci95", **words)
    assert [label.get_text() for label in page.axes[1].get_xticklabels()] == ["SGD", "adam"]
    bars = np.concatenate([each.get_segments() for each in page.axes[1].collections])
    bars = bars[np.argsort(bars[:, 0, 0]), :, 1]
    np.testing.assert_allclose(bars, [stats.t.interval(0.95, 2, mean, 3**-0.5) for mean in (2, 1)])
    flags = ["--by=method", "--panels=task", "--spread=ci95", "--rename=sgd: SGD", "--order=sgd", "--x=time"]
    study.cli("plot", *flags, "--out=plot.pdf")
    assert b"Type3" not in Path("plot.pdf").read_bytes()
    for flag, message in [("--rename=sdg: X", "no run has"), ("--panels=acc", "not an hparam")]:
        assert message in study.cli("plot", flag, status=2).err


def test_many_lines_of_one_value_share_its_colour_and_its_entry(study):
    for index in range(12):
        study.add({"method": "xy"[index % 2], "lr": index / 7}, {"curve": [1, index]})
    page = load_runs().plot("curve", by="method")
    assert len(set(colours(page)[0])) == 2 and legend(page) == ["x", "y"]
    assert "a line for each lr" in caption(page)


@pytest.mark.parametrize("tasks", ["abcde", range(5)])
def test_a_scatter_never_pools_tasks_unlabelled(study, tasks):
    generator = np.random.default_rng(0)
    for task in tasks:
        for lr, decay in generator.random((5, 2)).tolist():
            study.add({"task": task, "lr": lr, "decay": decay}, {"loss": lr})
    for x in ("lr", ["lr", "decay"]):
        page = load_runs().plot("loss", x)
        assert [axes.get_title() for axes in page.axes if axes.get_title()] == [f"task = {t}" for t in tasks]
        assert ("also differ in decay" in caption(page)) == (x == "lr")

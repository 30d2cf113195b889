import json
import shutil

import numpy as np
import pytest
from scipy import stats

from launcher import load_runs
from launcher.errors import UsageError
from launcher.study.ranking.aggregates import aggregate
from launcher.study.ranking.spreads import half_width

SCORES = [
    [0.91, 0.88, 0.95, 0.79, 0.93, 0.9, 0.86],
    [0.42, 0.55, 0.38, 0.61, 0.47, 0.12, 0.5],
    [0.7, 0.66, 0.74, 0.81, 0.59, 0.72, 0.69],
    [0.2, 0.35, 0.9, 0.28, 0.31, 0.25, 0.4],
    [0.62, 0.6, 0.65, 0.58, 0.99, 0.63, 0.57],
]
RLIABLE = {
    "mean": (0.6145714285714285, 0.5722857142857143, 0.6628571428571428),
    "median": (0.6628571428571429, 0.5928571428571429, 0.7214285714285715),
    "iqm": (0.6263157894736842, 0.5805263157894738, 0.6852631578947369),
}
"""What `get_interval_estimates` of rliable 1.2.0 gave for `SCORES`, with 50,000 resamples."""
SCIPY = {
    "mean": lambda *tasks, axis: np.mean([each.mean(axis) for each in tasks], 0),
    "median": lambda *tasks, axis: np.median([each.mean(axis) for each in tasks], 0),
    "iqm": lambda *tasks, axis: stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis),
}
MEANS = {"adam": {"easy": 0.9, "hard": 0.5, "mid": 0.7}, "sgd": {"easy": 0.85, "hard": 0.3, "mid": 0.75}}
PAPER = ["--over=seed", "--across=task", "--best=-test", "--spread=ci95", "--aggregate=iqm"]


def add(study, method, task, seed, *, lr=None, **fields):
    """As `--winners` would, with a rate for each method and task."""
    mean = MEANS[method][task]
    hparams = {"method": method, "task": task, "lr": lr or mean / 10, "epochs": len(task), "seed": seed}
    return study.add(hparams, {"test": mean + (seed - 1) / 100, "val": 0.5}, tuned=["train.lr"], **fields)


@pytest.fixture
def final(study):
    study.folders = {
        (m, t, seed): add(study, m, t, seed) for m in MEANS for t in MEANS[m] for seed in range(3)
    }
    return study


def markdown(study, *args):
    table, _, notes = study.cli("ls", "--format=markdown", *args).out.partition("\n\n")
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [heading, *rows], notes


def bold(rows):
    return [[name for name, cell in zip(rows[0], row, strict=True) if "**" in cell] for row in rows[1:]]


@pytest.mark.parametrize("kind", RLIABLE)
def test_aggregates_agree_with_rliable_and_scipy_and_never_change(kind):
    found, tasks = aggregate(kind, SCORES), np.array(SCORES)
    assert found.value == pytest.approx(RLIABLE[kind][0], rel=1e-14)
    assert found.value == pytest.approx(SCIPY[kind](*tasks, axis=0), rel=1e-14)
    assert found[1:] == pytest.approx(RLIABLE[kind][1:], abs=0.001)
    theirs = stats.bootstrap(
        tuple(tasks), SCIPY[kind], n_resamples=20_000, method="percentile", random_state=0
    )
    assert found[1:] == pytest.approx(tuple(theirs.confidence_interval), abs=0.003)
    assert aggregate(kind, [scores[::-1] for scores in SCORES[::-1]]) == found


@pytest.mark.parametrize("kind", RLIABLE)
def test_a_task_with_more_seeds_weighs_no_more_and_one_seed_gives_no_interval(kind):
    few, many = SCORES[0][:2], SCORES[1][:6]
    assert aggregate(kind, [few, many]).value == pytest.approx(
        SCIPY[kind](*np.array([few * 3, many]), axis=0)
    )
    assert not any(isinstance(end, float) for end in aggregate(kind, [few[:1], many])[1:])


def test_spreads_agree_with_scipy(study):
    for seed, score in enumerate(scores := SCORES[0]):
        study.add({"seed": seed}, {"test": score})
    widths = {"std": stats.tstd(scores), "sem": stats.sem(scores)}
    widths["ci95"] = stats.ttest_1samp(scores, 0).confidence_interval().high - np.mean(scores)
    for kind, width in widths.items():
        assert study.listed(f"test_{kind}", "--over=seed", f"--spread={kind}") == [
            pytest.approx(width, rel=1e-9)
        ]
        assert f"± {width:.2g}" in study.cli("ls", "--over=seed", f"--spread={kind}").out
    assert "standard error over seed (n = 7)" in study.cli("ls", "--over=seed", "--spread=sem").out
    assert half_width("ci95", np.ones(2), np.array([4, 9])) == pytest.approx(
        stats.t.ppf(0.975, [3, 8]) / [2, 3]
    )


def test_a_row_for_each_method_a_column_for_each_task_and_the_best_of_each_in_bold(final):
    rows, notes = markdown(final, *PAPER)
    assert rows == [
        ["method", "easy", "hard", "mid", "IQM"],
        ["adam", "**0.900 ± 0.025**", "**0.500 ± 0.025**", "0.700 ± 0.025", "**0.700 [0.694, 0.706]**"],
        ["sgd", "0.850 ± 0.025", "0.300 ± 0.025", "**0.750 ± 0.025**", "0.680 [0.674, 0.686]"],
    ]
    assert "95% confidence interval over seed (n = 3)" in notes and "stratified bootstrap" in notes
    assert "The columns also differ in epochs" in notes


def test_one_task_is_one_column(final):
    assert markdown(final, *PAPER, "--where=task: mid")[0][0] == ["method", "mid", "IQM"]


def test_every_format_has_the_same_table(final):
    adam, sgd = final.cli("ls", *PAPER, "--format=json").json
    assert (adam["method"], adam["test[task=hard]_mean"], adam["test[task=hard]_count"]) == ("adam", 0.5, 3)
    assert (adam["test[task=mid]_best"], sgd["test[task=mid]_best"]) == (False, True)
    assert sgd["test[iqm]_low"] < sgd["test[iqm]"] < sgd["test[iqm]_high"]
    assert float(final.cli("ls", *PAPER, "--format=csv").csv[1]["test[iqm]_low"]) == sgd["test[iqm]_low"]
    shown = final.cli("ls", *PAPER)
    assert shown.rows[0] == ["method", "easy", "hard", "mid", "IQM"] and "0.75 ± 0.025 *" in shown.out
    options = {"over": "seed", "across": "task", "best": "-test", "spread": "ci95", "aggregate": "iqm"}
    for format in ("table", "csv", "json", "markdown", "latex"):
        assert (
            load_runs().table(format, **options) + "\n" == final.cli("ls", *PAPER, f"--format={format}").out
        )


def test_a_row_without_a_task_has_no_aggregate_and_does_not_lead(final):
    for seed in range(3):
        shutil.rmtree(final.folders["sgd", "hard", seed])
    rows, notes = markdown(final, *PAPER, "--sort=-test")
    assert bold(rows) == [["easy", "hard", "mid", "IQM"], []] and "does not compete" in notes
    assert rows[2][-1] == "-<sup>a</sup>" and "no result for hard" in notes
    rows, _ = markdown(final, "--over=seed,task,epochs,lr", "--sort=-test")
    assert [row[0] for row in rows[1:]] == ["adam", "sgd"] and bold(rows) == [["test"], []]
    assert "task = hard" in rows[2][-1]


@pytest.mark.parametrize("status", [None, "running", "failed"])
def test_a_cell_without_some_seed_is_marked_and_its_row_does_not_compete(final, status):
    shutil.rmtree(final.folders["adam", "hard", 0])
    if status:
        add(final, "adam", "hard", 0, status=status)
    rows, _ = markdown(final, *PAPER)
    assert bold(rows) == [[], ["easy", "hard", "mid", "IQM"]]
    assert "<sup>a" in rows[1][2] and "<sup>b" in rows[1][4]


def test_a_task_may_have_fewer_seeds_for_every_method(final):
    for method in MEANS:
        shutil.rmtree(final.folders[method, "hard", 0])
    rows, notes = markdown(final, *PAPER)
    assert bold(rows) == [["easy", "hard", "IQM"], ["mid"]] and "(n = 2 or 3)" in notes


def test_an_aggregate_never_mixes_versions_and_a_stale_leader_leaves_no_bold(final):
    final.edit_code()
    for seed in range(3):
        add(final, "sgd", "easy", seed)
    rows, notes = markdown(final, *PAPER)
    assert bold(rows) == [[], []] and rows[2][-1].startswith("-<sup>")
    assert "several versions" in notes and "No winner by test" in notes


def test_tuned_values_are_listed_for_an_appendix(final):
    rows, _ = markdown(final, "--over=seed", "--across=task", "--columns=method,tuned")
    assert rows[1:] == [["adam", "0.09", "0.05", "0.07"], ["sgd", "0.085", "0.03", "0.075"]]
    assert markdown(final, "--over=seed", "--across=task", "--columns=tuned")[0] == rows
    assert "lr" in final.cli("ls").rows[0] and "lr" in final.cli("ls", "--over=seed").rows[0]
    assert final.listed("lr", "--over=seed", "--where=task: mid") == [0.7 / 10, 0.75 / 10]
    array = load_runs().to_xarray("test")
    assert (
        "lr" not in array.dims
        and array.sel({"method": "adam", "task": "hard", "epochs": 4, "seed": 0}).lr == 0.05
    )


def test_runs_with_different_tuned_values_are_never_averaged(final):
    assert final.listed("count", "--over=seed,task,epochs") == [3] * 6
    add(final, "sgd", "mid", 7, lr=5.0)
    assert final.listed("count", "--over=seed", "--where=task: mid, method: sgd") == [3, 1]
    assert "method = sgd, task = mid differ in the tuned lr" in final.cli("ls", *PAPER, status=2).err
    add(final, "sgd", "mid", 7, lr=5.0, superseded="a newer search")
    final.edit_code()
    assert len(markdown(final, *PAPER)[0]) == 3


def test_labels_and_order(final):
    flags = [
        "--rename=test: Accuracy, sgd: 'SGD, plain', method: Method, task=mid: 50%",
        "--order=sgd, task: [mid, hard]",
    ]
    rows, notes = markdown(final, *PAPER, *flags)
    assert rows[0] == ["Method", "50%", "hard", "easy", "IQM"] and "Each cell is Accuracy" in notes
    assert [row[0] for row in rows[1:]] == ["SGD, plain", "adam"] and bold(rows)[0] == ["50%"]
    assert final.listed("Method", "--over=seed", "--where=task: easy", *flags) == ["SGD, plain", "adam"]
    text = load_runs().table(
        "json", over="seed", rename={"train.task": "T", 4: "long"}, order={"epochs": [4], "task": ["hard"]}
    )
    assert [(row["epochs"], row["T"]) for row in json.loads(text)[:2]] == [("long", "hard"), ("long", "easy")]


def test_top_counts_rows_and_the_aggregate_sorts_them(final):
    rows, notes = markdown(
        final, "--over=seed", "--across=task", "--aggregate=median", "--sort=-test", "--top=1"
    )
    assert [row[0] for row in rows] == ["method", "sgd"] and bold(rows) == [["mid", "Median"]]
    assert "The first 1 of 2" in notes


def test_seconds_come_with_their_share_of_compiling(study):
    study.add({"lr": 1}, {}, seconds=10.0, compiled={"programs": 2, "seconds": 8.0})
    study.add({"lr": 2}, {}, seconds=2.0, compiled={"programs": 0, "seconds": 0.0})
    assert study.cli("ls", "--sort=seconds").rows[0][-2:] == ["seconds", "compile_seconds"]
    assert study.listed("compile_seconds_mean", "--over=seed", "--columns=seconds") == [8, 0]
    assert load_runs().to_dataframe()["compile_seconds"].tolist() == [8, 0]
    assert "Compiling took up to 80%" in markdown(study, "--columns=lr,seconds")[1]


@pytest.mark.skipif(
    not shutil.which("pdflatex"), reason="needs pdflatex: apt install texlive-latex-recommended"
)
def test_the_table_compiles(final, project):
    shutil.rmtree(final.folders["adam", "hard", 0])
    table = final.cli("ls", *PAPER, "--format=latex", r"--rename=sgd: \input{x} & β").out
    project.write(
        "t.tex", rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{table}\end{{document}}"
    )
    project.call("pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "t.tex")
    assert r"\textbackslash{}input" in table and (project.path / "t.pdf").exists()


def test_a_mistake_is_explained(final):
    for args, message in [
        (["--aggregate=iqm"], "--across task"),
        (["--spread=sem"], "--over seed"),
        (["--rename=sdg: SGD"], "Did you mean 'sgd'"),
        (["--rename=sgd=SGD"], "not a name and its label"),
        (["--order=task: [sgd]"], "no run has task = 'sgd'"),
        (["--order=tsk: [mid]"], "Did you mean 'task'"),
        (["--over=seed", "--across=task", "--columns=tuned", "--aggregate=mean"], "no metric"),
    ]:
        assert message in final.cli("ls", *args, status=2).err
    for options in ({"format": "html"}, {"spread": "ci"}, {"aggregate": "max"}, {"top": 0}):
        with pytest.raises(UsageError, match=next(iter(options))):
            load_runs().table(**options)

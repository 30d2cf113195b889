"""Seeds, values that did not apply, and parents' values in tables."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher import load_runs
from launcher.driver.parents import read_parents

GOLDEN = Path(__file__).parents[1] / "golden"
FIELDS = {"by_field": ["train.args"]}
VERDICT = dict.fromkeys(["rule", "step", "metric", "value", "reason"])


def settings(study, *flags):
    """The cells of `ls --over seed`, with its heading."""
    return study.cli("ls", "--over=seed", *flags).rows


@pytest.mark.parametrize(
    "point",
    [
        lambda seed: {"args": {"seed": seed}},
        lambda seed: {"args": {"seed": "%seed"}, "seed": seed},
        lambda seed: {"args": {"seed": "%seed"}, "seed": seed} if seed else {"args": {"seed": seed}},
        lambda seed: {"data.seed": seed},
        lambda seed: {"data.seed": 100 + seed, "seed": seed},
    ],
)
def test_over_seed_means_whichever_key_holds_the_seed(study, point):
    for lr, losses in {1: (0.0, 8.0), 2: (2.0, 3.0)}.items():
        for seed, loss in enumerate(losses):
            study.add({"lr": lr, **point(seed)}, {"loss": loss, "curve": [loss] * 2}, **FIELDS)
    assert study.listed("loss_mean", "--over=seed") == [4, 2.5]
    if "args" in point(1):
        assert study.listed("loss_mean", "--over=args.seed") == [4, 2.5]
    runs = load_runs()
    assert runs.best("loss", over="seed").metrics["loss"] == 2
    assert [line.get_ydata()[0] for line in runs.plot("curve").axes[0].lines] == [4, 2.5]
    assert runs.to_xarray("loss").values.tolist() == [[0, 8], [2, 3]]


def test_a_seed_that_was_swept_against_the_runs_seed_is_a_setting(study):
    for split in (0, 1):
        for seed in (0, 1):
            study.add({"data.seed": split, "seed": seed}, {"loss": 10 * split + seed})
    assert study.listed("loss_mean", "--over=seed") == [0.5, 10.5]
    assert study.listed("count", "--over=seed,data.seed") == [4]


@pytest.mark.parametrize("default", [0, 1, 42])
@pytest.mark.parametrize("is_swept", [True, False])
def test_a_run_with_the_default_seed_field_never_counts_twice(study, default, is_swept):
    point = {"seed": 0} if is_swept else {}
    study.add({}, {"loss": default}, defaults={"train.args.seed": default}, point=point)
    assert study.listed("superseded") == [False]
    for seed in range(3):
        study.add({"args": {"seed": "%seed"}, "seed": seed}, {"loss": seed}, **FIELDS)
    seeds = {0, 1, 2} if is_swept else {0, 1, 2, default}
    [row] = study.cli("ls", "--over=seed", "--format=json").json
    assert (row["count"], row["loss_mean"], row["notes"]) == (len(seeds), sum(seeds) / len(seeds), None)


def test_stored_runs_whose_seed_missed_the_field_are_superseded(study, project):
    shutil.copytree(GOLDEN / "missed_seed_v1", project.path, dirs_exist_ok=True)
    assert study.listed("superseded") == [False, True, True]
    assert "the seed did not reach train.args.seed" in study.cli("ls").out
    assert study.listed("count", "--over=seed") == [1]
    new = launcher.sweep("job.py:train", grid="seed: range(3)", workers=1)
    assert set(study.listed("id", "--where=superseded: false")) == {run.id for run in new}
    assert {each.id for each in read_parents("runs", "out")} == {run.id for run in new}
    heading, row = settings(study)
    assert (heading, row[0], row[2]) == (["count", "loss"], "3/3", "±")


def test_a_seed_that_was_not_typed_supersedes_nothing(study):
    study.add({"seed": 7}, {"loss": 1.0}, defaults={"train.args.seed": 1})
    study.add(
        {"seed": 8}, {"loss": 1.0}, defaults={"train.args.data.seed": 1, "net.seed": 1}, point={"seed": 8}
    )
    assert study.listed("superseded") == [False, False]


def test_an_older_single_run_missed_its_seed_unless_that_may_be_a_gin_files(study):
    older = {"defaults": None, "used": "# train.args.seed = 1\n"}
    for lr, seed, files in [(1, 3, []), (2, 3, ["a.gin"]), (3, 3, ["a.gin"]), (3, 4, ["a.gin"])]:
        study.add({"lr": lr, "seed": seed}, {"loss": 1.0}, gin_files=files, **older)
    assert study.listed("superseded") == [True, False, True, True]


def test_every_format_says_that_seeds_gave_identical_results(study):
    for seed in range(3):
        study.add({"lr": 1, "seed": seed}, {"loss": 0.1, "curve": [1.0, 0.1]})
        study.add({"lr": 2, "seed": seed}, {"loss": 0.2 + seed, "curve": [1.0, seed]})
    for style in ("table", "markdown", "latex", "csv", "json"):
        text = study.cli("ls", "--over=seed", f"--format={style}").out
        assert text.count("identical") == 1 and "± 0" not in text and r"\pm$\,0" not in text
    for y, x in (("curve", ()), ("loss", "lr")):
        assert "identical in 1 of 2 means" in " ".join(load_runs().plot(y, x).get_supxlabel().split())


def add_optimiser(study, opt, momentum, seed, **fields):
    loss = seed + (0 if opt == "adam" else 10 + momentum)
    ended = fields.get("status", "done") == "done"
    fields = {"unused": [{"key": "sgd.momentum"}] if opt == "adam" and ended else [], **fields}
    return study.add({"opt": opt, "sgd.momentum": momentum, "seed": seed}, {"loss": loss}, **fields)


def test_adam_under_three_momenta_is_one_setting(study):
    for opt in ("adam", "sgd"):
        for momentum in range(3):
            for seed in range(2):
                (add_optimiser(study, opt, momentum, seed) / "config.gin").touch()
    assert sorted(row[3] for row in study.cli("ls", "--columns=opt,momentum").rows[1:])[:7] == [*"------0"]
    assert study.listed("momentum", "--over=seed") == [0, 1, 2, None]
    assert study.listed("loss_count", "--over=seed") == [2] * 4
    assert study.listed("loss_count", "--over=seed,momentum") == [2, 6]
    assert "Not counted: 4 runs" in study.cli("ls", "--over=seed").out
    assert load_runs().to_dataframe().groupby("opt")["loss"].count().tolist() == [2, 6]
    assert [each.hparams["seed"] for each in read_parents("runs", "out", sort=["loss"], top=2)] == [0, 1]
    assert [len(load_runs().where(each)) for each in ("momentum: 0", "momentum != 0", "momentum > 0")] == [
        4,
        8,
        8,
    ]


def test_a_swept_key_that_never_applied_is_still_shown_and_a_constant_one_is_not(study):
    add_optimiser(study, "adam", 1, 0)
    add_optimiser(study, "sgd", 1, 0)
    assert study.cli("ls").rows[0] == ["id", "status", "opt", "loss"]
    assert study.listed("momentum", "--over=seed") == [None, 1]
    assert study.listed("momentum", "--over=opt") == [1]
    add_optimiser(study, "adam", 2, 0)
    assert [row[2] for row in study.cli("ls", "--where=opt: adam").rows] == ["momentum", "-", "-"]


def test_one_field_of_an_object_may_not_have_applied(study):
    for warmup in (1, 2):
        unused = [{"key": "train.args.warmup"}]
        study.add({"args": {"lr": 5, "warmup": warmup}}, {"loss": 1.0}, unused=unused, **FIELDS)
    [row] = study.cli("ls", "--over=seed", "--format=json").json
    assert (row["args.lr"], row["args.warmup"], row["count"]) == (5, None, 1)


def test_a_seed_that_did_not_finish_stays_with_its_setting(study):
    add_optimiser(study, "sgd", 0, 0)
    add_optimiser(study, "adam", 0, 0)
    add_optimiser(study, "adam", 0, 1, status="failed")
    add_optimiser(study, "adam", 1, 2, status="pruned", pruned=VERDICT)
    assert study.listed("notes", "--over=seed") == ["2 missing", "1 failed, 1 pruned"]


def test_a_value_that_only_some_seeds_needed_applies_to_all(study):
    for factor in (1, 2):
        study.add({"recover.factor": factor, "seed": 0}, {"loss": 1.0}, unused=[{"key": "recover.factor"}])
        study.add({"recover.factor": factor, "seed": 1}, {"loss": 1.0 + 2 * factor})
    assert study.listed("loss_mean", "--over=seed") == [2, 3]


def test_a_value_that_a_resumed_run_had_no_more_use_for_is_shown(study):
    for width in (8, 16):
        folder = study.add(
            {"init.width": width}, {"loss": width}, unused=[{"key": "init.width"}], defaults=None
        )
        (folder / "previous" / "1").mkdir(parents=True)
    assert study.listed("width", "--over=seed") == [8, 16]


def test_a_childs_table_tells_its_parents_values_from_its_own(study, project):
    job = """
        import gin

        @gin.configurable
        def model(depth=1): return depth

        @gin.configurable
        def head(size=1): return size

        @gin.configurable
        def sgd(momentum=0): return momentum

        def pretrain(width=4): return {"loss": width * model() * head()}

        def finetune(width=16): return {"test": width * model() * head(size=1)}
    """
    project.write("job.py", job)
    grid = {"width": [2, 3], "sgd.momentum": [1, 2]}
    parents = launcher.sweep("job.py:pretrain", grid=grid, hparams="model.depth: 5, head.size: 7", workers=1)
    children = launcher.sweep("job.py:finetune", None, "tuned", parent=parents, workers=1)
    assert settings(study, "tuned") == [
        ["parent.width", "parent.momentum", "count", "test"],
        ["2", "-", "1/1", "80"],
        ["3", "-", "1/1", "80"],
    ]
    row = json.loads(study.cli("ls", "tuned", "--format=json").out)[0]
    assert (row["width"], row["parent.width"], row["depth"], row["parent.size"]) == (16, 2, 5, 7)
    assert [
        len(children.where(each)) for each in ("width: 16", "width: 2", "parent.width: 2", "size: 7")
    ] == [4, 0, 2, 4]
    assert "width" not in children[0].hparams and children[0].hparams["pretrain.width"] == 2

    shutil.copytree("tuned", "runs", dirs_exist_ok=True)
    assert "pretrain.width" in study.cli("ls").rows[0] and "width" not in study.cli("ls").rows[0]


def test_a_seed_that_resumed_stays_with_its_setting(study, project):
    job = """
        import gin, launcher

        @gin.configurable
        def sgd(momentum=0): return momentum

        def train(seed=0):
            checkpoints = launcher.current_run().checkpoints
            if seed and not checkpoints.restore():
                checkpoints.save(0, 1)
                raise MemoryError
            return {"loss": seed}
    """
    project.write("job.py", job)
    runs = launcher.sweep("job.py:train", grid="sgd.momentum: [1, 2], seed: range(2)", retries=1, workers=1)
    assert [run.status for run in runs] == ["done"] * 4
    assert settings(study)[1:] == [["-", "2/2", "0.5", "±", "0.71"]]

"""`--winners`, and the parents that it takes the place of."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import launcher
from launcher.config.values import Macro, Reference, Typed
from launcher.driver.parents import read_parents
from launcher.errors import UsageError
from launcher.runs.record import read_record, write_record
from launcher.runs.stale.former_winners import former_winners
from launcher.sweeps.tuning.stored_tuning import read_tuning, read_value, stored_value, tunings_in

GOLDEN = Path(__file__).parents[1] / "golden" / "tuning_v1"
JOB = """
    def f(task="a", x=0, name: str = "", steps=1, scale=1, seed=0):
        if x < 0:
            raise ValueError
        return {"loss": abs(x - {"a": 1, "b": 4}[task]), "size": x, "got": f"{name} {steps} {scale}"}
"""
FIXED = {"hparams": "name: 1.10, steps: 5", "gin_files": "base.gin"}


def tune(grid="task: [a, b], x: [1, 2]", **keywords):
    keywords = {"per": "task", "minimize": "loss", "output_dir": "tune", **FIXED, **keywords}
    return launcher.sweep("job.py:f", grid=grid, workers=1, **keywords)


def final(grid="seed: [7]", **keywords):
    return launcher.sweep(
        "job.py:f", grid=grid, workers=1, **{"winners": "tune", "output_dir": "final", **keywords}
    )


def settings_of(runs):
    return sorted((run.hparams["task"], run.hparams["x"]) for run in runs)


@pytest.fixture(scope="module")
def finished(new_project):
    project = new_project()
    project.write("job.py", JOB)
    project.write("base.gin", "f.scale = 3\nf.x = 99")
    flags = "--grid=task: [a, b], x: [1, 2]", "--per=task", "--minimize=loss", "--output_dir=tune"
    project.launcher("sweep", "job.py:f", *flags, f"--hparams={FIXED['hparams']}", "--gin_file=base.gin")
    return project


@pytest.fixture
def tuned(project, finished):
    """A copy of a project with a finished tuning."""
    shutil.copytree(finished.path, project.path, dirs_exist_ok=True)
    return project


def test_the_winners_run_with_the_tunings_fixed_bindings(tuned, record):
    done = tuned.launcher("sweep", "job.py:f", "--winners=tune", "--grid=seed: [7, 8]", "--output_dir=final")
    assert "task: b -> x: 2" in done.stderr and "overrides them: base.gin, name, steps." in done.stderr
    runs = launcher.load_runs("final")
    assert settings_of(runs) == [("a", 1)] * 2 + [("b", 2)] * 2
    assert {run.metrics["got"] for run in runs} == {"1.10 5 3"}
    assert all(record(run)["tuned"] == ["f.x"] and run.parent is None for run in runs)
    assert final(**FIXED)[0].id == runs[0].id
    [longer] = final("seed: [7], task: [b]", hparams="steps: 50", gin_bindings="f.scale = 4")
    assert (longer.metrics["got"], longer.hparams["x"]) == ("1.10 50 4", 2)


def test_an_extended_grid_has_a_new_winner_and_the_former_counts_again_when_it_wins_again(tuned, capsys):
    final("seed: [7, 8]")
    tune("task: [b], x: [1, 2, 4, 9]")
    assert settings_of(final()) == [("a", 1), ("b", 4)]
    assert "supersedes 2 runs" in (errors := capsys.readouterr().err) and "leaves out" not in errors
    runs = launcher.load_runs("final")
    assert settings_of(runs.where(superseded=True, stale=False)) == [("b", 2)] * 2
    assert "the tuning has a new winner" in " ".join(repr(runs).split())
    tune()
    assert "leaves out 2 runs of an earlier one" in capsys.readouterr().err
    final()
    assert settings_of(launcher.load_runs("final").where(superseded=True)) == [("b", 4)]
    assert not list(Path("final").glob("*/previous"))


def test_without_per_the_winner_of_a_search_runs_on_every_task_and_supersedes_those_of_each(tuned):
    final()
    tune("task: [a, b]", per=(), search="x: choice(0, 3)", samples=2)
    assert settings_of(final()) == [("a", 3), ("b", 3)]
    assert settings_of(launcher.load_runs("final").where(superseded=True)) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"grid": ()}, r"has used seed 0.*range\(100, 110\)"),
        ({"grid": "seed: [7, 0]"}, "has used seed 0"),
        ({"grid": "seed: [7], x: [3]"}, "--winners sets x, and so does the sweep"),
        ({"hparams": "f: {x: 3}"}, "--winners sets x, and so does --hparams"),
        ({"hparams": "task: a"}, "--winners sets task"),
        ({"gin_bindings": "f.steps = 9"}, "would override --gin_param"),
        ({"grid": "seed: [7], task: [a, c]"}, "no group with task: 'c'"),
        ({"grid": "seed: [7], task: [c]"}, "no group with task: 'c'"),
        ({"output_dir": "tune"}, "an --output_dir of their own"),
        ({"winners": "nowhere"}, "holds no tuning"),
    ],
)
def test_what_would_mislead_is_refused(tuned, keywords, message):
    with pytest.raises(UsageError, match=message):
        final(**keywords)
    assert not Path("final").exists()


@pytest.mark.parametrize(("file", "text"), [("job.py", JOB.replace("4", "5")), ("base.gin", "f.scale = 2")])
def test_a_tuning_that_has_to_be_redone_is_refused(tuned, file, text):
    tuned.write(file, text)
    with pytest.raises(UsageError, match=f"has to be redone.*since {file} has changed"):
        final()


def test_an_unfinished_tuning_is_refused_and_a_failed_setting_only_loses(tuned, capsys):
    run = launcher.load_runs("tune")[-1]
    write_record(run.dir, replace(read_record(run.dir), status="interrupted"))
    with pytest.raises(UsageError, match=r"unfinished for \(task: b\): 1 trial interrupted"):
        final()
    tune("task: [b], x: [-1, 2]")
    final(dry_run=True)
    assert "1 trial of the tuning failed" in capsys.readouterr().err
    tune("task: [a]", search="x: randint(0, 9)", samples=5, budget=1e-9)
    with pytest.raises(UsageError, match=r"unfinished for \(task: a\): 3 settings not tried"):
        final()
    assert settings_of(final("seed: [7], task: [b]")) == [("b", 2)]


def test_a_stale_group_of_an_earlier_command_is_neither_dropped_nor_in_the_way(tuned):
    tuned.write("job.py", JOB.replace('loss": abs', 'loss": 1 + abs'))
    tune("task: [b], x: [2]")
    with pytest.raises(UsageError, match=r"redone for \(task: a\).*only the other groups.*: \(task: b\)"):
        final()
    assert settings_of(final("seed: [7], task: [b]")) == [("b", 2)]


def test_a_grid_never_tunes_a_key_that_is_not_a_number(tuned, capsys):
    tune("task: [a, b], x: [1, 2], steps: [5]", per="steps")
    errors = capsys.readouterr().err
    rows = [line.split() for line in errors.splitlines()]
    assert ["5", "a", "2", "0", "x:", "1"] in rows and ["5", "b", "2", "2", "x:", "2"] in rows
    assert "leaves out" not in errors
    with pytest.raises(UsageError, match=r"add task to the tuning's --per.*--search 'task: choice\("):
        final()
    tune("steps: [5]", per="steps", search="task: choice(a, b), x: [1, 2]", samples=4)
    assert settings_of(final()) == [("a", 1)]


def test_the_words_of_a_groups_own_case_and_those_drawn_at_random_are_no_obstacle(tuned):
    tune("x: [1, 2]", case=["task: a, name: sgd", "task: b, name: adam"], hparams=None, output_dir="cases")
    assert [run.hparams["name"] for run in final(winners="cases")] == ["sgd", "adam"]
    runs = tune("x: [1]", per=(), random="task: choice(a, b)", samples=6, output_dir="drawn")
    assert len(runs) == 2 and settings_of(final(winners="drawn")) == [("a", 1)]


def test_of_several_tunings_in_a_folder_one_must_be_named(tuned):
    tune("task: [a], x: [3]", hparams="steps: 9")
    with pytest.raises(UsageError, match="holds 2 tunings") as refusal:
        final()
    lines = str(refusal.value).splitlines()
    file = lines[next(row for row, line in enumerate(lines) if "steps: 9" in line) - 1].split()[-1]
    assert [run.metrics["got"] for run in final(winners=file)] == [" 9 3"]


def test_the_winners_of_another_method_stay_and_those_of_a_value_that_was_not_yet_tuned_do_not(tuned):
    for name, steps in (("sgd", [1]), ("adam", [1]), ("sgd", [0, 1])):
        tune(f"task: [a], x: [1], name: [{name}], steps: {steps}", hparams=None, output_dir=name)
        final(winners=name)
    runs = launcher.load_runs("final")
    assert [run.metrics["got"] for run in runs.where(superseded=True)] == ["sgd 1 3"] and len(runs) == 3


def test_a_group_that_is_spelled_in_another_way_has_one_winner(project):
    project.write("job.py", "def f(rate: float, x): return {'loss': x}")
    for grid in ("rate: [1], x: [2]", "rate: [1.0], x: [1, 2]"):
        tune(grid, per="rate", hparams=None, gin_files=())
    assert [run.hparams["x"] for run in final()] == [1]


def test_fields_gin_files_and_other_seeds(project, record):
    job = """
        import dataclasses
        @dataclasses.dataclass
        class Config:
            task: str = "a"
            lr: float = 0
            seed: int = 0
        def f(cfg=Config(), depth=0):
            return {"loss": cfg.lr + depth}
    """
    project.write("job.py", job)
    project.write("deep.gin", "f.depth = 9")
    project.write("flat.gin", "f.depth = 1")
    search = {"search": "cfg.lr: [1, 2], gin_file: choice(deep.gin, flat.gin)", "samples": 4}
    tune("cfg.task: [b], cfg.seed: [3]", per="cfg.task", hparams=None, gin_files=(), **search)
    with pytest.raises(UsageError, match="the tuning ran with cfg.seed 3"):
        final("seed: [7], cfg.seed: [3]")
    [run] = final("seed: [7], cfg.seed: [7]")
    assert run.metrics["loss"] == 2 and record(run)["tuned"] == ["f.cfg.lr", "gin_file"]


def test_a_group_may_come_from_the_parents_and_its_winner_builds_on_them(project):
    job = """
        import launcher
        def pretrain(task="a", seed=0): return {"best": {"a": 1, "b": 2}[task]}
        def f(x=0): return {"loss": abs(x - launcher.current_run().parent.metrics["best"])}
    """
    project.write("job.py", job)
    parents = launcher.sweep("job.py:pretrain", grid="task: [a, b]", output_dir="base", workers=1)
    for per, space in (
        ("task", {"grid": (), "search": "x: [1, 2]", "samples": 2}),
        ("parent", {"grid": "x: [1, 2]"}),
    ):
        tune(parent="base", per=per, hparams=None, gin_files=(), **space)
        runs = final()
        assert sorted((run.parent.id, run.hparams["x"]) for run in runs) == sorted(
            (run.id, run.metrics["best"]) for run in parents
        )
        assert settings_of(final(parent=parents[1])) == [("b", 2)]
    launcher.remove(launcher.load_runs("tune").where(task="a"))
    assert settings_of(final(parent=parents[1], dry_run=True)) == [("b", 2)]
    tune("x: [2]", parent="base", per=(), hparams=None, gin_files=())
    with pytest.raises(UsageError, match="add parent to the tuning's --per"):
        final()


def test_parents_rank_by_their_settings_mean_and_a_child_keeps_the_seed_unless_it_branches(project):
    job = """
        def f(x=0, seed=0):
            return {"loss": [[0, 9], [2, 3], [1, None]][x][seed % 2] + 0}
    """
    project.write("job.py", job)
    launcher.sweep("job.py:f", grid="x: range(3), seed: range(2)", workers=1)
    order = [each.hparams for each in read_parents("runs", "out", sort=["loss"], top=3)]
    assert [(each["f.x"], each["seed"]) for each in order] == [(1, 0), (1, 1), (0, 0)]
    flags = "job.py:f", "--parent=runs", "--sort=loss", "--top=1", "--output_dir=out", "--hparams=seed: 4"
    for command in ("run", "sweep"):
        assert "--winners" in project.launcher(command, *flags, status=2).stderr
    assert not list(Path("out").glob("*/run.json"))
    project.launcher("run", *flags, "--branch")
    assert launcher.load_runs("out")[0].hparams["seed"] == 4


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.complex_numbers()),
    *(st.builds(Reference, st.text(), st.booleans()), st.builds(Macro, st.text())),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(st.text() | st.integers(), inner),
        st.builds(Typed, inner, st.text(), st.just(""), st.booleans()),
    ),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_a_stored_value_comes_back_as_it_was_given(value):
    assert repr(read_value(json.loads(json.dumps(stored_value(value), allow_nan=False)))) == repr(value)


def test_the_stored_formats_of_version_1_are_read(project):
    shutil.copytree(GOLDEN, project.path, dirs_exist_ok=True)
    assert settings_of(final(dry_run=True)) == [("a", 1), ("b", 4)]
    [former] = launcher.load_runs("final").where(superseded=True)
    assert former_winners(Path("final")) == {former.id} and former.hparams["x"] == 1
    [file] = tunings_in(Path("tune"))
    for text, message in (('{"format": 2}', "newer launcher"), ("[", "is damaged")):
        file.write_text(text)
        with pytest.raises(UsageError, match=message):
            read_tuning(file)


def test_a_tuning_and_its_winners_may_be_in_an_object_store(project, s3_url):
    project.write("job.py", JOB)
    for x in (2, 4):
        tune(f"task: [b], x: [2, {x}]", output_dir=f"{s3_url}/tune", gin_files=())
        assert settings_of(final(winners=f"{s3_url}/tune", output_dir=f"{s3_url}/final")) == [("b", x)]
    assert settings_of(launcher.load_runs(f"{s3_url}/final").where(superseded=True)) == [("b", 2)]

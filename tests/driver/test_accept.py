"""`accept`: which runs `--check` tries, and which attempts and files an acceptance covers."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import pytest

import launcher
from launcher.driver.upkeep.check import to_check, traits_of
from launcher.runs.record import Basis, CodeSummary, Record, RecordedJob, read_record, write_record
from launcher.runs.run import Run
from launcher.runs.stale.staleness import Staleness

RESUMING = """
    import os, launcher

    def train():
        state = launcher.current_run().dir / "state"
        if state.exists():
            return {"resumed": 1, "size": 1 + 1}
        state.touch()
        size = 1 + 1
        if os.path.exists("stop"):
            raise KeyboardInterrupt
        return {"resumed": 0, "size": size}
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (path := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(path))
    return path


def edit(file, old, new):
    assert old in (text := Path(file).read_text())
    Path(file).write_text(text.replace(old, new))


def changes(folder):
    return Staleness().changes(folder, read_record(folder))


def made_up(hparams, job="train.py:train", code="a", status="done", **fields):
    record = Record(
        id="", job=RecordedJob(job), hparams=hparams, code=CodeSummary(code), status=status, **fields
    )
    return Run(Path(), record)


def chosen_of(runs, least=1):
    return to_check(traits_of(dict.fromkeys(runs, ["train.py"])), least)


def test_a_grid_is_covered_by_as_many_runs_as_its_longest_axis_of_words():
    grid = itertools.product(["adam", "lion", "sgd"], ["a", "b", "c"], [True, False], [0.1, 1], range(5))
    runs = [
        made_up({"f.opt": a, "f.args": {"task": b, "lr": d}, "f.bias": c, "seed": e})
        for a, b, c, d, e in grid
    ]
    chosen = chosen_of(runs)
    assert len(chosen) == 3
    assert [len({run.hparams[key] for run in chosen}) for key in ("opt", "task", "bias")] == [3, 3, 2]
    assert len(set(chosen_of(runs, 7))) == 7 and len(chosen_of(runs[:2], 7)) == 2


@pytest.mark.parametrize("seed", range(20))
def test_every_value_that_is_no_number_is_tried_for_each_job_and_version(seed):
    def seen(runs):
        return {
            (
                record.job.name,
                record.code.fingerprint,
                key,
                "number" if type(value) in (int, float) else repr(value),
            )
            for record in (run._record for run in runs)
            for key, value in {
                "a": "unbound",
                "b": "unbound",
                **record.hparams,
                "gin": record.gin_files,
            }.items()
        }

    draw = random.Random(seed)
    values = [0, 1, 0.5, True, False, None, "x", "@f", [1], [2]]
    runs = [
        made_up(
            {key: draw.choice(values) for key in "ab" if draw.random() < 0.8},
            draw.choice(["a:f", "b:f"]),
            draw.choice("vw"),
            draw.choice(["done", "pruned"]),
            gin_files=draw.choice([(), ("x.gin",), ("y.gin",)]),
        )
        for _ in range(100)
    ]
    assert seen(chosen := chosen_of(runs)) == seen(runs) and len(chosen) < 70


def test_a_run_that_was_pruned_or_diverged_is_tried_only_if_no_other_is_like_it():
    weak = [made_up({"m": "a"}, status="pruned"), made_up({"m": "a"}, non_finite=["loss"])]
    sound, alone = made_up({"m": "a"}), made_up({"m": "b"}, status="pruned")
    assert chosen_of([*weak, sound, alone]) == [sound, alone]


def test_a_check_of_one_run_still_finds_the_method_that_changed(project, scratch):
    project.write("train.py", "def train(method='a'):\n    return {'acc': {'a': 1, 'b': 1}[method]}")
    first, second = (launcher.run("train.py:train", {"method": method}) for method in "ab")
    edit("train.py", "'b': 1", "'b': 2")
    with pytest.raises(ValueError, match=f"(?s)run {second.id} does not give the same.*acc: 1 -> 2"):
        launcher.accept("runs", check=1)
    assert changes(first.dir) == changes(second.dir) == ["train.py"]
    assert [path.name for path in scratch.glob("*/[!.]*")] == [second.id]


def test_a_check_can_ignore_timings_and_takes_in_the_files_that_it_loaded(project, scratch):
    project.write(
        "train.py", "import os\ndef train():\n    size = 1\n    return {'size': size, 't,s': os.getpid()}"
    )
    run = launcher.run("train.py:train")
    project.write("sizes.py", "size = 1")
    edit("train.py", "size = 1", "from sizes import size")
    assert launcher.accept("runs", check=1, ignore=["t,s"]) == 1
    assert not changes(run.dir) and not list(scratch.iterdir())
    edit("sizes.py", "1", "2")
    assert changes(run.dir) == ["sizes.py"]
    assert launcher.accept("runs") == 1
    edit("sizes.py", "2", "3")
    assert changes(run.dir) == ["sizes.py"]


def test_changed_data_is_accepted_with_the_files_that_the_check_read(project, capsys):
    project.write("train.py", "def train():\n    return int(open(open('which.txt').read().strip()).read())")
    for name, text in {"which.txt": "old.txt", "old.txt": "1", "new.txt": "01"}.items():
        project.write(name, text)
    run = launcher.run("train.py:train")
    project.write("which.txt", "new.txt\n")
    assert launcher.accept("runs", check=1) == 1 and not changes(run.dir)
    assert "Changed: which.txt" in capsys.readouterr().err
    project.write("new.txt", "222")
    assert changes(run.dir) == ["new.txt"]


def test_an_edit_during_the_check_accepts_nothing(project):
    project.write("sizes.py", "size = 1")
    project.write("train.py", "def train():\n    from sizes import size\n    return size")
    run = launcher.run("train.py:train")
    edit("train.py", "    from", "    open('sizes.py', 'a').write('; other = 2')\n    from")
    with pytest.raises(ValueError, match="sizes.py changed during --check"):
        launcher.accept("runs", check=1)
    assert not read_record(run.dir).accepted


def test_a_function_that_only_this_process_has_is_checked_here(project):
    def make(sizes):
        def train():
            return sizes[0]

        return train

    launcher.run(make([1, 2]))
    assert launcher.accept("runs", check=1, job=make([1, 3])) == 1
    with pytest.raises(ValueError, match="does not give the same"):
        launcher.accept("runs", check=1, job=make([2, 3]))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ignore": "time"}, "Add --check"),
        ({"check": 1, "ignore": 5}, "give the name"),
        ({"check": True}, "least number"),
        ({"check": 1, "undo": True}, "nothing to --check"),
    ],
)
def test_options_that_make_no_sense_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        launcher.accept("runs", **keywords)


def interrupted(project, *hparams):
    stop = project.write("stop", "")
    with pytest.raises(KeyboardInterrupt):
        launcher.run("train.py:train", *hparams)
    stop.unlink()


@pytest.mark.parametrize("has_result", [False, True])
@pytest.mark.parametrize("status", ["interrupted", "failed", "running"])
def test_an_unfinished_attempt_is_accepted_and_resumes(project, has_result, status):
    project.write("train.py", RESUMING)
    if has_result:
        launcher.run("train.py:train")
    interrupted(project)
    [folder] = Path("runs").glob("[!.]*")
    write_record(folder, replace(read_record(folder), status=status))
    attempts = [folder, *folder.glob("previous/*")]
    edit("train.py", "1 + 1", "2")
    assert launcher.accept("runs") == 1 and not any(map(changes, attempts))
    assert launcher.accept("runs", undo=True) == 1 and all(map(changes, attempts))
    launcher.accept(folder)
    assert launcher.run("train.py:train").metrics["resumed"] and not changes(folder)
    assert not list(folder.glob("previous/*/.lock"))


def test_a_check_leaves_an_unfinished_run_that_no_finished_one_is_like(project, capsys):
    project.write("train.py", RESUMING.replace("train()", "train(method='a', seed=0)"))
    launcher.run("train.py:train", "method: a")
    interrupted(project, "method: a, seed: 1")
    interrupted(project, "method: b")
    edit("train.py", "1 + 1", "2")
    assert launcher.accept("runs", check=1) == 2 and "no finished run is like it" in capsys.readouterr().err
    assert [run.hparams["method"] for run in launcher.load_runs("runs") if changes(run.dir)] == ["b"]


def test_an_acceptance_holds_the_files_of_the_attempts_that_were_resumed(project):
    project.write("train.py", "def train():\n    return 1 + 1")
    project.write("setup_data.py", "size = 1")
    [run] = launcher.sweep("train.py:train", workers=1)
    earlier = Basis(replace(run._record.code, fingerprint="0", files={"setup_data.py": "0"}))
    write_record(run.dir, replace(run._record, resumed=(earlier,)))
    edit("train.py", "1 + 1", "2")
    launcher.accept(run)
    assert set(read_record(run.dir).accepted.code.files) == {"setup_data.py", "train.py"}


def test_accepting_a_parent_leaves_its_children_current(project):
    project.write("train.py", "def train():\n    return 1 + 1")
    project.write("test.py", "def test():\n    return 1")
    parent = launcher.run("train.py:train")
    child = launcher.run("test.py:test", output_dir="tests", parent=parent)
    edit("train.py", "1 + 1", "2")
    assert launcher.accept("tests") == 0 and launcher.accept("runs") == 1 and not changes(child.dir)

import contextlib
import fcntl
import json
import math
import os
import pty
import shutil
import statistics
import struct
import subprocess
import termios

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import load_runs
from launcher.analysis.tables.fields import Field, Listing
from launcher.analysis.tables.render import print_summary, table_text
from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.locks import try_lock
from launcher.storage.files.paths import as_path
from launcher.study.where import parse_conditions

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def test_the_table_has_what_varies_the_status_and_the_results(study):
    for lr in (0.1, 0.01):
        study.add({"lr": lr, "steps": 5}, {"loss": lr / 3, "eval": {"acc": 1}, "curve": [1.0, 2.0]})
    assert [row[1:] for row in study.cli("ls").rows] == [
        ["status", "lr", "loss", "eval/acc"],
        ["done", "0.01", "0.003333", "1"],
        ["done", "0.1", "0.03333", "1"],
    ]
    assert study.cli("ls", "--columns", "steps,loss").rows[0] == ["id", "status", "steps", "loss"]


def test_settings_that_differ_never_look_alike(study):
    for lr, tag in [(0.1, 1), (0.1 + 1e-10, "1"), (0.2, True)]:
        study.add({"lr": lr, "tag": tag})
    assert [row[2:] for row in study.cli("ls").rows[1:]] == [
        ["0.1", "1"],
        ["0.1000000001", "'1'"],
        ["0.2", "True"],
    ]


@pytest.mark.parametrize(("sort", "sound"), [("loss", [1, 2, 6, 5]), ("-loss", [5, 6, 2, 1])])
def test_flawed_runs_are_marked_and_rank_last_either_way_without_a_finite_final_value(flawed, sort, sound):
    assert flawed.listed("lr", f"--sort={sort}") == [*sound, 4, 3]
    assert flawed.listed("lr", f"--sort={sort}", "--top=1") == sound[:1]
    assert "6 runs: 2 done, 1 done (stale), 2 done (non-finite), 1 failed." in flawed.cli("ls").out


def test_later_sort_names_break_ties(study):
    for width, loss in [(1, 0.2), (1, 0.1), (2, 0.4), (2, 0.3)]:
        study.add({"width": width, "lr": -loss}, {"loss": loss})
    assert study.listed("loss", "--sort=-width,loss") == [0.3, 0.4, 0.1, 0.2]


@pytest.mark.parametrize(
    ("where", "seeds"),
    [
        ("lr < 0.01, opt: adam", [0]),
        ("lr <= 1e-3", [0, 1]),
        ("lr: 1e-3", [1]),
        ("lr: 0.0316228", [2]),
        ("lr <= 0.0316228, lr >= 0.0316228", [2]),
        ("train.lr>1e-4,loss<2", [1]),
        ("opt != adam", [1]),
        ("opt == 'a, b < c'", [1]),
        ("seed: [0, 2]", [0, 2]),
        ("seed != (0, 2)", [1]),
        ("sizes: [1, 2]", [0]),
        ("sizes: [[1, 2], [2]]", [0, 2]),
        ("act: relu", [0]),
        ("act = @tanh", [1, 2]),
        ("version: 1.10", [0]),
        ("flag: true", [0]),
        ("flag: 1", [1]),
        ("flag: None", [2]),
        ("status: failed", [2]),
        ("job: train, stale: false", [0, 1, 2]),
        ("loss >= 0", [0, 1]),
        ("opt: __import__('os').getcwd()", []),
    ],
)
def test_where_selects(study, where, seeds):
    names = ("seed", "lr", "opt", "sizes", "act", "version", "flag")
    points = [
        (0, 1e-4, "adam", [1, 2], "@nn.relu", "1.10", True),
        (1, 0.0010000000000000002, "a, b < c", [1], "@tanh", "1.1", 1),
        (2, 10**-1.5, "adam", [2], "@tanh", "2", None),
    ]
    for point in points:
        done = point[0] < 2
        study.add(
            dict(zip(names, point, strict=True)),
            metrics={"loss": point[0]} if done else {},
            status="done" if done else "failed",
        )
    assert sorted(study.listed("seed", "--where", where)) == seeds


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--where=lr"], "not a condition"),
        (["--where=lr <"], "not a condition"),
        (["--where=lr > 0 and lr < 1"], "Separate them with commas"),
        (["--where=lr => 1"], "not one condition"),
        (["--where=0 < lr < 1"], "not one condition"),
        (["--where=lr < fast"], "cannot tell whether lr < 'fast'"),
        (["--where=opt < 3"], "Its values are adam"),
        (["--where=lr: [1, 2"], "never closed"),
        (["--where=los < 1"], "Did you mean 'loss'"),
        (["--where=status: stale"], "stale: true"),
        (["--where=b1: 0.9"], "Write 'a.b1' or 'b.b1'"),
        (["--sort=acuracy"], "no hparam or metric 'acuracy'"),
        (["--over=loss"], "'loss' is not an hparam"),
        (["--over=seed", "--columns=id"], "has no mean"),
        (["--top=0"], "top"),
        (["nowhere"], "nowhere is not a folder"),
        (["runs", "loss"], "expected one folder"),
    ],
)
def test_a_mistake_is_explained(study, args, message):
    study.add({"lr": 0.1, "opt": "adam", "a.b1": 0.9, "b.b1": 0.8}, metrics={"loss": 1.0})
    output = study.cli("ls", *args, status=2)
    assert message in output.err
    assert not output.out


@QUICK
@given(
    st.lists(
        st.one_of(st.integers(), st.floats(allow_nan=False), st.text(st.characters(codec="ascii"))),
        min_size=1,
        max_size=3,
    )
)
def test_any_written_values_come_back_from_conditions(values):
    text = ", ".join(f"k{index} != {json.dumps(value)}" for index, value in enumerate(values))
    assert [untyped(condition.wanted) for condition in parse_conditions(text, "--where")] == values


@QUICK
@given(st.text("ab1.,:<>=![](){}'\" \n@%-#", max_size=14))
def test_any_text_is_conditions_or_a_usage_error(text):
    with contextlib.suppress(UsageError):
        assert all(each.operator in (":", "!=", "<", "<=", ">", ">=") for each in parse_conditions(text, "w"))


def test_over_gives_the_mean_deviation_and_count_and_shows_lost_seeds(study):
    losses = [0.5, 0.6, 1.0]
    for seed, loss in enumerate(losses):
        study.add({"lr": 1, "seed": seed}, {"loss": loss})
        study.add(
            {"lr": 2, "seed": seed},
            {"loss": seed / 10} if seed else None,
            status="done" if seed else "failed",
        )
        study.add({"lr": 3, "seed": seed}, {"loss": seed / 5 or math.nan})
    study.add({"lr": 4}, {"loss": 0.8})
    rows = study.cli("ls", "--over=seed", "--sort=loss", "--format=json").json
    assert [(row["lr"], row["count"], row["notes"]) for row in rows] == [
        (1, 3, None),
        (4, 1, "2 missing"),
        (2, 2, "1 failed"),
        (3, 2, "1 non-finite"),
    ]
    assert rows[0]["loss_mean"] == pytest.approx(statistics.mean(losses), rel=1e-15)
    assert rows[0]["loss_std"] == pytest.approx(statistics.stdev(losses), rel=1e-15)
    assert rows[1]["loss_std"] is None
    assert study.cli("ls", "--over=seed").rows[2] == ["2", "2/3", "0.15", "±", "0.071", "1", "failed"]


def test_an_unbound_key_has_its_recorded_default_and_counts_as_one_seed(study):
    study.add({}, {"loss": 1.0}, defaults={"train.lr": 0.01}, started="2030-01-02")
    study.add({"lr": 0.01}, {"loss": 3.0}, started="2030-01-01")
    study.add({"lr": 0.1}, {"loss": 2.0})
    assert sorted(study.listed("loss", "--where=lr < 0.05")) == [1.0, 3.0]
    assert study.listed("loss_mean", "--over=seed") == [1.0, 2.0]


def test_an_unbound_scoped_key_has_the_value_of_the_outer_scope(study):
    study.add({"opt.b1": 0.5})
    study.add({"opt.b1": 0.5, "eval/opt.b1": 0.9})
    assert study.listed("eval/opt.b1") == [0.5, 0.9]


def test_a_macro_and_the_parameters_bound_to_it_are_one_column(study):
    for seed, lr in enumerate((0.1, 0.2)):
        study.add(
            {"%LR": lr, "lr": "%LR", "opt.rate": "%LR", "data.key": "%seed", "seed": seed}, {"loss": lr}
        )
    assert study.cli("ls", "--sort=lr").rows[0] == ["id", "status", "LR", "seed", "loss"]
    assert study.listed("loss", "--where=opt.rate: 0.2") == [0.2]
    assert study.listed("count", "--over=lr,seed") == [2]


def test_a_key_bound_through_a_macro_in_some_runs_only_is_still_one_column(study):
    study.add({"%lr": 0.1, "lr": "%lr"})
    study.add({"lr": 0.2})
    assert [row[2:] for row in study.cli("ls").rows] == [["train.lr"], ["0.1"], ["0.2"]]
    assert study.listed("train.lr", "--where=lr > 0") == [0.1, 0.2]


def test_two_jobs_share_a_folder(study):
    study.add({"lr": 0.5, "depth": 2}, job="other.py:fit")
    study.add({"lr": 0.1})
    study.add({"lr": 0.2})
    assert study.cli("ls").rows[0] == ["id", "status", "job", "train.lr"]
    assert study.listed("lr", "--where=lr > 0.1, job: train.py:train") == [0.2]


def test_csv_and_json_keep_every_digit(study):
    study.add({"lr": 0.1 + 0.2, "sizes": [1, 2]}, {"loss": -1 / 3, "big": 2**62 + 1, "bad": -math.inf})
    (row,) = study.cli("ls", "--format=csv").csv
    assert (float(row["lr"]), float(row["loss"]), int(row["big"])) == (0.1 + 0.2, -1 / 3, 2**62 + 1)
    assert (json.loads(row["sizes"]), float(row["bad"]), row["non_finite"]) == ([1, 2], -math.inf, "True")
    (row,) = study.cli("ls", "--format=json").json
    assert (row["lr"], row["loss"], row["big"], row["bad"]) == (
        0.1 + 0.2,
        -1 / 3,
        2**62 + 1,
        {"$float": "-inf"},
    )


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@relu", "\t=1", "\r=1", " =1"])
def test_csv_keeps_formulas_as_text(study, text):
    study.add({"note": text, "inner": f"a\r{text}"}, metrics={text: 1})
    (row,) = study.cli("ls", "--format=csv").csv
    assert (row["note"], row["inner"], row[f"'{text}"]) == (f"'{text}", f"a\r{text}", "1")
    assert study.listed("note") == [text]


def test_control_characters_do_not_reach_the_terminal(study):
    study.add({"note": "a\x1b[2J\nb"})
    study.add({"note": "c"})
    assert study.cli("ls").rows[1][2:] == [r"a\x1b[2J\nb"]


def test_the_table_fits_a_terminal_and_keeps_the_sorted_column(study):
    for index in range(2):
        study.add({"path": f"/data/{'long/' * 20}{index}"}, {f"metric_{n}": n + index / 7 for n in range(12)})
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 72, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    subprocess.run(["launcher", "ls", "--sort=metric_11"], stdout=terminal, env=environment, check=True)
    os.close(terminal)
    data = b""
    with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            data += chunk
    lines = data.decode().splitlines()
    assert max(map(len, lines)) <= 72
    assert lines[0].split()[-1] == "metric_11"
    assert "long/0" in lines[1]
    assert any(line.startswith("No room for") for line in lines)
    assert f"/data/{'long/' * 20}1" in study.cli("ls").out


@QUICK
@given(st.integers(10, 120), st.lists(st.text("a 語\n", max_size=50), max_size=8))
def test_any_table_fits_any_width(width, texts):
    fields = [Field("id", ["0" * 16], "id", True), *(Field("c", [text], "setting") for text in texts)]
    lines = table_text(Listing(fields, 1, "1 run"), width).splitlines()
    assert max(len(line) + line.count("語") for line in lines) <= width


def test_a_sweeps_summary_is_cut_and_says_so(study, tmp_path):
    for seed in range(5):
        study.add({"seed": seed}, metrics={"loss": seed / 2, "name": "é"})
    with open(tmp_path / "log", "w", encoding="utf-8") as file:
        print_summary(load_runs(), file, limit=2)
    lines = (tmp_path / "log").read_text("utf-8").splitlines()
    assert [line.split()[2:4] for line in lines[:4]] == [["seed", "loss"], ["0", "0"], ["1", "0.5"], []]
    assert "first 2 of 5" in lines[-1]


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"format": 1, "id"',
        b"[]",
        b"\xff\xfe\x00",
        {"format": 4},
        {"status": "pruned"},
        {"job": {}},
        {"code": {"files": 1}},
        {"error": "x"},
        {"parent": {"id": "0"}},
        {"accepted": {"code": 1}},
        {"defaults": []},
        {"format": 1, "swept": 1},
        None,
    ],
)
def test_a_damaged_run_is_reported_and_skipped(study, damage):
    study.add({"lr": 1}, {"loss": 1.0})
    record = study.add({"lr": 2}, {"loss": 1.0}) / "run.json"
    if damage is None:
        record.unlink()
    else:
        record.write_bytes(
            json.dumps(json.loads(record.read_text()) | damage).encode()
            if isinstance(damage, dict)
            else damage
        )
    output = study.cli("ls", "--format=json")
    assert [row["lr"] for row in output.json] == [1]
    assert str(record.parent) in output.err
    with pytest.warns(UserWarning, match=record.parent.name):
        assert len(load_runs()) == 1


def test_stray_files_and_starting_runs_are_ignored(study):
    folder = study.add({"lr": 1})
    shutil.copytree(folder, study.dir / f"{folder.name} copy")
    (study.dir / "notes.txt").touch()
    (study.dir / ("a" * 16)).touch()
    (study.dir / ("b" * 16)).mkdir()
    output = study.cli("ls", "--format=json")
    assert ([row["id"] for row in output.json], output.err) == ([folder.name], "")
    assert study.listed("id", folder) == [folder.name]


def test_a_sweep_can_be_watched_before_any_run_has_finished(study):
    study.dir.mkdir()
    assert study.cli("ls", "--sort=loss").out == "No runs.\n"
    assert study.cli("ls", "--format=json", "--over=seed").json == []
    with try_lock(study.add({"lr": 1}, status="running") / ".lock"):
        study.add({"lr": 2}, status="running")
        assert study.listed("status", "--sort=loss") == ["running", "killed"]


def test_a_copy_without_the_code_is_not_stale(study, tmp_path):
    study.add({"lr": 1}, {"loss": 1.0})
    copy = shutil.copytree(study.dir, tmp_path / "copy")
    study.source.unlink()
    assert study.listed("stale", copy) == [False]


def test_reading_imports_no_jax_and_ls_nothing_heavy(study, project):
    name = study.add({"lr": 1}, {"loss": 1.0, "curve": np.ones(3)}).name
    script = f"""
import sys
from launcher.cli.app import _exit_status
assert _exit_status(["ls", "--where=lr < 2", "--over=seed"], None) == 0
assert not {{"numpy", "h5py", "pandas", "gin", "rich"}} & sys.modules.keys()
for args in (["show", "{name}"], ["diff", "{name}", "{name}"], ["plot"]):
    assert _exit_status(args, None) == 0
import launcher
launcher.load_runs().to_xarray("curve")
assert not {{"jax", "gin"}} & sys.modules.keys()
"""
    project.python("-c", script)


def test_a_study_on_an_object_store_reads_like_a_local_one(study, s3_url):
    folders = [study.add({"lr": lr}, {"loss": lr, "curve": [lr, 0.0]}) for lr in (0.1, 0.2)]
    (study.add({"lr": 3}, status="failed") / "log.txt").write_text("the last words\n")
    for file in study.dir.rglob("*"):
        if file.is_file():
            write_bytes(as_path(s3_url) / str(file.relative_to(study.dir)), file.read_bytes())
    assert study.cli("ls", s3_url).out == study.cli("ls").out
    runs = load_runs(s3_url)
    assert runs.to_xarray("curve").sel(lr=0.2).values.tolist() == [0.2, 0.0]
    assert "the last words" in study.cli("show", runs[2].id[:6], "--output_dir", s3_url).out
    assert "loss: 0.1 -> 0.2" in study.cli("diff", *(f"{s3_url}/{folder.name}" for folder in folders)).out


def test_a_bare_key_means_the_jobs_own_parameter_as_it_did_in_the_sweep(study):
    for lr in (1, 2):
        study.add({"lr": lr, "opt.lr": 3 - lr})
    assert study.listed("opt.lr", "--where=lr: 1") == [2]
    assert study.listed("lr", "--sort=-lr") == [2, 1]


def test_a_failed_run_is_not_first_among_its_kind_nor_the_fastest(study):
    study.add({"opt": "a", "seed": 0}, log=[{"loss": 0.1}], status="failed", seconds=1.0)
    study.add({"opt": "a", "seed": 1}, {"loss": 0.9}, seconds=9.0)
    study.add({"opt": "b", "seed": 2}, {"loss": 0.5}, seconds=5.0)
    assert study.listed("seed", "--sort=opt,loss") == [1, 0, 2]
    assert study.listed("seed", "--sort=seconds") == [2, 1, 0]


def test_a_typed_number_is_never_taken_for_its_rounding(study):
    study.add({"gamma": 0.9})
    study.add({"gamma": 0.9999999})
    assert [row[2] for row in study.cli("ls").rows[1:]] == ["0.9", "0.9999999"]
    assert study.listed("gamma", "--where=gamma < 1") == [0.9, 0.9999999]
    assert study.listed("gamma", "--where=gamma: 1") == []


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([-12345.61, -12345.48], ["-12345.61", "-12345.48"]),
        ([0.99991, 0.99998, 0.99999, 0.1], ["0.99991", "0.99998", "0.99999", "0.1"]),
        ([123456.7, 0.123456], ["123457", "0.1235"]),
    ],
)
def test_results_get_the_digits_that_tell_them_apart(values, texts):
    assert table_text(Listing([Field("elbo", values, "result")], 0, "")).split()[1:-1] == texts


def test_text_among_numbers_is_refused_unless_some_run_has_text(study):
    study.add({"clip": 1, "seed": 0})
    study.add({"clip": "auto", "seed": 1}, status="failed", error={"type": "KeyError", "message": "x"})
    assert "'range(2)' is text" in study.cli("ls", "--where=seed != range(2)", status=2).err
    assert study.listed("seed", "--where=seed: 0, clip: auto") == []
    assert study.listed("seed", "--where=error: KeyError") == [1]


def test_a_mean_that_lacks_a_run_says_so_and_does_not_win(study):
    for lr, seed, steps in [(1, 0, None), (1, 1, 10), (2, 0, 20), (2, 1, 30)]:
        study.add({"lr": lr, "seed": seed}, {"steps": steps})
    assert study.listed("notes", "--over=seed", "--sort=steps") == [None, "1 without steps"]
    top = study.cli("ls", "--over=seed", "--sort=steps", "--top=1", "--columns=steps")
    assert top.rows == [["lr", "count", "steps"], ["2", "2/2", "25", "±", "7.1"]]
    assert "rank after the others" in top.out
    assert "rank after" not in study.cli("ls", "--over=seed", "--sort=-steps").out


def test_no_seed_is_missing_because_another_job_has_more(study):
    study.add({"seed": 0})
    study.add({"seed": 1})
    study.add({"seed": 0}, job="train.py:evaluate")
    assert study.listed("notes", "--over=seed") == [None, None]


def test_a_run_does_not_get_the_default_of_a_function_that_it_never_called(study):
    for seed in range(5):
        study.add({"opt": "sgd", "seed": seed}, defaults={"train.steps": 5})
    study.add({"opt": "adam"}, defaults={"adam.b1": 0.9})
    study.add({"opt": "adam", "adam.b1": 0.5})
    assert study.listed("b1", "--sort=opt") == [0.5, 0.9, *[None] * 5]


def test_on_a_narrow_terminal_a_setting_outlasts_the_results_that_were_not_sorted_by():
    fields = [("lr", [1], "setting"), ("width", [8], "setting"), ("other", [1.0], "result")]
    table = Listing([*(Field(*each) for each in fields), Field("loss", [1.0], "result", True)], 1, "")
    assert table_text(table, 16).split()[:3] == ["lr", "width", "loss"]


def test_a_folder_of_studies_names_them(study):
    study.add({})
    assert "folders in it that do: runs." in study.cli("ls", ".").err

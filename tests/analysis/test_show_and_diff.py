import math
import shutil

import numpy as np
import pytest

from launcher.analysis.reports.compare import difference
from launcher.runs.code import Code


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_show_has_the_config_the_result_tree_and_the_provenance(study):
    folder = study.add(
        {"lr": 0.1},
        {"loss": np.float32(0.1), "params": [{"w": np.ones((2, 3), np.float16)}, {"w": np.ones(4, np.int8)}]},
        log=[{"step": step, "acc": step / 4} for step in (1, 2)],
        used="train.lr = 0.1\ntrain.steps = 5\n",
        unused=[{"key": "opt.b1", "reason": "opt was never called", "origin": "base.gin:3"}],
        unsaved={"model": "a function cannot be stored"},
        command=["launcher", "--hparams", "lr: 0.1"],
        git={"commit": "abc123", "dirty": True},
        packages={"jax": "0.10.2"},
    )
    study.edit_code()
    lines = words(study.cli("show", folder.name[:5]).out)
    start = lines.index("Results")
    assert lines[start + 1 : start + 7] == [
        "loss float32 0.1",
        "params/",
        "0/",
        "w float16[2, 3]",
        "1/",
        "w int8[4]",
    ]
    assert {
        "status done (stale)",
        "changed since train.py",
        "train.lr = 0.1",
        "train.steps = 5 # default",
        "opt.b1: opt was never called (from base.gin:3)",
        "model a function cannot be stored",
        "acc float64[2] steps 1 to 2, last 0.5",
        "command launcher --hparams 'lr: 0.1'",
        "git abc123, with uncommitted changes",
        "packages jax 0.10.2",
    } <= set(lines)


def test_show_ends_with_the_error_and_the_end_of_the_log(study):
    folder = study.add({}, status="failed", error={"type": "ValueError", "message": "too wide"})
    (folder / "log.txt").write_bytes(b"early\n" + b"noise\n" * 100_000 + b"10%\r99%\n\xff\x1b[2J last\n")
    lines = words(study.cli("show", folder).out)
    assert "ValueError: too wide" in lines
    assert lines[-2:] == ["99%", "\ufffd\\x1b[2J last"]
    assert "early" not in lines


def test_damaged_files_do_not_hide_the_rest(study):
    folder = study.add({"lr": 1}, {"loss": 0.5}, log=[{"acc": 1}])
    for name in ("results.h5", "metrics.h5"):
        (folder / name).write_bytes((folder / name).read_bytes()[:200])
    lines = words(study.cli("show", folder).out)
    assert sum("is truncated" in line for line in lines) == 2
    assert "loss 0.5" in lines
    text = study.cli("diff", folder, study.add({"lr": 2}, {"loss": 0.5})).out
    assert "train.lr: 1 -> 2" in text and "Cannot be compared" in text


def test_a_run_must_be_named_unambiguously(study):
    folder = study.add({})
    shutil.copytree(folder, study.dir / f"{folder.name[:3]}{'0' * 13}")
    assert "begins 2 ids" in study.cli("show", folder.name[:3], status=2).err
    assert "no run 'xyz'" in study.cli("diff", folder, "xyz", status=2).err
    assert "expected two runs" in study.cli("diff", folder, status=2).err
    assert "expected one run" in study.cli("show", status=2).err


def test_diff_lists_only_what_differs(study):
    first = study.add(
        {"steps": 5},
        {"loss": 1.0, "same": 1, "old": 1},
        defaults={"train.lr": 0.1},
        packages={"jax": "1", "numpy": "2", "rich": "3"},
        jax={"jax_enable_x64": False},
        devices=["cpu:0 cpu"],
        log=[{"step": step, "acc": 1.0} for step in (10, 20)],
    )
    study.source.write_text("def train():\n    return 2\n")
    second = study.add(
        {"steps": 5, "lr": 0.2},
        {"loss": 1.5, "same": 1},
        packages={"jax": "2", "numpy": "2"},
        jax={"jax_enable_x64": True},
        devices=["cpu:0 cpu"],
        log=[{"step": step, "acc": step / 10} for step in (10, 20)],
    )
    assert list(filter(None, words(study.cli("diff", first, second).out)))[2:] == [
        "Bindings",
        "train.lr: 0.1 -> 0.2",
        "Code",
        "train.py: changed",
        "@@ -1,2 +1,2 @@",
        "def train():",
        "- return 1",
        "+ return 2",
        "Versions",
        "jax: 1 -> 2",
        "JAX settings",
        "jax_enable_x64: False -> True",
        "Results",
        "loss: 1.0 -> 1.5, by 0.5 (relative 0.33)",
        "old: only in the first run",
        "acc (logged): 1 of 2 values differ, from step 20, by up to 1 (relative 0.5)",
    ]
    assert "identical (4 compared)" in study.cli("diff", first, first).out


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([1.0, math.nan, math.inf], [1.0, -math.nan, math.inf], None),
        (np.zeros((0, 2)), np.zeros((0, 2)), None),
        (0.0, -0.0, "0.0 -> -0.0, by 0 (relative 0)"),
        ([1.0, 2.0], [1.0, math.nan], "1 of 2 values differ, from [1], 1 in NaN or inf"),
        (1.0, np.nextafter(1.0, 2), "1.0 -> 1.0000000000000002, by 2.22e-16 (relative 2.2e-16)"),
        ([2**62], [2**62 + 1], "1 of 1 values differ, from [0], by up to 1 (relative 2.2e-19)"),
        (np.int8([-128]), np.int8([127]), "1 of 1 values differ, from [0], by up to 255 (relative 2)"),
        (1 + 1j, 1 + 2j, "(1+1j) -> (1+2j), by 1 (relative 0.45)"),
        (True, False, "True -> False"),
        (np.float32(1), np.float64(1), "float32 -> float64, with equal values"),
        ([1.0], [1.0, 1.0], "float64[1] -> float64[2]"),
        (np.array("a", object), np.array("b", object), "'a' -> 'b'"),
        (np.array("1", object), 1.0, "str -> float64"),
    ],
)
def test_every_bit_counts_in_a_comparison(old, new, expected):
    assert difference(np.asarray(old), np.asarray(new)) == expected


def test_a_value_from_an_outer_scope_is_not_called_a_default(study):
    run = study.add({"opt.lr": 3}, used="eval/opt.lr = 3\neval/opt.b1 = 0.9\n")
    defaults = [line for line in words(study.cli("show", run).out) if line.endswith("# default")]
    assert defaults == ["eval/opt.b1 = 0.9 # default"]


def test_logs_of_different_lengths_are_compared_where_they_overlap(study):
    short = study.add({"steps": 2}, {}, log=[{"a": 1.0, "b": 1.0}] * 2)
    long = study.add({"steps": 3}, {}, log=[{"a": 1.0, "b": 1.5}] * 3)
    text = study.cli("diff", short, long).out
    assert "a (logged): logged at other steps (2 -> 3 rows); at the 2 that both have, identical" in text
    assert "at the 2 that both have, 2 of 2 values differ, from step 0, by up to 0.5" in text


def test_a_script_in_a_renamed_folder_is_compared_with_itself(study):
    runs = []
    for name, text in [("old", b"x = 1"), ("new", b"x = 2")]:
        (code := Code("/", {f"{name}/train.py": text, f"{name}/model.py": b""})).keep(study.dir)
        runs.append(study.add({"name": name}, code=code.summary))
    text = study.cli("diff", *runs).out
    assert {"old/train.py: changed", "-x = 1", "+x = 2"} <= set(words(text)) and "model.py" not in text

"""Settings that plain JSON would write alike, from a real sweep to the tables."""

import json

import pytest

import launcher

JOB = """
    import gin

    @gin.configurable
    def relu(): pass

    def f(x=None, sizes=(1, 2), stamp="%W"):
        return {"got": "function" if callable(x) else repr(x), "loss": 1.0}
"""
RECEIVED = {
    "'%W'": "%W",
    "'%seed'": "%seed",
    "'@relu'": "@relu",
    "(1, '%W')": (1, "%W"),
    "[1, '%W']": [1, "%W"],
    "{1: a}": {1: "a"},
    "{'1': a}": {"1": "a"},
    "{1: b, '1': a}": {1: "b", "1": "a"},
    "{'$float': 'inf'}": {"$float": "inf"},
    "inf": float("inf"),
}


def test_each_setting_keeps_its_own_value_and_row(project, study):
    project.write("job.py", JOB)
    grid = f"x: [{', '.join(RECEIVED)}, %W, @relu]"
    project.launcher("sweep", "job.py:f", "--hparams=%W: 8", "--grid", grid, "--workers=1")
    runs = launcher.load_runs()
    by_result = {run.metrics["got"]: run for run in runs}
    for typed, value in {**RECEIVED, "8": 8}.items():
        assert by_result[repr(value)].hparams["x"] == value
        assert study.listed("got", "--where", f"x: {typed}") == [repr(value)]
    assert study.listed("got", "--where=x: @relu") == study.listed("got", "--where=x: relu") == ["function"]
    assert study.listed("got", "--where=got: \"'%W'\"") == ["'%W'"]
    assert [run.metrics["got"] for run in runs.where(x="%W")] == ["'%W'"]
    assert study.listed("count", "--over=seed") == [1] * 12
    assert len(set(runs.to_xarray("loss").x.values)) == 12
    assert (1, "%W") in runs.to_dataframe()["x"].tolist()
    assert {"%W", '[1, "%W"]'} <= {row["x"] for row in study.cli("ls", "--format=csv").csv}
    for first, second, change in [
        ("'%W'", "8", "'%W' -> 8"),
        ("'@relu'", "function", "'@relu' -> @relu"),
        ("(1, '%W')", "[1, '%W']", '(1, "%W") -> [1, "%W"]'),
        ("{1: 'a'}", "{'1': 'a'}", '{1: "a"} -> {"1": "a"}'),
    ]:
        assert f"f.x: {change}\n" in study.cli("diff", by_result[first].dir, by_result[second].dir).out
    assert "Identical" in project.launcher("rerun", by_result["(1, '%W')"].dir).stdout


def test_bytes_and_imaginary_numbers_are_not_their_text(project, study):
    project.write("job.py", JOB)
    values = [b"a", "b'a'", 2j, "2j"]
    runs = launcher.sweep("job.py:f", launcher.grid(x=values), workers=1)
    assert [run.metrics["got"] for run in runs] == list(map(repr, values))
    for value in values:
        assert [run.hparams["x"] for run in launcher.load_runs().where(x=value)] == [value]
    assert len({row[0] for row in study.cli("ls", "--over=seed").rows[1:]}) == len(runs)
    assert {"$bytes": "a"} in study.listed("x")


def test_a_default_is_the_same_setting_as_its_value_typed_out(project, study):
    project.write("job.py", JOB)
    points = [{}, {"sizes": [1, 2], "stamp": "%W", "seed": 1}, {"sizes": [3, 4]}]
    launcher.sweep("job.py:f", points, hparams={"%W": 8}, workers=1)
    rows = study.cli("ls", "--over=seed", "--format=json").json
    assert [(row["sizes"], row["stamp"], row["count"]) for row in rows] == [
        ([1, 2], "%W", 2),
        ([3, 4], "%W", 1),
    ]
    assert study.listed("seed", "--where=sizes: [1, 2]") == [0, 1]


def test_a_search_resumes_over_options_that_became_tuples(project):
    pytest.importorskip("optuna")
    keys = "abcdef"
    project.write("job.py", f"def f({', '.join(f'{key}=()' for key in keys)}): return {{'loss': 1.0}}")
    space = ", ".join(f"{key}: choice([1], [2], [3], ['%W'])" for key in keys)
    command = ["sweep", "job.py:f", "--search", space, "--samples=3", "--minimize=loss", "--workers=1"]
    project.launcher(*command)
    assert "$tuple" in json.loads((launcher.load_runs()[0].dir / "run.json").read_text())["hparams"]["f.a"]
    assert "3 settings so far, 0 more" in project.launcher(*command).stderr

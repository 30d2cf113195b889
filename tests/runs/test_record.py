"""How `run.json` is written, and how its older formats are read."""

import json
import math
import random
from dataclasses import fields, replace
from pathlib import Path

import pytest

from launcher.config.literals import recorded_value
from launcher.config.text.scalars import read_scalar
from launcher.config.values import Macro, Reference, Text, is_link, map_leaves
from launcher.runs.record import DamagedRecord, Record, RecordedJob, read_record, write_record
from launcher.runs.run import Run
from launcher.study.values import identity

GOLDEN = Path(__file__).parents[1] / "golden"
STORED = sorted(GOLDEN.rglob("run.json"))
RECORD = Record(id="0", job=RecordedJob("f"))
TAGS = ["$float", "$text", "$tuple", "$dict", "$bytes", "$complex", "$later"]
LEAVES = [
    *(None, True, False, 7, 2**70, 0.5, math.nan, math.inf, -math.inf, 2j, b"a", b"\xff\0"),
    *("", "7", "None", "nan", "2j", "b'a'", "é\ud800", "%W", "%seed", "@f", "@f()", "%", *TAGS),
    *(Macro("W"), Reference("f"), Reference("f", evaluate=True)),
]


def drawn(rng, depth, kinds=(list, tuple, dict, dict)):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAVES)
    kind, size = rng.choice(kinds), rng.choice([0, 1, 1, 2, 3])
    if kind is dict:
        keys = [rng.choice(TAGS) if rng.random() < 0.3 else drawn(rng, 1, [tuple]) for _ in range(size)]
        return {key: drawn(rng, depth - 1) for key in keys}
    return kind(drawn(rng, depth - 1, kinds) for _ in range(size))


def through_json(value):
    text = replace(RECORD, hparams={"f.x": recorded_value(value, str)}).to_json()
    return Record.from_json(text).hparams["f.x"]


def as_bound(leaf):
    if isinstance(leaf, Text):
        return leaf.text
    return read_scalar(leaf) if is_link(leaf) else leaf


def test_any_value_comes_back_as_it_was_and_is_taken_for_no_other():
    rng, seen = random.Random(0), {}
    for _ in range(3000):
        value = drawn(rng, 3)
        back = through_json(value)
        assert repr(map_leaves(as_bound, back)) == repr(value)
        assert seen.setdefault(identity(back), [value]) == [value]  # In a list, NaN equals itself.


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ([1, 0.5, None, True, "a%", "$HOME"], '[1, 0.5, null, true, "a%", "$HOME"]'),
        ({"a": {}, "$b": 1}, '{"a": {}, "$b": 1}'),
        ([Macro("W"), Reference("s/f", evaluate=True)], '["%W", "@s/f()"]'),
        (-math.inf, '{"$float": "-inf"}'),
        ("%W", '{"$text": "%W"}'),
        ("@f", '{"$text": "@f"}'),
        ((64, 64), '{"$tuple": [64, 64]}'),
        ({1: "a"}, '{"$dict": [[1, "a"]]}'),
        ({"%W": 1}, '{"$dict": [[{"$text": "%W"}, 1]]}'),
        ({"$float": "nan"}, '{"$dict": [["$float", "nan"]]}'),
        (b"a\xff", r'{"$bytes": "a\u00ff"}'),
        (2j, '{"$complex": [0.0, 2.0]}'),
    ],
)
@pytest.mark.parametrize("field", ["hparams", "defaults", "point"])
def test_a_value_is_written_so(tmp_path, field, value, written):
    record = replace(RECORD, **{field: {"f.x": recorded_value(value, str)}})
    write_record(tmp_path, record)
    assert f'"{field}": {{"f.x": {written}}}' in (tmp_path / "run.json").read_text()
    assert read_record(tmp_path) == record


def test_metrics_that_look_like_a_tag_are_kept(tmp_path):
    write_record(tmp_path, replace(RECORD, metrics={"$float": "nan"}))
    assert read_record(tmp_path).metrics == {"$float": "nan"}


def test_only_macros_are_followed(tmp_path):
    bound = {"%W": 8, "%T": Text("%W"), "f.x": ("%W", Text("%W"), {1: "%T"})}
    assert Run(tmp_path, replace(RECORD, hparams=bound)).hparams["x"] == (8, "%W", {1: "%W"})


@pytest.mark.parametrize(
    "tagged", [{"$float": "x"}, {"$text": 1}, {"$dict": [1]}, {"$dict": [[[], 1]]}, {"$bytes": "€"}]
)
def test_a_tag_with_the_wrong_content_is_damage(tagged):
    with pytest.raises(DamagedRecord):
        Record.from_json(json.dumps(json.loads(RECORD.to_json()) | {"hparams": {"f.x": tagged}}).encode())


def test_every_field_that_is_written_is_read():
    everything = replace(RECORD, prunable=True, last_step=1, processes=2)
    assert Record.from_json(everything.to_json()) == everything
    nulls = {each.name: None for each in fields(Record) if each.name != "unknown"}
    assert Record.from_json(json.dumps(nulls | json.loads(RECORD.to_json())).encode()) == RECORD


@pytest.mark.parametrize("file", STORED, ids=lambda file: str(file.parent.relative_to(GOLDEN)))
def test_a_stored_record_loses_nothing_when_it_is_written_again(file):
    stored = json.loads(file.read_text()) | {"added by hand": [1, {"a": None}]}
    record = Record.from_json(json.dumps(stored).encode())
    assert list(record.unknown) == ["added by hand"]
    assert Record.from_json(record.to_json()) == record
    written = json.loads(record.to_json())
    if "swept" in stored:
        assert list(written["point"]) == [key.replace("%seed", "seed") for key in stored.pop("swept")]
    assert {name: written.get(name) for name in stored} == stored | {"format": 3}


def test_an_older_record_gets_its_point_and_says_whether_it_could_be_pruned():
    stored = json.loads(next((GOLDEN / "pruned_v2").glob("*/run.json")).read_text())
    stored |= {"swept": ["gin_file", "f.x", "%seed", "f.seed"], "gin_files": ["a.gin"]}
    record = Record.from_json(json.dumps(stored).encode())
    assert (record.point, record.prunable) == ({"gin_file": ["a.gin"], "f.x": 1.0, "seed": 0}, True)
    assert not read_record(GOLDEN / "release_2/runs/2bcdbccea3e8b4e6").prunable

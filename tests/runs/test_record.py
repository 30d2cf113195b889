"""How values are written in `run.json`."""

import json
import math
import random

import pytest

from launcher.analysis.load.values import identity
from launcher.config.literals import recorded_value
from launcher.config.text.scalars import read_scalar
from launcher.config.values import Macro, Reference, Text, is_link, map_leaves
from launcher.runs.record import DamagedRecord, parse_record, read_record, to_json, write_record
from launcher.runs.run import Run

RECORD = {"format": 1, "id": "0", "status": "done", "job": {"name": "f"}, "metrics": {}, "code": {}}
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
    text = json.dumps({**RECORD, "hparams": to_json({"f.x": recorded_value(value, str)})}, allow_nan=False)
    return parse_record(text.encode(), "run.json")["hparams"]["f.x"]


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
def test_format_1_writes_a_value_so(tmp_path, value, written):
    record = {**RECORD, "hparams": {"f.x": recorded_value(value, str)}}
    write_record(tmp_path, record)
    assert f'"hparams": {{"f.x": {written}}}' in (tmp_path / "run.json").read_text()
    assert read_record(tmp_path) == record


def test_metrics_that_look_like_a_tag_are_kept(tmp_path):
    write_record(tmp_path, {**RECORD, "hparams": {}, "metrics": {"$float": "nan"}, "command": ("a", "b")})
    record = read_record(tmp_path)
    assert (record["metrics"], record["command"]) == ({"$float": "nan"}, ["a", "b"])


def test_only_macros_are_followed(tmp_path):
    bound = {"%W": 8, "%T": Text("%W"), "f.x": ("%W", Text("%W"), {1: "%T"})}
    assert Run(tmp_path, {**RECORD, "hparams": bound}).hparams["x"] == (8, "%W", {1: "%W"})


@pytest.mark.parametrize(
    "tagged", [{"$float": "x"}, {"$text": 1}, {"$dict": [1]}, {"$dict": [[[], 1]]}, {"$bytes": "€"}]
)
def test_a_tag_with_the_wrong_content_is_damage(tagged):
    with pytest.raises(DamagedRecord):
        parse_record(json.dumps({**RECORD, "hparams": {"f.x": tagged}}).encode(), "run.json")

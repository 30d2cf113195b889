import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config.text.parse import as_typed, parse_typed
from launcher.config.values import Macro, Reference, untyped
from launcher.errors import UsageError

CASES = [json.loads(line) for line in Path(__file__).with_name("hparams.jsonl").read_text().splitlines()]
MESSAGES = {
    "the stray 000": "stray 000",
    "the missing comma": "missing comma before 'steps:'",
    "the semicolon": "semicolon",
    "the open bracket": "bracket [ is never closed",
    "the curly quote": "curly quote",
    "the Unicode minus": "Unicode minus",
    "the stray brace": "stray }",
}
quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def parse_hparams(*arguments, **options):
    return untyped(parse_typed(*arguments, **options))


def error_of(text):
    with pytest.raises(UsageError) as raised:
        parse_hparams(text)
    return str(raised.value)


@pytest.mark.parametrize(
    "case", [case for case in CASES if "parses_to" in case], ids=lambda case: case["text"]
)
def test_text_parses_as_people_mean_it(case):
    assert repr(parse_hparams(case["text"])) == case["parses_to"]


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if "error_names" in case and "parameter" not in case],
    ids=lambda c: c["text"],
)
def test_a_mistake_is_named_and_underlined(case):
    message, excerpt, underline = error_of(case["text"]).splitlines()
    assert message.startswith("--hparams: ")
    assert MESSAGES.get(case["error_names"], case["error_names"]).lower() in message.lower()
    assert excerpt.strip() == case["text"] and set(underline.strip()) == {"^"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("act: @relu, opt: @a/b.adam()", {"act": Reference("relu"), "opt": Reference("a/b.adam", True)}),
        (
            "lr: %BASE, x: [{k: %A}, (@f,)]",
            {"lr": Macro("BASE"), "x": [{"k": Macro("A")}, (Reference("f"),)]},
        ),
        ("%LR: 1, a/b/train.lr: 2, x: '%A'", {"%LR": 1, "a/b/train.lr": 2, "x": "%A"}),
        ("a: 1,\n    b: 2\n    c: 3\nd: 4", {"a": 1, "b": 2, "c": 3, "d": 4}),
        ("\n\ta: 1\r\n\tb: 2 # best\r\n", {"a": 1, "b": 2}),
        ("o:\n  lr:0.1, b=2\ns:\n- 1\n- x=1\n- k: 2", {"o": {"lr": 0.1, "b": 2}, "s": [1, "x=1", {"k": 2}]}),
        ("a: |\n  x\n  y\nb: [\n1,\n2]", {"a": "x\ny\n", "b": [1, 2]}),
        ("a: -, b: >0, c: |, d: %.3f, e: x#y", {"a": "-", "b": ">0", "c": "|", "d": "%.3f", "e": "x#y"}),
        ("a: (3), b: (draft), c: (), d: f(1, k=2)", {"a": 3, "b": "(draft)", "c": (), "d": "f(1, k=2)"}),
        ("a: 0x10, b: 2024_01_02, c: 1e-999, d: n", {"a": 16, "b": "2024_01_02", "c": "1e-999", "d": "n"}),
        ("w: {0: 1, on: 2, 007: 3}", {"w": {0: 1, "on": 2, "007": 3}}),
        ("note: see http://h:80/x, p: 'C:\\new'", {"note": "see http://h:80/x", "p": "C:\\new"}),
        ("\"tag: 'a'\"", {"tag": "a"}),
        ("'a': 'b'", {"a": "b"}),
        ("# nothing", {}),
    ],
)
def test_other_spellings(text, expected):
    assert repr(parse_hparams(text)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message", "underlined"),
    [
        ("lr=0.1 steps=5", "missing comma", "steps=5"),
        ("split: x[:5] n=2", "missing comma", "n=2"),
        ("a: [1] b: 2", "missing comma", "b: 2"),
        ("a: 1\nlr 0.1", "line 2: lr has no value. Write 'lr: 0.1'", "lr 0.1"),
        ("a:, b: 1", "a has no value", "a:, b: 1"),
        ("a: [1 2 3]", "not one number", "1 2 3]"),
        ("a: [1,000, 2,000]", "stray 000", "000, 2,000]"),
        ("a: [1, 2)", "closed by )", "[1, 2)"),
        ("a: f(1, b: 2", "never closed", "(1, b: 2"),
        ("a: 'x", "quote is never closed", "'x"),
        ("tag: run #3, lr: 1", "comment", "#3, lr: 1"),
        ('p: "C:\\new"', "single quotes", '"C:\\new"'),
        ('a: "\\U99999999"', "not a character", '99999999"'),
        ("o: {a: 1, a: 2}", "a is given twice", "a: 2}"),
        ("o: @adam(1)", "not a reference", "@adam(1)"),
        ("a: -%M", "cannot be negated", "-%M"),
        ("a: \x01", "U+0001", "?"),
        ("[1, 2]", "expected 'key: value'", "[1, 2]"),
    ],
)
def test_what_could_be_misread_is_refused_at_its_place(text, message, underlined):
    first, excerpt, underline = error_of(text).splitlines()
    assert message in first
    assert excerpt[underline.index("^") :] == underlined


def test_a_value_keeps_its_spelling_and_place():
    version = parse_typed("a: 1, v: [1.10]", "--grid")["v"].value[0]
    assert (version.value, version.text) == (1.1, "1.10")
    assert version.where == "\n  in --grid:\n    a: 1, v: [1.10]\n              ^^^^"


def test_an_error_in_a_long_text_shows_only_its_surroundings():
    message = error_of("".join(f"k{i}: 1, " for i in range(300)) + "lr:")
    assert "lr has no value" in message and len(message) < 300


def test_text_over_a_megabyte_is_refused():
    assert "over 1 MB" in error_of("a: " + "é" * 500_000)


@pytest.mark.parametrize(
    "nested",
    [
        lambda n: "a: " + "[" * n + "]" * n,
        lambda n: "{a: " + "{k: " * n + "1" + "}" * (n + 1),
        lambda n: "a:\n" + "- " * n + "1",
    ],
)
def test_nesting_stops_at_32_levels(nested):
    assert list(parse_hparams(nested(32))) == ["a"]
    assert "32 levels" in error_of(nested(33)) and "32 levels" in error_of(nested(100_000))


def test_other_users_of_pyyaml_are_unaffected():
    parse_hparams("lr: 1e-3")
    assert yaml.safe_load("lr: 1e-3") == {"lr": "1e-3"}


def test_as_typed_takes_text_mappings_and_none():
    assert as_typed("v: 1.10")["v"].text == "1.10"
    assert as_typed({"v": "1.10"}) == {"v": "1.10"} and as_typed(None) == {}
    with pytest.raises(UsageError, match="expected a dict"):
        as_typed([("v", 1)])


def test_parsing_and_spaces_load_nothing_heavy():
    code = (
        "import sys, launcher.config.convert.to_parameter, launcher.sweeps.spaces.space; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "launcher.config.text.parse" in loaded and not {"absl", "gin", "jax", "numpy"} & set(loaded)


def data(text):
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | text
    values = st.recursive(
        leaves, lambda v: st.lists(v, max_size=3) | st.dictionaries(text, v, max_size=3), max_leaves=5
    )
    return st.dictionaries(text, values, max_size=3)


@quick
@given(data(st.text("a1 ,:'\"\\#@%{[\n\té\U0001f600", max_size=6)), st.sampled_from([None, 2]))
def test_json_reads_as_json(hparams, indent):
    assert repr(parse_hparams(json.dumps(hparams, indent=indent))) == repr(hparams)


@quick
@given(data(st.text("a1 ,:'#@%{[é", max_size=6)))
def test_a_printed_dict_reads_back(hparams):
    assert repr(parse_hparams(str(hparams))) == repr(hparams)


@settings(quick, max_examples=300)
@given(
    st.lists(
        st.sampled_from(
            [*"a1 ,:=[]{}()'\"\n\t#@%&*!|>-?;\\\ufeff", "a: ", ", ", "---", "- ", "<<: ", "!!int "]
        )
    )
)
def test_any_text_gives_a_dict_or_a_usage_error(pieces):
    try:
        assert all(isinstance(key, str) for key in parse_hparams("".join(pieces)))
    except UsageError as error:
        assert re.match(r"--hparams[:,]", str(error))

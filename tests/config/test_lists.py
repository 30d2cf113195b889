"""Lists of names and of conditions, in which a name may hold commas and operators."""

import pytest
from absl import flags
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.cli.flags.name_lists import define_names
from launcher.config.text.lists import split_names
from launcher.study.where import parse_conditions

NAMES = [
    "loss",
    "mAP@[.5,.95]",
    "AP@[IoU=0.50:0.95]",
    "max(val/acc)",
    "a@max(b)",
    "p(x>0,y<1)",
    "n[0,1)",
    "f'",
]
NAMES += ["max(mAP@[.5,.95])", "mAP@0.5:0.95", "top 5"]


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.sampled_from([*NAMES, *(f"-{name}" for name in NAMES)])), st.sampled_from([",", ", "]))
def test_a_list_gives_back_its_names(names, separator):
    assert split_names(separator.join(names)) == names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("'a,b',\"-c,d\",-'e,f'", ["a,b", "-c,d", "-e,f"]),
        ("a[,b", ["a[", "b"]),
        ("a),b(c,d),", ["a)", "b(c,d)"]),
        ("", []),
    ],
)
def test_a_flag_takes_quotes_and_lone_brackets(text, names):
    values = flags.FlagValues()
    define_names("sort", ["seed"], "Names.", values)
    assert values["sort"].value == ["seed"]
    values(["program", f"--sort={text}"])
    assert values.sort == names


@pytest.mark.parametrize("name", [*NAMES, "'a: b, c'"])
def test_any_name_can_be_in_a_condition(name):
    conditions = parse_conditions(f"lr:1, {name} >= 0.3, opt: [a, b]", "--where")
    assert [(each.name, each.operator, each.wanted.text) for each in conditions] == [
        ("lr", ":", "1"),
        (name.strip("'") if name[0] == "'" else name, ">=", "0.3"),
        ("opt", ":", "[a, b]"),
    ]

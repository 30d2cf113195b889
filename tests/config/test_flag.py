import copy
import json
import pickle

import pytest
import yaml
from absl import flags

import launcher
from launcher.config.text.parse import as_typed
from launcher.config.values import Typed


def parsed(*argv, default=""):
    values = flags.FlagValues()
    flags.DEFINE(launcher.YAMLDictParser(), "hparams", default, "help", flag_values=values)
    values(values.read_flags_from_files(["program", *argv]))
    return values


def test_the_flag_holds_an_ordinary_looking_dict():
    hparams = parsed("--hparams", "lr: 1e-3, sizes: [1, 2]").hparams
    plain = {"lr": 0.001, "sizes": [1, 2]}
    assert isinstance(hparams, dict) and hparams == plain and repr(hparams) == repr(plain)
    assert json.loads(json.dumps(hparams)) == yaml.safe_load(yaml.safe_dump(hparams)) == plain


@pytest.mark.parametrize(
    ("default", "value"), [("", {}), ("a: 1", {"a": 1}), ({"a": 1}, {"a": 1}), (None, None)]
)
def test_the_default_is_text_or_a_mapping(default, value):
    assert parsed(default=default).hparams == value


def test_a_mistake_is_an_absl_error():
    with pytest.raises(flags.IllegalFlagValueError, match="lr has no value"):
        parsed("--hparams=lr:")


def test_flags_into_string_round_trips_through_a_flagfile(tmp_path):
    text = "v: 1.10\nx: [nan, (1,), {2: no}], f: @adam(), m: %LR, s: '@home', t: \"a\\nb\\\\ é\""
    first = parsed("--hparams", text)
    first.hparams["added"] = [float("inf"), "1e3", None]
    (tmp_path / "flags").write_text(first.flags_into_string())
    second = parsed(f"--flagfile={tmp_path / 'flags'}")
    assert repr(second.hparams) == repr(first.hparams)
    assert as_typed(second.hparams)["v"].text == "1.10"


@pytest.mark.parametrize(
    "clone",
    [copy.copy, copy.deepcopy, lambda h: h.copy(), lambda h: pickle.loads(pickle.dumps(h))]
    + [lambda h: h | {"b": 1}, lambda h: {"v": 2} | h],
)
def test_copies_remember_spellings(clone):
    assert as_typed(clone(parsed("--hparams=v: 1.10").hparams))["v"].text == "1.10"


def test_changed_entries_lose_their_spellings():
    hparams = parsed("--hparams=same: nan, number: 1, items: [1], gone: 1").hparams
    hparams["number"] = True
    hparams["items"].append(2)
    del hparams["gone"]
    entries = as_typed(hparams)
    assert isinstance(entries.pop("same"), Typed)
    assert repr(entries) == "{'number': True, 'items': [1, 2]}"

"""Hparams files, and Gin files as existing projects and word processors leave them."""

import json
import math
from pathlib import Path

import psutil
import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import launcher
from launcher.cli.app import _exit_status
from launcher.config.text.gin_syntax import first_mistake
from launcher.config.text.hparams_file import read_hparams
from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import as_path
from launcher.sweeps.spaces.space import collect_points

JOB = """
    from collections.abc import Mapping

    def train(lr: float = 0.5, name: str = "", anything=None, lengths: Mapping[str, int] = {}):
        return {"lr": lr, "name": name, "anything": repr(anything), "lengths": repr(lengths)}
"""
QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@pytest.fixture
def run(project):
    project.write("job.py", JOB)
    return lambda hparams=None, **options: launcher.run("job.py:train", hparams, **options)


def test_hparams_files_lie_between_gin_and_hparams_and_do_not_change_the_id(run):
    Path("a.yaml").write_text("# @package _global_\nlr: 1e-3\nname: 1.10\ntrain:\n  anything: 1\n", "utf-16")
    Path("b.json").write_text('{\r\n\t"lr": 0.2,\r\n\t"anything": 2\r\n}', "utf-8-sig")
    done = run("anything: 3", hparams_files=["a.yaml", Path("b.json")], gin_bindings="train.name = 'gin'")
    assert done.id == run("lr: 0.2, name: '1.10', anything: 3").id


def test_a_sweeps_trials_get_the_file_and_skip_what_is_unknown(run, project):
    project.write("c.yaml", "lr: 0.1\nname: file")
    project.write("p.csv", "lr;anything\n0,25;\n;TRUE\n")
    options = {"hparams_files": "c.yaml", "gin_bindings": "nowhere.x = 1", "gin_skip_unknown": True}
    runs = launcher.sweep("job.py:train", points="p.csv", workers=1, **options)
    assert [(each.metrics["lr"], each.metrics["name"]) for each in runs] == [(0.25, "file"), (0.1, "file")]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("name: a\nlrr: 1", 2, "Did you mean 'train.lr'"),
        ("name: a\nanythin:\n  - 1", 2, "Did you mean 'train.anything'"),
        ("train:\n  name: a\n  lr: fast", 3, "expected float"),
        ('{\n"name": "a",\n"lr": [1\n}', 3, "bracket"),
        ('// note\n{"lr": 1}', 1, "a comment starts with #"),
        ('{\n"name": "a",\n"lr":\n}', 3, "lr has no value"),
        ("name: a\nlr:  # to do", 2, "expected float, but got null"),
        ("name: a\nlr: !!float fast", 2, "this value is no !!float"),
        ("anything: !!int 1.5", 1, "this value is no !!int"),
        ("anything: !!bool flase", 1, "this value is no !!bool"),
        ("anything: !!null 0", 1, "this value is no !!null"),
        ("anything: !!binary a?", 1, "this value is no !!binary"),
        ("anything: !!seq 1", 1, "this value is no !!seq"),
        ("anything: !!map [1]", 1, "this value is no !!map"),
        ("anything: !!str [1]", 1, "this value is no !!str"),
        ("anything: !include b.yaml", 1, "tags are not supported"),
        ("anything: !!python/object/apply:builtins.abs [1]", 1, "tags are not supported"),
        ("- lr: 1", 1, "expected 'key: value'"),
        ("lr: 1\nname: runs/${lr}", 2, "interpolation"),
        ("anything:\n  a: [1, '${oc.env:HOME}']", 2, "interpolation"),
        ("anything: [${a}, 1]", 1, "interpolation"),
        ("lr: 1\nname: ???", 2, "%gin.REQUIRED"),
        ("defaults:\n  - _self_\n  - model: mlp", 1, "defaults list"),
        ("anything:\n  _target_: optax.adam", 2, "_target_"),
        ("hydra:\n  run:\n    dir: out", 1, "--output_dir"),
        ("# a model\n# @package model\nlr: 1", 2, "@package"),
    ],
)
def test_a_mistake_in_an_hparams_file_gives_file_and_line(run, text, line, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UsageError) as raised:
        run(hparams_files="c.yaml")
    assert f"c.yaml, line {line}" in str(raised.value) and message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("!!float 3e-4", 3e-4),
        ("!!float '1'  # tuned", 1.0),
        ("!<tag:yaml.org,2002:int> 7", 7),
        (
            "[!!str 1.10, !!str @f, !!bool 'no', !!null '', !!float .inf]",
            ["1.10", "@f", False, None, math.inf],
        ),
        ("!!str", ""),
        ("!!timestamp 2024-01-02", "2024-01-02"),
        ("!!map\n  !!str 1: !!seq [2]", {"1": [2]}),
        ("[&a !!python/tuple [1], !!seq &b (2,), &c (3,), *a]", [(1,), [2], (3,), (1,)]),
        ("", None),
        (" # a path, if any", None),
        ("\n  a:\n  0:\n  'b': &b\n  c: *b", {"a": None, 0: None, "b": None, "c": None}),
        ("\n-\n- 1\n-", [None, 1, None]),
        ("{a: , b: 1}", {"a": None, "b": 1}),
    ],
)
def test_a_file_takes_standard_tags_and_empty_values(tmp_path, text, value):
    (tmp_path / "c.yaml").write_text(f"x: {text}\ny: 1")
    assert repr(untyped(read_hparams(tmp_path / "c.yaml")[1])) == repr({"x": value, "y": 1})


@pytest.mark.parametrize("before", ["&v", "!!float", "!!str", "&v !!float"])
def test_a_tag_or_an_anchor_is_no_part_of_a_value_or_of_the_id(run, before):
    Path("c.yaml").write_text(f"name: {before} 1.10\nlengths: {{a: {before} 1e23}}")
    done = run(hparams_files="c.yaml")
    assert (done.metrics["name"], done.metrics["lengths"]) == ("1.10", repr({"a": 10**23}))
    assert done.id == run("name: 1.10, lengths: {a: 1e23}").id


@pytest.mark.parametrize(
    ("args", "megabytes"),
    [
        (["run", "--hparams_file"], 1),
        (["run", "--flagfile"], 10),
        (["run", "--gin_file"], 10),
        (["sweep", "--points"], 500),
    ],
)
def test_a_huge_file_is_refused_unread(project, capsys, args, megabytes):
    project.write("job.py", JOB)
    with open("model.ckpt", "wb") as file:
        file.truncate(4 * 2**30)
    before = psutil.Process().io_counters().read_chars
    assert _exit_status([args[0], "job.py:train", args[1], "model.ckpt"], None) == 2
    assert f"model.ckpt is over {megabytes} MB" in capsys.readouterr().err
    assert psutil.Process().io_counters().read_chars - before < 100_000_000


def test_a_file_on_an_object_store_has_the_same_limit(s3_url):
    path = as_path(f"{s3_url}/c.yaml")
    with pytest.raises(UsageError, match="cannot read"):
        read_hparams(path)
    write_bytes(path, "lr: 1".encode("utf-16"))
    assert untyped(read_hparams(path)[1]) == {"lr": 1}
    write_bytes(path, bytes(1_000_001))
    with pytest.raises(UsageError, match="is over 1 MB"):
        read_hparams(path)


def test_an_endless_stream_is_refused(monkeypatch):
    with open("/dev/zero") as zeros:
        monkeypatch.setattr("sys.stdin", zeros)
        for location in ("/dev/zero", "-"):
            with pytest.raises(UsageError, match="is over 1 MB"):
                read_hparams(location)


def test_a_null_seed_is_no_seed(run, project):
    project.write("c.yaml", "seed: null")
    assert run(hparams_files="c.yaml").id == run().id
    assert run("seed: 3", hparams_files="c.yaml").id == run("seed: 3").id
    project.write("seeded.py", "def train(seed: int | None = 7): return {'got': repr(seed)}")
    done = launcher.run("seeded.py:train", hparams_files="c.yaml")
    assert done.metrics["got"] == "None" and done.id == launcher.run("seeded.py:train", "train.seed: None").id
    assert launcher.run("seeded.py:train", "seed: 3", hparams_files="c.yaml").metrics["got"] == "3"


CASED_JOB = """
    import dataclasses

    @dataclasses.dataclass
    class Plan:
        warmUp: int = 0

    def train(lr=0.5, nx=1, NX=2, plan: Plan = None, rate=0.0):
        return {"got": repr((lr, nx, NX, plan and plan.warmUp, rate))}
"""


def test_a_tables_keys_may_be_in_another_letter_case(project):
    project.write("job.py", CASED_JOB)
    project.write("m.gin", "BASE = 1.0\ntrain.rate = %BASE")
    project.write("p.csv", "LR,Seed,NX,Train.Plan.WARMUP,Base,GIN_FILE\n0.1,3,5,7,0.2,m.gin\n")
    [done] = launcher.sweep("job.py:train", points="p.csv", workers=1)
    assert done.metrics["got"] == "(0.1, 1, 5, 7, 0.2)"
    typed = "lr: 0.1, seed: 3, NX: 5, plan.warmUp: 7, BASE: 0.2"
    assert done.id == launcher.run("job.py:train", typed, gin_files="m.gin").id

    def run_first(text):
        project.write("p.csv", text)
        return launcher.run("job.py:train", collect_points(None, points="p.csv")[0])

    assert run_first("plan.warmup,seed,train\n4,1,{lr: 1}").metrics["got"] == "(1.0, 1, 2, 4, 0.0)"
    for text, message in [
        ("Nx\n1", "'Nx' is ambiguous. Write 'NX' or 'nx'.\n  in p.csv, line 2"),
        ("lr,LR\n1,2", "'lr' and 'LR' are the same binding"),
        ("LRR\n1", "no parameter 'LRR'"),
        ("- LR: 1", "no parameter 'LR'"),
    ]:
        with pytest.raises(UsageError, match=message):
            run_first(text)


def test_what_the_advice_on_hydras_syntax_offers_works(run, project):
    project.write("c.yaml", "%LR: 0.1\nlr: %LR\nname: %gin.REQUIRED")
    with pytest.raises(UsageError, match="no value for the required train.name"):
        run(hparams_files="c.yaml")
    done = run("name: '${HOME}'", hparams_files="c.yaml")
    assert (done.metrics["lr"], done.metrics["name"]) == (0.1, "${HOME}")


def test_a_missing_file_gets_a_suggestion(run, project):
    project.write("c.yaml", "")
    with pytest.raises(UsageError, match="--hparams_file: cannot read c.yml.*Did you mean 'c.yaml'"):
        run(hparams_files="c.yml")


DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a\"'\\/#:,{@%é😀\n\t "),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a :#"), inner, max_size=3),
    max_leaves=8,
)


@QUICK
@given(DATA, st.sampled_from([None, 0, 2, "\t"]), st.booleans())
def test_what_json_writes_reads_back(tmp_path_factory, value, indent, is_ascii):
    path = tmp_path_factory.getbasetemp() / "hparams.json"
    path.write_text(json.dumps({"x": value}, indent=indent, ensure_ascii=is_ascii), "utf-8")
    assert repr(untyped(read_hparams(path)[1])) == repr({"x": value})


class TaggingDumper(yaml.Dumper):
    """Writes every value's tag, since it resolves none."""

    def resolve(self, *arguments):
        return None


@QUICK
@given(DATA | st.binary() | st.tuples(DATA, DATA), st.booleans())
def test_what_yaml_writes_with_tags_reads_back(tmp_path_factory, value, is_flow):
    path = tmp_path_factory.getbasetemp() / "hparams.yaml"
    text = yaml.dump({"x": value}, Dumper=TaggingDumper, default_flow_style=is_flow, sort_keys=False)
    assume("? " not in text)  # How an empty key is written.
    path.write_text(text)
    assert repr(untyped(read_hparams(path)[1])) == repr({"x": value})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.lr\u00a0= 7", "U+00A0 (no-break space)"),
        ("train.lr = 7\u200b", "U+200B (zero width space)"),
        ("train.lr \uff1d 7", "Type = instead"),
        ("train.name = \u2018a#b\u2019", "\u2018 is a curly quote"),
        ("train.name = 'abc\u2019", "\u2019 is a curly quote"),
        ("train.name = 'abc", "this quote is never closed"),
        ("train.lr = 1e\u22123", "Unicode minus"),
        ("train.lr = 1,000,500", "Write 1_000_500"),
        ("train.anything = [10,000]", "Write 10_000"),
        ("train.lr = 0,5", "a comma must be inside brackets"),
        ("train.lr = 1; train.name = ''", "no semicolons"),
        ("train.lr = 1/3", "no arithmetic"),
        ("train.lr: 1", "expected a binding such as"),
        ("train.anything = true", "Write True"),
        ("train.anything = " + "[" * 5000 + "]" * 5000, "nested more than 100 levels"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_a_gin_file_is_named_briefly(run, line, message):
    Path("c.gin").write_text(f"# it's \u201cfine\u201d, here; 1,000\n{line}\n", "utf-8")
    with pytest.raises(UsageError) as raised:
        run(gin_files="c.gin")
    cause = str(raised.value).partition("c.gin, line 2: ")[2]
    assert message in cause and len(cause) < 400


def test_the_deepest_gin_value_allowed_arrives(run):
    value = "[" * 100 + "]" * 100
    assert run(gin_bindings=f"train.anything = {value}").metrics["anything"] == value


def test_macros_nest_as_deeply_as_values(run):
    def chain(length):
        return ["M0 = 1", *(f"M{i} = %M{i - 1}" for i in range(1, length)), f"train.lr = %M{length - 1}"]

    assert run(gin_bindings=chain(100)).metrics["lr"] == 1
    with pytest.raises(UsageError, match="nested more than 100 levels"):
        run(gin_bindings=chain(101))


@QUICK
@given(DATA | st.binary(), st.text("a'\",;\u2018\u00a0(").map(repr))
def test_no_python_literal_or_comment_counts_as_a_mistake(value, comment):
    assert first_mistake(f"f.x = {value!r}  # {comment}\nf.y = '''a,\n';'''") is None


def test_skip_unknown_lists_what_it_skips_and_leaves_the_id_alone(run, project):
    project.write("c.gin", "import nowhere\nM = 1\ntrain.lr = 0.1\neval/trian:\n  lr = %M\n  f = @other")
    with pytest.warns(UserWarning) as caught:
        done = run(gin_files="c.gin", gin_skip_unknown=True, strict=True)
    [listing] = [str(warning.message) for warning in caught]
    assert "line 1: import nowhere" in listing and "line 5: eval/trian.lr (Did you mean 'train'" in listing
    assert done.id == run("lr: 0.1, %M: 1").id


@pytest.mark.filterwarnings("ignore")
def test_skip_unknown_still_refuses_what_gin_refuses(run, project):
    project.write("broken.py", "1 / 0")
    for options, message in [
        ({"gin_bindings": "train.lrr = 1"}, "no parameter 'train.lrr'"),
        ({"gin_bindings": "import broken"}, "ZeroDivisionError"),
        ({"gin_bindings": "train.anything = [@nowhere]"}, "no value for the required train.anything"),
        ({"hparams": "nowhere.x: 1"}, "no configurable 'nowhere'"),
    ]:
        with pytest.raises(UsageError, match=message):
            run(gin_skip_unknown=True, **options)
    assert (
        run("anything: 1", gin_bindings="train.anything = @nowhere", gin_skip_unknown=True).status == "done"
    )


@pytest.mark.filterwarnings("error")
def test_a_dict_parameter_takes_none(run):
    done = run(gin_bindings="train.lengths = None")
    assert done.metrics["lengths"] == "None" and done.id == run("lengths: None").id
    assert run(gin_bindings="M = None\ntrain.lengths = %M").metrics["lengths"] == "None"


def test_a_macro_whose_use_was_overridden_is_unused_only_if_an_hparam_sets_it_afterwards(run, record):
    base = "BASE = 0.1\nLR = %BASE\ntrain.lr = %LR"
    assert run("lr: 0.2", gin_bindings=base, strict=True).metrics["lr"] == 0.2
    assert run(gin_bindings=[base, "train.lr = 0.3", "BASE = 1"], strict=True).metrics["lr"] == 0.3
    with pytest.raises(UsageError, match="ran without %LR"):
        run(
            "LR: 0.4", gin_bindings=["LR = 0.1\nIDLE = 1\ntrain.lr = %LR", "train.lr = 0.3"], output_dir="cut"
        )
    [failed] = launcher.load_runs("cut")
    assert {item["key"] for item in record(failed)["unused"]} == {"%LR", "%IDLE"}

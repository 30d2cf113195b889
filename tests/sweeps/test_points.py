import io
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config.convert.to_parameter import convert
from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.sweeps.spaces.points_file import read_points
from launcher.sweeps.spaces.space import collect_points

POINTS = [{"lr": 0.001, "name": "café"}, {"lr": 2, "sizes": [1, None]}]
YAML = "# Two points\n- lr: 1e-3\n  name: café\n- lr: 2\n  sizes:\n  - 1\n  - None\n"
JSON_LINES = "".join(json.dumps(point, ensure_ascii=False) + "\n" for point in POINTS)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("points") / "points.txt"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return collect_points(None, points=[str(path)])

    return read


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        "%YAML 1.1\n---\n" + YAML + "...\n",
        YAML.replace(": ", ":\u00a0").replace("- ", "-\u00a0"),
        "- lr=1e-3, name=café\n- {lr: 2, sizes: [1, null]}",
        "- lr: 1e-3, name=café\n- lr: 2, sizes: [1, null]",
        JSON_LINES,
        "// exported\n" + JSON_LINES.replace("\n", ",\n\n# note\n"),
        json.dumps(POINTS, indent="\t"),
        "\n".join(json.dumps(point, indent=2) for point in POINTS),
        "\n".join(map(repr, POINTS)),
    ],
)
def test_points_are_read_in_the_forms_that_people_and_programs_write(read, text):
    assert repr(untyped(read(text))) == repr(POINTS)


@pytest.mark.parametrize("text", [YAML, JSON_LINES])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_encodings_and_line_ends_do_not_matter(read, text, encoding, newline):
    assert untyped(read(text.replace("\n", newline).encode(encoding))) == POINTS


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(JSON_LINES.encode())))
    assert untyped(collect_points(None, points="-")) == POINTS


@pytest.mark.parametrize("text", ["- v: 1\n- v: 1.10", '{"v": 1}\n{"v": 1.10}', "{v: 1}\n{v: 1.10}"])
def test_values_keep_their_spelling_and_line(read, text):
    value = read(text)[1]["v"]
    assert convert(value, key="v", annotation=str) == "1.10"
    with pytest.raises(UsageError, match=r"in .*points.txt, line 2$"):
        convert(value, key="v", annotation=int)


def test_yaml_anchors_and_merges_work_in_files(read):
    points = read("- &base {lr: 1, sizes: &s [1, 2]}\n- <<: *base\n  lr: 2\n  other: *s\n  glob: *.h5")
    assert untyped(points[1]) == {"lr": 2, "sizes": [1, 2], "other": [1, 2], "glob": "*.h5"}


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.lists(
        st.text("ab ,:=;#'[(\né", max_size=120).map("x".__add__) | st.floats() | st.integers(), max_size=3
    )
)
def test_what_pyyaml_and_json_write_reads_back(read, values):
    points = [{"a": values, "b": {"c": values[:1]}}, {"a": values}]
    for text in (yaml.safe_dump(points), "\n".join(map(json.dumps, points))):
        assert repr(untyped(read(text))) == repr(points)


BOMB = "- k0: &k0 [x, x]\n" + "".join(f"  k{i + 1}: &k{i + 1} [{f'*k{i}, ' * 10}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- a: 1\n- a: 1\n  a: 2", ", line 3: a is given twice"),
        ('{"a": 1}\n\n{"a": 1, "a": 2}', ", line 3: a is given twice"),
        ('{"a": 1}\n{"a": [1', ", line 2: the bracket [ is never closed"),
        ('{\n "a": 1,\n "b" 2\n}', ", line 3: this is not JSON"),
        ('{"a": 1}\n[1]', ", line 2: expected a point in braces"),
        ('{"a": ' + "[" * 40 + "]" * 40 + "}", ", line 1: this is nested more than 32"),
        ("- a: 1\n- 5", ", line 2: expected 'key: value'"),
        ("- a: 1\n  b=", ", line 2: b has no value"),
        ('{"a": 1}\n{"a": }', ", line 2: a has no value"),
        ("- a: 0,5", ", line 1: 0,5 is not one number"),
        ("- a: 1\n\tb: 2", ", line 2: YAML cannot be indented with tabs"),
        ("- a: *b", ", line 1: no anchor &b"),
        (BOMB, ", line 6: aliases expand"),
        ("lr: 0.1\nsteps: 5", ", line 1: expected a YAML list"),
        (f"- a: &s {'s' * 10_000}\n- a: [{'*s, ' * 200}]", ", line 2: aliases expand to over 1 MB"),
        (f"- &p {{{'k' * 1000}: 1}}\n- a: [{'*p, ' * 1100}]", ", line 2: aliases expand to over 1 MB"),
        (f"- a: &s {'s' * 900_000}\n" + "- a: *s\n" * 200, ", line 113: aliases expand to over 100 MB"),
        (YAML.encode("latin-1"), ", line 3: this is not UTF-8"),
        ("# nothing\n", " holds no points"),
        ("[]", " holds no points"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_names_the_file_and_line(read, content, message):
    with pytest.raises(UsageError) as raised:
        read(content)
    assert f"points.txt{message}" in str(raised.value)


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_an_unreadable_file_is_a_usage_error(tmp_path, name):
    with pytest.raises(UsageError, match="--points: cannot read"):
        collect_points(None, points=tmp_path / name)


def test_many_points_may_share_an_anchor(read):
    base = ", ".join(f"key{number}: {number}" for number in range(200))
    assert len(read(f"- &base {{{base}}}\n" + "- <<: *base\n" * 1000)) == 1001


@pytest.mark.parametrize(
    ("start", "point"),
    [
        ("", "- a: '}'\n  b:\n  - {c: 1}\n"),
        ("---\n", "  - {a: it's}\n"),
        ("", '{"a": "}{", "b": {"c": "\\"}"}} # {}\n'),
        ("[", '{"a": {"b": [1]}},\n'),
        ("a,b\n", '"x\ny",1\n,\n'),
    ],
)
def test_points_are_counted_before_they_are_parsed(tmp_path, start, point):
    path, end = tmp_path / "points", "]" * (start == "[")
    path.write_text(start + point * 3 + end)
    assert len(list(read_points(path, limit=3))) == 3
    with pytest.raises(UsageError, match="more than the 1,000,000"):
        read_points(path, limit=2)


def test_a_million_and_one_points_are_refused_with_their_number(read):
    with pytest.raises(UsageError, match="points.txt has 1,000,001 points, more than the 1,000,000"):
        read("- a: [never parsed\n" * 1_000_001)

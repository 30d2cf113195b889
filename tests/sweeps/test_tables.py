"""CSV and TSV files as `--points`."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config.convert.to_parameter import convert
from launcher.config.values import Macro, Reference, untyped
from launcher.errors import UsageError
from launcher.sweeps.spaces.space import collect_points

POINTS = [{"lr": 0.001, "name": "café, b", "on": True, "sizes": [1, 2]}, {"lr": 2.5, "on": False}]
CSV = 'lr,name,on,sizes\n0.001,"café, b",true,"[1, 2]"\n2.5,,false,\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "p.csv"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return collect_points(None, points=path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").removesuffix(",\r"),
        ",,,,\n" + CSV.replace("\n", ",,\n,,,,,\n\n"),
        "# the first study\n" + CSV,
        '"lr","name","on","sizes"\n"1.00E-03","café, b","TRUE","[1, 2]"\n"2.50E+00","","FALSE",""\n',
        ' lr , name, on, sizes\n0.001\u00a0, "café, b", true, "[1, 2]"\n2.5, , false,\n',
        ',lr,name,on,sizes\n,"0,001","café, b",TRUE,"[1, 2]"\n,"2,5",,FALSE,\n',
        "lr;name;on;sizes\n0,001;café, b;TRUE;[1, 2]\n2,500;;FALSE;\n;;;\n",
        "sep=;\nlr;name;on;sizes\n0.001;café, b;TRUE;[1,2]\n2.5;;FALSE;\n",
        '"sep=:"\nlr:name:on:sizes\n.001:café, b:TRUE:[1, 2]\n2.5::FALSE:\n',
        "lr\tname\ton\tsizes\r\n1,00E-03\tcafé, b\tTRUE\t[1, 2]\r\n2,5\t\tFALSE\r\n".encode("utf-16"),
    ],
)
def test_tables_are_read_as_spreadsheets_save_them(read, content):
    assert repr(untyped(read(content))) == repr(POINTS)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("0,5", 0.5),
        ("1.125", 1.125),
        ("None", None),
        ("@adam()", Reference("adam", True)),
        ("%LR", Macro("LR")),
        ("'10%'", "10%"),
        ('"""007"""', "007"),
        ("a: b # c", "a: b # c"),
        ("{a: (1, 2)}", {"a": (1, 2)}),
    ],
)
def test_a_cell_is_one_value(read, cell, value):
    assert untyped(read(f"x\n{cell}\n")) == [{"x": value}]


@pytest.mark.parametrize(("cell", "kind"), [("(0.5)", float), ("5-", int), ("$5", float), ("FALSCH", bool)])
def test_a_spreadsheets_display_of_a_value_is_text_and_fits_no_other_type(read, cell, kind):
    [point] = read(f"x\n{cell}\n")
    assert untyped(point) == {"x": cell}
    with pytest.raises(UsageError, match=r"p.csv, line 2$"):
        convert(point["x"], key="x", annotation=kind)


def test_a_cell_keeps_its_spelling_and_its_line(read):
    [_, point] = read('v;gpus;steps;note\n;;;"a\nb"\n007;0,1;1,00E+05;\n')
    kinds = {"v": str, "gpus": str, "steps": int}
    converted = [convert(point[key], key=key, annotation=kinds[key]) for key in kinds]
    assert repr(converted) == "['007', '0,1', 100000]"
    with pytest.raises(UsageError, match=r"p.csv, line 4$"):
        convert(point["gpus"], key="gpus", annotation=int)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n"1,000",0.5', "line 2: a: the comma in 1,000 may mark thousands or decimals"),
        ("a;b\n1,000;x", "line 2: a: the comma in 1,000 may mark"),
        ("a;b\n1.000;x", "line 2: a: the point in 1.000 may mark"),
        ("a\tb\n1.000\t0,5", "line 2: a: the point in 1.000 may mark"),
        ("a;b\n0,5;1\n0.5;1", "line 3: 0.5 has a decimal point, but 0,5 in line 2 has a decimal comma"),
        ("a;b\n0,5;[0,5]", "line 2: b: a comma in [0,5] may mark decimals"),
        ('a,b\n"64,64",1', "line 2: a: 64,64 is not one number"),
        ("a;b\n1.234,5;1", "line 2: a: 1.234,5 has thousands separators"),
        ("a\n10%", "line 2: a: 10% is a percentage"),
        ("a\n#DIV/0!", "line 2: a: #DIV/0! is a spreadsheet's error"),
        ("a\n=1/3", "line 2: a: =1/3 is a formula"),
        ("a\nNA", "line 2: a: NA marks a missing value"),
        ("a\n\u22121", "line 2: a: \u22121 has a Unicode minus"),
        ("a\n[1], b: 2", "line 2: a: '[1], b: 2' holds several values"),
        ("a,b\n[1,2]", "line 2: the bracket [ is never closed"),
        ("a,b\n0,5,1", "line 2: '1' is in column 3, which has no key"),
        (",a\n0,1", "line 2: '0' is in column 1, which has no key"),
        ('a,b\n1,2\n"x,1\n3,4', "line 3: this row cannot be read"),
        ("a,a\n1,2", "line 1: a heads two columns"),
        ("a,b\n1,2\na,b", "line 3: the row of keys is repeated"),
        ("0.1,5\n0.2,6", "line 1: expected a YAML list"),
        ("My study,\na,b", "'My study' is no key"),
        ("a,b\n,\n", "holds no points"),
        ("a\r\né".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"PK\x03\x04\x14\x00", "a workbook as CSV"),
        ("a\n1".encode("utf-32"), "this is not UTF-8"),
        ("a\n1".encode("utf-16-le"), "this is not UTF-8"),
        ("gin_file,GIN_FILE\na,b", "line 1: gin_file heads two columns"),
    ],
)
def test_what_would_be_a_guess_is_refused(read, content, message):
    with pytest.raises(UsageError) as raised:
        read(content)
    assert message in str(raised.value) and "p.csv" in str(raised.value)


WORDS = st.text('ab ,;|\t"\n:#é', max_size=8).map("x{}x".format)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(WORDS, st.floats(allow_nan=False), st.integers()), max_size=3),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_reads_back_with_either_decimal_mark(read, rows, separator, mark, quoting):
    rows, text = [("x", 0.5, 1), *rows], io.StringIO()
    spelled = [(word, repr(number).replace(".", mark), whole) for word, number, whole in rows]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(["abc", *spelled])
    assert untyped(read(text.getvalue())) == [dict(zip("abc", row, strict=True)) for row in rows]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.text("a01.,;\t\n\"'[]{(#-= ", max_size=20))
def test_any_text_is_read_or_refused(read, text):
    try:
        read("a" + text)
    except UsageError as error:
        assert "p.csv" in str(error)

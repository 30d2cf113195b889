import enum
import inspect
import json
import os
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, NewType, TypeVar

import numpy as np
import numpy.typing as npt
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import TypeAliasType

from launcher.config.convert.to_parameter import convert
from launcher.config.text.parse import parse_typed
from launcher.config.values import Macro, Reference
from launcher.errors import UsageError

CASES = [json.loads(line) for line in Path(__file__).with_name("hparams.jsonl").read_text().splitlines()]
T = TypeVar("T")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))


class Mode(enum.Enum):
    FAST = "quick"
    OFF = 0
    SLOW = "FAST"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Array:
    """Like jax.Array, a class that the conversion does not know."""


def typed(text):
    return parse_typed(f"x: {text}")["x"]


def received(value, **parameter):
    return convert(value, key="x", **parameter)


def stored(value):
    """`value` as config.gin holds it."""
    if isinstance(value, PurePath | enum.Enum):
        return value.name if isinstance(value, enum.Enum) else str(value)
    if isinstance(value, np.ndarray | set | frozenset):
        return value.tolist() if isinstance(value, np.ndarray) else sorted(map(stored, value), key=repr)
    if isinstance(value, dict):
        return {stored(key): stored(item) for key, item in value.items()}
    return type(value)(map(stored, value)) if isinstance(value, list | tuple) else value


def assert_received(value, expected, **parameter):
    for form in (value, expected, stored(expected)):
        result = received(form, **parameter)
        assert type(result) is type(expected)
        assert result == expected if isinstance(result, set | frozenset) else repr(result) == repr(expected)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if "parameter" in case and not {"@", "%"} & set(case["text"])],
    ids=lambda case: case["text"],
)
def test_the_parameter_decides_what_the_job_receives(case):
    scope = {"Literal": Literal}
    exec(f"def job({case['parameter']}): pass", scope)
    ((key, value),) = parse_typed(case["text"]).items()
    parameter = inspect.signature(scope["job"]).parameters[key]
    options = {
        "key": key,
        "annotation": parameter.annotation,
        "default": parameter.default,
    }
    if "job_receives" in case:
        assert repr(convert(value, **options)) == case["job_receives"]
    else:
        with pytest.raises(UsageError) as raised:
            convert(value, **options)
        expected = case["parameter"].partition(": ")[2]
        assert str(raised.value).startswith(f"{key}: expected {expected}, but got {value.text}.")
        assert str(raised.value).endswith(value.where)


ANNOTATED = [
    ("1e23", int, 10**23),
    ("'1e-3'", float, 0.001),
    ("1", bool, True),
    ("'off'", bool, False),
    ("1+2j", complex, 1 + 2j),
    ("2", complex, 2 + 0j),
    ("'None'", str | None, "None"),
    ("null", str | None, None),
    ("2", typing.Optional[float], 2.0),  # noqa: UP045
    ("2", float | int, 2),
    ("1e2", str | int, 100),
    ("1.10", int | str, "1.10"),
    ("'5'", int | str, "5"),
    ("1", bool | float, 1.0),
    ("5", Path | str, "5"),
    ("1", float | Callable, 1.0),
    ("1", str | Callable, 1),
    ("3", Sequence[int] | int, 3),
    ("['1']", list[int] | list[str], ["1"]),
    ("[1, 8]", set[int] | list[int], [1, 8]),
    ("off", Literal["on", "off"], "off"),
    ("auto", int | Literal["auto"], "auto"),
    ("2.0", Literal[1, 2], 2),
    ("FAST", Literal[Mode.FAST], Mode.FAST),
    ("1", Annotated[float, "seconds"], 1.0),
    ("1e2", NewType("Steps", int), 100),
    ("[1, 2]", Pair[float], (1.0, 2.0)),
    ("[1, no]", tuple[float, str], (1.0, "no")),
    ("[1e1, 2]", tuple[int, ...], (10, 2)),
    ("[1, a]", typing.Tuple, (1, "a")),  # noqa: UP006
    ("(1, 2)", list[float], [1.0, 2.0]),
    ("(1, 2)", Sequence[float], (1.0, 2.0)),
    ("[2, 1]", set[str], {"1", "2"}),
    ("[a]", frozenset, frozenset("a")),
    ("{a: 1, 2: 3}", Mapping[str, float], {"a": 1.0, "2": 3.0}),
    ("{'1': [007]}", dict[int, list[Path]], {1: [Path("007")]}),
    ("data/x", os.PathLike, Path("data/x")),
    ("gs://b/x", epath.Path, epath.Path("gs://b/x")),
    ("FAST", Mode, Mode.FAST),
    ("quick", Mode, Mode.FAST),
    ("0", Mode, Mode.OFF),
    ("off", Mode, Mode.OFF),
    ("Mode.SLOW", str | Mode, Mode.SLOW),
    ("READ|WRITE", Access, Access.READ | Access.WRITE),
    ("[[1, 2]]", np.ndarray, np.array([[1, 2]])),
    ("[1, 2]", npt.NDArray[np.float32], np.array([1, 2], np.float32)),
    ("[nan, 1]", np.ndarray, np.array([np.nan, 1])),
    ("5.0", np.ndarray | float, 5.0),
    ("[1.10, no]", Array, [1.1, False]),
    ("1.10", Any, 1.1),
    ("%LR", float, Macro("LR")),
    ("[1, @f()]", tuple[float, float], (1.0, Reference("f", True))),
    ("[1, %A]", np.ndarray, [1, Macro("A")]),
]


@pytest.mark.parametrize(("text", "annotation", "expected"), ANNOTATED)
def test_an_annotation_converts_and_the_stored_form_converts_alike(text, annotation, expected):
    assert_received(typed(text), expected, annotation=annotation)


@pytest.mark.parametrize(
    ("text", "annotation", "message"),
    [
        ("true", int, "expected int, but got true"),
        ("inf", int, "expected int"),
        ("1.00000000000000000001", int, "expected int"),
        ("None", float, "expected float"),
        ("1" + "0" * 400, float, "too large"),
        ("None", str, "quote it"),
        ("2", bool, "true or false"),
        ("true", Literal[1], "expected Literal[1]"),
        ("a", int | float, "expected int | float"),
        ("64", tuple[int, ...], "needs brackets"),
        ("abc", Sequence[str], "expected Sequence[str]"),
        ("[1, x]", list[int], "in which x is not int"),
        ("[[1]]", set, "cannot hold lists"),
        ("{1: a, '1': b}", dict[int, str], "keys mean the same"),
        ("slower", Mode, "Choose from FAST, OFF, SLOW"),
        ("relu", Callable[[float], float], "write @relu"),
        ("'@relu'", typing.Callable | None, "write @relu without quotes"),
        ("s3://b/x", Path, "mangle a URL"),
        ("''", Path, "working directory"),
        ("[[1], [1, 2]]", np.ndarray, "equal length"),
        ("[1, a]", np.ndarray, "numbers"),
        ("[1, no]", np.ndarray, "numbers"),
        ("[9007199254740993, 0.5]", np.ndarray, "fit its dtype"),
        ("[1.5]", npt.NDArray[np.int32], "fit its dtype"),
    ],
)
def test_an_annotation_refuses_what_does_not_fit(text, annotation, message):
    with pytest.raises(UsageError, match="^x: expected") as raised:
        received(typed(text), annotation=annotation)
    assert message in str(raised.value) and "in --hparams" in str(raised.value)


@pytest.mark.parametrize(
    ("text", "default", "expected"),
    [
        ("1e5", 1, 100000),
        ("1e2", 1, 100),
        ("2.0", 0, 2.0),
        ("1e30", 1, 1e30),
        ("2", 0.5, 2.0),
        ("2", np.float32(0.5), 2.0),
        ("9007199254740993", 0.5, 9007199254740993),
        ("None", "a", None),
        ("no", "us", "no"),
        ("0", True, False),
        ("1.10", None, 1.1),
        ("[1, 2, 3]", (0.5, 0.5), (1.0, 2.0, 3.0)),
        ("(1, 1)", ["a", 0.5], ["1", 1.0]),
        ("{a: 1, b: 1}", {"a": 0.5}, {"a": 1.0, "b": 1}),
        ("[a]", {"b"}, {"a"}),
        ("[1.5]", np.zeros(2), np.array([1.5])),
        ("007", Path("x"), Path("007")),
        ("s3://b/x", Path("x"), "s3://b/x"),
        ("quick", Mode.OFF, Mode.FAST),
        ("@f", 1.0, Reference("f")),
    ],
)
def test_a_default_guides_only_what_loses_nothing(text, default, expected):
    assert_received(typed(text), expected, default=default)


@pytest.mark.parametrize(
    ("text", "default", "advice"),
    [
        ("1/3", 0.5, "Arithmetic"),
        ("flase", True, "Write true or false"),
        ("'false'", True, "Leave out the quotes"),
        ("auto", 8, r"annotate it as int \| str"),
        ("slower", Mode.OFF, "Choose from FAST"),
        ("[1, x]", (2, 3), "but got x"),
        ("{on: flase}", {"on": True}, "Write true or false"),
    ],
)
def test_text_for_another_kind_of_default_is_refused(text, default, advice):
    with pytest.raises(UsageError, match=f"^x: expected .*{advice}"):
        received(typed(text), default=default)


def test_a_bool_is_not_made_text_unless_the_default_spells_one():
    with pytest.raises(UsageError, match="any text is true"):
        received(typed("false"), default="ram")
    assert received(typed("'false'"), default="ram") == received(typed("false"), default="true") == "false"


def test_a_default_of_none_makes_the_annotation_optional():
    assert received(typed("None"), annotation=int, default=None) is None


def test_a_sequence_with_a_tuple_default_stays_hashable():
    assert_received(typed("[1, 2]"), (1, 2), annotation=Sequence[int], default=(3,))


def test_numpy_values_become_python_values():
    value = {"a": [np.int64(1), np.True_, typed("1.10")], np.str_("b"): np.arange(2.0)}
    assert repr(received(value)) == "{'a': [1, True, 1.1], 'b': [0.0, 1.0]}"
    assert_received(np.float64(3), 3, annotation=int)
    assert_received(np.arange(2), (0.0, 1.0), annotation=tuple[float, ...])


def test_an_array_takes_the_dtype_of_its_annotation():
    assert received(np.arange(2), annotation=npt.NDArray[np.int8]).dtype == np.int8


def test_a_float_without_its_spelling_is_not_guessed_to_be_text():
    with pytest.raises(UsageError, match="x: expected str, but got 1.1"):
        received(1.10, annotation=str)


def test_objects_pass_through_untouched():
    batches = iter([1, 2])
    assert received(batches, annotation=Iterable[int]) is batches and next(batches) == 1


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.sampled_from(ANNOTATED), st.sampled_from(ANNOTATED), st.sampled_from(ANNOTATED))
def test_any_union_refuses_or_gives_a_result_that_its_stored_form_repeats(value, first, second):
    for annotation in (typing.Union[first[1], second[1]], typing.Union[first[1], value[1]]):  # noqa: UP007
        try:
            result = received(typed(value[0]), annotation=annotation)
        except UsageError as error:
            assert str(error).startswith("x: expected")
        else:
            assert_received(result, result, annotation=annotation)

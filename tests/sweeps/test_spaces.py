import decimal
import itertools
import pickle

import numpy as np
import pytest

from launcher import YAMLDictParser, grid, sampled, zipped
from launcher.config.convert.to_parameter import convert
from launcher.config.values import Reference, untyped
from launcher.errors import UsageError
from launcher.sweeps.spaces.space import collect_points


def axis(text):
    return [point["x"] for point in untyped(collect_points(None, grid=f"x: {text}"))]


def test_a_grid_varies_its_last_axis_fastest():
    space = grid({"train.lr": [0.1, 0.2]}, seed=range(2), act="relu")
    assert len(space) == 4
    assert [tuple(point.values()) for point in space] == [
        (lr, seed, "relu") for lr in (0.1, 0.2) for seed in (0, 1)
    ]


def test_a_space_gives_plain_values_again_and_again():
    space = grid(a=np.arange(2), b=(x for x in [np.float64(0.5)]), c="[1.10]", d=[[1]], e={8, 1})
    first = list(space)
    assert repr(first[:2]) == repr([{"a": 0, "b": 0.5, "c": 1.1, "d": [1], "e": e} for e in (1, 8)])
    first[0]["d"].append(2)
    assert list(space)[1:] == first[1:] and next(iter(space))["d"] == [1]
    assert list(pickle.loads(pickle.dumps(space))) == list(space)


def test_spaces_multiply_and_add_with_each_other_and_with_lists():
    space = [{"a": 0}] + [{"m": 1}] * (zipped(a=[1, 2], b="range(2)") + [{"a": 3}]) * grid(c=[5]) * [{"d": 6}]
    rest = {"m": 1, "c": 5, "d": 6}
    assert list(space) == [{"a": 0}, {"a": 1, "b": 0} | rest, {"a": 2, "b": 1} | rest, {"a": 3} | rest]
    assert len(space) == 4


def test_many_spaces_can_be_summed():
    assert [point["a"] for point in sum((grid(a=a) for a in range(1200)), [])] == list(range(1200))


def test_a_huge_space_is_counted_and_iterated_lazily():
    space = grid(a=range(10**9), b="linspace(0, 1, 1e9)")
    assert len(space) == 10**18 and next(iter(space)) == {"a": 0, "b": 0.0}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("geomspace(1e-4, 1e-1, 4)", [0.0001, 0.001, 0.01, 0.1]),
        ("geomspace(1e-4, 1e-3, 3)", [0.0001, 0.00031622776601683794, 0.001]),
        ("geomspace(2**-2, 4, 5)", [0.25, 0.5, 1.0, 2.0, 4.0]),
        ("geomspace(-100, -1, 3)", [-100.0, -10.0, -1.0]),
        ("geomspace(1e22, 1e24, 3)", [1e22, 1e23, 1e24]),
        ("linspace(0, 1, 11)", [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]),
        ("np.linspace(0.3, -0.3, 4)", [0.3, 0.1, -0.1, -0.3]),
        ("linspace(2, 3, 1)", [2.0]),
        ("range(3)", [0, 1, 2]),
        ("range(1e1, 0, -4)", [10, 6, 2]),
        ("[(1, 2), [3], @f, 'range(2)']", [(1, 2), [3], Reference("f"), "range(2)"]),
        ("'range(2)'", ["range(2)"]),
        ("0.5", [0.5]),
    ],
)
def test_generated_values_are_exactly_these(text, values):
    assert repr(axis(text)) == repr(values)


@pytest.mark.parametrize("name", ["linspace", "geomspace"])
def test_a_refined_grid_hits_the_same_values_which_are_numpys(name):
    coarse = axis(f"{name}(3e-4, 0.7, 8)")
    assert axis(f"{name}(3e-4, 0.7, 22)")[::3] == coarse == axis(f"{name}(0.7, 3e-4, 8)")[::-1]
    np.testing.assert_allclose(coarse, getattr(np, name)(3e-4, 0.7, 8), rtol=1e-14)


def test_the_programs_decimal_settings_change_no_value():
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_UP):
        assert axis("geomspace(7, 700, 5)")[1] == 22.135943621178654


def test_every_source_multiplies(tmp_path):
    (tmp_path / "p.yaml").write_text("- e: 1\n- e: 2")
    points = collect_points(
        iter([{"s": 0}, {"s": 1}]),
        grid=["a: [1, 2]", {"b": range(3)}],
        zip="c: [1, 2], d: [3, 4]",
        random="r: uniform(0, 1)",
        samples=5,
        points=tmp_path / "p.yaml",
    )
    assert len({tuple(untyped(point).items()) for point in points}) == len(points) == 2 * 2 * 3 * 2 * 5 * 2


def test_no_space_is_one_trial():
    assert collect_points(None) == [{}]


def test_a_generator_may_reuse_its_dict():
    def points():
        point = {}
        for point["a"] in range(2):
            yield point

    assert collect_points(points()) == [{"a": 0}, {"a": 1}]


@pytest.mark.parametrize(
    "source",
    [
        {"space": None, "grid": "v: [1.10]"},
        {"space": None, "zip": YAMLDictParser().parse("v: [1.10]")},
        {"space": None, "random": "v: choice(1.10)", "samples": 1},
        {"space": grid(v="[1.10]")},
        {"space": [YAMLDictParser().parse("v: 1.10")]},
    ],
)
def test_a_spelling_reaches_the_parameter_even_in_a_worker(source):
    (point,) = pickle.loads(pickle.dumps(collect_points(**source)))
    assert convert(point["v"], key="v", annotation=str) == "1.10"


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: collect_points(None, grid="a: range(10**12)"),
        lambda: collect_points(None, grid="a: geomspace(1, 2, 1e30)"),
        lambda: collect_points(None, grid=["a: range(1000)", "b: range(1001)"]),
        lambda: collect_points(None, random="a: uniform(0, 1)", samples=10**12),
        lambda: collect_points(grid(a=range(10**30))),
        lambda: collect_points(({"a": a} for a in itertools.count()), grid="b: range(1000)"),
        lambda: grid(a=itertools.count()),
    ],
)
def test_over_a_million_points_are_refused_before_expansion(attempt):
    with pytest.raises(UsageError, match="more than the 1,000,000 trials"):
        attempt()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: axis("[]"), "--grid: x: there are no values"),
        (lambda: axis("range(3, 1)"), "no values"),
        (lambda: axis("range(0, 1, 0.1)"), "0.1 is not a whole number"),
        (lambda: axis("range(0, 1, 0)"), "cannot be 0"),
        (lambda: axis("linspace(0, 1)"), "Write linspace(first, last, count)"),
        (lambda: axis("linspace(0, inf, 2)"), "inf is not a finite number"),
        (lambda: axis("geomspace(0, 1, 2)"), "neither can be 0"),
        (lambda: axis("linspce(0, 1, 2)"), "Did you mean 'linspace'"),
        (lambda: axis("logspace(-4, -1, 4)"), "Write geomspace"),
        (lambda: axis("uniform(0, 1)"), "belongs in --random"),
        (lambda: axis("[range(2), 5]"), "not expanded inside a list"),
        (lambda: axis("(64, 64)"), "[(64, 64)] is this one tuple"),
        (lambda: axis("{lr: [1, 2]}"), "got a dict"),
        (lambda: axis("1, 2"), "needs brackets"),
        (lambda: zipped(a=[1, 2], b=[1]), "a has 2, b has 1"),
        (lambda: grid({"a": [1]}, a=[2]), "a is given twice"),
        (lambda: grid(a=[1]) * [{"b": 1}, {"a": 2}], "a is varied on both sides"),
        (lambda: collect_points(None, grid="a: [1]", zip="a: [2]"), "a is varied on both sides"),
        (lambda: collect_points(None, grid=""), "--grid is empty"),
        (lambda: collect_points([]), "space is empty"),
        (lambda: collect_points({"lr": [1, 2]}), "Use launcher.grid"),
        (lambda: collect_points([{"a": 1}, 2]), "point 2 is 2"),
        (lambda: collect_points([{1: 1}]), "the key 1"),
        (lambda: collect_points(None, random="a: [1]"), "Add --samples"),
        (lambda: collect_points(None, samples=3), "--random, which is not given"),
        (lambda: sampled(a=[1], samples=0), "above 0"),
    ],
)
def test_a_mistake_names_its_cause(attempt, message):
    with pytest.raises(UsageError) as raised:
        attempt()
    assert message in str(raised.value)

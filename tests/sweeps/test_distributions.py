import numpy as np
import pytest

from launcher import sampled
from launcher.config.values import untyped
from launcher.errors import UsageError
from launcher.sweeps.spaces.distributions import Choice, LogUniform, RandInt, Uniform, parse_distributions
from launcher.sweeps.spaces.space import collect_points

TEXT = "lr: loguniform(1e-4, 1e-1), u: uniform(0, 1), n: randint(0, 100), act: choice(a, b, c)"


def test_text_and_mappings_give_the_same_distributions():
    from_text = parse_distributions(TEXT, "--search")
    assert untyped(from_text.pop("act").options) == ("a", "b", "c")
    assert from_text == {"lr": LogUniform(1e-4, 0.1), "u": Uniform(0, 1), "n": RandInt(0, 100)}
    mapping = {"lr": "loguniform(1e-4, 1e-1)", "u": Uniform(0, 1), "n": range(100), "k": np.arange(2)}
    assert parse_distributions(mapping, "search") == from_text | {"k": Choice((0, 1))}


@pytest.mark.parametrize("text", ["choice(1, 'a)', [2])", "choice([1, 'a)', [2]])", "[1, 'a)', [2]]"])
def test_a_choice_has_several_spellings(text):
    assert untyped(parse_distributions(f"x: {text}")["x"].options) == (1, "a)", [2])


def test_draws_never_change():
    assert untyped(collect_points(None, random=TEXT, samples=2)) == [
        {"lr": 0.02540655098269791, "u": 0.008576472371212798, "n": 11, "act": "c"},
        {"lr": 0.0007953408993173863, "u": 0.5247964665365944, "n": 73, "act": "b"},
    ]


def test_more_samples_and_more_keys_keep_earlier_draws():
    few = list(sampled(lr="loguniform(1e-4, 1e-1)", samples=3))
    more = list(sampled({"samples": [1, 2]}, seed="randint(0, 9)", lr="loguniform(1e-4, 1e-1)", samples=5))
    assert [{"lr": point["lr"]} for point in more[:3]] == few
    assert len(more) == 5 and set(more[0]) == {"samples", "seed", "lr"}


def test_draws_fill_their_ranges_evenly_and_independently():
    space = sampled(
        a="uniform(-1, 3)", b="loguniform(0.1, 1e3)", c="randint(-1, 3)", d=[-1, 0, 1, 2], samples=2000
    )
    draws = np.array([[p["a"], np.log10(p["b"]), p["c"], p["d"]] for p in space]).T
    for column in draws:
        bins, counts = np.unique(np.floor(column), return_counts=True)
        assert bins.tolist() == [-1, 0, 1, 2] and abs(counts - 500).max() < 75
    assert abs(np.corrcoef(draws) - np.eye(4)).max() < 0.08


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("uniform(1, 0)", "low must be less than high"),
        ("uniform(0)", "Write uniform(low, high)"),
        ("uniform(low=0, high=1)", "low=0 is not a finite number"),
        ("loguniform(-4, -1)", "not their exponents"),
        ("randint(1, 1)", "excluded"),
        ("randint(0, 1.5)", "not a whole number"),
        ("choice()", "nothing to choose"),
        ("log_uniform(1, 2)", "Did you mean 'loguniform'"),
        ("uniform(0, 1, 0.1)", "takes no step. Write range"),
        ("lograndint(0, 9)", "must be above 0"),
        ("(1e-4, 1e-1)", "expected uniform(low, high)"),
        ("0.1", "belongs in --hparams"),
    ],
)
def test_a_mistake_names_the_flag_the_key_and_the_place(text, message):
    with pytest.raises(UsageError, match="^--search: lr: ") as raised:
        parse_distributions(f"lr: {text}", "--search")
    assert message in str(raised.value) and str(raised.value).endswith("^" * len(text))

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import launcher
from launcher.errors import UsageError
from launcher.toolkit import CyclicTemperatureSchedule, StepSchedule


@pytest.mark.parametrize(
    "spec",
    [
        [(2, 0.1), (4, 0.01)],
        [[4, 0.01], [2.0, 0.1]],
        {4: 0.01, 2: 0.1},
        {"2": 0.1, "4": 0.01},
        np.array([[2, 0.1], [4, 0.01]]),
    ],
)
def test_each_value_holds_exactly_from_its_step_on(spec):
    schedule = StepSchedule(spec, 1.0)
    assert [schedule.at(step) for step in range(6)] == [1.0, 1.0, 0.1, 0.1, 0.01, 0.01]


def test_an_empty_spec_gives_the_default_for_each_step():
    schedule = StepSchedule({}, 0.5)
    assert schedule.at(3) == 0.5
    assert schedule.at(np.arange(2)).tolist() == [0.5, 0.5]


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.dictionaries(st.integers(0, 20), st.floats(allow_nan=False)), st.integers(0, 25))
def test_the_latest_step_reached_decides(spec, step):
    reached = [start for start in spec if start <= step]
    assert StepSchedule(spec, -1).at(step) == (spec[max(reached)] if reached else -1)


@pytest.mark.parametrize(
    "spec, message",
    [
        ("100:0.1", "pairs or a mapping"),
        (0.1, "pairs or a mapping"),
        (None, "pairs or a mapping"),
        ((100, 0.1), "100 is not a (step, value) pair"),
        ([(1, 2, 3)], "not a (step, value) pair"),
        (["12"], "not a (step, value) pair"),
        ([(0.1, 100)], "the step in (0.1, 100) must be a whole number"),
        ([(-1, 1)], "at least 0"),
        ([(True, 1)], "whole number"),
        ([(float("inf"), 1)], "whole number"),
        ({"late": 1}, "must be a number, not 'late'"),
        ({1: "1e-3"}, "must be a number, not '1e-3'"),
        ({1: float("nan")}, "must be a number"),
        ([(1, 2), (1, 3)], "two values for step 1"),
    ],
)
def test_a_malformed_spec_is_explained(spec, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        StepSchedule(spec, 1.0)


CYCLES = [
    ((8, 2, 0.5), [0, 0.5, 1, 1, 0, 0.5, 1, 1]),
    ((9, 2, 1.0), [0, 0.25, 0.5, 0.75] * 2),
    ((8, 1, 0.3125), [0, 0.4, 0.8, 1, 1, 1, 1, 1]),
    ((8, 0, 0.5), [1] * 8),
    ((0, 0, 0.5), [1] * 8),
    ((8, 2, 0.0), [1] * 8),
]


@pytest.mark.parametrize("arguments, expected", CYCLES)
def test_the_temperature_rises_and_then_holds_in_each_cycle(arguments, expected):
    schedule = CyclicTemperatureSchedule(*arguments)
    assert [schedule.at(step) for step in range(8)] == expected
    np.testing.assert_allclose(jax.jit(schedule)(np.arange(8)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((4, 5, 0.5), "5 cycles do not fit"),
        ((4, -1, 0.5), "cycles must be a whole number"),
        ((4.5, 1, 0.5), "total_epochs must be a whole number"),
        ((4, 1, 50), "from 0 to 1"),
        ((4, 1, "half"), "must be a number"),
    ],
)
def test_impossible_cycles_are_explained(arguments, message):
    with pytest.raises(UsageError, match=message):
        CyclicTemperatureSchedule(*arguments)


def test_traced_cycles_agree_with_plain_ones_and_impossible_ones_give_nan():
    cases = [*CYCLES, ((8, 9, 0.5), [np.nan] * 8), ((8, 2, 1.5), [np.nan] * 8)]
    columns = map(np.array, zip(*(arguments for arguments, _ in cases), strict=True))
    values = jax.jit(jax.vmap(lambda *arguments: CyclicTemperatureSchedule(*arguments).at(np.arange(8))))
    np.testing.assert_allclose(values(*columns), [expected for _, expected in cases], rtol=1e-6)


def test_steps_values_and_default_can_all_be_traced():
    def values(start, value, default):
        return StepSchedule([(start, value), (2, 5.0)], default).at(jnp.arange(4))

    result = jax.jit(jax.vmap(values))(np.array([1, 3]), np.array([7.0, 8.0]), np.array([0.5, 1.5]))
    assert result.tolist() == [[0.5, 7, 5, 5], [1.5, 1.5, 5, 8]]


@pytest.mark.parametrize(
    "schedule, rates",
    [
        (StepSchedule({2: 0.25}, 1), [1, 1, 0.25, 0.25]),
        (CyclicTemperatureSchedule(4, 1, 0.5), [0, 0.5, 1, 1]),
    ],
)
def test_optax_takes_them_as_learning_rates(schedule, rates):
    optimiser = optax.sgd(schedule)
    _, updates = jax.lax.scan(
        lambda state, g: optimiser.update(g, state)[::-1], optimiser.init(0.0), np.ones(4)
    )
    assert (-updates).tolist() == rates


def test_under_fuse_they_give_and_refuse_what_they_do_in_an_ordinary_run(project, record):
    project.write(
        "job.py",
        """
        import jax.numpy as jnp
        import launcher.toolkit

        def train(lr, beta):
            return {"lr": lr(jnp.arange(4)), "beta": beta(jnp.arange(4)), "plain": [lr.at(3), beta.at(1)]}
        """,
    )
    project.write(
        "job.gin",
        """
        train.lr = @StepSchedule()
        StepSchedule.spec = [(%START, 0.25), (3, %LAST)]
        StepSchedule.default = 1.0
        train.beta = @CyclicTemperatureSchedule()
        CyclicTemperatureSchedule.total_epochs = 4
        """,
    )
    names = ("START", "LAST", "cycles", "annealing_fraction")
    good = [(1.0, 0.1, 1, 0.75), (2.0, 0.2, 1, 0.9), (0.0, 0.3, 2, 0.6), (1.0, 0.7, 2, 0.7)]
    bad = {
        (3.0, 0.1, 1, 0.75): "two values for step 3",
        (-1.0, 0.1, 1, 0.75): "at least 0, not -1",
        (1.5, 0.1, 1, 0.75): "at least 0, not 1.5",
        (1.0, 0.1, 5, 0.75): "5 cycles do not fit",
        (1.0, 0.1, 1, 1.5): "from 0 to 1, not 1.5",
    }
    points = [dict(zip(names, point, strict=True)) for point in [*good, *bad]]
    runs = launcher.sweep("job.py:train", points, gin_files=["job.gin"], fuse=True, workers=1)

    for run, (start, last, cycles, fraction) in zip(runs[:4], good, strict=True):
        lr, beta = StepSchedule({start: 0.25, 3: last}, 1), CyclicTemperatureSchedule(4, cycles, fraction)
        assert run.results["plain"].tolist() == [last, beta.at(1)]
        np.testing.assert_allclose(run.results["lr"], list(map(lr, range(4))), rtol=1e-6)
        np.testing.assert_allclose(run.results["beta"], list(map(beta, range(4))), rtol=1e-6)
    records = [record(run) for run in runs]
    assert all(each["fused"] for each in records)
    for each, message in zip(records[4:], bad.values(), strict=True):
        assert each["status"] == "failed"
        assert message in str(each["error"])


def test_gin_knows_them_once_a_file_imports_the_toolkit_and_jax_stays_unloaded(project):
    project.write(
        "script.py",
        '''
        import sys
        import gin
        import launcher.job.process.buffers, launcher.seeds
        assert "launcher.toolkit" not in sys.modules

        @gin.configurable
        def train(lr, beta):
            return [lr.at(0), lr.at(10), beta.at(1)]

        gin.parse_config("""
        import launcher.toolkit
        train.lr = @StepSchedule()
        StepSchedule.spec = {10: 0.01}
        StepSchedule.default = 0.1
        train.beta = @toolkit.CyclicTemperatureSchedule()
        CyclicTemperatureSchedule.total_epochs = 8
        CyclicTemperatureSchedule.cycles = 1
        CyclicTemperatureSchedule.annealing_fraction = 0.5
        """)
        assert train() == [0.1, 0.01, 0.25]
        assert not {"jax", "torch"} & set(sys.modules)
        ''',
    )
    project.python("script.py")

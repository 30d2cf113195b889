"""Runs the cases in fusing_cases.py in one fused sweep and one ordinary sweep, and compares the two.

All the cases share one worker, as the groups of a real sweep do.
"""

from pathlib import Path

import numpy as np
import pytest

# Keeps these tests on one xdist worker, since each worker would otherwise run the two sweeps again.
pytestmark = pytest.mark.xdist_group("fusing")

XS = [0.25, 0.5, 0.75, 0.625]


def grid(**axes):
    points = [{}]
    for name, values in axes.items():
        points = [{**point, name: value} for point in points for value in values]
    return points


# The points of each case, and how many of them run as one program. The trials at the ends of a range do not.
SHAPES = grid(x=[0.125, *XS, 0.875], n=[2, 3]), 6
WHOLE = {
    "floats_and_seeds": (grid(x=[0.1, 3.0], seed=[0, 2**31 - 1]), 2),
    "shape": SHAPES,
    "static_argument": SHAPES,
    "differentiates_a_loop": SHAPES,
    "nested": ([{"RATE": x, "optimiser.decay": 1 - x} for x in XS], 2),
    "returns_containers": ([{"x": x + 1e-9, "n": round(8 * x)} for x in XS], 2),
    "inside_containers": ([{"many": {"rates": [1.5, x], "count": round(8 * x)}} for x in XS], 2),
    "kinds": (grid(x=XS, flag=[None, True, 1, 1.0]), 8),
    "one_nan": (grid(x=[1.0, -1.0, -2.0, 3.0]), 2),
    "host_randomness": (grid(x=XS), 2),
    "cached_data": (grid(x=XS), 2),
    "global_data": (grid(x=XS), 2),
    "hidden_cache": ([{"x": x, "scale.by": 1 + x} for x in XS], 2),
}
# For each case that cannot be one program: part of the reason, and part of the line that it names.
NOT_WHOLE = {
    "asks_isinstance": ("swept number outside JAX", "isinstance(x, float)"),
    "asks_for_a_number": ("swept number outside JAX", "numbers.Real"),
    "asks_the_type": ("'value' has other values", None),
    "reads_the_clock": ("'time' has other values", None),
    "swallows_errors": ("needs real values", "float(jnp.sin(x))"),
    "swallows_what_the_ends_do_not_show": ("needs real values", "if jnp.equal(x, 0.5)"),
    "looks_up_a_number": ("swept number outside JAX", "{0.5: 2.0}[x]"),
    "looks_for_nans": ("look for NaNs", "return jnp.sqrt("),
    "writes_to_an_open_file": ("needs real values", "file=OPEN_FILE"),
    "prints_in_a_function_traced_before": ("from compiled code", "jax.jit(jax.debug.print"),
    "chaotic_and_unseeded": ("has other values", None),
    "returns_a_model": ("cannot be copied", None),
    "python_numbers": ("swept number outside JAX", '"rest": 1 - x'),
    "numpy_precision": ("swept number outside JAX", "x ** np.arange"),
    "is_true": ("swept number outside JAX", "is True"),
    "compares_in_numpy": ("swept number outside JAX", "1e-12]) <= x"),
    "prints": ("swept number outside JAX", "x is {x:.2f}"),
    "prints_the_config": ("swept number outside JAX", "print(gin.operative_config_str())"),
    "prints_an_array": ("needs real values", "{jnp.sin(x):.2f}"),
    "prints_a_word": ("the job prints", None),
    "warns": ("writes to a log", "logging.warning"),
    "prints_when_compiled": ("from compiled code", "jax.debug.print("),
    "draws_in_a_callback": ("from compiled code", "jax.pure_callback(noise"),
    "writes_files": ("changes a file", "with open("),
    "starts_a_process": ("starts a process", "child.start()"),
    "host_randomness_alone": ("global random generator", None),
    "untraceable": ("needs real values", "return float(jnp.sin(x))"),
    "host_arithmetic": ("needs real values", "return math.sqrt(x)"),
    "looks_at_its_data": ("needs real values", "int(jnp.abs(-2))"),
    "logs": ("current_run().log", "launcher.current_run().log(y=x)"),
    "binds_in_gin": ("binds a swept value in Gin itself", None),
    "turns_on_64_bits": ("between 32 and 64 bits", "return jnp.sin(x)"),
    "long_loop": ("long Python loop", "y = jax.lax.neg(y)"),
    "negative_power": ("an end of the swept range gave no result", None),
    "branch": ("an end of the swept range gave no result", None),
    "large_ints": ("too large for JAX's default type", None),
}
POINTS = {
    **{case: points for case, (points, _) in WHOLE.items()},
    **{case: grid(x=XS) for case in NOT_WHOLE},
    "numpy_precision": grid(x=[0.9, 0.99999999, 0.99, 1.1]),
    "host_randomness_alone": grid(seed=[1, 2, 3, 4]),
    "negative_power": grid(n=[2, -1, 3, -2, 1]),
    "branch": grid(x=[-1.0, *XS, 2.0]),
    "large_ints": grid(seed=[1, 2, 3, 2**32 - 1]),
    "cache_filled_by_a_failed_trace": grid(x=XS, n=[2, 3], **{"scale.by": [2.0, 3.0]}),
}
NOT_COMPARED = ("chaotic_and_unseeded",)
SOURCE = Path(__file__).with_name("fusing_cases.py").read_text()


@pytest.fixture(scope="module")
def cases_project(new_project):
    project = new_project()
    project.write_job_to_fuse("job.py", SOURCE)
    return project


@pytest.fixture(scope="module")
def sweep(cases_project, sweep_cases):
    """Both sweeps use one project, so their runs get the same ids. Some of the trials are meant to fail."""
    bindings = "--gin_param=optimiser.rate = %RATE", "--gin_param=RATE = 1.0"
    return lambda name, points, *flags: sweep_cases(cases_project, name, points, *bindings, *flags, status=1)


@pytest.fixture(scope="module")
def fused(sweep):
    return sweep("fused", POINTS, "--fuse")


@pytest.fixture(scope="module")
def ordinary(sweep):
    return sweep("ordinary", {case: points for case, points in POINTS.items() if case not in NOT_COMPARED})


@pytest.mark.parametrize("case", WHOLE)
def test_a_job_that_traces_cleanly_is_one_program_and_gives_the_same_runs(fused, ordinary, case):
    fused.assert_same_runs(ordinary, case)
    assert fused.count_whole(case) == WHOLE[case][1]
    assert fused.stderr.count("--fuse: the whole job runs as one compiled program.\n") == 1


@pytest.mark.parametrize("case", NOT_WHOLE)
def test_any_other_job_runs_trial_by_trial_and_one_line_says_why(fused, ordinary, case):
    reason, source = NOT_WHOLE[case]
    if case not in NOT_COMPARED:
        fused.assert_same_runs(ordinary, case)
    assert fused.count_whole(case) == 0
    lines = SOURCE.splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith(f"def {case}("))
    place = source and next(
        f"job.py:{n} " for n, line in enumerate(lines[start:], start + 1) if source in line
    )
    assert any(reason in line and (place or "") in line for line in fused.stderr.splitlines()), fused.stderr


def test_a_cache_that_a_failed_trace_has_filled_reaches_no_trial(fused, ordinary):
    fused.assert_same_runs(ordinary, "cache_filled_by_a_failed_trace")


def test_tracing_writes_nothing_to_the_jobs_files(cases_project, fused, ordinary):
    written = np.loadtxt(cases_project.path / "wrote.txt")
    np.testing.assert_allclose(sorted(written), np.sin(sorted(XS * 2)), rtol=1e-6)
    lines = np.loadtxt(cases_project.path / "lines.txt")
    np.testing.assert_allclose(sorted(lines), sorted(np.cos(XS * 2)), rtol=1e-6)


@pytest.mark.parametrize("case", ["floats_and_seeds", "nested", "inside_containers"])
def test_rerun_repeats_a_trial_of_a_whole_job_bit_for_bit(cases_project, fused, case):
    *_, id = fused.runs(case)
    assert fused.records[id]["fusion"]["way"] == "whole job"
    assert "Identical" in cases_project.launcher("rerun", fused.folder / id).stdout

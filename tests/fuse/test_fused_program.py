"""A traced job in chunks through `vmap`, and the comparison that it must pass."""

import contextlib
import random

import jax.monitoring
import numpy as np
import pytest

from launcher.driver.arguments import make_setup
from launcher.fuse.compare import difference, stored, tolerance_on
from launcher.fuse.program import Program
from launcher.fuse.trace import trace_job
from launcher.fuse.varying_numbers import Slot, ends_of, find_slots
from launcher.job.in_process import open_session

XS = [1.0, 4.0, -1.0, 9.0, 16.0, 25.0]


@contextlib.contextmanager
def traced(project, name, job):
    project.write(f"{name}.py", job)
    with open_session(make_setup(f"{name}.py:f"), pytest.fail) as session:
        configurations = [session.plan({"x": x}).configuration for x in XS]
        yield trace_job(session, configurations[0], find_slots(configurations))


def test_a_short_last_chunk_is_not_compiled_again_and_a_nan_stays_in_its_trial(project):
    job = """
        import jax.numpy as jnp
        def f(x):
            return {"root": jnp.sqrt(x * jnp.ones(8))[0], "x": x}
    """
    events = []

    def note(event, duration, **details):
        events.append(event)

    with traced(project, "chunked_job", job) as trace:
        program = Program(trace, len(XS), per_device=4)
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            results = program.run(range(len(XS)))
        finally:
            jax.monitoring.unregister_event_duration_listener(note)
    assert events.count("/jax/core/compile/backend_compile_duration") == 1
    np.testing.assert_array_equal([result["root"] for result in results], [1, 2, np.nan, 3, 4, 5])
    assert [result["x"] for result in results] == XS


def test_a_chunk_is_halved_until_it_fits_in_memory(project, kernel):
    job = """
        def host(x):
            if x.size > 2:
                raise MemoryError("RESOURCE_EXHAUSTED")
            return 2 * np.asarray(x)

        def f(x):
            return kernel.bind(x)
    """
    with traced(project, "greedy_job", kernel(job)) as trace:
        program = Program(trace, len(XS), per_device=8)
        assert program.run(range(len(XS))) == [2 * x for x in XS]
    assert program.size == 2 * jax.local_device_count()


def test_two_trials_hold_all_the_ends_of_a_grid():
    slots = [Slot("lr", None, 0, [1, 1, 2, 2, 9, 9]), Slot("seed", None, 0, [0, 1, 0, 1, 0, 1])]
    assert ends_of(slots) == [0, 5]


@pytest.mark.parametrize("seed", range(20))
def test_both_ends_of_every_swept_number_are_checked(seed):
    rng = random.Random(seed)
    slots = [Slot(name, None, 0, rng.choices([-1.5, 0, 1, 2, 7.0], k=9)) for name in "abc"]
    ends = ends_of(slots)
    assert len(set(ends)) == len(ends) <= 6
    for slot in slots:
        assert {min(slot.values), max(slot.values)} <= {slot.values[index] for index in ends}


@pytest.mark.parametrize(
    ("ordinary", "fused", "found"),
    [
        (np.float32(1), np.float32(1.0001), None),
        (np.float32(1), np.float32(1.001), "other values"),
        (1.0, 1.000001, "other values"),
        (1e-20, 2e-20, "other values"),
        ([1e6, 1.0, 1.0], [1e6, 1.0, 1.1], "other values"),
        ([1.0, 1.0, 1e-12], [1.0, 1.0, -1e-12], None),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1 + 1e-12], None),
        (np.nan, 1.0, "other values"),
        (2**60, 2**60 + 1, "other values"),
        ("a", "b", "other values"),
        (1.0, np.float32(1), "float32[] in place of float64[]"),
        ({"a": 1}, {"a": 1, "b": 2}, "only one of them has 'b'"),
    ],
)
def test_results_may_differ_by_rounding(ordinary, fused, found):
    text = difference(stored(ordinary), stored(fused), {}, tolerance_on("cpu", None))
    assert text is None if found is None else found in text


@pytest.mark.parametrize(
    ("platform", "precision", "passes"),
    [("cpu", None, False), ("gpu", None, True), ("tpu", None, True), ("gpu", "highest", False)],
)
def test_an_accelerator_may_multiply_matrices_with_fewer_bits(platform, precision, passes):
    exact, in_10_bits = stored(np.float32(1)), stored(np.float32(1 + 2**-9))
    assert (difference(exact, in_10_bits, {}, tolerance_on(platform, precision)) is None) == passes

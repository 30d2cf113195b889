"""A traced job in chunks through `vmap`, and the comparison that it must pass."""

import contextlib

import jax.monitoring
import numpy as np
import pytest
from launcher.fuse.retrace import TraceSearch

from launcher.driver.arguments import make_setup
from launcher.fuse.compare import difference, stored
from launcher.fuse.program import Program
from launcher.fuse.varying_numbers import Slot, find_slots, least_alike
from launcher.job.in_process import open_session

XS = [1.0, 4.0, -1.0, 9.0, 16.0, 25.0]


@contextlib.contextmanager
def opened(project, name, job):
    project.write(f"{name}.py", job)
    setup = make_setup(
        f"{name}.py:f",
        hparams=None,
        gin_files=(),
        gin_bindings=(),
        gin_search_paths=(),
        output_dir="runs",
        strict=False,
        compression=None,
        keep_bits=None,
    )
    with open_session(setup, pytest.fail) as session:
        yield session


def search(session, points):
    configurations = [session.plan(point).configuration for point in points]
    same_import = contextlib.nullcontext((session, configurations[0]))
    return TraceSearch(lambda: same_import, len(points), find_slots(configurations), 2).run()


@contextlib.contextmanager
def traced(project, name, job):
    with opened(project, name, job) as session:
        trace = search(session, [{"x": x} for x in XS])
        assert trace.error is None
        yield trace


def test_a_short_last_chunk_is_not_compiled_again_and_a_nan_stays_in_its_trial(project):
    job = """
        import jax.numpy as jnp, numpy as np
        def f(x):
            return {"root": jnp.sqrt(x * np.ones(8, "float32"))[0], "x": x}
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


def test_a_chunk_is_halved_until_it_fits_in_memory(project):
    job = """
        import jax, numpy as np
        def host(x):
            if x.size > 2:
                raise MemoryError("RESOURCE_EXHAUSTED")
            return 2 * np.asarray(x)
        def f(x):
            return jax.pure_callback(host, jax.ShapeDtypeStruct((), "float32"), x, vmap_method="expand_dims")
    """
    with traced(project, "greedy_job", job) as trace:
        program = Program(trace, len(XS), per_device=8)
        assert program.run(range(len(XS))) == [2 * x for x in XS]
    assert program.size == 2 * jax.local_device_count()


def test_the_check_trial_is_the_least_like_the_traced_one():
    slots = [Slot("lr", None, 0, [1, 1, 2, 2, 9, 9]), Slot("seed", None, 0, [0, 1, 0, 1, 0, 1])]
    assert least_alike(slots, range(6), to=0)[:2] == [5, 3]


@pytest.mark.parametrize(
    ("ordinary", "fused", "nudged", "found"),
    [
        (np.float32(1), np.float32(1.0001), [], None),
        (np.float32(1), np.float32(1.001), [], "other values"),
        (1.0, 1.000001, [], "other values"),
        (1e-20, 2e-20, [], "other values"),
        ([1e6, 1.0, 1.0], [1e6, 1.0, 1.1], [], "other values"),
        ([1.0, 1.0, 1e-12], [1.0, 1.0, -1e-12], [], None),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1 + 1e-12], [], None),
        (np.nan, 1.0, [2.0], "other values"),
        (1.0, 1.1, [1.15], None),
        (1.0, 1.1, [1.101], "other values"),
        (2**60, 2**60 + 1, [], "other values"),
        ("a", "b", [], "other values"),
        (1.0, np.float32(1), [], "float32[] in place of float64[]"),
        ({"a": 1}, {"a": 1, "b": 2}, [], "only one of them has 'b'"),
    ],
)
def test_results_may_differ_by_rounding_and_by_what_rounding_leads_to(ordinary, fused, nudged, found):
    text = difference(stored(ordinary), stored(fused), [stored(other) for other in nudged])
    assert text is None if found is None else found in text

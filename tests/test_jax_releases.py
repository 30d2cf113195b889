"""What leans on JAX's internals, in jobs that every supported release can run. CI runs it on the oldest too."""

import pytest

import launcher

JOB = """
    import jax

    def f(x=0.0):
        had_mesh = not jax.sharding.get_abstract_mesh().empty
        y = jax.jit(lambda w: w * x)(jax.numpy.arange(3.0)).sum()
        (getattr(jax, "set_mesh", None) or jax.sharding.set_mesh)(jax.make_mesh((1,), ("data",)))
        return {"x": x, "y": y, "had_mesh": had_mesh}
"""


def test_a_fused_sweep_is_right_whether_or_not_it_declines_and_no_trial_inherits_a_mesh(project, record):
    project.write("job.py", JOB)
    done = project.launcher(
        "sweep", "job.py:f", "--grid=x: [1.1, 2.2, 3.3, 4.4, 5.5]", "--fuse", "--workers=1"
    )
    [line] = [line for line in done.stderr.splitlines() if "--fuse" in line]
    records = [record(run) for run in launcher.load_runs("runs")]
    assert [each["fused"] for each in records] == ["runs the ordinary way" not in line] * 5
    for metrics in (each["metrics"] for each in records):
        assert metrics["y"] == pytest.approx(3 * metrics["x"]) and not metrics["had_mesh"]

"""What leans on JAX's internals, in jobs that every supported release can run. CI runs it on the oldest too."""

import re
from pathlib import Path

import jax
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
    records = [record(run) for run in launcher.load_runs("runs")]
    assert [each["fused"] for each in records] == ["runs the ordinary way" not in done.stderr] * 5
    assert len({each["pid"] for each in records}) == 1
    for metrics in (each["metrics"] for each in records):
        assert metrics["y"] == pytest.approx(3 * metrics["x"]) and not metrics["had_mesh"]


WITHOUT_EACH_NAME = """
    import os, sys, jax, launcher
    from launcher.jax_compat import internals, platforms, distributed

    def f(fails):
        here = launcher.current_run()
        w = jax.jit(lambda x: 2 * x)(1.0)
        here.log(step=0, loss=w)
        here.checkpoints.save(0, w)
        assert not fails
        return {"same": float(here.checkpoints.restore(like=w).state) == 2, "w": w}

    # JAX itself needs its names, so they are taken only from the launcher.
    optional, asked = internals.optional, set()
    def without(path):
        asked.add(path)
        return None if missing and f"{path}.".startswith(f"{missing}.") else optional(path)
    internals.optional = platforms.optional = distributed.optional = without

    def run():
        assert launcher.run(f, {"fails": False}, output_dir=f"runs/{missing}").metrics["same"]
        try:
            launcher.run(f, {"fails": True}, output_dir=f"runs/{missing}")
        except AssertionError:
            print(missing)

    missing = None
    run()
    for missing in sorted({*asked, *sys.argv[1:]}):
        run()
"""


def test_a_plain_run_works_without_each_private_name_of_jax(project):
    texts = (file.read_text() for file in Path(launcher.__file__).parent.rglob("*.py"))
    names = {name for text in texts for name in re.findall(r'(?:private|optional)\("([\w.]+)"\)', text)}
    names |= {name.partition(".")[0] for name in names}
    done = project.python(project.write("script.py", WITHOUT_EACH_NAME), *names)
    assert len(names) > 20 and set(done.stdout.split()) >= names


def test_a_cleanup_that_the_user_asks_for_names_what_jax_lacks(monkeypatch):
    monkeypatch.delattr(jax._src.xla_bridge, "backends_are_initialized")
    match = f"JAX {jax.__version__} has no jax._src.xla_bridge.back"
    with pytest.raises(Exception, match=match), launcher.delete_device_buffers():
        pass

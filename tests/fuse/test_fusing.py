"""Runs the cases in fusing_cases.py in one fused sweep and one ordinary sweep, and compares the two.

All the cases share one worker, as the groups of a real sweep do.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest

# Keeps these tests on one xdist worker, since each worker would otherwise run the two sweeps again.
pytestmark = pytest.mark.xdist_group("fusing")

XS = [0.25, 0.5, 0.75]


def grid(**axes):
    points = [{}]
    for name, values in axes.items():
        points = [{**point, name: value} for point in points for value in values]
    return points


# The points of each case, and how many groups they make. One trial of a group runs the ordinary way.
FUSED = {
    "floats_and_seeds": (grid(x=[0.1, 3.0], seed=[0, 2**32 - 1]), 1),
    "shape": (grid(x=XS, n=[2, 3]), 2),
    "static_argument": (grid(x=XS, n=[2, 3]), 2),
    "shape_through_an_array": (grid(x=XS, n=[2, 3]), 2),
    "differentiates_a_loop": (grid(x=XS, n=[2, 3]), 2),
    "nested": ([{"RATE": x, "optimiser.decay": 1 - x} for x in XS], 1),
    "branch": (grid(x=[*XS, 2.0, 3.0, 4.0]), 2),
    "asks_isinstance": (grid(x=XS), 1),
    "python_numbers": ([{"x": 0.1, "n": 1}, {"x": 1 - 1e-9, "n": 2}, {"x": 0.3, "n": 3}], 1),
    "inside_containers": ([{"many": {"rates": [1.5, x], "count": n}} for n, x in enumerate(XS)], 1),
    "kinds": (grid(x=XS, flag=[None, True, 1, 1.0]), 4),
    "one_nan": (grid(x=[1.0, -1.0, 2.0, 3.0]), 1),
    "prints": (grid(x=XS), 1),
    "names_itself": (grid(x=XS, n=[2, 3]), 2),
    "host_randomness": (grid(x=XS, seed=[1, 2]), 2),
    "looks_at_its_data": (grid(x=XS), 1),
    "cached_data": (grid(x=XS), 1),
    "cache_filled_by_a_failed_trace": (grid(x=XS, n=[2, 3], **{"scale.by": [2.0, 3.0]}), 4),
}
# For each case that cannot be fused: part of the message, and part of the source line that it quotes.
REFUSED = {
    "asks_type": ("differed from its ordinary run: 'value' has other values", "def job("),
    "reads_the_clock": ("'time' has other values", "def job("),
    "swallows_errors": ("'result' has other values", "def job("),
    "prints_an_array": ("prints an array", "{jnp.sin(x):.2f}"),
    "prints_when_compiled": ("from compiled code", "jax.debug.print("),
    "writes_files": ("needs job.x as a plain number", "with open("),
    "host_randomness_alone": ("global generator, and too few", "def job("),
    "untraceable": ("needs the value of a traced array", "return float(jnp.sin(x))"),
    "host_arithmetic": ("needs job.x as a plain number", "return math.sqrt(x)"),
    "logs": ("current_run().log", "launcher.current_run().log(y=x)"),
    "binds_in_gin": ("binds a traced value in Gin itself", "def job("),
    "prints_the_config": ("needs job.x as a plain number", "print(gin.operative_config_str())"),
    "compares_in_numpy": ("needs job.x as a plain number", "1e-12]) <= x"),
    "turns_on_64_bits": ("turns on 64 bits", "return jnp.sin(x)"),
    "draws_in_a_callback": ("a callback draws from", "def job("),
    "long_loop": ("would unroll", "y = jax.lax.neg(y)"),
}
POINTS = {
    **{case: points for case, (points, _) in FUSED.items()},
    **{case: grid(seed=[1, 2, 3]) if "randomness" in case else grid(x=XS) for case in REFUSED},
    "large_ints": grid(n=[1, 2, 3, 2**40]),
    "global_data": grid(x=[*XS, 2.0]),
    # The last trial is the default check, and has the same scale as the first, so it would miss the cache.
    "hidden_cache": [{"x": x, "scale.by": by} for x, by in [(0.1, 1.5), (0.2, 2.5), (0.3, 2.5), (0.4, 1.5)]],
    "chaotic": grid(x=[0.3, 0.7, 1.1]),
    "chaotic_in_the_seed": grid(seed=[1, 2, 3]),
    "chaotic_and_unseeded": grid(x=XS),
}
POINTS["branch"] = [{"x": -1.0}, *POINTS["branch"]]
NOT_COMPARED = ("chaotic_and_unseeded",)


@dataclass
class Sweep:
    folder: Path
    stderr: str
    written: list[str]
    """The files that the case `writes_files` had written when the sweep ended."""
    records: dict[str, dict]

    def runs(self, case):
        return {id: record for id, record in self.records.items() if record["hparams"]["job.case"] == case}

    def count_fused(self, case):
        return sum(record["fused"] for record in self.runs(case).values())

    def datasets(self, id):
        found = {}

        def note(name, item):
            if isinstance(item, h5py.Dataset):
                found[name] = np.asarray(item[()]), dict(item.attrs)

        with h5py.File(self.folder / id / "results.h5") as file:
            file.visititems(note)
        return found


@pytest.fixture(scope="module")
def sweep(new_project, record):
    """Runs a sweep over some of the cases. Both sweeps use one project, so their runs get the same ids."""
    project = new_project()
    project.write_job_to_fuse("job.py", Path(__file__).with_name("fusing_cases.py").read_text())

    def sweep(name, cases, *flags):
        points = [{"case": case, **point} for case in cases for point in POINTS[case]]
        project.write("points.jsonl", "\n".join(map(json.dumps, points)))
        for file in project.path.glob("wrote-*"):
            file.unlink()
        command = "sweep", "job.py:job", "--points=points.jsonl", "--workers=1", f"--output_dir={name}"
        bindings = "--gin_param=optimiser.rate = %RATE", "--gin_param=RATE = 1.0"
        # Two of the trials are meant to fail.
        done = project.launcher(*command, *bindings, *flags, status=1, timeout=600)
        written = sorted(file.name for file in project.path.glob("wrote-*"))
        folders = sorted(file.parent for file in (project.path / name).glob("*/run.json"))
        return Sweep(project.path / name, done.stderr, written, {each.name: record(each) for each in folders})

    return sweep


@pytest.fixture(scope="module")
def fused(sweep):
    return sweep("fused", POINTS, "--fuse")


@pytest.fixture(scope="module")
def ordinary(sweep):
    return sweep("ordinary", [case for case in POINTS if case not in NOT_COMPARED])


def assert_same_runs(fused, ordinary, case):
    runs = fused.runs(case)
    assert len(runs) == len(POINTS[case]) and runs.keys() == ordinary.runs(case).keys()
    for id, expected in ordinary.runs(case).items():
        for field in ("status", "error", "hparams", "seed", "non_finite", "unused", "unsaved", "code", "jax"):
            assert runs[id][field] == expected[field], (case, field)
        assert list(runs[id]["metrics"]) == list(expected["metrics"])
        assert sorted(os.listdir(fused.folder / id)) == sorted(os.listdir(ordinary.folder / id))
        for name in ("config.gin", "operative_config.gin", "log.txt")[: 2 if expected["error"] else 3]:
            assert (fused.folder / id / name).read_text() == (ordinary.folder / id / name).read_text(), case
        if expected["error"]:
            continue
        got, wanted = fused.datasets(id), ordinary.datasets(id)
        assert got.keys() == wanted.keys()
        for name, (array, attrs) in wanted.items():
            assert (got[name][0].dtype, got[name][1]) == (array.dtype, attrs), (case, name)
            if name == "time":
                continue
            if array.dtype == np.float32:
                np.testing.assert_allclose(got[name][0], array, rtol=1e-6, err_msg=case)
            else:
                np.testing.assert_array_equal(got[name][0], array, err_msg=case)


@pytest.mark.parametrize("case", FUSED)
def test_a_traceable_job_is_fused_and_gives_the_same_runs(fused, ordinary, case):
    points, groups = FUSED[case]
    assert_same_runs(fused, ordinary, case)
    assert fused.count_fused(case) == len(points) - groups
    assert ordinary.count_fused(case) == 0


@pytest.mark.parametrize("case", REFUSED)
def test_a_job_that_cannot_be_fused_runs_the_ordinary_way_and_is_told_why(fused, ordinary, case):
    reason, line = REFUSED[case]
    assert_same_runs(fused, ordinary, case)
    assert fused.count_fused(case) == 0
    messages = fused.stderr.split("--fuse: ")
    assert sum(reason in text and "job.py:" in text and line in text for text in messages) == 1


def test_tracing_leaves_no_file_named_after_a_tracer(fused):
    assert fused.written == [f"wrote-{x}" for x in XS]


def test_an_int_beyond_32_bits_fails_only_its_own_trial_as_it_does_unfused(fused, ordinary):
    assert_same_runs(fused, ordinary, "large_ints")
    assert fused.count_fused("large_ints") == 2


def test_a_global_that_the_trace_fills_does_not_reach_the_check_trial(fused, ordinary):
    assert_same_runs(fused, ordinary, "global_data")
    assert fused.count_fused("global_data") == 3


def test_a_swept_value_that_the_job_has_cached_is_not_compiled_in(fused):
    records = fused.runs("hidden_cache").values()
    assert len(records) == len(POINTS["hidden_cache"])
    for record in records:
        expected = np.sin(record["hparams"]["job.x"]) * record["hparams"]["scale.by"]
        assert record["metrics"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize("case", ["chaotic", "chaotic_in_the_seed"])
def test_rounding_that_a_chaotic_job_amplifies_passes_the_check_with_a_notice(fused, ordinary, case):
    assert fused.count_fused(case) == 2
    values = [[sweep.datasets(id)["value"][0] for id in sweep.runs(case)] for sweep in (fused, ordinary)]
    assert np.abs(np.subtract(*values)).max() > 0.1
    assert "rounding shows in the result" in fused.stderr


def test_a_chaotic_job_with_an_unseeded_generator_fails_the_check(fused):
    assert fused.count_fused("chaotic_and_unseeded") == 0

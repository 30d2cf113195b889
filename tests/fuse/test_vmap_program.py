"""A batch of trials as one program, beside ordinary calls of the same jobs."""

import contextlib
import json
import resource
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from launcher.config.active import activated
from launcher.errors import UsageError
from launcher.fuse.batch import _room_for_files
from launcher.fuse.vmap.inputs import batch_label
from launcher.fuse.vmap.memory import is_out_of_memory
from launcher.fuse.vmap.program import BatchProgram
from launcher.fuse.vmap.repeat import RepeatedTrial
from launcher.job.current import RunContext, running
from launcher.job.process import cgroups
from launcher.job.reimport.in_process import loaded_here
from launcher.runs.spec import Request
from launcher.seeds import seed_generators
from launcher.storage.metrics import recorder
from launcher.storage.metrics.run_log import read_history
from launcher.storage.results.tree import to_tree
from launcher.storage.results.write import leaves
from launcher.storage.run_outputs import RunOutputs

CASES = Path(__file__).with_name("vmap_cases.py")


@contextlib.contextmanager
def loaded(name, points, *bindings):
    """Imports a job anew, and yields its function and the configurations of `points`."""
    with loaded_here(Request(f"{CASES}:{name}", "unused", gin_bindings=bindings), pytest.fail) as job:
        yield job.function, [job.plan(point).configuration for point in points]


def over(name, *values):
    return [{name: value} for value in values]


def new_logs(folder, count):
    for index in range(count):
        (folder / str(index)).mkdir(parents=True)
    return [RunOutputs(folder / str(index)) for index in range(count)]


def stored(result, log, folder):
    """What a run's folder would hold."""
    converted = to_tree(result, pack_lists=True)
    arrays = {name: (leaf.array, leaf.attrs) for name, leaf in leaves(converted.tree)}
    return arrays, converted.skipped, log.close(), read_history(folder / "metrics.h5")


def ordinary_runs(folder, name, points, *bindings):
    for index, log in enumerate(new_logs(folder, len(points))):
        with loaded(name, [points[index]], *bindings) as (function, [configuration]):
            with activated(configuration) as usage, running(RunContext(None, configuration.seed, log)):
                seed_generators(configuration.seed)
                result = function()
            yield stored(result, log, folder / str(index)), usage.used()


def assert_same(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if got.dtype == np.float32:
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7)
    else:
        np.testing.assert_array_equal(got, wanted)


def compare_with_ordinary(folder, name, points, *bindings, **options):
    logs = new_logs(folder / "vmap", len(points))
    with loaded(name, points, *bindings) as job:
        program = BatchProgram(*job, **options)
        results = program.run(logs)
        batch = [stored(results[i], log, folder / "vmap" / str(i)) for i, log in enumerate(logs)]
    ordinary = list(ordinary_runs(folder / "ordinary", name, points, *bindings))
    for (arrays, skipped, last, history), (wanted, used) in zip(batch, ordinary, strict=True):
        assert (list(arrays), skipped, program.usage.used()) == (list(wanted[0]), wanted[1], used)
        for key, (array, attrs) in arrays.items():
            assert attrs == wanted[0][key][1]
            assert_same(array, wanted[0][key][0])
        assert last == pytest.approx(wanted[2]) and history.keys() == wanted[3].keys()
        for key, metric in history.items():
            assert_same(metric["step"], wanted[3][key]["step"])
            assert_same(metric["value"], wanted[3][key]["value"])
    return program, results, [each[3] for each in batch]


def labels(name, points, *bindings):
    with loaded(name, points, *bindings) as (_, configurations):
        found = list(map(batch_label, configurations))
    return [found.index(label) for label in found]


def test_only_the_seed_and_floats_may_differ_in_a_batch():
    points = [{"x": 0, "seed": 0}, {"x": 0.1, "seed": 2**32 - 1}, {"x": 1, "seed": 1}]
    assert labels("chaotic", [*points, {"x": 1, "n": 3}]) == [0, 0, 0, 3]
    assert labels("chaotic", over("%S", 1, 2), "chaotic.seed = %S") == [0, 0]
    # Nothing says that `many` is a float, so an int stays an int.
    values = [0.1, 1], [0.2, 1], [0, 1], [0.1, 2], [0.1, True], [0.1], 1, 1.0, 2.0
    assert labels("bound_anywhere", over("many", *values)) == [0, 0, 2, 3, 4, 5, 6, 7, 7]


def test_finding_batches_does_not_import_jax(project):
    code = "import launcher.fuse.vmap.inputs, launcher.fuse.vmap.memory, sys; print('jax' in sys.modules)"
    assert project.python("-c", code).stdout == "False\n"


def test_arithmetic_keeps_its_types_and_a_nan_stays_in_its_trial(tmp_path):
    points = [{"x": x, "y": x / 2} for x in (0.3, -1.0, 2.0)]
    program, results, _ = compare_with_ordinary(tmp_path, "arithmetic", points)
    assert [bool(np.isnan(each["log"])) for each in results] == [False, True, False]
    assert json.loads(json.dumps(program.description(2))) == {
        "way": "vmap",
        "inputs": [["arithmetic.x", 0], ["arithmetic.y", 0]],
        "size": 3,
        "devices": 1,
        "position": 2,
        "unsigned_seed": False,
    }


@pytest.mark.parametrize("seeds", [(0, 2**31 - 1), (1, 2**31, 2**32 - 1)])
def test_every_seed_gives_its_ordinary_key(tmp_path, seeds):
    _, results, _ = compare_with_ordinary(tmp_path, "keys", over("seed", *seeds))
    assert tuple(each["seed"] for each in results) == seeds


def test_a_float_may_be_bound_anywhere(tmp_path):
    names = "settings.rate", "config.inner.rate", "frozen.inner.rate", "%RATE"
    points = [{"many": {"rates": [0.5, x], "count": 3}, **dict.fromkeys(names, x)} for x in (0.25, 0.75)]
    program, _, _ = compare_with_ordinary(tmp_path, "bound_anywhere", points, "optimiser.rate = %RATE")
    assert len(program.description(0)["inputs"]) == 5


def test_results_keep_their_containers_and_a_swept_value_is_saved_as_typed(tmp_path):
    _, results, _ = compare_with_ordinary(tmp_path, "containers", over("x", 0.1, 1e-60))
    assert [each["x"] for each in results] == [0.1, 1e-60]
    assert [type(each).__name__ for each in results[1].values()] == ["float", "list", "Outcome", "Pair"]


def test_what_the_trace_printed_is_kept(capsys):
    with capsys.disabled(), loaded("containers", over("x", 0.1, 0.2)) as job:
        assert BatchProgram(*job).printed(0) == "starting\n"


def test_each_trial_gets_exactly_its_own_debug_prints(tmp_path):
    with loaded("prints", over("x", 2.0, 0.0, 1.0)) as job:
        program = BatchProgram(*job, size=4)
        program.run(new_logs(tmp_path, 3))
    assert list(map(program.printed, range(3))) == [
        "0 of 2.0\n1 of 2.0\n[0 2]\n",
        "[0 0]\n",
        "0 of 1.0\n[0 1]\n",
    ]


def test_models_come_back_as_models(tmp_path):
    _, results, _ = compare_with_ordinary(tmp_path, "models", [{"x": 0.1, "seed": 1}, {"x": 0.2, "seed": 2}])
    assert [type(each).__name__ for each in results[1].values()] == ["Linear", "MLP", "TrainState"]


@pytest.mark.parametrize(
    ("name", "values", "size"),
    [
        ("logs_from_scan", (0.125, 0.25), 3),
        ("logs_from_scan", (0.125,), None),
        ("logs_in_branches", (3.0, 0.0, 1.0), 4),
        ("logs_in_a_vmapped_loop", (3.0, 1.0), None),
    ],
)
def test_each_trial_gets_exactly_its_own_rows(tmp_path, name, values, size):
    _, _, histories = compare_with_ordinary(tmp_path, name, over("x", *values), size=size)
    assert all(histories)


def test_rows_reach_the_files_while_the_batch_runs_and_one_thread_writes_them(
    tmp_path, monkeypatch, wait_until
):
    monkeypatch.setattr(recorder, "FLUSH_SECONDS", 0.01)
    logs, seen = new_logs(tmp_path, 8), []
    others = set(threading.enumerate())

    def look():
        wait_until(lambda: len(read_history(tmp_path / "7/metrics.h5").get("y", {}).get("step", ())) == 3)
        seen.append([each.name for each in set(threading.enumerate()) - others].count("launcher-log"))

    with loaded("logs_for_long", over("x", *map(float, range(8)))) as job:
        sys.modules[job[0].__module__].WAIT.append(look)
        BatchProgram(*job).run(logs)
    assert set(seen) == {1}
    assert [log.close() for log in logs] == [{"y": 2.0 * x} for x in range(8)]


def test_a_log_of_an_earlier_attempt_is_replaced_from_the_first_step(tmp_path):
    for _ in range(2):
        with loaded("logs_from_scan", over("x", 0.125, 0.25)) as job:
            BatchProgram(*job).run([log := RunOutputs(tmp_path), None])
            log.close()
    history = read_history(tmp_path / "metrics.h5")
    assert [history[name]["step"].tolist() for name in ("rate", "inside")] == [[0, 1, 2, 3], [0, 1, 2, 3, 4]]


def test_an_array_that_is_changed_in_place_has_the_values_of_each_use(tmp_path):
    compare_with_ordinary(tmp_path, "shuffles_in_place", over("x", 1.0, 2.0))


def test_closed_over_data_is_an_argument_also_inside_a_jit(tmp_path):
    program, _, _ = compare_with_ordinary(tmp_path, "closes_over_data", over("x", 0.001, 0.002))
    assert len(program._lowered.as_text()) < 20_000


def test_the_largest_size_follows_from_the_programs_needs(monkeypatch):
    monkeypatch.setattr(cgroups, "memory", lambda: (200 * 2**20, 0))
    with loaded("needs_memory", over("x", 1.0, 2.0)) as job:
        program = BatchProgram(*job, size=1024)
        assert [program.largest_size(share) for share in (1, 0.5, 0.001, 100)] == [16, 8, 1, 1024]


@pytest.mark.parametrize("unlimited", [-1, 2**63 - 1], ids=["Linux", "macOS"])
def test_a_low_limit_on_open_files_is_raised_for_the_largest_batch(monkeypatch, unlimited):
    limits = [(256, unlimited)]
    monkeypatch.setattr(resource, "RLIM_INFINITY", unlimited)
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    assert _room_for_files() >= 1024 and limits[-1] == (10_240, unlimited)


def test_running_out_of_memory_is_told_from_other_errors_and_the_next_batch_runs(tmp_path):
    with loaded("needs_too_much", [{"x": x, "n": 2**23} for x in (1.0, 2.0)]) as job:
        program = BatchProgram(*job)
        with pytest.raises(Exception, match="(?i)memory") as caught:
            program.run([None, None])
    assert is_out_of_memory(caught.value) and is_out_of_memory(MemoryError())
    assert not is_out_of_memory(ValueError("shapes differ"))
    logs = new_logs(tmp_path, 2)
    with loaded("needs_too_much", over("x", 1.0, 2.0)) as job:
        BatchProgram(*job).run(logs)
    assert [log.close() for log in logs] == [{"y": 1}, {"y": 2}]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "branches",
            r"vmap_cases.py:\d+: return jnp.sin\(x\) if x > 1 else.*TracerBoolConversionError.*--fuse",
        ),
        ("uses_math", r"vmap_cases.py:\d+: return math.sqrt\(x\)"),
        ("uses_its_folder", r"current_run\(\).dir.*vmap_cases.py:\d+: \(run.dir.*--fuse"),
        ("saves_checkpoints", r"current_run\(\).checkpoints"),
        ("prunes", r"current_run\(\).prune"),
        ("returns_text", "returns the text 'rate "),
        ("returns_a_key_of_text", "returns the text 'loss at "),
        ("logs_text", "logs the text"),
        ("logs_two_shapes", r"Cannot log 'y' with shape \(2,\)"),
        ("logs_from_a_thread", "logs outside its traced code"),
        ("returns_what_cannot_be_copied", "cannot be copied for each trial. TypeError: no copies"),
        ("uses_rbg", "'rbg' key"),
        ("turns_on_64_bits", "jax_enable_x64"),
    ],
)
def test_a_job_that_cannot_be_a_batch_is_refused_before_any_trial(name, message):
    with loaded(name, over("x", 1.0, 2.0)) as job, pytest.raises(UsageError, match=f"(?s){message}"):
        BatchProgram(*job)


def test_the_jobs_own_exception_is_the_cause():
    with loaded("fails", over("x", 1.0, 2.0)) as job, pytest.raises(UsageError, match="KeyError") as caught:
        BatchProgram(*job)
    assert type(caught.value.__cause__) is KeyError and caught.value.__cause__.args == ("missing",)


def test_global_generators_are_refused_only_while_the_seed_is_swept(tmp_path):
    compare_with_ordinary(tmp_path, "draws", [{"x": x, "seed": 3} for x in (1.0, 2.0)])
    with (
        loaded("draws", over("seed", 1, 2)) as job,
        pytest.raises(UsageError, match="global random generator"),
    ):
        BatchProgram(*job)


def test_logging_from_the_jobs_own_callback_fails_and_loses_nothing_silently(tmp_path):
    with loaded("logs_from_a_callback", over("x", 1.0, 2.0)) as job:
        with pytest.raises(UsageError, match=r"current_run\(\).log in a callback"):
            BatchProgram(*job).run(new_logs(tmp_path, 2))
        jax.effects_barrier()


def test_a_batch_of_several_passes_keeps_its_trials_in_order():
    with loaded("containers", over("x", *map(float, range(131)))) as job:
        results = BatchProgram(*job).run([None] * 131)
    np.testing.assert_allclose([each["outcome"].value for each in results], np.sin(range(131)), atol=1e-6)


@pytest.mark.parametrize("count", [5, 67])
def test_a_trial_is_repeated_bit_for_bit(count):
    points = [{"x": 1 + index / 7, "seed": index * 2**25} for index in range(count)]
    with loaded("chaotic", points) as job:
        program = BatchProgram(*job)
        results = program.run([None] * count)
    for index in (0, count - 1):
        with loaded("chaotic", [points[index]]) as (function, [configuration]):
            again = RepeatedTrial(function, configuration, program.description(index))
            assert again.run(RunOutputs(None)).tobytes() == results[index].tobytes()
            assert (again.description, again.caveat) == (program.description(index), "")


def test_a_whole_job_trial_is_repeated_with_its_int_inputs_and_says_what_may_differ():
    fusion = {"way": "whole job", "inputs": [["chaotic.n", 0], ["seed", 0]], "chunk": [1, 1]}
    with loaded("chaotic", [{"n": 3, "seed": 4}]) as (function, [configuration]):
        with activated(configuration):
            jitted = jax.jit(lambda n, seed: call_with_seed(function, n, seed))(3, 4)
        again = RepeatedTrial(function, configuration, fusion)
        assert again.run(RunOutputs(None)).tobytes() == np.asarray(jitted).tobytes() and not again.caveat
        assert "on 64 devices" in RepeatedTrial(function, configuration, {**fusion, "chunk": [64, 1]}).caveat
        with pytest.raises(UsageError, match="no number is bound to gone"):
            RepeatedTrial(function, configuration, {**fusion, "inputs": [["gone", 0]]})


def call_with_seed(function, n, seed):
    with running(RunContext(None, seed, RunOutputs(None))):
        return function(n=n)


def test_several_devices_split_the_batch(project):
    code = f"""
import pathlib, runpy
tests = runpy.run_path({__file__!r})
for name, values in ("logs_in_branches", (3.0, 0.0, 1.0)), ("shards_itself", (2.0, 1.0)):
    points = tests["over"]("x", *values)
    program, *_ = tests["compare_with_ordinary"](pathlib.Path(name), name, points)
    print(program.description(0)["devices"], program.size)
"""
    done = project.python("-c", code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert done.stdout == "2 4\n1 2\n"

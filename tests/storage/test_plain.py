import collections
import dataclasses
import datetime
import decimal
import enum
import math
import shutil
import subprocess
import types
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from launcher import h5_to_dict, load_h5py, save_h5py
from launcher.errors import UsageError
from launcher.storage.files.paths import list_names
from launcher.storage.results.objects import load_objects
from launcher.storage.results.save_load import save_results

GOLDEN = Path(__file__).parents[1] / "golden" / "plain_v1.h5"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
Point = collections.namedtuple("Point", "y x")


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = 2
    PAIR = (1, 2)


@dataclasses.dataclass
class Fit:
    loss: float
    mode: Mode
    activation: object = math.tanh


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("plain") / "file.h5"


def round_trip(file, value, **options):
    save_h5py(file, value, **options)
    return h5_to_dict(load_h5py(file))


def golden_value():
    return {
        "loss": 0.25,
        "name": "naïve",
        "layers": [{"w": np.arange(4, dtype=np.int16).reshape(2, 2)}, None, Point(True, 1 + 2j)],
        "half": np.array([1.5, 2.0**100], jnp.bfloat16),
        "key": jax.random.key(7),
        "raw": b"\0\xff",
        "odd": "a\0b",
        "huge": 2**70,
        "day": np.datetime64("2020-02-29"),
        "trace": np.full(1000, 1.3, np.float32),
    }


def contents(path):
    """All that plain h5py sees in a file."""
    found = {}

    def note(name, node):
        data = (
            (str(node.dtype), node.compression, node[...].tolist()) if isinstance(node, h5py.Dataset) else ()
        )
        found[name] = (dict(node.attrs), *data)

    with h5py.File(path) as opened:
        note("/", opened)
        opened.visititems(note)
    return found


def test_the_golden_file_reads(listed):
    assert listed(h5_to_dict(GOLDEN)) == {
        "loss": 0.25,
        "name": "naïve",
        "layers": {"0": {"w": [[0, 1], [2, 3]]}, "2": {"y": True, "x": 1 + 2j}},
        "half": [1.5, 2.0**100],
        "key": [0, 7],
        "raw": b"\0\xff",
        "odd": "a\0b",
        "huge": 2**70,
        "day": datetime.date(2020, 2, 29),
        "trace": [1.3125] * 1000,
    }


def test_the_golden_file_is_still_what_a_save_writes(file):
    save_h5py(file, golden_value(), keep_bits=4)
    assert contents(file) == contents(GOLDEN)


def test_plain_h5py_finds_each_leaf_at_its_path(file):
    save_h5py(file, {"a": {"b": [1, Point(2.5, "s")]}, "none": None, "mlp/~/linear_0": {"w": np.ones(2)}})
    assert {name: entry[3] for name, entry in contents(file).items() if len(entry) > 1} == {
        "a/b/0": 1,
        "a/b/1/y": 2.5,
        "a/b/1/x": b"s",
        "mlp/~/linear_0/w": [1, 1],
    }


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs the HDF5 command-line tools")
def test_h5dump_reads_the_file(file):
    save_h5py(file, golden_value(), keep_bits=4)
    done = subprocess.run(["h5dump", file], capture_output=True, check=True)
    assert b"1.3125" in done.stdout and b"0.25" in done.stdout and not done.stderr


def test_scalars_are_0d_arrays_and_keys_keep_their_order(file):
    loaded = round_trip(file, {"z": 1, "a": Point(0.5, True), "items": list(range(12)), "by": {10: 0, 9: 0}})
    assert isinstance(loaded["z"], np.ndarray) and loaded["z"].shape == ()
    assert list(loaded) == ["z", "a", "items", "by"] and list(loaded["a"]) == ["y", "x"]
    assert list(loaded["items"]) == [str(index) for index in range(12)] and list(loaded["by"]) == ["9", "10"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.5, {"value": 1.5}),
        (None, {}),
        ({"empty": {}, "none": [None]}, {"empty": {}, "none": {}}),
        (Fit(0.5, Mode.FAST), {"loss": 0.5, "mode": "fast"}),
        ({Mode.FAST: Mode.SLOW, Mode.SLOW: Mode.PAIR}, {"fast": 2, "2": "PAIR"}),
        (types.SimpleNamespace(path=Path("a/b"), dtype=jnp.bfloat16), {"path": "a/b", "dtype": "bfloat16"}),
        ([datetime.date(2020, 1, 2), decimal.Decimal("0.10")], {"0": "2020-01-02", "1": "0.10"}),
        (datetime.timedelta(seconds=1.5), {"value": datetime.timedelta(seconds=1.5)}),
        ({3, 1}, {"0": 1, "1": 3}),
        ([2**63, -(2**63) - 1, b"", "\ud800"], {"0": 2**63, "1": -(2**63) - 1, "2": b"", "3": "\ud800"}),
        (np.array([["é", ""], ["b", "c"]]), {"value": [["é", ""], ["b", "c"]]}),
        (np.array(["é", "b"], np.dtypes.StringDType()), {"value": ["é", "b"]}),
        (np.array([np.ones(1), "a", None], object), {"0": [1], "1": "a"}),
        (np.array([(1, "é")], [("n", "i4"), ("s", "U3")]), {"value": [(1, "é")]}),
        (np.ma.array([1, 2], mask=[0, 1]), {"data": [1, 2], "mask": [False, True]}),
        (np.arange(6).reshape(2, 3).T[::2], {"value": [[0, 3], [2, 5]]}),
        ({".": 1, "": 2, "/": 3, "/a//b/": 4}, {"%2E": 1, "%": 2, "%2F": 3, "a": {"b": 4}}),
        ({"a\0b": 1, "..": 2, ("t", 0): 3, 0.5: 4}, {"a%00b": 1, "..": 2, "t": {"0": 3}, "0.5": 4}),
        ({"a/b": 1, "a": {"c": 2}}, {"a": {"b": 1, "c": 2}}),
    ],
)
def test_values_survive(listed, file, value, expected):
    assert listed(round_trip(file, value)) == expected


@seeded
@given(
    st.recursive(
        st.integers() | st.floats(allow_nan=False) | st.booleans() | st.text() | st.binary(),
        lambda inner: st.dictionaries(st.text("ab1é .%", min_size=2), inner, max_size=3),
        max_leaves=6,
    )
)
def test_generated_trees_survive(listed, file, tree):
    assert listed(round_trip(file, {"tree": tree})) == {"tree": tree}


@seeded
@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_generated_arrays_survive(file, array):
    loaded = round_trip(file, array)["value"]
    assert loaded.dtype.newbyteorder("=") == array.dtype.newbyteorder("=") and loaded.shape == array.shape
    np.testing.assert_array_equal(loaded, array)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_every_value_of_a_narrow_float_is_an_exact_float32(file, name):
    dtype = jnp.dtype(name)
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    loaded = round_trip(file, jax.device_put(every))["value"]
    assert loaded.dtype == np.float32 and contents(file)["value"][0] == {"dtype": name}
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(loaded.astype(np.float64), every.astype(np.float64))


def test_narrow_integers_and_keys_are_ordinary_integers(listed, file):
    key = jax.random.key(3, impl="rbg")
    value = {"i": np.array([-8, 7], jnp.int4), "u": np.array(15, jnp.uint4), "key": key}
    assert listed(round_trip(file, value)) == {
        "i": [-8, 7],
        "u": 15,
        "key": jax.random.key_data(key).tolist(),
    }
    assert contents(file)["key"][0] == {"key_impl": "rbg"}


def test_optax_flax_and_equinox_states_save_under_their_own_names(listed, file):
    import equinox as eqx
    import optax
    from flax import nnx
    from flax.core import FrozenDict
    from flax.training.train_state import TrainState

    class Model(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(jnp.ones(2))

    class Layer(eqx.Module):
        weight: jax.Array
        steps: tuple
        size: int = eqx.field(static=True)

    state = TrainState.create(apply_fn=len, params=FrozenDict(w=jnp.ones(2)), tx=optax.adam(0.1))
    layer = Layer(jnp.ones(2), (jax.nn.relu, jnp.tanh), 2)
    assert listed(
        round_trip(file, {"train": state, "nnx": nnx.state(Model()), "model": Model(), "eqx": layer})
    ) == {
        "train": {
            "step": 0,
            "params": {"w": [1, 1]},
            "opt_state": {"0": {"count": 0, "mu": {"w": [0, 0]}, "nu": {"w": [0, 0]}}, "1": {}},
        },
        "nnx": {"kernel": [1, 1]},
        "model": {"kernel": [1, 1]},
        "eqx": {"weight": [1, 1], "steps": {}, "size": 2},
    }


def test_a_table_keeps_its_columns_types_and_labels(listed, file):
    import pandas as pd

    table = pd.DataFrame({"n": [2**53 + 1, 1], "x": [0.5, 1.5], "s": ["a", "b"]}, index=["p", "q"])
    assert listed(round_trip(file, {"table": table, "column": table["x"]})) == {
        "table": {"n": [2**53 + 1, 1], "x": [0.5, 1.5], "s": ["a", "b"], "index": ["p", "q"]},
        "column": {"index": ["p", "q"], "values": [0.5, 1.5]},
    }


def test_labelled_arrays_keep_their_coordinates(listed, file):
    import xarray as xr

    data = xr.Dataset({"loss": ("step", [0.5, 0.25])}, coords={"step": [10, 20]})
    assert listed(round_trip(file, {"all": data, "one": data["loss"]})) == {
        "all": {"loss": [0.5, 0.25], "step": [10, 20]},
        "one": {"values": [0.5, 0.25], "step": [10, 20]},
    }


@pytest.mark.parametrize(
    ("items", "dtype"),
    [
        ([0.5, math.inf], "f8"),
        ((1, 2), "i8"),
        (range(3), "i8"),
        ([2**63, 1], "u8"),
        ([True, np.False_], "?"),
        ([0, 0.5], "f8"),
        ([np.float16(0.1)] * 2, "f2"),
        ([np.float32(0.1), 0.1], "f8"),
        ([np.uint64(2**53 + 1), -1], "i8"),
        ([np.array(1.5, jnp.bfloat16)] * 2, "f4"),
        (["a", "é"], "O"),
        ([], "f8"),
    ],
)
def test_like_scalars_are_packed(file, items, dtype):
    packed = round_trip(file, {"items": items}, pack_lists=True)["items"]
    assert packed.dtype == dtype and packed.tolist() == [np.asarray(item).item() for item in items]


@pytest.mark.parametrize(
    "items",
    [
        [2**53 + 1, 0.5],
        [2**63, -1],
        [2**70, 1],
        [True, 2],
        [1, "a"],
        [1, None],
        ["a\0", "b"],
        [np.ones(1)] * 2,
    ],
)
def test_a_list_that_one_array_would_alter_stays_by_index(listed, file, items):
    expected = {str(index): listed(item) for index, item in enumerate(items) if item is not None}
    assert listed(round_trip(file, items, pack_lists=True)) == expected


def test_jax_scalars_are_packed_and_several_return_values_are_not(listed, file):
    loaded = round_trip(file, ([jnp.float32(1), jnp.float32(2)], Point(1, 2)), pack_lists=True)
    assert loaded["0"].dtype == np.float32 and listed(loaded) == {"0": [1, 2], "1": {"y": 1, "x": 2}}
    assert save_results(file, (0.5, 0.25), attrs={}).metrics == {"0": 0.5, "1": 0.25}


def troubled():
    """Values that cannot be stored, each with the path and the reason that a user must be told."""
    loop = {"fine": 1}
    loop["again"] = loop
    deleted = jnp.ones(2) + 1
    deleted.delete()
    deep = 1
    for _ in range(2000):
        deep = [deep]
    return [
        ({"a": {"f": len}}, "a/f", "builtin_function_or_method is not an array"),
        ({"a": Fit(object(), Mode.FAST)}, "a/loss", "object is not an array"),
        ({"a": [1.0, deleted]}, "a/1", "deleted"),
        ({"a": loop}, "a/again", "contains itself"),
        ({"a": deep}, "a" + "/0" * 99, "levels deep"),
        ({1: 0, "1": 0}, "1", "collides"),
        ({"a/b": 0, "a": {"b": 0}}, "a/b", "collides"),
        ({"a": {"b": 0}, "a/b/c": 0, "a/b": 0}, "a/b", "collides"),
        ({"a": np.ones((1,) * 33)}, "a", "Error"),
        ({"a": np.array([(len,)], [("f", "O")])}, "a", "no native HDF5 equivalent"),
    ]


def test_an_unstorable_leaf_is_named_and_the_old_file_stays(tmp_path):
    save_h5py(tmp_path / "file.h5", "old")
    for value, path, reason in troubled():
        with pytest.raises(UsageError, match=f"(?s)file.h5.*\n  {path}: .*{reason}"):
            save_h5py(tmp_path / "file.h5", value)
        assert h5_to_dict(tmp_path / "file.h5") == {"value": "old"} and list_names(tmp_path) == ["file.h5"]


def test_a_run_keeps_the_rest_of_its_results(file):
    for value, path, reason in troubled():
        saved = save_results(file, {"before": 1, **value, "after": 2}, attrs={})
        if reason in ("deleted", "levels deep"):  # These cannot be pickled either.
            assert list(saved.skipped) == [path] and reason in saved.skipped[path]
        else:
            assert saved.pickled == list(load_objects(file.with_suffix(".objects.pkl"))) == [path]
        loaded = h5_to_dict(file)
        assert (
            (loaded["before"], loaded["after"]) == (saved.metrics["before"], saved.metrics["after"]) == (1, 2)
        )


def test_saving_inside_jit_says_so(file):
    with pytest.raises(UsageError, match="x: it is a tracer"):
        jax.eval_shape(lambda x: save_h5py(file, {"x": x}), 1.0)


def test_a_runs_scalars_and_non_finite_leaves_are_reported(file):
    value = {
        "deep": {"half": np.array(1.5, jnp.bfloat16), "bad": np.array([1, np.nan], jnp.bfloat16)},
        "loss": jnp.float32(math.inf),
        "n": np.int8(3),
        "ok": np.True_,
        "name": "short",
        "huge": 2**70,
        "essay": "x" * 1000,
        "curve": [1.0, 2.0],
        "z": complex(0, math.nan),
    }
    saved = save_results(file, value, attrs={})
    expected = {"loss": math.inf, "n": 3, "ok": True, "name": "short", "huge": 2**70, "deep/half": 1.5}
    assert repr(saved.metrics) == repr(expected)
    assert saved.non_finite == ["loss", "z", "deep/bad"] and not saved.skipped


def test_many_scalars_do_not_crowd_out_the_shallow_ones(file):
    saved = save_results(file, {"per_class": dict.fromkeys(range(300), 0.5), "loss": 1.0}, attrs={})
    assert len(saved.metrics) == 256 and saved.metrics["loss"] == 1.0
    assert len(h5_to_dict(file)["per_class"]) == 300


def test_a_job_that_returns_nothing_still_has_its_configuration_stored(file):
    saved = save_results(
        file, None, attrs={"config": "é" * 100_000, "seed": 3, "big": 2**64, "odd": "\0\udc80"}
    )
    assert (saved.metrics, saved.non_finite, saved.skipped, h5_to_dict(file)) == ({}, [], {}, {})
    assert contents(file)["/"][0] == {
        "config": "é" * 100_000,
        "seed": 3,
        "big": str(2**64),
        "odd": "\\x00\\udc80",
        "launcher_plain_format": 1,
    }


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_arrays_larger_than_the_write_buffer_survive(file, compression):
    wide = np.arange(3 * 400_001, dtype=np.float32).reshape(3, 400_001)
    value = {"wide": wide, "tall": wide.T, "words": np.array(["a", "é"] * 70_000), "after": 1}
    np.testing.assert_equal(round_trip(file, value, compression=compression), value)


def test_a_file_is_replaced_under_an_open_reader(file):
    save_h5py(file, "old")
    with load_h5py(file) as reader:
        assert round_trip(file, "new") == {"value": "new"}
        assert h5_to_dict(reader) == {"value": "old"}


def test_a_file_on_s3_saves_and_loads(s3_url):
    for size in (3, 600_000):
        save_h5py(f"{s3_url}/a/file.h5", {"x": np.arange(size)})
        with load_h5py(f"{s3_url}/a/file.h5") as opened:
            assert opened["x"][-1] == size - 1
    assert list_names(f"{s3_url}/a") == ["file.h5"]


def test_failed_writes_and_ctrl_c_leave_the_old_file_and_a_healthy_process_without_jax(project):
    project.write(
        "save.py",
        """
        import errno, glob, os, resource, signal, sys, threading, time
        import numpy as np
        from launcher import h5_to_dict, save_h5py

        def is_intact():
            return os.listdir("out") == ["file.h5"] and h5_to_dict("out/file.h5") == {"value": "old"}

        save_h5py("out/file.h5", "old")
        noise = np.random.default_rng(0).random(600_000)
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        # The kernel fails writes past this limit as it does on a full disk.
        for limit in (0, 3000, 2_000_000):
            for value in (noise[:400_000], {"noise": noise, "text": ["a"] * 50}):
                for compression in (None, "gzip"):
                    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
                    try:
                        save_h5py("out/file.h5", value, compression=compression)
                    except OSError as error:
                        assert (error.errno, error.filename) == (errno.EFBIG, "out/file.h5"), error
                    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
                    assert is_intact()

        def interrupt():
            while not any(map(os.path.getsize, glob.glob("out/.*.tmp"))):
                time.sleep(0.001)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            save_h5py("out/file.h5", [noise] * 100, compression="gzip")
        except KeyboardInterrupt:
            pass
        assert is_intact()
        print(sorted({"jax", "etils", "fsspec"} & set(sys.modules)))
        """,
    )
    done = project.python("save.py")
    assert (done.stdout, done.stderr) == ("[]\n", "")

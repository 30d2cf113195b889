import collections
import contextlib
import dataclasses
import enum
import json
import pickle
import shutil
import struct
import sys
import zlib
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from launcher import h5_to_dict, load_h5py, load_pytree, save_h5py, save_pytree
from launcher.errors import BadFile, UsageError

GOLDEN = Path(__file__).parents[1] / "golden" / "pytree_v1.h5"
Point = collections.namedtuple("Point", "z a m")
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
JAX_DTYPES = sorted(
    {value.dtype for value in vars(jnp).values() if isinstance(value, type(jnp.float32))},
    key=lambda dtype: dtype.name,
)


def fingerprint(value):
    """Equal only for values of the same types, order and bits."""
    if isinstance(value, dict):
        return type(value), [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, getattr(value, "_fields", None), list(map(fingerprint, value))
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "key", value.dtype, fingerprint(jax.random.key_data(value))
        return "jax", value.weak_type, fingerprint(np.asarray(value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.h5"


def round_trip(path, tree, **options):
    save_pytree(path, tree)
    return load_pytree(path, **options)


texts = st.text(st.characters(), max_size=5) | st.sampled_from(["a/b", ".", "/", "", "\0", "\ud83d\ude00"])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | texts | st.binary()
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_dims=3, max_side=3)
numpy_arrays = arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(max_len=3), shapes)
leaves = st.one_of(
    scalars,
    numpy_arrays,
    numpy_arrays.map(np.transpose),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
    arrays.arrays(st.sampled_from(["f2", "f4", "i1", "u4", "c8", "?"]), shapes).map(jax.device_put),
)
keys = texts | st.integers() | st.none() | st.tuples(texts, st.integers())
trees = st.recursive(
    leaves,
    lambda children: st.one_of(
        st.lists(children, max_size=12),
        st.lists(children, max_size=12).map(tuple),
        st.dictionaries(keys, children, max_size=4),
        st.dictionaries(keys, children, max_size=4).map(collections.OrderedDict),
        st.builds(Point, children, children, children),
    ),
    max_leaves=15,
)


def test_generated_pytrees_come_back_exactly_with_and_without_a_template(path):
    @settings(max_examples=120, derandomize=True, database=None, deadline=None)
    @given(trees)
    def check(tree):
        assert fingerprint(round_trip(path, tree)) == fingerprint(tree)
        assert fingerprint(load_pytree(path, like=tree)) == fingerprint(tree)

    check()


def test_every_jax_dtype_keeps_its_bits(path):
    values = np.array([[0, 1, 1], [1, 0, 1]])
    with enable_x64(True):
        tree = {"numpy": [values.astype(dtype) for dtype in JAX_DTYPES]}
        tree["scalars"] = [array[0, 1] for array in tree["numpy"]]
        tree["jax"] = {}
        for array in tree["numpy"]:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The backend lacks some of them.
                tree["jax"][array.dtype.name] = jax.device_put(array)
        assert {"bfloat16", "float8_e4m3fn", "float4_e2m1fn", "int4", "complex128"} <= set(tree["jax"])
        tree["float0"] = np.zeros(3, jax.dtypes.float0)
        tree["every bfloat16"] = jax.device_put(np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16))
        assert fingerprint(round_trip(path, tree)) == fingerprint(tree)


def test_typed_keys_weak_types_records_and_huge_numbers_come_back(path):
    tree = [
        jax.random.key(1),
        jax.random.split(jax.random.key(2, impl="rbg"), (2, 3)),
        jax.random.PRNGKey(3),
        jnp.asarray(0.5),
        jnp.full(3, 2),
        np.array([(1, [2.0, 3.0])], [("n", "i2"), ("xy", "f4", 2)]),
        np.str_(""),
        -(10**5000),
    ]
    assert tree[3].weak_type
    assert fingerprint(round_trip(path, tree)) == fingerprint(tree)
    assert fingerprint(load_pytree(path, like=tree)) == fingerprint(tree)


def test_a_64_bit_array_is_not_truncated_when_x64_is_off(path):
    with enable_x64(True):
        save_pytree(path, jnp.array([2**40 + 1]))
    with pytest.warns(UserWarning, match="JAX_ENABLE_X64"):
        assert load_pytree(path).tolist() == [2**40 + 1]


def test_a_named_tuple_gets_its_class_if_that_is_loaded_and_nothing_is_imported(path, tmp_path, monkeypatch):
    (tmp_path / "named_in_a_file.py").write_text("import collections\nP = collections.namedtuple('P', 'y x')")
    monkeypatch.syspath_prepend(tmp_path)
    import named_in_a_file

    assert type(round_trip(path, named_in_a_file.P(1, 2))) is named_in_a_file.P
    del sys.modules["named_in_a_file"]
    assert repr(load_pytree(path)) == "P(y=1, x=2)"
    assert "named_in_a_file" not in sys.modules


def assert_same_leaves(loaded, saved):
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    assert fingerprint(jax.tree.leaves(loaded)) == fingerprint(jax.tree.leaves(saved))


def test_a_flax_train_state_with_optax_fits_a_fresh_template(path):
    import optax
    from flax.core import freeze
    from flax.training.train_state import TrainState

    params = freeze({"mlp/~/linear": {"w": jnp.ones((2, 3), jnp.bfloat16)}})
    fresh = TrainState.create(apply_fn=print, params=params, tx=optax.chain(optax.clip(1), optax.adamw(0.1)))
    trained = jax.jit(lambda state: state.apply_gradients(grads=params))(fresh)
    assert type(fresh.step) is not type(trained.step)
    assert_same_leaves(round_trip(path, trained, like=fresh), trained)
    assert_same_leaves(load_pytree(path, like=jax.eval_shape(lambda: trained)), trained)
    with pytest.warns(UserWarning, match="TrainState.*like="):
        assert load_pytree(path)["step"] == 1


def test_equinox_and_nnx_models_fit_templates(path):
    import equinox
    from flax import nnx

    saved, fresh = (equinox.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)) for seed in (0, 1))
    assert_same_leaves(round_trip(path, saved, like=fresh), saved)
    saved, fresh = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    assert_same_leaves(round_trip(path, nnx.state(saved), like=nnx.state(fresh)), nnx.state(saved))
    assert_same_leaves(round_trip(path, saved, like=fresh), saved)


def test_a_template_gives_its_sharding_and_saving_holds_one_leaf_at_a_time(project):
    project.write(
        "shard.py",
        """
        import tracemalloc
        from importlib import import_module
        import jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from launcher import load_pytree, save_pytree

        mesh = Mesh(np.array(jax.devices()), "d")
        rows, columns = NamedSharding(mesh, P("d")), NamedSharding(mesh, P(None, "d"))
        data = np.arange(2**18, dtype="f4").reshape(512, 512)
        tree = {"w": [jax.device_put(data + i, rows) for i in range(8)], "free": jax.device_put(1.0)}
        tree["keys"] = jax.device_put(jax.random.split(jax.random.key(0), 2), rows)
        tree["everywhere"] = jax.device_put(data, NamedSharding(mesh, P()))
        save_pytree("warm.h5", tree["keys"])
        tracemalloc.start()
        save_pytree("tree.h5", tree)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.5 * data.nbytes, peak

        like = {**tree, "w": [jax.ShapeDtypeStruct(data.shape, "f4", sharding=columns)] * 7 + tree["w"][:1]}
        loaded = load_pytree("tree.h5", like=like)
        assert [w.sharding for w in loaded["w"]] == [columns] * 7 + [rows]
        assert all((np.asarray(w) == data + i).all() for i, w in enumerate(loaded["w"]))
        assert (np.asarray(loaded["everywhere"]) == data).all() and len(loaded["everywhere"].devices()) == 2
        assert loaded["keys"].sharding.is_equivalent_to(rows, 1) and not loaded["free"].committed

        # JAX 0.6 has these under other names.
        reshard = getattr(jax.sharding, "reshard", None) or import_module("jax.experimental.shard").reshard
        use_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh

        def init():
            split = reshard({"w": data, "weak": jax.numpy.full(2, 0.5)}, P("d"))
            return {**split, "whole": jax.numpy.ones(3), "key": jax.random.key(0)}

        with use_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
            state, like = init(), jax.eval_shape(init)
            save_pytree("tree.h5", state)
            loaded = load_pytree("tree.h5", like=like)
            for name, array in state.items():
                assert jax.typeof(loaded[name]) == jax.typeof(array) and (loaded[name] == array).all()
                assert loaded[name].sharding.is_equivalent_to(array.sharding, array.ndim)
        try:
            load_pytree("tree.h5", like=like)
        except ValueError as error:
            print(error)
        """,
    )
    done = project.python("shard.py", env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert "shards tree['w']" in done.stdout and "jax.set_mesh" in done.stdout


def test_a_weak_type_accepts_only_what_arithmetic_can_make_of_it(path):
    for weak, dtype in [(0.0, jnp.bfloat16), (0, jnp.int8), (0, jnp.float32)]:
        assert round_trip(path, jnp.ones(3, dtype), like=jnp.full(3, weak)).dtype == dtype
    for weak, dtype in [(0.0, jnp.int8), (0.0, bool), (0, bool), (0j, jnp.float32)]:
        with pytest.raises(UsageError, match=f"dtype {np.dtype(dtype)} in the file"):
            round_trip(path, jnp.ones(3, dtype), like=jnp.full(3, weak))


def test_h5_to_dict_points_to_load_pytree():
    with load_h5py(GOLDEN) as file:
        for source in (GOLDEN, file):
            with pytest.raises(UsageError, match=r"pytree_v1\.h5 is a saved pytree.*load_pytree"):
                h5_to_dict(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p": Point(np.zeros((3, 2)), 0, "")}, r"tree\['p'\]\.z is .*\(2, 3\).* file and .*\(3, 2\)"),
        ({"p": Point(np.zeros((2, 3), "f2"), 0, "")}, "float64 in the file and .*float16"),
        ({"p": Point(np.zeros((2, 3)), np.zeros(4), "")}, r"\.a is a Python int .*\(4,\)"),
        ({"p": Point(np.zeros((2, 3)), 0, 0)}, r"\.m is a str"),
        ({"p": None}, "a Point of 3 items in the file and None"),
        ({"list": [0]}, "2 items in the file and 1 in the template"),
        ({"list": {0: 0}}, r"tree\['list'\]\[1\] is in the file and not in the template"),
        ({"extra": 0}, r"tree\['extra'\] is not in the file"),
        ({"key": jax.random.key(0, impl="rbg")}, "key<threefry2x32> in the file and .*key<rbg>"),
    ],
)
def test_a_mismatch_names_the_path_and_both_sides(path, change, message):
    tree = {"p": Point(np.ones((2, 3)), 1, "m"), "list": [1, 2], "key": jax.random.key(0)}
    with pytest.raises(UsageError, match=message):
        round_trip(path, tree, like=tree | change)


@dataclasses.dataclass
class Unregistered:
    x: int = 0


def test_what_cannot_come_back_is_refused_and_the_old_file_stays(path):
    loop = []
    loop.append(loop)
    deleted = jnp.ones(2)
    deleted.delete()
    member = enum.IntEnum("Colour", "RED").RED
    save_pytree(path, "old")
    for bad in (Unregistered(), {1}, print, np.array([None]), np.ma.array([1]), member, loop, deleted):
        with pytest.raises(UsageError, match=r"Cannot save tree\['bad'\]"):
            save_pytree(path, {"good": np.ones(3), "bad": bad})
    with pytest.raises(UsageError, match="traced"):
        jax.jit(lambda x: save_pytree(path, x))(1.0)
    assert load_pytree(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_no_flipped_byte_or_truncation_is_misread(path):
    tree = {"weights": np.arange(200.0), "name": "run"}
    save_pytree(path, tree)
    whole = path.read_bytes()
    damaged = [whole[:size] for size in (0, 7, len(whole) // 2, len(whole) - 1)]
    damaged += [whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :] for at in range(0, len(whole), 29)]
    refused = 0
    for data in damaged:
        path.write_bytes(data)
        try:
            assert fingerprint(load_pytree(path)) == fingerprint(tree)  # The flip was in padding.
        except BadFile as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 1600 // 29


def test_other_files_are_named_for_what_they_are(path):
    with pytest.raises(FileNotFoundError):
        load_pytree(path)
    save_h5py(path, {"x": 1})
    with pytest.raises(BadFile, match="save_pytree did not write it"):
        load_pytree(path)
    shutil.copy(GOLDEN, path)
    with h5py.File(path, "r+") as file:
        file.attrs["launcher_pytree_format"] = 2
    with pytest.raises(UsageError, match="format 2, from a newer launcher"):
        load_pytree(path)


def test_a_file_cannot_pass_its_bytes_off_as_python_objects(path):
    save_pytree(path, np.ones(2))
    with h5py.File(path, "r+") as file:
        structure = json.loads(file.pop("structure")[()].tobytes())
        structure["tree"]["dtype"] = "|O"
        text = json.dumps(structure).encode()
        file["structure"], file.attrs["crc32"] = np.frombuffer(text, np.uint8), zlib.crc32(text)
    with pytest.raises(BadFile, match="Python objects"):
        load_pytree(path)


def golden_tree():
    return {
        "z/w": Point(jnp.array([1.5, -2], jnp.bfloat16), np.arange(3, dtype="i2"), np.float32(0.1)),
        7: [None, (), {}, True, 2**70, 0.1, 1j, "é", b"\0"],
        "jax": (jax.random.key(5), jnp.asarray(1.0)),
    }


def test_the_golden_file_still_loads():
    assert fingerprint(load_pytree(GOLDEN)) == fingerprint(golden_tree())


def write_typed_groups(parent, name, tree):
    if not isinstance(tree, dict | list | tuple):
        parent[name] = tree
        return
    group = parent.create_group(name)
    group.attrs["type"] = type(tree).__name__
    items = tree._asdict() if hasattr(tree, "_asdict") else tree
    if not isinstance(items, dict):
        items = {f"arr{index}": item for index, item in enumerate(items)}
    for key, item in items.items():
        write_typed_groups(group, str(key), item)


def test_typed_groups_load_in_numeric_order_and_warn_of_lost_field_order(path):
    tree = {"long": [np.array(i) for i in range(12)], "p": Point(np.ones(2, "f4"), 2, "m"), 3: ()}
    with h5py.File(path, "w") as file:
        write_typed_groups(file, "pytree", tree)
    with pytest.warns(UserWarning, match="field order of Point"):
        loaded = load_pytree(path)
    assert (loaded["long"], loaded["3"], loaded["p"].a, loaded["p"].m) == (list(range(12)), (), 2, "m")
    for by_position in (list, lambda point: point[0]):
        with pytest.raises(ValueError, match="Read the fields by name"):
            by_position(loaded["p"])
    assert loaded["p"]._asdict()["a"] == 2 and jax.tree.map(lambda leaf: leaf * 2, loaded["p"]).a == 4
    save_h5py(plain := path.with_name("plain.h5"), loaded["p"])
    save_pytree(again := path.with_name("again.h5"), loaded["p"])
    assert h5_to_dict(plain)["a"] == load_pytree(again, like=Point(np.zeros(2, "f4"), 0, "")).a == 2

    loaded = load_pytree(path, like=tree | {"p": Point(jnp.zeros(2), 0, "")})
    assert fingerprint(loaded["p"]) == fingerprint(Point(jnp.ones(2), 2, "m"))
    assert (loaded["long"], loaded[3]) == (list(range(12)), ())
    with h5py.File(path, "r+") as file:
        del file["pytree/long/arr4"]
    with pytest.raises(BadFile, match="should hold arr0 to arr10"):
        load_pytree(path)


def write_pair(folder, tree):
    with open(folder / "state_array.npy", "wb") as file:
        for leaf in jax.tree.leaves(tree):
            np.save(file, leaf)
    (folder / "state_tree.pkl").write_bytes(pickle.dumps(jax.tree.map(lambda _: 0, tree)))
    return folder / "state"


def test_a_pair_needs_a_template_or_leave_to_unpickle(tmp_path):
    tree = {"b": np.arange(3.0), "a": (np.ones((2, 2), "f4"), None)}
    stem = write_pair(tmp_path, tree)
    with pytest.raises(UsageError, match="like=, or allow_pickle=True"):
        load_pytree(stem)
    for name in ("state", "state_array.npy", "state_tree.pkl"):
        assert_same_leaves(load_pytree(tmp_path / name, allow_pickle=True), tree)
    (tmp_path / "state_tree.pkl").write_bytes(b"with a template, this is never read")
    assert_same_leaves(load_pytree(stem, like=tree), tree)
    with pytest.raises(UsageError, match=r"tree\['b'\] .*\(3,\).*\(4,\)"):
        load_pytree(stem, like=tree | {"b": np.zeros(4)})
    with pytest.raises(UsageError, match="holds 2 arrays, but like= has 3"):
        load_pytree(stem, like=tree | {"c": 0})
    arrays = tmp_path / "state_array.npy"
    arrays.write_bytes(arrays.read_bytes()[:-3])
    with pytest.raises(BadFile, match=r"state_array\.npy is truncated"):
        load_pytree(stem, like=tree)


def test_a_template_recovers_the_bfloat16_that_numpy_saved_as_bytes(tmp_path):
    tree = [jnp.array([1.5, 2], jnp.bfloat16), 3]
    assert fingerprint(load_pytree(write_pair(tmp_path, tree), like=tree)) == fingerprint(tree)


def test_pytrees_and_pairs_on_an_object_store(s3_url, tmp_path):
    from launcher.storage.files.atomic import write_bytes

    assert fingerprint(round_trip(f"{s3_url}/tree.h5", golden_tree())) == fingerprint(golden_tree())
    write_pair(tmp_path, [np.ones(2)])
    for file in tmp_path.glob("state_*"):
        write_bytes(f"{s3_url}/{file.name}", file.read_bytes())
    assert_same_leaves(load_pytree(f"{s3_url}/state", allow_pickle=True), [np.ones(2)])

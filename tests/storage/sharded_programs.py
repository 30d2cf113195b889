"""What the processes of `test_sharded.py` run: `python sharded_programs.py NAME... ADDRESS COUNT INDEX`.

Each case asserts in every process, and leaves `passed/NAME.INDEX`. They share one start of JAX.
"""

import errno
import faulthandler
import os
import resource
import signal
import sys
import time
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import launcher
from launcher.errors import BadFile, UsageError
from launcher.jax_compat import internals
from launcher.storage.metrics.run_log import read_history
from launcher.storage.results.save_load import gather_result, save_results
from launcher.storage.run_outputs import RunOutputs

W = np.arange(32, dtype=np.float32).reshape(8, 4)


@struct.dataclass
class State:
    params: dict
    optimizer: tuple
    keys: jax.Array
    step: jax.Array


def mesh_of(devices=None, kind=AxisType.Auto):
    return Mesh(np.array(devices or jax.devices()), ("x",), axis_types=(kind,))


def put(data, *spec, mesh=None):
    sharding = NamedSharding(mesh or mesh_of(), P(*spec))
    return jax.make_array_from_callback(data.shape, sharding, lambda index: data[index])


def new_state(offset=0, mesh=None):
    params = {
        "w": put(W + offset, "x", mesh=mesh),
        "half": [put((W + offset).astype(jnp.bfloat16), None, "x", mesh=mesh)],
        "replicated": put(W - offset, mesh=mesh),
    }
    adam = optax.ScaleByAdamState(put(np.array(offset, np.int32), mesh=mesh), params, params)
    keys = jax.random.wrap_key_data(put((W + offset).astype(np.uint32), "x", mesh=mesh), impl="rbg")
    weak = jax.jit(lambda: offset + 0.5, out_shardings=NamedSharding(mesh or mesh_of(), P()))()
    return State(params, (adam, optax.EmptyState()), keys, weak)


def assert_same(tree, expected):
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    for leaf, other in zip(jax.tree.leaves(tree), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(leaf) == jax.typeof(other)
        assert leaf.sharding.is_equivalent_to(other.sharding, leaf.ndim)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf, other = jax.random.key_data(leaf), jax.random.key_data(other)
        for shard, wanted in zip(leaf.addressable_shards, other.addressable_shards, strict=True):
            np.testing.assert_array_equal(shard.data, wanted.data)


def is_first():
    return jax.process_index() == 0


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)


@contextmanager
def full_disk():
    """Files of process 0 cannot grow past 64 kB."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16 if is_first() else before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def a_save_holds_one_gathered_array_at_a_time():
    size = 40 << 20  # Large enough that malloc gives it back at once.
    array = put(np.ones(size, np.uint8), "x")
    launcher.save_pytree("large.h5", [array])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    launcher.save_pytree("large.h5", [array] * 8)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert grown * (1 if sys.platform == "darwin" else 1024) < 3 * size
    if is_first():
        os.remove("large.h5")


def a_pytree_comes_back_with_its_shardings():
    launcher.save_pytree("tree.h5", new_state(1))
    assert_same(launcher.load_pytree("tree.h5", like=new_state()), new_state(1))


def a_pytree_comes_back_under_a_mesh_with_explicit_axes():
    mesh = mesh_of(kind=AxisType.Explicit)
    state, on_another_mesh = new_state(2, mesh), put(W, "x", mesh=mesh_of(jax.devices()[::-1]))
    internals.set_mesh(mesh)
    try:
        launcher.save_pytree("explicit.h5", state)
        launcher.save_pytree("reversed.h5", on_another_mesh)
        assert internals.mesh() == mesh
        assert_same(launcher.load_pytree("explicit.h5", like=state), state)
        np.testing.assert_array_equal(launcher.load_pytree("reversed.h5"), W)
    finally:
        internals.set_mesh(None)


def the_order_of_a_dict_may_differ_between_processes():
    items = [("a", put(W, "x")), ("b", put(-W, "x"))]
    tree = dict(items if is_first() else items[::-1])
    with launcher.H5Logger("order_log.h5") as logger:
        logger.set(**tree)
    launcher.save_pytree("order_tree.h5", tree)
    launcher.save_h5py("order_plain.h5", tree)
    files = (
        launcher.load_pytree("order_tree.h5"),
        *map(launcher.h5_to_dict, ["order_plain.h5", "order_log.h5"]),
    )
    for loaded in files:
        np.testing.assert_array_equal([loaded["a"], loaded["b"]], [W, -W])


def a_result_is_gathered_once_and_saved_by_process_0_alone():
    result = gather_result({"state": new_state(3), "loss": 0.5, "other": object()})
    for name in ("result.h5", "rescued.h5") if is_first() else ():
        saved = save_results(name, result, attrs={})
        assert saved.metrics["loss"] == 0.5 and saved.pickled == ["other"]
        with launcher.load_h5py(name) as file:
            for path in ("params/w", "params/half/0", "optimizer/0/mu/w", "keys"):
                np.testing.assert_array_equal(file["state"][path], W + 3)
            assert file["state/params/half/0"].attrs["dtype"] == "bfloat16"
            assert file["state/keys"].attrs["key_impl"] == "rbg"


def an_array_that_cannot_be_gathered_is_an_error_in_every_process():
    deleted = put(W, "x")
    deleted.delete()
    with pytest.raises(UsageError, match="Cannot gather w, which was deleted"):
        gather_result({"w": deleted})
    with pytest.raises(UsageError, match="process 0 has 1 and process 1 has 0"):
        gather_result(put(W, "x") if is_first() else None)
    with pytest.raises(UsageError, match="same names and shapes"):
        launcher.save_pytree("never.h5", {f"w{jax.process_index()}": put(W, "x")})
    with pytest.raises(UsageError, match="Cannot save w, parts of which are in other processes"):
        save_results("never.h5", {"w": put(W, "x")}, attrs={})
    sharding = NamedSharding(mesh_of(jax.local_devices(process_index=1)), P())
    shards = [jax.device_put(W, device) for device in sharding.addressable_devices]
    elsewhere = jax.make_array_from_single_device_arrays(W.shape, sharding, shards, dtype=W.dtype)
    with pytest.raises(UsageError, match="process 0 has 1 and process 1 has 0"):
        gather_result(elsewhere)
    if is_first():
        with pytest.raises(UsageError, match=r"only on the devices of processes \[1\]"):
            launcher.save_h5py("never.h5", elsewhere)
    assert not os.path.exists("never.h5")


def a_write_that_fails_in_process_0_raises_in_all_and_they_go_on():
    tree = [put(np.full((8, 1 << 12), index, np.float32), "x") for index in range(4)]
    Path("a_file").touch()
    for save in (
        launcher.save_pytree,
        launcher.save_h5py,
        lambda to, tree: launcher.Checkpoints(to).save(0, tree),
    ):
        with pytest.raises(OSError):
            save("a_file/x.h5", tree)
        with full_disk(), pytest.raises(OSError) as caught:
            save("full", tree)
        assert caught.value.errno == errno.EFBIG
    launcher.save_pytree("after.h5", tree)
    assert_same(launcher.load_pytree("after.h5", like=tree), tree)


def process_0_can_save_and_restore_replicated_arrays_alone():
    if is_first():
        tree = {"w": put(W), "key": jax.random.wrap_key_data(put(np.arange(2, dtype=np.uint32)))}
        launcher.save_pytree("alone.h5", tree)
        launcher.save_h5py("alone_plain.h5", tree)
        launcher.H5Logger("alone_log.h5").append_and_write(**tree)
        checkpoints = launcher.Checkpoints("alone", keep=1)
        for step in range(10):
            checkpoints.save(step, tree)
            assert_same(checkpoints.restore(like=tree).state, tree)
        assert len(os.listdir("alone")) <= 5


def all_restore_the_checkpoint_that_was_just_saved():
    checkpoints = launcher.Checkpoints("fresh", keep=1)
    assert checkpoints.restore() is None
    for step in range(4):
        checkpoints.save(step, put(W, "x") if step % 2 else put(W))
        assert checkpoints.restore().step == step
    with pytest.raises(UsageError, match="no checkpoint of step 9"):
        checkpoints.restore(9)
    with pytest.raises(UsageError, match="does not match like="):
        checkpoints.restore(like=[1, 2])


def all_fall_back_from_a_damaged_checkpoint():
    checkpoints = launcher.Checkpoints("damaged")
    for step in range(2):
        checkpoints.save(step, new_state(step))
    if is_first():
        os.truncate("damaged/000001_step1.h5", 100)
    with warnings.catch_warnings(record=True) as caught:
        assert_same(checkpoints.restore(like=new_state()).state, new_state(0))
    assert len(caught) == is_first()
    checkpoints.save(1, new_state(1))
    for name in os.listdir("damaged") if is_first() else ():
        os.truncate(f"damaged/{name}", 100)
    with pytest.raises(BadFile, match="No checkpoint could be restored"):
        checkpoints.restore()


def a_slow_process_restores_what_a_fast_process_0_did():
    checkpoints = launcher.Checkpoints("race", keep=1)
    if is_first():
        checkpoints.save(0, 0)
        assert checkpoints.restore().step == 0
        for step in (1, 2):
            checkpoints.save(step, step)
        Path("ahead").touch()
    else:
        wait_for("ahead")
        assert checkpoints.restore().step == 0
    checkpoints.save(3, put(W, "x"))
    assert os.listdir("race") == ["000003_step3.h5"]


def train(until):
    outputs = RunOutputs(Path("run"))
    restored = outputs.checkpoints.restore(like=new_state())
    start = restored.step + 1 if restored else 0
    if restored:
        assert_same(restored.state, new_state(restored.step))
    slow_mean = jax.jit(lambda w: jax.lax.fori_loop(0, 100_000, lambda _, x: jnp.sqrt(x * x), w).mean())
    for step in range(start, until):
        state = new_state(step)
        outputs.log(w=state.params["w"], pair=[state.params["half"][0]] * 2, keys=state.keys)
        outputs.log(step=step, mean=slow_mean(state.params["w"]))
        if step % 2:
            outputs.checkpoints.save(step, state)
    outputs.close()
    if is_first():
        log, steps = read_history("run/metrics.h5"), np.arange(until)
        rows = W + steps[:, None, None]
        expected = {"w": rows, "keys": rows, "pair": np.stack([rows] * 2, 1), "mean": W.mean() + steps}
        for name, values in expected.items():
            np.testing.assert_array_equal(log[name]["step"], steps)
            np.testing.assert_array_equal(log[name]["value"], values)


def a_run_logs_and_resumes():
    train(until=3)
    train(until=5)


def a_run_resumes_on_another_number_of_processes():
    start = launcher.Checkpoints("run/checkpoints").restore(like=new_state()).step
    assert start >= 3
    train(until=start + 4)


if __name__ == "__main__":
    *names, address, count, index = sys.argv[1:]
    faulthandler.dump_traceback_later(280, exit=True)
    jax.config.update("jax_num_cpu_devices", 2)
    if jax.__version_info__ < (0, 7):
        jax.config.update("jax_enable_empty_arrays", True)
    if int(count) > 1:
        jax.distributed.initialize(
            coordinator_address=address,
            num_processes=int(count),
            process_id=int(index),
            local_device_ids=[0, 1],
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    os.makedirs("passed", exist_ok=True)
    for name in names:
        try:
            globals()[name]()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # An ordinary exit would wait for the other process.
        Path(f"passed/{name}.{index}").touch()

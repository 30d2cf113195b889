import dataclasses
import functools
import gc
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from launcher import BufferIdSet, delete_device_buffers
from launcher.job.process.buffers import job_buffers

new_ref = getattr(jax, "new_ref", None) or jax.experimental.mutable_array


def test_arrays_made_inside_are_deleted_and_older_and_kept_ones_survive():
    old = jnp.arange(4.0)
    with delete_device_buffers() as keep:
        new, kept = old + 1, old + 2
        keep.add(kept)
        assert (old in keep, kept in keep, new in keep) == (True, True, False)
    assert new.is_deleted()
    assert (old + kept).tolist() == [2, 4, 6, 8]


def test_arrays_are_deleted_after_an_exception_too():
    with pytest.raises(KeyError), delete_device_buffers():
        new = jnp.arange(4.0)
        raise KeyError
    assert new.is_deleted()


def test_keep_takes_pytrees_typed_keys_refs_and_plain_objects():
    @dataclasses.dataclass
    class Unregistered:
        weights: jax.Array

    with delete_device_buffers() as keep:
        key, lost_key = jax.random.key(1), jax.random.key(2)
        tree = {"key": key, "rest": [Unregistered(jnp.ones(4)), new_ref(jnp.ones(4)), 3, None, "text"]}
        keep.add(tree)
        assert key in keep and lost_key not in keep and 3 not in keep
    assert lost_key.is_deleted()
    assert jax.random.key_data(key).tolist() == [0, 1]
    assert (tree["rest"][0].weights + tree["rest"][1][...]).tolist() == [2] * 4


def test_an_older_key_and_an_older_ref_written_inside_survive():
    key, ref = jax.random.key(1), new_ref(jnp.zeros(4))
    with delete_device_buffers():
        ref[...] += jax.random.wrap_key_data(jax.random.key_data(key)).ndim + 1
    assert jax.random.key_data(key).tolist() == [0, 1]
    assert ref[...].tolist() == [1] * 4


@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize(
    "alias",
    [lambda x: jax.device_put(x, x.sharding), lambda x: x.addressable_shards[0].data, jnp.from_dlpack],
    ids=["device_put", "shard", "dlpack"],
)
def test_aliases_do_not_take_older_or_kept_arrays_with_them(alias, size):
    old = jnp.ones(size)
    with delete_device_buffers() as keep:
        kept = old + 1
        keep.add(kept)
        aliases = [alias(old), alias(kept)]
    assert (old + kept).tolist() == [3] * size
    if size:
        assert (aliases[0] + aliases[1]).tolist() == [3] * size


def test_an_array_that_took_over_a_donated_buffer_is_new():
    old = jnp.ones(4)
    with delete_device_buffers():
        new = jax.jit(lambda x: x + 1, donate_argnums=0)(old)
        assert old.is_deleted()
    assert new.is_deleted()


def test_an_array_that_reuses_the_id_of_an_older_one_is_new():
    old = [jnp.ones(4) for _ in range(50)]
    ids = set(map(id, old))
    with delete_device_buffers():
        old.clear()
        new = [jnp.ones(4) for _ in range(50)]
    assert ids.intersection(map(id, new))
    assert all(array.is_deleted() for array in new)


def test_what_an_inner_context_keeps_is_new_to_the_outer_one():
    with delete_device_buffers():
        outer = jnp.ones(4)
        with delete_device_buffers() as keep:
            inner, kept = outer + 1, outer + 2
            keep.add(kept)
        assert [array.is_deleted() for array in (outer, inner, kept)] == [False, True, False]
    assert outer.is_deleted() and kept.is_deleted()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"w": x}, lambda x: iter([x])])
def test_a_set_starts_from_an_array_a_pytree_or_an_iterator(wrap):
    array = jnp.ones(3)
    arrays = BufferIdSet(wrap(array))
    assert array in arrays
    assert len(arrays) == 1


def test_the_set_does_not_keep_arrays_alive():
    array = jnp.ones(4)
    arrays = BufferIdSet([array])
    assert len(arrays) == 1
    del array
    assert len(arrays) == 0


def test_ordered_effects_work_in_one_context_after_another():
    seen = []
    report = jax.jit(lambda x: jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True))
    for i in range(3):
        with delete_device_buffers():
            report(i)
    assert seen == [0, 1, 2]


def test_a_function_first_traced_inside_works_afterwards():
    table, old = np.arange(4.0), jnp.ones(4)
    function = jax.jit(lambda x: x * jnp.asarray(table) + jnp.array([1.0, 2, 3, 4]) + old)
    with delete_device_buffers():
        function(1.0)
    assert function(1.0).tolist() == jax.vmap(function)(jnp.ones(1))[0].tolist() == [2, 4, 6, 8]


def test_entering_leaves_jax_unconfigured_and_sharded_arrays_are_handled(project):
    project.write(
        "script.py",
        """
        import sys
        import numpy as np
        from launcher import delete_device_buffers
        from launcher.job.process.buffers import job_buffers

        with delete_device_buffers() as keep, job_buffers(list) as buffers:
            keep.add({"a": 1})
            assert buffers.spare_held() == 0
        assert "jax" not in sys.modules

        import jax
        with delete_device_buffers(), job_buffers(list):
            jax.config.update("jax_num_cpu_devices", 4)  # Refused once the backend runs.
        sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.sharding.PartitionSpec("x"))
        shard = lambda: jax.device_put(np.arange(8, dtype="float32"), sharding) + 0

        old = shard()
        with delete_device_buffers() as keep:
            new, kept, partly_kept = shard(), shard(), shard()
            keep.add([kept, partly_kept.addressable_shards[1].data])
            views = [np.asarray(old), old.addressable_shards, np.asarray(new), kept.addressable_shards]
            alias = jax.device_put(old, sharding)
        assert new.is_deleted()
        assert (old + kept + alias).tolist() == list(range(0, 24, 3))
        assert partly_kept.addressable_shards[1].data.tolist() == [2, 3]

        with job_buffers(list) as buffers:
            cached, alias = shard(), jax.device_put(old, sharding)
            cached.addressable_shards
            assert buffers.spare_held() == 32
        assert (cached + alias).tolist() == list(range(0, 16, 2))
        """,
    )
    project.python("script.py", env={"XLA_FLAGS": ""})


@pytest.fixture
def frozen_heap():
    """Makes full collections as cheap as they are in a sweep's workers."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def collections(frozen_heap):
    """The generations that are collected on request."""
    seen = []
    gc.disable()
    gc.callbacks.append(lambda phase, info: phase == "start" and seen.append(info["generation"]))
    yield seen
    gc.callbacks.pop()
    gc.enable()


def module_from(source):
    module = types.ModuleType("job")
    vars(module).update(functools=functools, jax=jax, jnp=jnp)
    exec(source, vars(module))
    return module


HOLDERS = {
    "global": """
table = None
def get():
    global table
    table = jnp.ones(4) if table is None else table
    return table
""",
    "cache": "get = functools.cache(lambda: jnp.ones(4))",
    "class attribute": """
class Tables:
    made = {}
get = lambda: Tables.made.setdefault(0, jnp.ones(4))
""",
    "closure": "get = (lambda made: lambda: made.setdefault(0, jnp.ones(4)))({})",
    "jaxpr constant": """
@jax.jit
def scale(x):
    with jax.ensure_compile_time_eval():
        table = jnp.ones(4)
    return table * x
get = lambda: scale.trace(1.0).jaxpr.consts[0]
""",
}


@pytest.mark.parametrize("is_users", [True, False], ids=["user", "library"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_failed_job_loses_its_locals_but_not_what_is_held_elsewhere(holder, is_users, frozen_heap):
    module = module_from(HOLDERS[holder])

    def job():
        shared = module.get()
        private = [shared + 1]
        raise RuntimeError(weakref.ref(private[0]))

    with job_buffers(lambda: [module] * is_users) as buffers:
        with pytest.raises(RuntimeError) as kept:
            job()
        assert buffers.spare_held() == 16
    assert kept.value.args[0]().is_deleted()
    assert module.get().tolist() == [1] * 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_leaving_by_an_exception_is_as_safe_and_as_thorough(error, frozen_heap):
    module = module_from(HOLDERS["cache"])

    def job():
        shared = module.get()
        private = (shared + 1).block_until_ready()
        alias = jax.device_put(shared, shared.sharding)  # noqa: F841
        raise error(weakref.ref(private))

    with pytest.raises(error) as kept, job_buffers(list):
        job()
    assert kept.value.args[0]().is_deleted()
    assert module.get().tolist() == [1] * 4


def test_an_exceptions_own_arrays_and_weakly_cached_ones_stay_usable(frozen_heap):
    cache = weakref.WeakValueDictionary()

    def job():
        cache["table"] = table = jnp.ones(4)
        raise FloatingPointError(table + 1)

    with pytest.raises(FloatingPointError) as kept, job_buffers(list):
        job()
    assert (cache["table"] + kept.value.args[0]).tolist() == [3] * 4


def test_a_module_first_imported_by_the_job_keeps_its_arrays(tmp_path, monkeypatch, frozen_heap):
    (tmp_path / "lazy_tables.py").write_text("import jax\nKEY = jax.random.key(7)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with job_buffers(list) as buffers:
        __import__("lazy_tables")
        assert buffers.spare_held() == 8
    assert jax.random.key_data(sys.modules.pop("lazy_tables").KEY).tolist() == [0, 7]


@pytest.mark.parametrize("aged", [False, True])
def test_arrays_in_garbage_cycles_are_freed_and_not_counted(aged, collections):
    with job_buffers(list) as buffers:
        cycle = [jnp.ones(4)]
        cycle.append(cycle)
        array = weakref.ref(cycle[0])
        if aged:
            gc.collect()
        del cycle
        collections.clear()
        assert buffers.spare_held() == 0
    assert array() is None
    assert (2 in collections) == aged


def test_a_job_that_leaves_nothing_costs_no_collection(collections):
    with job_buffers(lambda: pytest.fail("searched the modules")) as buffers:
        jax.lax.scan(lambda total, x: (total + x, total), 0.0, jnp.ones(4))[0].block_until_ready()
        assert buffers.spare_held() == 0
    assert collections == []


@pytest.mark.parametrize("holder", ["global", "cache", "class attribute", "closure"])
def test_arrays_in_the_users_modules_cost_no_full_collection(holder, collections):
    module = module_from(HOLDERS[holder])
    with job_buffers(lambda: [module]) as buffers:
        module.get()
        assert buffers.spare_held() == 16
    assert 2 not in collections


def test_a_failed_callback_does_not_fail_the_next_job(frozen_heap):
    seen = []

    @jax.jit
    def invert(x):
        jax.debug.callback(lambda x: seen.append(1 / int(x)), x, ordered=True)
        return x + 1

    with job_buffers(list) as buffers:
        with pytest.raises(Exception, match="division by zero"):
            invert(0).block_until_ready()
        buffers.spare_held()
    with job_buffers(list) as buffers:
        invert(2)
        buffers.spare_held()
    assert seen == [0.5]

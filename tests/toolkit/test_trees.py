import jax
import jax.numpy as jnp
import numpy as np
import pytest

import launcher
from launcher.errors import UsageError
from launcher.toolkit import broadcast_from_batch, broadcast_to_batch, get_num_params, print_params_shapes


def test_only_arrays_of_numbers_are_parameters(capsys):
    params = {
        "dense": [np.ones((100, 20), np.float32), jax.ShapeDtypeStruct((20,), jnp.bfloat16)],
        "other": [jax.nn.relu, 0.5, None, jax.random.key(0)],
        "scale": jnp.float32(1),
    }
    assert get_num_params(params) == 2021
    print_params_shapes(params)
    assert capsys.readouterr().out.splitlines() == [
        "dense/0  float32[100, 20]",
        "dense/1  bfloat16[20]",
        "scale    float32[]",
        "2,021 parameters",
    ]


def test_an_entry_of_a_broadcast_tree_is_the_tree():
    tree = {"x": jnp.arange(2), "wide": np.array([2**40]), "key": jax.random.key(1), "rate": 0.5, "f": abs}
    batch = broadcast_to_batch(tree, 3)
    assert [batch[name].shape for name in ("x", "wide", "key", "rate")] == [(3, 2), (3, 1), (3,), (3,)]
    entry = broadcast_from_batch(batch, -1)
    assert all(np.all(entry[name] == tree[name]) for name in tree)


def test_the_index_picks_the_entry_also_when_it_is_traced():
    batch = {"x": np.arange(6).reshape(3, 2)}
    assert broadcast_from_batch(batch, 1)["x"].tolist() == [2, 3]
    assert jax.jit(lambda index: broadcast_from_batch(batch, index))(2)["x"].tolist() == [4, 5]


@pytest.mark.parametrize(
    "shape, index, message",
    [((3,), 3, "no entry 3"), ((3,), -4, "no entry -4"), ((), 0, "'x' has shape"), ((3,), 1.5, "an integer")],
)
def test_an_entry_that_does_not_exist_is_refused(shape, index, message):
    with pytest.raises(UsageError, match=message):
        broadcast_from_batch({"x": jnp.ones(shape)}, index)


def test_under_fuse_an_entry_that_does_not_exist_fails_its_trial(project):
    project.write(
        "job.py",
        """
        import jax.numpy as jnp
        from launcher.toolkit import broadcast_from_batch

        def pick(index=0):
            return {"entry": broadcast_from_batch(10 * jnp.arange(3), index)}
        """,
    )
    runs = launcher.sweep("job.py:pick", launcher.grid(index=[2, 3, 1, -3]), fuse=True, workers=1)
    assert [run.metrics.get("entry", run.status) for run in runs] == [20, "failed", 10, 0]

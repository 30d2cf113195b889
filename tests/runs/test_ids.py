import random
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import launcher

JOB = """
    import gin
    import launcher

    @gin.configurable
    def part(size: int = 1): return size

    def train(lr: float = 0.5, shape: tuple[int, int] = (1, 1), table=None, seed=0):
        with gin.config_scope("a"):
            return lr * part()

    if __name__ == "__main__":
        launcher.main(train)
"""


def id_from(done):
    return Path(done.stdout.splitlines()[-1]).name


def test_spelling_does_not_change_the_id(project):
    project.write("train.py", JOB)
    project.write(
        "a.gin", "train.table = {'b': 2, 'a': 1}\ntrain.train.lr = 1\ntrain.shape = [2, 3]\ntrain.seed = 0"
    )
    spellings = [
        {"hparams": "lr: 1e0, shape: (2, 3), table: {a: 1, b: 2}"},
        {"hparams": "train: {table: {b: 2, a: 1}, shape: [2, 3]}, train.lr: 1, seed: 0"},
        {"hparams": {"lr": np.float32(1), "shape": [np.int64(2), 3], "table": {"a": 1, "b": 2}}},
        {"gin_files": ["a.gin"]},
    ]
    assert len({launcher.run("train.py:train", **spelling).id for spelling in spellings}) == 1


def test_different_values_get_different_ids(project):
    project.write("train.py", JOB)
    values = [
        "1",
        "1.0",
        "true",
        "'1'",
        "[1]",
        "(1,)",
        "None",
        "nan",
        "inf",
        "-inf",
        "@part",
        "@part()",
        "'@part'",
    ]
    texts = [f"table: {value}" for value in values] + ["", "seed: 1", "size: 2", "a/part.size: 2"]
    assert len({launcher.run("train.py:train", text).id for text in texts}) == len(texts)


def test_the_way_in_and_the_place_of_the_checkout_do_not_change_the_id(project, tmp_path):
    project.write("study/train.py", JOB)
    moved = shutil.copytree(project.path, tmp_path / "elsewhere")
    flags = "--hparams", "size: 2, table: @part"
    ids = {
        id_from(project.launcher("study/train.py:train", *flags)),
        id_from(project.python("-m", "launcher", "run", "study.train:train", *flags)),
        id_from(project.python("study/train.py", *flags)),
        id_from(project.launcher("train.py:train", *flags, cwd=moved / "study")),
    }
    # Stored runs are found by this very value.
    assert ids == {"51371f8540d6882e"}


@pytest.mark.parametrize("marked", [True, False])
def test_jobs_of_one_name_in_two_folders_stay_apart(project, marked):
    if not marked:
        (project.path / "pyproject.toml").unlink()
    for name in "ab":
        project.write(f"{name}/data.py", f"NAME = '{name}'")
        project.write(f"{name}/train.py", "import data\ndef train(): return {'name': data.NAME}")
    a, b = (launcher.run(f"{name}/train.py:train") for name in "ab")
    assert a.id != b.id
    assert (a.metrics["name"], b.metrics["name"]) == ("a", "b")


def test_closures_over_different_values_stay_apart(project):
    def make(scale):
        def train(x=1):
            return x * scale

        return train

    assert launcher.run(make(2)).id == launcher.run(make(2)).id != launcher.run(make(3)).id


@pytest.mark.parametrize(
    ("parameters", "hparams", "seed"),
    [("", "", 0), ("", "seed: 4", 4), ("seed=7", "", 7), ("seed=7", "f.seed: 2", 2), ("seed", "", 0)],
)
def test_the_seed_reaches_every_generator(project, parameters, hparams, seed):
    job = f"""
        import random, jax, numpy, launcher
        def f({parameters}):
            key = jax.random.key_data(launcher.current_run().key)[-1]
            return [random.random(), numpy.random.rand(), key, locals().get("seed", key)]
    """
    project.write("job.py", job)
    run = launcher.run("job.py:f", hparams, strict=True)
    expected = [random.Random(seed).random(), np.random.RandomState(seed).rand(), seed, seed]
    assert run.results["value"].tolist() == expected
    assert run.hparams["seed"] == seed
    assert launcher.run("job.py:f", gin_files=[run.dir / "config.gin"]).id == run.id


def test_a_sweep_takes_a_set_an_array_and_a_complex_number_as_a_run_does(project):
    project.write("job.py", "def f(x=None): pass\ndef g(a: set[int], b: list[int], c: complex): pass")
    point = {"a": {2, 1}, "b": jnp.arange(2), "c": 1 + 2j}
    assert launcher.sweep("job.py:g", [point], workers=1)[0].id == launcher.run("job.py:g", point).id
    for value in point.values():
        with pytest.raises(ValueError) as alone:
            launcher.run("job.py:f", {"x": value})
        with pytest.raises(ValueError, match=re.escape(str(alone.value)[-30:])):
            launcher.sweep("job.py:f", [{"x": value}], workers=1)

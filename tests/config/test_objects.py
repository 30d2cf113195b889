"""Config objects: fields bound one by one."""

import dataclasses
import random
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import gin
import ml_collections
import pytest

import launcher
from launcher.errors import UsageError

JOB = """
    from __future__ import annotations

    import dataclasses, enum, math, pathlib
    import gin

    @gin.register
    def double(x): return 2 * x

    class Mode(enum.Enum):
        FAST = 1
        SLOW = 2

    @dataclasses.dataclass(frozen=True)
    class Opt:
        name: str = "adam"
        lr: float = 0.1
        betas: tuple[float, float] = (0.9, 0.99)

    @dataclasses.dataclass
    class Config:
        opt: Opt = Opt(lr=0.5)
        second: Opt | None = None
        width: int = 8
        mode: Mode = Mode.FAST
        data: pathlib.Path = pathlib.Path("data")
        act: object = math.tanh
        layers: list[Opt] = dataclasses.field(default_factory=list)
        extra: dict[str, float] = dataclasses.field(default_factory=lambda: {"a": 1.0, "b": 2.0})

    def train(cfg: Config = Config(), options={"depth": 2, "act": math.sin}, lr: float = 1.0):
        return {"cfg": repr(cfg), "act": cfg.act(1), "options": repr(options), "loss": cfg.opt.lr * cfg.width}
"""


@pytest.fixture
def train(project):
    project.write("job.py", JOB)
    return lambda hparams=None, **options: launcher.run("job.py:train", hparams, **options)


@pytest.mark.parametrize(
    ("hparams", "expected"),
    [
        ("cfg.opt.lr: 1", "opt=Opt(name='adam', lr=1.0, betas=(0.9, 0.99)), second=None, width=8"),
        ("cfg.opt.name: 1.10", "opt=Opt(name='1.10', lr=0.5,"),
        ("cfg.opt.betas: [0, 1]", "betas=(0.0, 1.0))"),
        ("cfg.second.name: sgd", "second=Opt(name='sgd', lr=0.1,"),
        ("cfg.second: {}", "second=Opt(name='adam', lr=0.1,"),
        (
            "cfg.width: 1e3, cfg.mode: SLOW, cfg.data: a/b",
            "width=1000, mode=<Mode.SLOW: 2>, data=PosixPath('a/b')",
        ),
        ("cfg.layers: [{lr: 2}]", "layers=[Opt(name='adam', lr=2.0,"),
        ("cfg.extra.b: 3", "extra={'a': 1.0, 'b': 3.0}"),
        ("cfg.extra: {c: 3}", "extra={'c': 3.0}"),
        ("cfg.opt.lr: %LR, LR: 2", "lr=2.0"),
        ("cfg: %ALL, ALL: {width: 1e1}", "second=None, width=10,"),
    ],
)
def test_a_field_is_converted_and_the_others_keep_their_defaults(train, hparams, expected):
    run = train(hparams, strict=True)
    assert expected in run.results["cfg"] and run.results["cfg"].startswith("Config(")
    again = train(gin_files=run.dir / "config.gin", output_dir="again")
    assert (again.id, again.results) == (run.id, run.results)
    assert train(dict(run.hparams), output_dir="again").results == run.results


def test_a_field_takes_a_reference(train):
    assert train("cfg.act: @double").metrics["act"] == train({"cfg.act": "@double"}).metrics["act"] == 2


def test_every_spelling_has_one_id(train):
    ids = {
        train("cfg.opt.lr: 1e-3, cfg.width: 4").id,
        train("train.cfg.width: 4, cfg: {opt: {lr: 0.001}}").id,
        train("train: {cfg: {width: 4.0, opt.lr: 1e-3}}").id,
        train(["cfg: {width: 4, opt: {lr: 7}}", {"cfg": {"opt": {"lr": 1e-3}}}]).id,
        train(gin_bindings=["train.cfg.opt.lr = 1e-3", "train.cfg = {'width': 4}"]).id,
    }
    assert len(ids) == 1


def test_any_order_and_nesting_of_fields_has_one_id(train):
    fields = {"opt.lr": 2, "opt.name": "x", "width": 3, "second.lr": 4, "mode": "SLOW"}
    generator, ids = random.Random(0), set()
    for _ in range(10):
        layers = []
        for name, value in generator.sample(list(fields.items()), len(fields)):
            parts = ["train", "cfg", *name.split(".")]
            cut = generator.randint(2, len(parts))
            for part in reversed(parts[cut:]):
                value = {part: value}
            layers.append({".".join(parts[generator.randint(0, 1) : cut]): value})
        ids.add(train(layers).id)
    assert len(ids) == 1


def test_an_entry_of_a_dict_keeps_the_others_even_if_gin_cannot_write_them(train):
    run = train("options.depth: 1e1")
    assert run.metrics["options"] == "{'depth': 10, 'act': <built-in function sin>}"
    assert train(gin_files=run.dir / "config.gin", output_dir="again").metrics == run.metrics
    assert train("options: {depth: 3}").metrics["options"] == "{'depth': 3}"
    assert (
        train(["options: {depth: 3, more: 1}", "options.more: 2"]).id
        == train("options: {depth: 3, more: 2}").id
    )


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        ("cfg.opt.lrr: 1", "Did you mean 'train.cfg.opt.lr'"),
        ("cfg: {opt: {lrr: 1}}", "Did you mean 'train.cfg.opt.lr'"),
        ("cfg.betas: [1, 2]", "Did you mean 'train.cfg.opt.betas'"),
        ("width: 1", "Did you mean 'train.cfg.width'"),
        ("opt.name: x", "Did you mean 'train.cfg.opt'"),
        ("cgf.width: 1", "Did you mean 'train.cfg'"),
        ("train.cgf.width: 1", "Did you mean 'train.cfg'"),
        ("options.dept: 1", "Did you mean 'train.options.depth'"),
        ("cfg.layers: [{lrr: 1}]", r"layers\[0\], a Opt, has no field 'lrr'"),
        ("cfg.width: 1.5", "train.cfg.width: expected int, but got 1.5"),
        ("cfg.opt: sgd", "expected Opt, but got 'sgd'"),
        ("cfg.width.x: 1", "train.cfg.width has no field 'x'"),
        ("lr.x: 1", "train.lr has no field 'x'"),
        ("cfg.width: 1, cfg: {width: 2}", "are the same binding"),
        (["cfg: @double", "cfg.width: 1"], "is bound to @.*double, so 'width' cannot be set"),
    ],
)
def test_a_mistake_is_caught_before_anything_runs(train, project, hparams, message):
    with pytest.raises(UsageError, match=message):
        train(hparams)
    assert not (project.path / "runs").exists()


def test_a_typo_in_a_gin_files_field_is_an_error(train):
    with pytest.raises(UsageError, match="--gin_param: .*Did you mean 'train.cfg.width'"):
        train(gin_bindings="train.cfg = {'widht': 4}")


@dataclasses.dataclass
class Derived:
    steps: int = 10
    batch: int = 2
    lr: float = 1.0
    decay: int | None = None
    history: list = dataclasses.field(default_factory=list)
    seed: int = 0

    def __post_init__(self):
        self.decay = self.decay or self.steps // 2


@dataclasses.dataclass
class Scaled:
    lr: float = 1.0
    batch: int = 2

    def __post_init__(self):
        self.lr *= self.batch


class Size(NamedTuple):
    height: int
    width: float = 2


def config_dict():
    config = ml_collections.ConfigDict({"steps": 10, "opt": {"lr": 0.5}})
    config.twice = config.get_ref("steps") * 2
    config.rate = config.opt.get_ref("lr")
    return config.lock()


def received(default, hparams, annotation=None):
    """What a job with this default gets."""
    seen = []

    def job(cfg=default):
        seen.append(cfg)

    job.__annotations__ = {"cfg": annotation} if annotation else {}
    launcher.run(job, hparams)
    return seen[0]


def test_a_computed_field_is_computed_again_and_only_once(project):
    def plain(cfg=Derived()):  # noqa: B008
        return cfg.decay

    def shorter(cfg=Derived(steps=20)):  # noqa: B008
        return cfg.decay

    assert [launcher.run(job, "cfg.steps: 100").metrics["value"] for job in (plain, shorter)] == [50, 50]
    assert received(Derived(decay=3), "cfg.steps: 100").decay == 3
    assert received(Scaled(), "cfg.batch: 3").lr == 3
    with pytest.raises(UsageError, match="constructor changes its arguments"):
        received(Scaled(lr=5.0), "cfg.batch: 3")


def test_named_tuples_config_dicts_and_flax_dataclasses(project):
    from flax import linen, struct

    @struct.dataclass
    class Rates:
        lr: float = 0.1
        kind: str = struct.field(pytree_node=False, default="a")

    assert repr(received(Size(1), "cfg.width: 3")) == "Size(height=1, width=3.0)"
    assert received(None, "cfg.height: 3", Size | None) == Size(3)
    with pytest.raises(UsageError, match="no value for the required job.cfg.height"):
        received(None, "cfg.width: 3", Size | None)
    assert received(Rates(kind="b"), "cfg.lr: 1") == Rates(1.0, "b")
    assert received(linen.Dense(4, use_bias=False), "cfg.features: 8") == linen.Dense(8, use_bias=False)
    default = config_dict()
    config = received(default, "cfg.steps: 1e2, cfg: {opt: {lr: 1}}")
    assert config.to_dict() == {"steps": 100, "opt": {"lr": 1.0}, "twice": 200, "rate": 1.0}
    assert config.is_locked and default.to_dict() == config_dict().to_dict()
    frozen = received(ml_collections.FrozenConfigDict(default), "cfg.opt.lr: 2")
    assert type(frozen) is ml_collections.FrozenConfigDict and frozen.opt.lr == 2
    assert received(None, "cfg.a.b: 1", ml_collections.ConfigDict).a.b == 1
    with pytest.raises(UsageError, match="cfg.steps: expected int"):
        received(default, "cfg.steps: 0.5")


@pytest.mark.parametrize("hparams", [None, "cfg.steps: 4"])
def test_the_job_cannot_change_the_default(project, hparams):
    default = Derived(history=[[1]], decay=3)
    config = received(default, hparams)
    config.history[0].append(2)
    config.batch = 7
    assert default == Derived(history=[[1]], decay=3)


def test_only_the_items_of_containers_are_built(project):
    assert received(None, "cfg: null", Callable[[int], Size] | None) is None
    assert received(None, "cfg: {a: [{height: 1}]}", dict[str, list[Size]]) == {"a": [Size(1)]}
    assert received(None, "cfg: [1, 2, {height: 1}]", tuple[int, int, Size]) == (1, 2, Size(1))


@dataclasses.dataclass
class Tree:
    left: "Tree | None"
    size: int = 0
    data: Any = dataclasses.field(default_factory=lambda: 1 / 0)


def test_a_default_may_hold_itself_or_what_cannot_be_copied(project):
    tree, lock = Tree(None, data=[]), threading.Lock()
    tree.left = tree
    copy = received(tree, None)
    assert copy is not tree and copy.left is copy and copy.data is not tree.data
    config = ml_collections.ConfigDict({"lr": 1.0, "inner": {"lock": lock, "steps": {}}})
    assert received(config, None).inner["lock"] is lock
    assert received(config, "cfg.inner.steps: {10: 0.1}").inner.to_dict() == {
        "lock": lock,
        "steps": {10: 0.1},
    }


def test_a_class_may_name_itself_and_have_a_factory_that_fails(project):
    assert received(None, "cfg: {left: null, data: 1}", Tree | None) == Tree(None, data=1)
    with pytest.raises(UsageError, match="Did you mean 'job.cfg.size'"):
        received(gin.REQUIRED, "size: 1", Tree)


@dataclasses.dataclass
class Initialised:
    lr: float = 1.0
    depth: dataclasses.InitVar[int] = 2

    def __post_init__(self, depth):
        self.layers = [8] * depth


def test_what_the_constructor_would_lose_is_refused(project):
    assert received(Initialised(), "cfg.depth: 1.0").layers == [8]
    extended = Derived()
    extended.later = 1
    for default in (Initialised(depth=5), extended):
        with pytest.raises(UsageError, match="cannot be made again"):
            received(default, "cfg.lr: 2")


def test_a_default_that_the_program_changes_between_runs_is_read_again(project):
    default = Derived()

    def job(cfg=default):
        return {"lr": cfg.lr}

    assert launcher.run(job, "cfg.batch: 3").metrics["lr"] == 1
    default.lr = 5.0
    assert launcher.run(job, "cfg.batch: 4").metrics["lr"] == 5


def test_fields_in_a_scope_go_on_top_of_those_outside_it(project):
    job = """
        import dataclasses, gin

        @dataclasses.dataclass
        class Crop:
            x: int = 0
            y: int = 0
            z: int = 0

        @gin.configurable
        def crop(box=Crop(), extra={"a": 0, "b": 0}):
            return repr((box, extra))

        def f():
            crop()
            with gin.config_scope("eval/last"):
                return {"got": crop()}
    """
    project.write("job.py", job)
    hparams = ["eval/last/box.z: 3, eval/box.y: 2, eval/extra.b: 2", "box.x: 1, box.y: 1, extra.a: 1"]
    run = launcher.run("job.py:f", hparams, strict=True)
    assert run.metrics["got"] == "(Crop(x=1, y=2, z=3), {'a': 1, 'b': 2})"
    again = launcher.run("job.py:f", gin_files=run.dir / "config.gin", output_dir="again")
    assert (again.id, again.metrics) == (run.id, run.metrics)


@pytest.mark.parametrize("other", ["", "steps: int = 5"])
def test_an_attribute_without_an_annotation_is_told_why_it_is_no_field(project, other):
    job = f"import dataclasses\n@dataclasses.dataclass\nclass C:\n lr = 0.1\n {other}\ndef f(cfg=C()): ..."
    project.write("job.py", job)
    with pytest.raises(UsageError, match="annotation .* write 'lr: float = ...'"):
        launcher.run("job.py:f", "cfg.lr: 1")


def test_bind_hparams_sets_a_field():
    # Gin keeps it for the rest of the process, so no other test may use its names.
    @gin.configurable
    def sized_for_a_field(extent: Size = Size(1)):  # noqa: B008
        return extent

    try:
        launcher.bind_hparams("extent.width: 3")
        launcher.bind_hparams("sized_for_a_field.extent.height: 2")
        assert sized_for_a_field() == Size(2, 3.0)
        assert "sized_for_a_field.extent = {'height': 2, 'width': 3.0}" in gin.config_str()
    finally:
        gin.clear_config()


def test_fields_are_swept_and_shown_one_by_one(project, train):
    project.launcher(
        "sweep", "job.py:train", "--grid=cfg.opt.lr: [1, 2], options.depth: [2, 3]", "--workers=1"
    )
    default, wide = train(), train("cfg.width: 16")
    runs = launcher.load_runs("runs")
    table = repr(runs).splitlines()
    assert table[0].split()[:5] == ["id", "status", "cfg.opt.lr", "cfg.width", "options.depth"]
    assert [line.split()[2:5] for line in table[1:4]] == [
        ["0.5", "8", "2"],
        ["0.5", "16", "2"],
        ["1", "8", "2"],
    ]
    assert runs.where("cfg.opt.lr > 1, depth: 3")[0].hparams["cfg.opt.lr"] == 2
    assert runs.where({"cfg.width": 8}).to_xarray("loss").sel({"cfg.opt.lr": 2, "options.depth": 3}) == 16
    assert "train.cfg.width: 8 -> 16" in project.launcher("diff", default.id, wide.id).stdout
    rows = [
        line.split()
        for line in project.launcher("params", "job.py:train", "--hparams=cfg.width: 4").stdout.splitlines()
    ]
    assert ["train.cfg.width", "int", "8", "4"] in rows and ["train.cfg.opt.lr", "float", "0.5"] in rows
    assert ["train.options.depth", "2"] in rows


def test_fields_can_be_vmapped_and_searched(project, record):
    job = """
        import dataclasses, jax.numpy as jnp

        @dataclasses.dataclass
        class Config:
            lr: float = 1.0
            size: int = 3

        def f(cfg=Config()):
            return {"y": (jnp.ones(cfg.size) * cfg.lr).sum()}
    """
    project.write("job.py", job)
    runs = launcher.sweep("job.py:f", grid="cfg.lr: range(5)", vmap=True, workers=1)
    assert [run.metrics["y"] for run in runs] == [0, 3, 6, 9, 12]
    assert record(runs[2])["fusion"]["size"] == 5
    found = launcher.sweep("job.py:f", search="cfg.lr: uniform(0, 9)", minimize="y", samples=5, dry_run=True)
    assert {run.id for run in found} == {run.id for run in runs}

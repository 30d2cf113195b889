"""A typed value, the seed included, reaches its function or fails the run."""

import pytest

import launcher
from launcher.errors import UsageError

JOB = """
    import gin, launcher

    @gin.configurable
    def sgd(momentum=0.0): return momentum

    @gin.configurable
    def schedule(warmup=0): return warmup

    @gin.configurable
    def model(width=8): return width

    @gin.configurable
    def crop(box={"x": 0, "y": 0}): return box

    AT_IMPORT = model()

    def train(lr=0.1, rebinds=False, stops=False):
        with gin.config_scope("eval"):
            crop()
        if rebinds:
            sgd()
            gin.bind_parameter("sgd.momentum", 0.1)
            sgd()
            gin.clear_config()
        launcher.current_run().checkpoints.save(1, {"x": 1})
        if stops and not (stopped := launcher.current_run().dir / "stopped").exists():
            stopped.touch()
            raise OSError("for once")
        return {"warmup": schedule(warmup=7)}
"""


@pytest.fixture
def run(project):
    project.write("job.py", JOB)
    return lambda hparams=None, **options: launcher.run("job.py:train", hparams, **options)


@pytest.fixture
def unused(record):
    return lambda run: {item["key"]: item["reason"] for item in record(run)["unused"]}


@pytest.mark.parametrize(
    ("hparams", "lines", "key", "reason"),
    [
        ("warmup: 3", [], "schedule.warmup", "the caller passed warmup itself"),
        ("W: 3", ["schedule.warmup = %W"], "%W", "no call received"),
        ("W: 3", ["schedule.warmup = %V", "V = %W"], "%W", "no call received"),
        ("%LR: 3", ["train.lr = %LR", "train.lr = 1"], "%LR", "no call received"),
        ("evl/crop.box.x: 1", [], "evl/crop.box", "never called in the scope 'evl'; did you mean 'eval'"),
        ("box: {x: 1}", ["eval/crop.box = {}"], "crop.box", "another binding took its place"),
        ("box.x: 1, box.y: 1", ["eval/crop.box.x = 2"], "crop.box.x", "another binding took its place"),
        ("width: 3", [], "model.width", "only before the run had bindings"),
    ],
)
def test_a_typed_value_that_its_function_went_without_fails_the_run(
    run, record, unused, hparams, lines, key, reason
):
    for _ in range(2):  # The second attempt must not be excused by the checkpoints of the first.
        with pytest.raises(UsageError, match=f"ran without {key} .*{reason}"):
            run(hparams, gin_bindings=lines)
    [failed] = launcher.load_runs("runs")
    assert (failed.status, record(failed)["error"]["type"]) == ("failed", "UnusedBindings")
    assert failed.results["warmup"] == 7 and reason in unused(failed)[key]


def test_what_does_not_apply_or_is_in_gins_syntax_is_listed_and_fails_only_with_strict(run, unused, capsys):
    given = {"hparams": "momentum: %M, M: 0.9, %SPARE: 1", "gin_bindings": ["schedule.warmup = 3"]}
    assert unused(run(**given)) == {
        "sgd.momentum": "sgd was never called through Gin",
        "%M": "nothing used this macro",
        "%SPARE": "nothing used this macro",
        "schedule.warmup": "the caller passed warmup itself",
    }
    assert "Unused binding schedule.warmup" in capsys.readouterr().err
    with pytest.raises(UsageError, match="schedule.warmup .* sgd.momentum"):
        run(**given, strict=True)


SCOPED = """
    import gin

    @gin.configurable
    def mlp(width=1): return width

    def train(scopes=("encoder", "layer0"), more=False):
        for scope in [*scopes, *["decoder", "critic"] * more]:
            with gin.config_scope(scope):
                mlp()
"""


@pytest.mark.parametrize(
    ("scope", "others"),
    [("critic", ""), ("decoder", ""), ("layer1", ""), ("fmnist", ", scopes: [mnist]")],
)
def test_a_scope_that_another_trial_may_enter_does_not_apply(project, unused, scope, others):
    project.write("job.py", SCOPED)
    done = launcher.run("job.py:train", f"{scope}/mlp.width: 64{others}")
    assert done.status == "done" and list(unused(done)) == [f"{scope}/mlp.width"]


def test_a_macro_whose_use_was_overridden_is_listed_and_is_no_mistake(run, unused, capsys):
    done = run(["%LR: 1, lr: %LR", "train.lr: 2"], strict=True)
    assert list(unused(done)) == ["%LR"] and "Unused" not in capsys.readouterr().err


def test_a_macro_is_used_if_any_of_its_bindings_is(run, unused):
    assert list(unused(run("N: 3", gin_bindings=["schedule.warmup = %N", "train.lr = %N"]))) == [
        "schedule.warmup"
    ]


def test_a_value_stays_used_when_the_job_binds_another_or_clears_gin(run, unused):
    assert unused(run("rebinds: true, momentum: 0.9", strict=True)) == {}


def test_a_resumed_run_is_excused_and_claims_nothing(run, unused):
    with pytest.raises(OSError, match="for once"):
        run("stops: true, warmup: 3")
    assert unused(run("stops: true, warmup: 3", strict=True)) == {}


SEEDED = """
    import dataclasses, gin, launcher

    @dataclasses.dataclass
    class Data:
        seed: int = 9

    @dataclasses.dataclass
    class Args:
        lr: float = 0.1
        seed: int = 1
        data: Data = dataclasses.field(default_factory=Data)

    @gin.configurable
    def config(seed=7): return seed

    def train(args: Args = Args()): return {"seed": args.seed, "data": args.data.seed}
    def with_dict(args={"lr": 0.1, "seed": 1}): return {"seed": args["seed"]}
    def required(args: Args): return {"seed": args.seed}
    def both(args=Args(), seed=1): return {"seed": args.seed, "own": seed}
    def calls(): return {"seed": config()}
"""


@pytest.fixture
def seeded(project):
    project.write("job.py", SEEDED)
    return lambda name, hparams=None, **options: launcher.run(f"job.py:{name}", hparams, **options)


@pytest.mark.parametrize("name", ["train", "with_dict", "required", "both"])
@pytest.mark.parametrize("text", ["seed: 0", "seed: 3, args.lr: 1"])
def test_a_typed_seed_is_short_for_binding_the_field(seeded, name, text):
    done = seeded(name, text, strict=True)
    assert done.metrics["seed"] == done.hparams["seed"] and done.metrics.get("data", 9) == 9
    assert seeded(name, f"{text}, args.seed: %seed").id == done.id
    again = seeded(name, gin_files=done.dir / "config.gin", output_dir="again")
    assert (again.id, again.metrics) == (done.id, done.metrics)


def test_the_field_keeps_its_value_if_it_is_bound_or_no_seed_is_typed(seeded):
    plain = seeded("train")
    assert plain.metrics["seed"] == 1 and list(plain.hparams) == ["seed"]
    assert seeded("train", gin_files=plain.dir / "config.gin").id == plain.id
    assert seeded("train", "seed: 3, args.seed: 5, args.data.seed: %seed").metrics["seed"] == 5
    assert seeded("with_dict", "seed: 3, args: {seed: 5}").metrics["seed"] == 5
    assert (
        seeded("train", gin_bindings="seed = 3").id
        == seeded("train", "%seed: 3").id
        == seeded("train", "seed: 3").id
    )


def test_a_null_seed_is_none_for_the_field_and_an_empty_section_binds_nothing(seeded, project):
    file = project.write("a.yaml", "seed: null\nconfig:\n  # seed: 3\n")
    assert seeded("with_dict", hparams_files=file).id == seeded("with_dict", "args.seed: None").id
    assert seeded("with_dict", "seed: 3", hparams_files=file).metrics["seed"] == 3


def test_a_stored_run_whose_seed_missed_the_field_is_repeated_as_it_was(seeded):
    stored = seeded("train").dir / "config.gin"
    stored.write_text("seed = 3")
    assert seeded("train", gin_files=stored, output_dir="again").metrics["seed"] == 1


def test_a_child_takes_its_parents_seed_field_unless_it_is_given_a_seed(seeded):
    for parent, expected in (seeded("train", "args.lr: 1"), 1), (seeded("train", "seed: 3"), 3):
        assert seeded("train", parent=parent, output_dir="children").metrics["seed"] == expected
        assert (
            seeded("train", "seed: 0", parent=parent, branch=True, output_dir="children").metrics["seed"] == 0
        )


@pytest.mark.parametrize("name", ["train", "with_dict", "required", "both"])
def test_a_seed_from_a_later_layer_overrides_the_field(seeded, project, name):
    base = project.write("base.yaml", "seed: 8\nargs: {lr: 0.5, seed: 42}")
    done = seeded(name, "seed: 3", hparams_files=base)
    assert done.metrics["seed"] == 3 and done.id == seeded(name, "seed: 3, args.lr: 0.5").id
    assert seeded(name, ["args.seed: 42", "seed: 3"]).metrics["seed"] == 3
    for kept in (seeded(name, hparams_files=base), seeded(name, ["seed: 3", "args.seed: 42"])):
        again = seeded(name, gin_files=kept.dir / "config.gin", output_dir="again")
        assert (kept.metrics["seed"], again.metrics["seed"], again.id) == (42, 42, kept.id)


def test_so_does_a_seed_after_a_gin_file_or_a_parent(seeded, project):
    file = project.write("base.gin", "train.args.seed = 42")
    assert seeded("train", "seed: 3", gin_files=file).metrics["seed"] == 3
    assert seeded("train", gin_files=file, gin_bindings="seed = 3").metrics["seed"] == 3
    parent = seeded("train", gin_bindings=["train.args.seed = 42", "seed = 3"])
    assert parent.metrics["seed"] == seeded("train", parent=parent, output_dir="next").metrics["seed"] == 42
    assert seeded("train", "seed: 4", parent=parent, branch=True, output_dir="next").metrics["seed"] == 4


def test_a_swept_seed_overrides_the_field_of_a_base_file(seeded, project):
    base = project.write("base.yaml", "args: {seed: 42}")
    runs = launcher.sweep("job.py:train", grid="seed: range(2)", hparams_files=base, workers=1)
    assert [run.metrics["seed"] for run in runs] == [0, 1]


def test_another_function_may_keep_a_seed_of_its_own(seeded):
    assert seeded("calls", "seed: 3", strict=True).metrics["seed"] == 7
    assert seeded("calls", "seed: 3, config.seed: %seed").metrics["seed"] == 3


def test_a_swept_seed_reaches_the_field_under_vmap(seeded, record):
    runs = launcher.sweep("job.py:train", grid="seed: range(3)", vmap=True, workers=1)
    assert [run.metrics["seed"] for run in runs] == [0, 1, 2]
    assert (record(runs[0])["point"], record(runs[0])["fusion"]["size"]) == ({"seed": 0}, 3)

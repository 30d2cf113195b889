"""Config objects whose `__post_init__` computes, normalises or overwrites fields."""

import textwrap

import pytest

import launcher
from launcher.errors import UsageError

ARGS = """
    import dataclasses, pathlib, uuid

    @dataclasses.dataclass
    class Opt:
        lr: float = 0.1
        end: int | None = None

    @dataclasses.dataclass
    class Args:
        steps: int = 200
        warmup: int = 0
        batch: int = 8
        workers: int = 1
        title: str = ""
        name: str = "adam"
        amp: bool = False
        data: str = "~/data"
        sizes: list = (1,)
        old: int | None = None
        opt: Opt = dataclasses.field(default_factory=Opt)

        def __post_init__(self):
            self.unique = uuid.uuid4().hex
            {}

    def train(args=Args()): return {{"got": repr(args), "end": args.opt.end}}
"""


@pytest.fixture
def train(project):
    def train(post_init, hparams=None, **options):
        project.write("job.py", ARGS.format(post_init))
        return launcher.run("job.py:train", hparams, **options)

    return train


@pytest.mark.parametrize(
    ("post_init", "hparams"),
    [
        ("self.warmup = self.steps // 10", "warmup: 50"),
        ("self.warmup = self.steps // 10", "warmup: 0"),
        ("self.warmup = self.steps // 10", "warmup: -1"),
        ("self.warmup = self.steps // 10", "warmup: %W, steps: 300"),
        ("self.warmup = self.warmup or self.steps // 10", "warmup: 0"),
        ("self.batch = min(self.batch, 128)", "batch: 512"),
        ("self.title = f'run of {self.steps}'", "title: mine"),
        ("self.amp = False", "amp: true"),
        ("self.sizes = [self.batch]", "sizes: [3, 4]"),
        ("self.opt.lr = 1 / self.steps", "opt.lr: 0.5"),
    ],
)
def test_a_typed_field_that_is_overwritten_is_refused(train, project, post_init, hparams):
    layers = [f"args: {{{hparams}}}", "%W: 50"]
    with pytest.raises(UsageError, match=f"train.args.{hparams.partition(':')[0]} would be .* overwrites it"):
        train(post_init, layers)
    assert not (project.path / "runs").exists()


@pytest.mark.parametrize(
    ("post_init", "hparams", "expected"),
    [
        ("self.data = pathlib.Path(self.data).expanduser()", "data: ~/data", "Path('/"),
        ("self.data = pathlib.Path(self.data).resolve()", "data: other", "/other')"),
        ("self.sizes = tuple(self.sizes)", "sizes: [1]", "sizes=(1,)"),
        ("self.name = self.name.lower()", "name: ADAM", "name='adam'"),
        ("self.warmup = self.steps // 10", "warmup: 20", "warmup=20"),
        ("self.old = self.old or self.steps", "old: null", "old=200"),
        ("self.steps, self.old = self.old or self.steps, None", "old: 5", "steps=5"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_field_may_be_normalised(train, post_init, hparams, expected):
    assert expected in train(post_init, f"args.{hparams}").results["got"]


def test_a_number_that_is_scaled_or_asks_for_a_choice_is_pointed_out(train):
    with pytest.warns(UserWarning, match="changes the number in train.args.workers"):
        assert (
            "workers=4" in train("if self.workers < 0: self.workers = 4", "args.workers: -1").metrics["got"]
        )


def test_an_overwritten_field_of_a_gin_file_is_unused(train, record):
    done = train("self.warmup = 20", "args.steps: 5", gin_bindings="train.args.warmup = 50")
    assert [item["key"] for item in record(done)["unused"]] == ["train.args.warmup"]


def test_a_sweep_is_refused_if_two_values_make_equal_objects(project):
    project.write("job.py", ARGS.format("self.name = self.name.lower()"))
    with pytest.raises(UsageError, match="train.args.name: 'sgd' and 'SGD' make equal objects"):
        launcher.sweep("job.py:train", grid="args.name: [sgd, adam, SGD], args.steps: [1, 2]", dry_run=True)


def test_an_inner_object_is_filled_in_again_when_one_of_its_fields_is_bound(train):
    post_init = "self.opt.end = self.opt.end or self.steps"
    assert train(post_init, "args.steps: 5, args.opt.lr: 1").metrics["end"] == 5
    assert train(post_init, "args.opt.lr: 1").hparams["train.args"] == {"opt": {"lr": 1}}


def test_a_constructor_that_uses_gin_is_not_run_without_the_bindings(project):
    job = """
        import dataclasses, functools, gin

        @gin.configurable
        def floor(least=1): return least

        @functools.cache
        def least(): return floor()

        @dataclasses.dataclass
        class Args:
            size: int
            def __post_init__(self): self.scale = least()

        def train(args: Args): return {"scale": args.scale}
    """
    project.write("job.py", job)
    assert "scale: 3" in project.launcher("run", "job.py:train", "--hparams", "args.size: 1, least: 3").stdout


PLAN = """
    import dataclasses
    from dataclasses import field, replace

    @dataclasses.dataclass(frozen=True)
    class Plan:
        steps: int = 1000
        warmup: int | None = None
        lr: float = 0.1

        def __post_init__(self):
            if self.warmup is None:
                object.__setattr__(self, "warmup", self.steps // 10)
"""


@pytest.fixture
def plan(project):
    def plan(default, above="", hparams="cfg.steps: 5000", **options):
        job = f"{above}\ndef train(cfg={default}): return {{'warmup': getattr(cfg, 'plan', cfg).warmup}}"
        project.write("plans.py", PLAN)
        project.write("job.py", "from plans import *\n" + textwrap.dedent(job))
        return launcher.run("job.py:train", hparams, **options)

    return plan


@pytest.mark.parametrize(
    ("default", "above", "warmup"),
    [
        ("Plan(warmup=100)", "", 100),
        ("Plan(1000, 100)", "", 100),
        ("Plan(warmup=WARMUP)", "WARMUP = 100", 100),
        ("Plan(warmup=100)", "OTHER = Plan()", 100),
        ("BASE", "BASE = Plan(warmup=100)", 100),
        ("make()", "def make(): return Plan(lr=1, warmup=100)", 100),
        ("Plan()", "OTHER = Plan(warmup=100)", 500),
        ("Plan(warmup=None)", "", 500),
        ("ALL['a']", "ALL = {'a': Plan(lr=1), 'b': Plan(warmup=7)}", 500),
    ],
)
def test_a_field_that_the_default_spells_out_keeps_its_value(plan, default, above, warmup):
    done = plan(default, above)
    assert done.metrics["warmup"] == warmup
    again = plan(default, above, None, gin_files=done.dir / "config.gin", output_dir="again")
    assert (again.id, again.metrics) == (done.id, done.metrics)


@pytest.mark.parametrize(
    ("default", "field", "warmup"),
    [
        ("Config(plan=Plan(warmup=100))", "Plan()", 100),
        ("Config()", "field(default_factory=lambda: Plan(warmup=100))", 100),
        ("Config()", "field(default_factory=Plan)", 500),
    ],
)
def test_so_does_one_of_an_inner_object(plan, default, field, warmup):
    above = f"@dataclasses.dataclass\nclass Config:\n    plan: Plan = {field}"
    assert plan(default, above, "cfg.plan.steps: 5000").metrics["warmup"] == warmup


@pytest.mark.parametrize(
    ("default", "above"),
    [
        ("Plan(**given)", "given = {'warmup': 100}"),
        ("make(100)", "def make(warmup): return Plan(warmup=warmup)"),
        ("replace(Plan(), warmup=100)", ""),
    ],
)
def test_where_the_source_leaves_it_open_the_user_is_asked_if_it_matters(plan, default, above):
    with pytest.raises(UsageError, match="whether that was given or computed"):
        plan(default, above)
    assert plan(default, above, "cfg.lr: 1").metrics["warmup"] == 100
    assert plan(default, above, "cfg.steps: 5000, cfg.warmup: %launcher.default").metrics["warmup"] == 100
    assert plan(default, above, "cfg.steps: 5000, cfg.warmup: None").metrics["warmup"] == 500


def test_a_run_in_which_the_field_was_computed_keeps_its_id_and_its_meaning(plan, record):
    old, same = plan("Plan()"), plan("Plan()", hparams="cfg.lr: 1")
    assert plan("Plan(warmup=100)").id != old.id
    unchanged = plan("Plan(warmup=100)", hparams="cfg.lr: 1")
    assert unchanged.id == same.id and record(unchanged)["defaults"]["train.cfg.warmup"] == 100
    again = plan("Plan(warmup=100)", hparams=None, gin_files=old.dir / "config.gin", output_dir="again")
    child = plan("Plan(warmup=100)", hparams=None, parent=old, output_dir="children")
    assert again.id == old.id and again.metrics["warmup"] == child.metrics["warmup"] == 500


def test_a_sweep_from_a_notebook_reads_the_cell(project):
    cell = textwrap.dedent(PLAN) + "def train(cfg=Plan(warmup=100)): return {'warmup': cfg.warmup}\n"
    program = f"""if True:
        import launcher, linecache
        linecache.cache["<cell 1>"] = 0, None, {cell.splitlines(keepends=True)!r}, "<cell 1>"
        exec(compile({cell!r}, "<cell 1>", "exec"))
        print(launcher.sweep(train, grid="cfg.steps: [5000]")[0].metrics["warmup"])
    """
    assert project.python("-c", program).stdout.split()[-1] == "100"


@pytest.mark.parametrize(
    ("definition", "read"),
    [
        ("from settings import CFG", "CFG.steps"),
        ("import settings\nCFG = settings.CFG", "settings.CFG.steps"),
        ("CFG = {'steps': 1, 'lr': 1}", "CFG['steps']"),
    ],
)
def test_a_field_that_is_read_through_a_global_is_refused(project, definition, read):
    project.write("settings.py", textwrap.dedent(PLAN) + "CFG = Plan()")
    functions = f"def shadows(CFG): return CFG.lr\ndef train(cfg=CFG): return {read}"
    project.write("job.py", f"{definition}\n{functions}")
    with pytest.raises(UsageError, match=r"job.py, line \d reads steps from the default of train.cfg"):
        launcher.run("job.py:train", "cfg.steps: 5")
    assert launcher.run("job.py:train", "cfg.lr: 5").status == "done"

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
    ("post_init", "hparams", "held"),
    [
        ("self.warmup = self.steps // 10", "warmup: 50", 20),
        ("self.warmup = self.steps // 10", "warmup: %W, steps: 300", 30),
        ("self.batch = -(-self.batch // 64) * 64", "batch: 50257", 50304),
        ("self.batch = __import__('numpy').ceil(self.batch / 4)", "batch: 9", 3.0),
        ("if self.workers < 0: self.workers = 4", "workers: -1", 4),
        ("if self.name == 'adam': self.old = None", "old: 5", None),
        ("self.title = f'run of {self.steps}'", "title: mine", "run of 200"),
        ("self.sizes = [self.batch]", "sizes: [3, 4]", [8]),
        ("self.opt.lr = 1 / self.steps", "opt.lr: 0.5", 0.005),
    ],
)
def test_a_typed_field_that_the_constructor_changes_is_pointed_out(train, capsys, post_init, hparams, held):
    assert train(post_init, [f"args: {{{hparams}}}", "%W: 50"]).status == "done"
    assert f"changed train.args.{hparams.partition(':')[0]} to {held!r}." in capsys.readouterr().err


def test_a_field_that_is_kept_or_that_the_job_changes_is_not(project, capsys):
    job = ARGS.format("self.sizes = tuple(self.sizes)").replace("return {", "args.steps = 1; return {")
    project.write("job.py", job)
    launcher.run("job.py:train", "args: {steps: 5, sizes: [2]}")
    assert "constructor" not in capsys.readouterr().err


def test_a_trial_makes_its_object_once_and_the_sweeps_check_once(project):
    project.write("job.py", ARGS.format("self.batch //= 4; print(self.batch, file=open('made', 'a'))"))
    launcher.sweep("job.py:train", grid="args.batch: [64, 128]", dry_run=True)
    launcher.run("job.py:train", "args.batch: 256")
    made = (project.path / "made").read_text().split()
    # Each object has a name of its own, but the two differ in `batch`, so neither is made again.
    assert [made.count(each) for each in ("16", "32", "64")] == [1, 1, 1]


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


@pytest.mark.parametrize(
    ("post_init", "grid", "message"),
    [
        (
            "self.name = self.name.lower()",
            "args.name: [sgd, adam, SGD], args.steps: [1, 2]",
            "'sgd' and 'SGD'",
        ),
        ("self.warmup = self.steps // 10", "args.warmup: [0, 50]", "0 and 50"),
    ],
)
def test_a_sweep_is_refused_if_two_values_make_equal_objects(project, post_init, grid, message):
    project.write("job.py", ARGS.format(post_init))
    with pytest.raises(UsageError, match=f"train.{grid.partition(':')[0]}: {message} make equal objects"):
        launcher.sweep("job.py:train", grid=grid, dry_run=True)


def test_values_that_the_constructor_moves_to_another_field_may_be_swept(project):
    project.write("job.py", ARGS.format("self.steps, self.old = self.old or self.steps, None"))
    launcher.sweep("job.py:train", grid="args.old: [5, 6]", dry_run=True)
    assert not list(project.path.glob("runs/*/run.json"))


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
        ("BASE", "BASE: Plan = Plan(); OTHER = Plan(warmup=100)", 500),
        ("Plan()", "OTHER = Plan(warmup=100)", 500),
        ("Plan(warmup=None)", "", 500),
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
        ("Config()", "Plan(warmup=100)", 100),
        ("Config(Plan())", "Plan(warmup=100)", 500),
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
        ("make()", "def make(): return Plan(lr=1, warmup=100)"),
        ("ALL['a']", "ALL = {'a': Plan(lr=1), 'b': Plan(warmup=7)}"),
        ("BASE", "BASE = Plan()\nBASE = Plan(warmup=100)"),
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
    project.write("settings.py", textwrap.dedent(PLAN) + "CFG = Plan(warmup=7)")
    functions = f"def shadows(CFG): return CFG.lr\ndef train(cfg=CFG): return {read}"
    project.write("job.py", f"{definition}\n{functions}")
    with pytest.raises(UsageError, match=r"job.py, line \d reads steps from the default of train.cfg"):
        launcher.run("job.py:train", "cfg.steps: 5")
    assert launcher.run("job.py:train", "cfg.lr: 5").status == "done"

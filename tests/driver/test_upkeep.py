"""A study over weeks: edits, accepting them, runs that build on runs, tags and deleting."""

import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import launcher
from launcher.runs.code import meaning

GOLDEN = Path(__file__).parents[1] / "golden"
MODEL = """
    import gin

    @gin.configurable
    def model(width=1):
        return width
"""
TRAIN = """
    import launcher
    from model import model

    def train(lr=0.1, epochs=3, batch=64, seed=0):
        here, w, start = launcher.current_run(), seed / 100, 0
        if saved := here.checkpoints.restore():
            w, start = saved.state, saved.step + 1
        for epoch in range(start, epochs):
            w += lr * model()
            here.log(score=w)
            here.checkpoints.save(epoch, w, metric=w, mode="max")
        return {"start": start}
"""
EVALUATE = """
    import launcher
    from model import model

    def evaluate(scale=1):
        parent = launcher.current_run().parent
        assert parent.results["start"] == 0 and len(parent.history["score"]["step"]) == 3
        return {"test": scale * parent.checkpoints.restore("best").state, "width": model()}
"""
SWEEP = (
    "sweep",
    "train.py:train",
    "--grid=lr: [1, 2], seed: range(2)",
    "--hparams=model.width: 2",
    "--workers=1",
)
EVALS = "sweep", "eval.py:evaluate", "--parent=runs", "--output_dir=evals", "--workers=1", "--strict"


def edit(file, old, new):
    assert old in (text := Path(file).read_text())
    Path(file).write_text(text.replace(old, new))


def statuses(folder="runs"):
    return launcher.load_runs(folder).to_dataframe()["stale"].map({True: "stale", False: "ok"}).tolist()


def write_study(project):
    for name, text in {"model.py": MODEL, "train.py": TRAIN, "eval.py": EVALUATE}.items():
        project.write(name, text)


def test_the_life_of_a_study(project, new_project, record, monkeypatch):
    def table(*flags):
        return json.loads(project.launcher("ls", *flags, "--format=json").stdout)

    write_study(project)
    project.launcher(*SWEEP)
    edit("train.py", "seed=0):\n", 'seed=0,):  # A comment.\n    """A docstring."""\n\n')
    assert statuses() == ["ok"] * 4

    project.write("steps.py", "def step(lr, width):\n    return lr * width")
    edit("train.py", "lr * model()", "step(lr, model())")
    edit("train.py", "import launcher", "import launcher\nfrom steps import step")
    assert statuses() == ["stale"] * 4
    made_with = record(launcher.load_runs()[0])["code"]
    shown = project.launcher("accept", "runs", "--check=2").stdout
    assert "+        w += step(lr, model())" in shown and shown.count("gives the same again") == 2
    assert statuses() == ["ok"] * 4 and record(launcher.load_runs()[0])["code"] == made_with
    project.launcher("accept", "runs", "--where=lr: 2", "--undo")
    assert statuses() == ["ok", "ok", "stale", "stale"] and launcher.accept("runs") == 2

    project.launcher(*EVALS)
    means = [
        (row["parent.lr"], row["model.width"], row["test_mean"]) for row in table("evals", "--over=seed")
    ]
    assert means == [(1, 2, pytest.approx(6.005)), (2, 2, pytest.approx(12.005))]
    assert [run.metrics["width"] for run in launcher.load_runs("evals")] == [2] * 4

    edit("steps.py", "lr * width", "lr * width / 2")  # In a file that the runs themselves never loaded.
    assert "does not give the same again" in project.launcher("accept", "runs", "--check=1", status=2).stderr
    assert statuses() == statuses("evals") == ["stale"] * 4
    project.launcher(*SWEEP, "--rerun=stale")
    assert statuses() == ["ok"] * 4 and statuses("evals") == ["stale"] * 4
    assert "4 child runs whose parent has been run again" in project.launcher("ls", "--children=evals").stderr
    assert "stale: its parent has changed" in project.launcher(*EVALS).stderr
    [top] = table("--children=evals", "--sort=-test", "--top=1")
    assert (top["lr"], top["seed"], top["test"]) == (2, 1, pytest.approx(6.01))

    best = launcher.load_runs().best("score", "max", over="seed")
    before = {file: file.read_bytes() for file in best.dir.rglob("*") if file.is_file()}
    longer = "run", "train.py:train", "--parent=runs", "--sort=-score", "--top=1", "--hparams=epochs: 5"
    project.launcher(*longer, "--output_dir=longer")
    [child] = launcher.load_runs("longer")
    assert child.parent.id == best.id and child.metrics["start"] == 3 and child.hparams["lr"] == 2
    assert child.history["score"]["value"] == pytest.approx([2.01, 4.01, 6.01, 8.01, 10.01])
    assert before == {file: file.read_bytes() for file in best.dir.rglob("*") if file.is_file()}
    assert project.launcher("rerun", child.dir).stdout.startswith("Identical")
    assert (
        f"earlier result goes to {child.dir}/previous/1"
        in project.launcher(*longer, "--output_dir=longer").stderr
    )

    project = new_project(project.path.rename(project.path.with_name("moved")))
    monkeypatch.chdir(project.path.parent)
    edit("moved/eval.py", "scale * ", "-scale * ")
    assert statuses("moved/evals") == ["stale"] * 4 and statuses("moved/runs") == ["ok"] * 4
    assert launcher.load_runs("moved/longer")[0].parent.dir == project.path / "runs" / best.id
    monkeypatch.chdir(project.path)
    assert "4 left stale, 0 to run" in project.launcher(*EVALS, "--rerun=none").stderr

    project.launcher("tag", "runs", "--where=lr: 2", "--add=paper,v2", "--note==1+1")
    project.launcher("tag", best.id[:6], "--remove=v2")
    assert [(row["tags"], row["note"]) for row in table("--where=tags: paper")] == [
        ("paper, v2", "=1+1"),
        ("paper", "=1+1"),
    ]
    project.write("runs/notes.txt", "mine")
    unwanted = "rm", "runs", "--where=tags != paper"
    refused = project.launcher(*unwanted, input="n\n", status=1)
    assert "Delete 2 runs, " in refused.stdout and "2 runs in" in refused.stderr and len(table()) == 4
    project.launcher(*unwanted, input="y\n")
    sizes = [row["size"] for row in table("--columns=size")]
    project.launcher("rm", "runs", "--only=attempts", "--yes")
    assert len(sizes) == 2 and all(
        row["size"] < 0.6 * size for row, size in zip(table("--columns=size"), sizes, strict=True)
    )
    assert launcher.remove(launcher.load_runs(), only="checkpoints") > 0
    assert not list(Path("runs").glob("*/checkpoints")) and statuses() == ["ok"] * 2
    assert sorted(path.name for path in Path("runs").iterdir())[::3] == [".launcher", "notes.txt"]


@pytest.mark.parametrize(
    ("edited", "is_same"),
    [
        ('"""Doc."""\nx = (1,  # one\n     u"a" "b")\nclass C:\n  "Doc."\n', True),
        ("x = 0x1, 'ab'\r\nclass C: ...", True),
        ("x = 1.0, 'ab'\nclass C: pass", False),
        ("x = True, 'ab'\nclass C: pass", False),
        ("x = 1, 'ab '\nclass C: pass", False),
        ("x = 1, 'ab'\nclass C: x", False),
        ("x = (", False),
    ],
)
def test_only_what_python_runs_counts_as_code(edited, is_same):
    assert (meaning(edited.encode()) == meaning(b"x = 1, 'ab'\nclass C: pass")) == is_same


def test_a_comment_leaves_a_run_of_the_first_release_current(project):
    shutil.copytree(GOLDEN / "run_v1", project.path, dirs_exist_ok=True)
    source = Path("golden_job.py").read_text()
    project.write("stored/.launcher/sources/bdbe6c10be77536d/golden_job.py", source)
    project.write("golden_job.py", f"# A comment.\n{source}")
    assert statuses("stored") == ["ok"]
    project.write("golden_job.py", f"{source}\nx = 1")
    assert statuses("stored") == ["stale"]


def test_marks_and_changed_defaults_do_not_mislead(project):
    job = """
        def f(lr, batch=64, seed=0):
            return {"accuracy": [[0.1, 0.1, 0.1], [0.8, 0.8], [0.9, 0.2]][lr][seed] + batch / 1e6}
    """
    project.write("job.py", job)
    launcher.sweep("job.py:f", grid="lr: range(3), seed: range(2)", workers=1)
    with warnings.catch_warnings(action="error"):
        runs = launcher.load_runs()
        assert [runs.best("accuracy", "max", over=over).hparams["lr"] for over in ((), "seed")] == [2, 1]
    edit("job.py", "    return", "    unused = 1\n    return")
    launcher.run("job.py:f", "lr: 0, seed: 2")
    with pytest.raises(ValueError, match="No winner by accuracy"):
        launcher.load_runs().best("accuracy", "max", over="seed")
    listed = project.launcher("ls", "--over=seed", "--sort=-accuracy")
    assert [line.split()[:2] for line in listed.stdout.splitlines()[1:4]] == [
        ["1", "2/2"],
        ["2", "2/2"],
        ["0", "1/2"],
    ]
    assert "2 stale left out" in listed.stdout and "No winner by accuracy" in listed.stderr
    edit("job.py", "batch=64", "batch=256")
    launcher.run("job.py:f", "lr: 0")
    rows = json.loads(project.launcher("ls", "--over=seed", "--where=lr: 0", "--format=json").stdout)
    assert [(row["batch"], row["count"]) for row in rows] == [(64, 1), (256, 1)]


NOTEBOOK = """
import dataclasses, functools, re, operator, gin, numpy as np

class Base:
    scale = 1
    @property
    def twice(self): return 2 * self.scale

@dataclasses.dataclass
class Config:
    width: int = 1

class Holder:
    def __init__(self, size): self.size = size

def close_over(value):
    return lambda: value

@gin.configurable
def shift(by=1): return by

add, holder, combine, closure = functools.partial(operator.add, 1), Holder(1), operator.add, close_over(1)
data, names, pattern = np.ones(3), {"a", "b", "c"}, re.compile("a")

def train():
    return {"y": combine(add(Base().twice + Config().width + holder.size), closure()) + data.sum() + shift(),
            "n": len(names) + len(pattern.pattern)}
"""
EDITS = {
    "scale = 1": "scale = 2",
    "2 * self": "3 * self",
    "width: int = 1": "width: int = 2",
    "operator.add, 1)": "operator.add, 2)",
    "Holder(1)": "Holder(2)",
    "operator.add, close": "operator.mul, close",
    "close_over(1)": "close_over(2)",
    "np.ones(3)": "np.zeros(3)",
    '"c"}': '"d"}',
    'compile("a")': 'compile("b")',
    "by=1": "by=2",
}
CELLS = """
import json, linecache, sys, gin, launcher
from launcher.job.code.locate import job_of

def run_cell(text, number):
    linecache.cache[f"<cell {number}>"] = len(text), None, text.splitlines(True), f"<cell {number}>"
    with gin.config.interactive_mode():
        exec(compile(text, f"<cell {number}>", "exec"), globals())
"""


OBJECTS = [
    "x = pd.DataFrame({'a': [1, $], 'b': ['u', 'v']})",
    "x = pd.Series([1, 2], index=[$, 5])",
    "x = np.ma.array([1, 2], mask=[$ - 1, 0])",
    "x = collections.defaultdict(lambda: $)",
    "x = functools.update_wrapper(functools.partial(abs, $), abs)",
    "x = jax.jit(lambda: $)",
    "x = jax.custom_vjp(lambda a: a); x.defvjp(lambda a: (a, None), lambda _, g: ($ * g,))",
    "x = jax.random.wrap_key_data(np.insert(np.zeros((2000, 2), 'uint32'), 1000, $, 0))",
    "x = dataclasses.make_dataclass('D', [])(); x._private = $",
    "x = typing.TypeVar('T'), np.random.rand, os.environ, $",
]


def test_a_notebooks_objects_count_by_what_they_hold(project):
    script = f"""{CELLS}
import collections, dataclasses, functools, os, typing, jax, numpy as np, pandas as pd
for text in {OBJECTS!r}:
    sent = []
    for step, number in enumerate("112"):
        os.environ["OTHER"] = str(np.random.rand())
        run_cell(text.replace("$", number) + "\\ndef train(): return x.step", step)
        sent.append(job_of(train)[0].globals_digest)
    assert sent[0] == sent[1] != sent[2], text
"""
    project.python("-c", script)


def test_a_notebooks_runs_go_stale_when_anything_that_the_job_uses_changes(project):
    script = f"""{CELLS}
def again(text, number):
    run_cell(text, number)
    return job_of(train)[0].globals_digest

first = again({NOTEBOOK!r}, 0)
print(first)
if sys.argv[1:]:
    import optax
    assert again({NOTEBOOK!r}.replace("def train():", "# New.\\ndef train(  ):\\n    'Doc.'"), 1) == first
    for number, (old, new) in enumerate({EDITS!r}.items(), 2):
        assert again({NOTEBOOK!r}.replace(old, new), number) != first, new
    texts = ("optax.adam", "optax.sgd", "optax.adam(1)", "optax.adam(2)", "optax.adam(1)")
    sent = [again(f"tx = {{text}}\\ndef train(): return tx", 20) for text in texts]
    assert len(set(sent)) == 4 and sent[2] == sent[4]
    unused = again("tx = optax.cosine_decay_schedule(1, 9)\\ndef train(): return tx", 21)
    assert tx(0) == 1 and job_of(train)[0].globals_digest == unused
    run_cell({NOTEBOOK!r}, 30)
    y = launcher.run(train).metrics["y"]
    holder.size += 1
    assert len(launcher.sweep(train, rerun="none", workers=1).where(stale=True)) == 1
    assert launcher.sweep(train, rerun="stale", workers=1).where(stale=False)[0].metrics["y"] == y + 1
    holder.size += 1
    assert launcher.accept("runs", job=train) == 1 and not launcher.sweep(train, rerun="none").where(stale=True)
"""
    whole = project.python("-c", script, "all", env={"PYTHONHASHSEED": "1"})
    assert "stale: holder has changed" in whole.stderr
    assert project.python("-c", script, env={"PYTHONHASHSEED": "2"}).stdout == whole.stdout


def test_a_child_overrides_its_parent_and_several_children_are_told_apart(project):
    write_study(project)
    parents = launcher.sweep("train.py:train", grid="model.width: [2, 3]", workers=1)
    children = launcher.sweep(
        "eval.py:evaluate", None, "evals", parent=parents, grid="scale: [1, 10]", workers=1
    )
    moved = launcher.run(
        "eval.py:evaluate",
        "scale: 1",
        parent=shutil.copytree("runs", "copy") + f"/{parents[0].id}",
        output_dir="other",
    )
    assert moved.id == children[0].id and len({run.id for run in children}) == 4
    joined = launcher.load_runs(children="evals")
    assert [run.metrics["scale_10/test"] for run in joined] == pytest.approx([6, 9])
    assert (
        launcher.run("eval.py:evaluate", "model.width: 7", parent=parents[0], output_dir="other").metrics[
            "width"
        ]
        == 7
    )
    with pytest.raises(ValueError, match="read-only"):
        parents[0].checkpoints.save(0, 1)
    with pytest.raises(ValueError, match="names 2 runs"):
        launcher.run("eval.py:evaluate", parent="runs")
    for _ in range(2):
        longer = launcher.sweep("train.py:train", parent="runs", hparams="epochs: 4", workers=1)
        assert [run.metrics["start"] for run in longer] == [3, 3] and len(launcher.load_runs()) == 4


def test_a_child_that_misses_a_binding_of_its_parent_fails(project):
    project.write("model.py", MODEL)
    project.write(
        "train.py",
        """
        import gin
        from model import model

        @gin.configurable
        def head(size=1):
            return size

        def train():
            return {"y": [model(), head()][1]}
        """,
    )
    project.write(
        "eval.py",
        """
        def evaluate(what):
            import train
            return {"y": bool(eval(what, vars(train)))}
        """,
    )
    parent = launcher.run("train.py:train", "model.width: @head, head.size: 2")
    calls = ["1", "head(size=3)", "head()", "model()"]
    children = launcher.sweep(
        "eval.py:evaluate", None, "evals", parent=parent, grid={"what": calls}, workers=1
    )
    assert [children.where(what=call)[0].status for call in calls] == ["done", "done", "failed", "failed"]
    failed = project.launcher(
        "run", "eval.py:evaluate", "--parent=runs", "--hparams=what: 'head()'", status=1
    )
    assert "without its parent's head.size" in failed.stderr


def test_a_child_is_stale_for_a_parent_of_the_same_id_in_another_study(project):
    write_study(project)
    for folder in ("runs", "again"):
        launcher.run("train.py:train", output_dir=folder)
    project.launcher(*EVALS)
    edit("train.py", "w += lr", "w += +lr")
    told = project.launcher(*EVALS, "--parent=again").stderr
    assert "stale: its parent has changed" in told and "--parent: 1 stale run" in told


def test_a_grandchild_has_the_bindings_that_its_parent_did_not_know(project):
    write_study(project)
    first = launcher.run("train.py:train", "lr: 2, model.width: 3")
    second = launcher.run("eval.py:evaluate", "model.width: 5", parent=first)
    assert launcher.run("train.py:train", parent=second).metrics["score"] == 3 * 2 * 5


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_the_folder_of_a_loose_script_can_get_another_name(project, monkeypatch, transfer):
    write_study(project)
    Path("pyproject.toml").unlink()
    launcher.run("train.py:train")
    transfer(project.path, renamed := project.path.with_name("renamed"))
    monkeypatch.chdir(renamed)
    edit("model.py", "return width", "return +width")
    assert statuses() == ["stale"]
    assert "+    return +width" in project.launcher("accept", "runs", "--check=1", cwd=renamed).stdout
    assert statuses() == ["ok"]
    edit("model.py", "+width", "-width")
    assert statuses() == ["stale"]


def test_a_check_that_compares_nothing_accepts_nothing(project):
    project.write("job.py", f"def f():\n    x = 1\n    y = '{'1' * 7000}'")  # So that the report is long.
    launcher.run("job.py:f")
    edit("job.py", "1", "2")
    with pytest.raises(ValueError, match="no results to compare"):
        launcher.accept("runs", check=1)
    assert statuses() == ["stale"]


def test_a_child_cannot_write_to_its_parents_files(project):
    job = """
        import launcher

        def f(text="parent"):
            here = launcher.current_run()
            if text == "parent":
                (here.dir / "latest").symlink_to(here.dir / "weights")
                (here.dir.parent.parent / "elsewhere").mkdir()
                (here.dir / "checkpoints").symlink_to("../../elsewhere")
            here.checkpoints.save(0, text)
            for name in ("checkpoints/own", "latest"):
                (here.dir / name).write_text(text)
    """
    project.write("job.py", job)
    parent = launcher.run("job.py:f")
    child = launcher.run("job.py:f", "text: child", parent=parent)
    for run, text in ((parent, "parent"), (child, "child")):
        files = [(run.dir / name).read_text() for name in ("checkpoints/own", "weights")]
        assert [*files, run.checkpoints.restore().state] == [text] * 3
    with pytest.raises(ValueError, match="inside the parent"):
        launcher.run("job.py:f", parent=parent, output_dir=parent.dir / "more")


def test_a_child_gets_copies_of_what_its_parents_links_lead_to(project):
    job = """
        import launcher

        def f(text="parent"):
            here = launcher.current_run()
            if text == "parent":
                for name in ("file", "folder", "huge"):
                    (here.dir / name).symlink_to(f"../../{name}")
                (here.dir / "everything").symlink_to("../..")
                here.checkpoints.save(0, text)
            else:
                assert (here.dir / "folder/file").read_text() == "parent"
                for path in (here.dir / "file", here.dir / "folder/file", *here.dir.glob("checkpoints/*.h5")):
                    path.write_text(text)
    """
    project.write("job.py", job)
    outside = [project.write(name, "parent") for name in ("file", "folder/file")]
    with open("huge", "wb") as file:
        file.truncate(2**31)
    parent = launcher.run("job.py:f")
    child = launcher.run("job.py:f", "text: child", parent=parent)
    assert [*(path.read_text() for path in outside), parent.checkpoints.restore().state] == ["parent"] * 3
    assert not any(path.is_symlink() for path in child.dir.rglob("*"))
    assert all(f"link '{name}'" in (child.dir / "log.txt").read_text() for name in ("huge", "everything"))


@pytest.mark.parametrize("place", ["checkpoints", "own/models"])
def test_a_child_keeps_its_parents_checkpoints_only_if_it_goes_on_from_them(project, place):
    job = f"""
        import launcher

        def f(loss=0.1, goes_on=False):
            checkpoints = lambda: launcher.Checkpoints(launcher.current_run().dir / {place!r})
            start = checkpoints().restore().step + 1 if goes_on else 0
            for step in range(start, start + (5 if loss == 0.1 else 2)):
                checkpoints().save(step, loss, metric=loss - step / 100)
            return {{"best": checkpoints().restore("best").state}}
    """
    project.write("job.py", job)
    parent = launcher.run("job.py:f")
    for goes_on, best in ((True, 0.1), (False, 0.9)):
        child = launcher.run("job.py:f", {"loss": 0.9, "goes_on": goes_on}, parent=parent)
        assert child.metrics["best"] == best
    assert launcher.Checkpoints(parent.dir / place).restore("best").step == 4


def test_a_command_that_changes_runs_refuses_an_empty_or_ambiguous_condition(project):
    project.write("job.py", "def f(lr=1, tags=(), size=3): return {'error': lr}")
    tagged, _ = (launcher.run("job.py:f", {"lr": lr, "tags": ["baseline"]}) for lr in (1, 2))
    launcher.tag(tagged, add="paper")
    refusals = [
        (("rm", "--yes"), "tags != paper", "Write 'run.tags' or 'hparams.tags'"),
        (("rm", "--yes"), "size != 3", "'size' is ambiguous"),
        (("rm", "--yes"), "", "--where is empty"),
        (("rm", "--yes"), "lr != []", "the list for 'lr' is empty"),
        (("tag", "--remove=paper"), " , ", "--where is empty"),
        (("accept",), "error > 1", "'metrics.error'"),
    ]
    for command, condition, message in refusals:
        assert message in project.launcher(*command, "runs", f"--where={condition}", status=2).stderr
    assert len(launcher.load_runs()) == 2
    project.launcher("rm", "runs", "--where=run.tags != paper", "--yes")
    assert [run.id for run in launcher.load_runs()] == [tagged.id]


def test_tags_that_are_added_at_once_all_last(project):
    run, names = launcher.run(lambda: 1), [f"tag{number:02}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda name: launcher.tag(run, add=name), names)) == len(names)
    assert list(run.tags) == names


def test_only_what_is_a_runs_is_deleted(project):
    write_study(project)
    run = [launcher.run("train.py:train") for _ in range(3)][-1]
    launcher.tag(run, add="kept")
    shutil.copy(run.dir / "run.json", ".")
    with pytest.raises(ValueError, match="other files there may be yours"):
        launcher.remove(".")
    Path("runs/best").symlink_to(run.id)
    assert not launcher.remove("runs/best", only="checkpoints")
    launcher.remove("runs/best")
    launcher.remove(run.dir / "previous/2")
    assert run.tags == ("kept",) and run.checkpoints.restore() and not Path("runs/best").exists()
    (run.dir / "previous").rename("archive")
    (run.dir / "previous").symlink_to("../../archive")
    launcher.remove(run, only="checkpoints")
    launcher.remove(run)
    assert [str(path) for path in Path().rglob("checkpoints")] == ["archive/1/checkpoints"]


def test_a_running_run_can_be_tagged_and_not_deleted(project, wait_until):
    project.write("job.py", "import os, time\ndef f():\n    while not os.path.exists('go'): time.sleep(0.01)")
    run = project.start("run", "job.py:f")
    wait_until(lambda: list(Path("runs").glob("*/config.gin")), run)
    assert launcher.tag("runs", add="kept") == 1
    with pytest.raises(ValueError, match="is running, so nothing is deleted"):
        launcher.remove("runs")
    project.write("go", "")
    run.communicate()
    assert [(each.status, each.tags) for each in launcher.load_runs()] == [("done", ("kept",))]


def test_all_of_it_works_on_an_object_store(project, s3_url):
    write_study(project)
    parent = launcher.run("train.py:train", output_dir=f"{s3_url}/runs")
    child = launcher.run("train.py:train", "epochs: 4", output_dir=f"{s3_url}/more", parent=f"{s3_url}/runs")
    assert child.metrics["start"] == 3 and len(child.history["score"]["step"]) == 4
    edit("model.py", "import gin", "import gin  # A comment.")
    assert statuses(f"{s3_url}/runs") == ["ok"]
    edit("model.py", "return width", "return +width")
    assert launcher.accept(parent) == launcher.tag(parent, add="paper") == 1
    assert len(launcher.load_runs(f"{s3_url}/runs").where("stale: false, tags: paper, size > 1000")) == 1
    assert launcher.remove(parent, only="checkpoints") > 1000 and parent.checkpoints.restore() is None
    launcher.remove(f"{s3_url}/runs")
    assert not launcher.load_runs(f"{s3_url}/runs") and not parent.tags


def test_a_study_of_the_stored_formats_is_read(project, capsys):
    shutil.copytree(GOLDEN / "study_v1", project.path, dirs_exist_ok=True)
    [run] = launcher.load_runs("runs", children="evals")
    assert (run.tags, run.note, run.metrics, statuses()) == (("paper",), "é", {"loss": 1, "test": 2}, ["ok"])
    launcher.remove("runs")
    assert "could not be made again" in capsys.readouterr().err

"""What stands for a job that cannot be imported: its name, its digests, its text and the modules that it needs."""

import json
import sys
from pathlib import Path

import pytest

import launcher
from launcher.errors import UsageError
from launcher.job.code.locate import locate

NOTEBOOK = """
import dataclasses, functools, re, gin, launcher, numpy as np

@dataclasses.dataclass
class Config:
    width: int = 1

@gin.configurable
@launcher.cached
def load(rows=2): return np.ones(rows)

loop = []
loop.append(loop)
SCALE, data, names = 2, np.arange(6).reshape(2, 3).T, {"a", re.compile("b")}
add = functools.partial(lambda a, b: a + b, 1)

def train():
    return add(SCALE) + data.sum() + load().sum() + Config().width + len(names) + len(loop)
"""
CELLS = """
import linecache, gin, launcher
from launcher.job.code.locate import job_of

def run_cell(text, number=0):
    linecache.cache[f"<cell {number}>"] = len(text), None, text.splitlines(True), f"<cell {number}>"
    with gin.config.interactive_mode():
        exec(compile(text, f"<cell {number}>", "exec"), globals())
"""
CLOSURES = """
def make(scale, names, act):
    def train(x=1, *, y="a"):
        return act(x * scale), names
    return train, lambda: scale
"""
on_python_3_11 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the hash depends on Python's release"
)


@pytest.mark.parametrize(
    ("index", "name"), [(0, "train#8a4aab59"), pytest.param(1, "<lambda>#300bb54c", marks=on_python_3_11)]
)
def test_a_local_function_has_the_name_that_stored_ids_hash(project, index, name):
    program = f"{CELLS}{CLOSURES}print(job_of(make((2, 0.5), ['a'], abs)[{index}])[0].name)"
    assert project.python("-c", program).stdout == f"__main__:make.<locals>.{name}\n"


@on_python_3_11
def test_a_notebook_has_the_digests_that_stored_runs_hold(project):
    done = project.python("-c", f"{CELLS}run_cell({NOTEBOOK!r})\nprint(job_of(train)[0].globals_digest)")
    assert json.loads(done.stdout) == {
        "@load": "7b839ac6ff41426c",
        "Config": "205d5eef9ed959df",
        "SCALE": "d4735e3a265e16ee",
        "add": "e430d53912eb1bc2",
        "data": "b06c702407c51dcd",
        "load": "d42cb64dfb5cfb06",
        "loop": "1466e342ede18f6f",
        "names": "5e94dd5f5b7f6203",
        "np": "2f23f7efbb0731c1",
        "train": "82104bd95948826f",
    }


def test_diff_shows_the_edits_of_a_notebook(project):
    edited = NOTEBOOK.replace("SCALE, data, names = 2", "SCALE, data, names = 3").replace(
        "ones(rows)", "zeros(rows)"
    )
    cells = (
        f"run_cell({text!r}, {seed})\nlauncher.run(train, 'seed: {seed}')\n"
        for seed, text in enumerate([NOTEBOOK, edited])
    )
    project.python("-c", CELLS + "".join(cells))
    first, second = sorted(launcher.load_runs("runs"), key=lambda run: run.hparams["seed"])
    shown = project.launcher("diff", first.dir, second.dir).stdout
    for line in ("-SCALE = 2", "+SCALE = 3", "+def load(rows=2): return np.zeros(rows)"):
        assert line in shown


def test_a_notebooks_run_without_digests_is_stale_until_it_is_accepted(project):
    program = """if True:
        import json, launcher
        def train(): return 1
        file = launcher.run(train).dir / "run.json"
        record = json.loads(file.read_text())
        del record["code"]["files"]["<what the job takes along>"]  # As the first release wrote it.
        file.write_text(json.dumps(record))
        def train(): return 2
        stale = launcher.sweep(train, workers=1, rerun="none").where(stale=True)
        print(len(stale), launcher.accept("runs", job=train))
        print(len(launcher.sweep(train, workers=1).where(stale=False, value=1)))
    """
    done = project.python("-c", program)
    assert done.stdout == "1 1\n1\n" and "way of comparing notebooks has changed" in done.stderr


def test_the_modules_of_a_pickled_job_are_known_without_importing_them(project, site_packages):
    for name in ("as_module", "has_function", "has_class", "unused"):
        (site_packages / f"{name}.py").write_text("def function(): pass\nclass Class: pass")
    project.write("own.py", "import gin\n@gin.configurable\ndef part(): pass")
    pack = """if True:
        import pathlib, as_module, has_class, has_function, own, unused
        from launcher.job.code.pickling import portable
        things = [has_function.function, as_module, has_class.Class()]
        def train(): return things
        pathlib.Path("job").write_bytes(portable(train).pickled)
    """
    load = """if True:
        import pathlib, sys, numpy.random
        from launcher.job.code.pickling import modules_in, unpack
        pickled, before = pathlib.Path("job").read_bytes(), set(sys.modules)
        names = [name for name in modules_in(pickled) if name not in before]
        assert set(sys.modules) == before
        unpack(pickled)
        assert names == [name for name in sys.modules if name not in before], names
        print(*names)
    """
    project.python("-c", pack)
    assert project.python("-c", load).stdout == "own has_function as_module has_class\n"


def test_a_module_is_found_among_the_installed_and_then_in_the_working_directory(project, site_packages):
    for folder in ("spread/inner", "whole"):
        (site_packages / folder).mkdir(parents=True)
    for name in ("spread/inner/installed.py", "whole/__init__.py", "twice.py"):
        (site_packages / name).touch()
    for name in ("spread/inner/here.py", "loose/inner/here.py", "whole/hidden.py", "twice.py"):
        project.write(name, "")
    for module, root in {
        "spread.inner.installed": site_packages,
        "spread.inner.here": project.path,
        "loose.inner.here": project.path,
        "twice": site_packages,
    }.items():
        assert Path(locate(f"{module}:f").file) == root.resolve() / f"{module.replace('.', '/')}.py"
    for module in ("whole.hidden", "loose.absent", "spread.absent", "loose.inner", "absent.inner"):
        with pytest.raises(UsageError, match=f"no module '{module}'"):
            locate(f"{module}:f")

"""Each trial of a sweep gives what `launcher run` would, by default and in the shared process of `--fuse`.

Every case is a module with a function `f(x)`. The job calls the one that its `case` names.
"""

import json
import textwrap

import numpy as np
import pytest

import launcher

CONFIGURABLE = "import gin\n@gin.configurable\ndef {name}(value=0): return value\n"

PLAIN = {
    "counter": "SEEN = []\ndef f(x):\n    SEEN.append(x)\n    return len(SEEN)",
    "kept_argument": """
        MODEL = None
        def f(x):
            global MODEL
            MODEL = MODEL or [x]
            return MODEL[0]
    """,
    "own_generator": "import numpy as np\nRNG = np.random.default_rng(0)\ndef f(x): return RNG.normal()",
    "drawn_at_import": "import numpy as np, random\nDATA = np.random.rand(), random.random()\ndef f(x): return DATA",
    "shuffled_data": """
        import numpy as np
        DATA = np.arange(8)
        def f(x):
            np.random.shuffle(DATA)
            return DATA
    """,
    "mutable_default": """
        import gin
        @gin.configurable
        def grow(layers=[4, 4]):
            layers.append(10)
            return len(layers)
        def f(x): return grow()
    """,
    "class_attribute": """
        class Layer:
            count = 0
            def __init__(self): Layer.count += 1
        def f(x): return Layer().count
    """,
    "functools_cache": """
        import functools, numpy as np
        from shared import setting
        @functools.cache
        def load(): return setting() + np.random.rand()
        def f(x): return [load(), np.random.rand()]
    """,
    "closure": """
        from shared import setting
        def once(function, memory=[]): return lambda: (memory or memory.append(function()) or memory)[0]
        get = once(setting)
        def f(x): return get()
    """,
    "thread_local": """
        import threading
        LOCAL = threading.local()
        def f(x): return vars(LOCAL).setdefault("x", x)
    """,
    "iterator": "import itertools\nIDS = itertools.count()\ndef f(x): return next(IDS)",
    "late_import": "def f(x):\n    from tools.deep import late\n    late.SEEN.append(x)\n    return late.SEEN",
    "loaded_by_path": """
        import importlib.util, sys
        def f(x):
            if "by_path" not in sys.modules:
                spec = importlib.util.spec_from_file_location("by_path", __file__.replace("loaded_by_path", "counter"))
                sys.modules["by_path"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules["by_path"])
            return sys.modules["by_path"].f(x)
    """,
    "run_folder": """
        import functools, launcher
        folder = functools.cache(lambda: launcher.current_run().dir)
        def f(x): return folder().name
    """,
    "gin_definitions": """
        import enum, gin, typing
        @gin.constants_from_enum
        class Mode(enum.Enum):
            FAST = 1
        gin.constant("WIDTHS", [1])
        @gin.configurable
        def pick(mode: typing.Optional["Mode"] = None, widths=None):
            return [mode is Mode.FAST, len(gin.query_parameter("WIDTHS"))]
        gin.parse_config("pick.mode = 'FAST'")
        def f(x):
            gin.query_parameter("WIDTHS").append(x)
            gin.constant("LOCAL", x)
            gin.finalize()
            return pick()
    """,
    "absl_flags": """
        from absl import flags, logging
        STEPS = flags.DEFINE_integer("steps", 10, "", short_name="s")
        def f(x):
            flags.FLAGS.steps += x
            logging.set_verbosity(before := logging.get_verbosity() + 1)
            return [STEPS.value, before]
    """,
    "logging_config": """
        import logging.config
        logging.config.dictConfig({"version": 1})
        log = logging.getLogger("application.part")
        def f(x): log.error("enabled")
    """,
    "object_as_module": """
        import sys
        class Counter:
            count = 0
            def f(self, x):
                self.count += 1
                return self.count
        sys.modules[__name__] = Counter()
    """,
    "number_settings": """
        import decimal, numpy as np
        def f(x):
            seen = [np.random.rand(), decimal.getcontext().prec]
            np.random.set_bit_generator(np.random.PCG64(x))
            decimal.getcontext().prec = 5
            return seen
    """,
    "loggers": """
        import logging, launcher, sys
        log = logging.getLogger("named")
        log.addHandler(logging.StreamHandler(sys.stdout))
        def f(x):
            log.addHandler(logging.FileHandler(launcher.current_run().dir / "own.log"))
            logging.basicConfig(format=f"{x} %(message)s")
            log.setLevel(log.level + 1)
            log.error("once")
            logging.disable()
            return [len(log.handlers), log.level]
    """,
    "warnings_shown": """
        import warnings, numpy as np
        def f(x):
            np.ones(1) / 0
            np.mean([])
            warnings.simplefilter("error")
            np.seterr(all="raise")
    """,
    "print_options": """
        import builtins, functools, numpy as np
        builtins.print = functools.partial(print, ">")
        def f(x):
            print(np.array([np.pi]))
            np.set_printoptions(precision=x)
    """,
    "start_method": """
        import multiprocessing
        def f(x): multiprocessing.set_start_method("spawn")
    """,
    "process_settings": """
        import gc, os, signal, sys
        sys.path.insert(0, "/nowhere")
        os.environ["GROWS"] = os.environ.get("GROWS", "") + "x"
        def f(x):
            seen = {"cwd": os.getcwd(), "umask": os.umask(0o7), "limit": sys.getrecursionlimit(), "gc": gc.isenabled(),
                    "path": sys.path.count("/nowhere"), "env": os.environ["GROWS"] + os.environ.get("SET", ""),
                    "handler": str(signal.signal(signal.SIGUSR1, signal.SIG_IGN)), "alarm": signal.alarm(1000)}
            os.chdir("/")
            os.environ["SET"] = "y"
            sys.setrecursionlimit(5000)
            gc.disable()
            return seen
    """,
    "cores_and_limits": """
        import os, resource
        def f(x):
            cores, (files, most) = os.sched_getaffinity(0), resource.getrlimit(resource.RLIMIT_NOFILE)
            os.sched_setaffinity(0, [min(cores)])
            resource.setrlimit(resource.RLIMIT_NOFILE, (200 + x, most))
            return [cores == os.sched_getaffinity(os.getppid()), files]
    """,
    "library_that_draws": "import random\ndef f(x):\n    import draws\n    return random.random()",
}

WITH_JAX = {
    "argument_in_global": """
        import jax
        LR = 0
        step = jax.jit(lambda: LR * 1.0)
        def f(x):
            global LR
            LR = x
            return step()
    """,
    "read_while_traced": """
        import gin, jax, launcher
        from shared import setting
        jitted = jax.jit(lambda: [setting(), gin.query_parameter("%VALUE"), launcher.current_run().key])
        def body(total, _): return total + setting(), None
        def f(x): return {"jit": jitted(), "scan": jax.lax.scan(body, 0, length=2)[0]}
    """,
    "bound_or_scoped_in_the_job": """
        import gin, jax
        @gin.configurable
        def penalty(weight=0, bias=0): return weight + 10 * bias
        loss = jax.jit(lambda: penalty())
        def f(x):
            gin.bind_parameter("penalty.weight", x)
            gin.bind_parameter("scope2/penalty.bias", 1)
            with gin.config_scope(f"scope{x}"):
                return loss()
    """,
    "jax_settings": """
        import jax
        def f(x):
            before = jax.numpy.ones(1)
            jax.config.update("jax_enable_x64", True)
            jax.set_mesh(jax.make_mesh((1,), ("data",)))
            return [str(before.dtype), str(before.sharding)]
    """,
    "flax_and_equinox": """
        import equinox as eqx, flax, gin, jax
        from flax import linen as nn, nnx
        from shared import setting
        RNGS = nnx.Rngs(0)
        @flax.struct.dataclass
        class State:
            w: jax.Array
        @gin.configurable
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x): return nn.Dense(1)(x) * setting()
        class Scale(eqx.Module):
            def __call__(self, state): return state.w * setting()
        scale, apply = eqx.filter_jit(Scale()), jax.jit(lambda key, x: Net().init_with_output(key, x)[0])
        def f(x):
            w = jax.numpy.ones(1)
            return {"flax": apply(RNGS(), w), "equinox": scale(State(w))}
    """,
    "donated_global": """
        import jax
        W = jax.numpy.ones(2)
        def f(x): return jax.jit(lambda w: w + x, donate_argnums=0)(W)
    """,
}

# What only a process of its own keeps from the next trial.
LIBRARY = """
import functools, itertools, os, random, numpy as np
SCALE, REGISTRY, IDS, TABLE = 1, {}, itertools.count(), np.arange(4.0)
load = functools.cache(lambda: np.full(3, 255.0))
def relu(x): return max(x, 0)
def gelu(x): return x / 2
class Layer:
    made = 0
"""
IN_A_LIBRARY = {
    "swapped_function": """
        import library
        def f(x):
            if x == 1: library.relu = library.gelu
            return library.relu(-1)
    """,
    "cached_array": "import library\ndef f(x):\n    images = library.load()\n    images /= 255\n    return images",
    "library_constant": "import library\ndef f(x):\n    library.SCALE *= x + 1\n    return library.SCALE",
    "library_array": """
        import library, numpy
        def f(x):
            numpy.random.shuffle(library.TABLE)
            return library.TABLE
    """,
    "library_registry": "import library\ndef f(x): return library.REGISTRY.setdefault('model', x)",
    "library_counter": "import library\ndef f(x): return next(library.IDS)",
    "library_class": "import library\ndef f(x):\n    library.Layer.made += 1\n    return library.Layer.made",
    "subclasses": """
        import library
        class Own(library.Layer): pass
        def f(x): return len(library.Layer.__subclasses__())
    """,
    "variable_of_a_late_import": """
        import os
        def f(x):
            os.environ["MODE"] = str(x)
            import reads_mode
            return reads_mode.MODE
    """,
    "c_generator": "import ctypes\ndef f(x): return ctypes.CDLL(None).rand()",
    "standard_library": "import math\ndef f(x):\n    math.tau += x\n    return math.tau",
}


def outcome(run):
    record = json.loads((run.dir / "run.json").read_text())
    found = {name: record[name] for name in ("status", "error", "unused", "jax", "code", "hparams")}
    for name in ("operative_config.gin", "config.gin", "log.txt", "own.log"):
        # `launcher run` copies stdout and stderr to the log apart.
        found[name] = (run.dir / name).exists() and sorted((run.dir / name).read_text().splitlines())
    with np.printoptions(precision=17):
        return repr({**found, "results": run.results}).replace("the sweep", "--hparams")


@pytest.mark.parametrize("cases", [PLAIN, WITH_JAX, IN_A_LIBRARY], ids=["plain", "with JAX", "in a library"])
def test_stateful_jobs_give_the_same_in_a_sweep_and_one_by_one(
    project, site_packages, subtests, record, cases
):
    for name, text in cases.items():
        project.write(f"{name}.py", text)
    project.write("shared.py", CONFIGURABLE.format(name="setting"))
    project.write("tools/deep/late.py", "SEEN = []")
    (site_packages / "draws.py").write_text("import random\nrandom.random()")
    (site_packages / "library.py").write_text(LIBRARY)
    (site_packages / "reads_mode.py").write_text("import os\nMODE = os.environ['MODE']")
    job = f"""
        import sys, {"jax, flax.linen, flax.nnx, equinox" if cases is WITH_JAX else "library"}
        import shared, {", ".join(cases)}
        def job(case, x): return sys.modules[case].f(x)
    """
    project.write("job.py", textwrap.dedent(job))
    binding = "setting.value = %VALUE"
    points = [{"case": case, "x": x, "VALUE": x, "seed": x} for case in cases for x in (1, 2)]
    sweeps = [launcher.sweep("job.py:job", points, gin_bindings=binding, workers=1)]
    assert len({record(run)["pid"] for run in sweeps[0]}) == len(points)
    if cases is not IN_A_LIBRARY:
        sweeps.append(
            launcher.sweep("job.py:job", points, "fused", gin_bindings=binding, workers=1, fuse=True)
        )
        assert len({record(run)["pid"] for run in sweeps[1]}) == 1
    for point in points[1::2]:
        project.launcher(
            "job.py:job", "--hparams", json.dumps(point), "--gin_param", binding, "--output_dir=alone"
        )
    alone = launcher.load_runs("alone")
    assert len(alone) == len(cases)
    for run in alone:
        with subtests.test(run.hparams["case"]):
            for sweep in sweeps:
                [trial] = [each for each in sweep if each.id == run.id]
                assert outcome(trial) == outcome(run) and not (trial.dir / "previous").exists()


COUNTS = "SEEN = []\ndef f(x=0):\n    SEEN.append(x)\n    return len(SEEN)\n"


@pytest.mark.parametrize("flag", ["--nofuse", "--fuse"])
@pytest.mark.parametrize("way", ["module", "editable", "installed", "main"])
def test_a_job_starts_afresh_however_it_is_named(project, site_packages, tmp_path, way, flag):
    package = {"module": project.path, "installed": site_packages}.get(way, tmp_path / "checkout") / "lab"
    project.write(package / "__init__.py", "import numpy as np\nDRAWN = np.random.rand()")
    project.write(package / "counts.py", COUNTS)
    job = "import lab.counts\ndef f(x=0): return {'count': lab.counts.f(x), 'drawn': lab.DRAWN}\n"
    project.write(package / "jobs.py", job)
    # As pip's editable installs do, with a finder and no entry on the path.
    finder = f"""
        import importlib.machinery, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                if name == "lab":
                    return importlib.machinery.PathFinder.find_spec(name, [{str(package.parent)!r}])
        sys.meta_path.append(Finder)
    """
    if way in ("editable", "main"):
        project.write(site_packages / "sitecustomize.py", finder)
    arguments = "sweep", "--grid=x: range(3)", "--workers=1", flag
    if way == "main":
        project.python(project.write("script.py", f"import launcher\n{job}launcher.main(f)"), *arguments)
    else:
        project.launcher(*arguments, "lab.jobs:f")
    runs = launcher.load_runs("runs")
    assert [run.metrics for run in runs] == [{"count": 1, "drawn": np.random.RandomState(0).rand()}] * 3


def test_a_notebooks_function_starts_afresh_and_may_be_large(project):
    notebook = """
        import launcher, numpy as np
        DATA, SEEN = np.ones(2**20), []
        class Model:
            pass
        def f(x):
            SEEN.append(x)
            DATA[0] += 1
            Model.made = getattr(Model, "made", 0) + 1
            return {"counts": len(SEEN) + DATA[0] + Model.made}
        for fuse in (False, True):
            runs = launcher.sweep(f, output_dir=str(fuse), grid={"x": range(6)}, workers=2, fuse=fuse)
            print({run.metrics["counts"] for run in runs})
    """
    assert project.python("-c", textwrap.dedent(notebook), timeout=120).stdout == "{4.0}\n" * 2


def test_an_enum_member_from_the_caller_is_the_present_imports(project, monkeypatch):
    job = """
        import enum, numpy as np
        DRAWN = np.random.rand()
        class Mode(enum.Enum):
            A, B = 1, 2
        def f(mode: Mode): return {"own": isinstance(mode, Mode), "drawn": DRAWN}
    """
    project.write("job.py", job)
    script = "import job, launcher\nlauncher.sweep(job.f, grid={'mode': list(job.Mode)}, workers=1)"
    project.python("-c", script)
    expected = {"own": True, "drawn": np.random.RandomState(0).rand()}
    assert [run.metrics for run in launcher.load_runs("runs")] == [expected] * 2


def test_a_default_that_the_job_changes_is_recorded_as_it_was(project):
    job = """
        import dataclasses
        @dataclasses.dataclass
        class Config:
            lr: float = 0.1
        def f(layers=[4, 4], config=Config()):
            layers.append(10)
            config.lr = 5
    """
    project.write("job.py", job)
    operative = (launcher.run("job.py:f").dir / "operative_config.gin").read_text()
    assert "f.layers = [4, 4]\n" in operative and "Config(lr=0.1)" in operative


@pytest.mark.parametrize("fuse", [False, True])
def test_editing_and_deleting_files_changes_no_trial(project, capsys, record, fuse):
    job = """
        import pathlib, shutil, helper
        def f(x):
            if x == 0:
                for name in ("job.py", "helper.py", "late.py", "c.gin"):
                    pathlib.Path(name).write_text("edited(")
                shutil.rmtree("package")
                return 0
            import late, package.inner.part
            assert x == 1, "as launched"
            return helper.value() + late.A + package.A + package.inner.part.A
    """
    project.write("job.py", job)
    project.write("helper.py", CONFIGURABLE.format(name="value"))
    project.write("c.gin", "value.value = 1")
    for name, value in {"late.py": 10, "package/__init__.py": 100, "package/inner/part.py": 1000}.items():
        project.write(name, f"A = {value}")
    _, second, third = launcher.sweep(
        "job.py:f", grid={"x": range(3)}, gin_files="c.gin", workers=1, fuse=fuse
    )
    assert second.results["value"] == 1111
    assert capsys.readouterr().err.count("late.py has changed since the sweep began") == 1
    assert 'assert x == 1, "as launched"' in (third.dir / "log.txt").read_text()
    sources = second.dir.parent / ".launcher/sources" / record(second)["code"]["fingerprint"]
    assert (sources / "late.py").read_text() == "A = 10"


def test_a_module_that_the_job_writes_is_imported_as_it_is_and_named(project, capsys):
    job = """
        import importlib, pathlib
        def f(x):
            pathlib.Path("made.py").write_text(f"X = {x}")
            importlib.invalidate_caches()
            return importlib.import_module("made").X
    """
    project.write("job.py", job)
    assert [run.results["value"] for run in launcher.sweep("job.py:f", grid={"x": [1, 2]}, workers=1)] == [
        1,
        2,
    ]
    assert "made.py was written after the sweep began" in capsys.readouterr().err
    assert not launcher.load_runs("runs").where(stale=True)

"""Under `--fuse`, what a process cannot undo gets the next trial a new one."""

from pathlib import Path

import pytest

import launcher

CALLED = "\n_f = f\ndef f(x):\n    open('calls', 'a').write(str(x))\n    return _f(x)\n"
REGISTRY = "NAMES = {}\ndef register(name, value):\n    assert name not in NAMES\n    NAMES[name] = value\n"

# The library, the job, what it returns for x = 1, 2 and 3, the jobs that start, and what the sweep says.
LASTING = {
    "configurable of a library": (
        "import functools, gin\n@functools.cache\n@gin.configurable\ndef get(value=0): return value",
        "import gin, library\ndef f(x):\n    gin.bind_parameter('get.value', x)\n    return library.get()",
        [1, 2, 3],
        "123",
        "library.get, a configurable of an installed package",
    ),
    "class of a library made configurable": (
        "class Box:\n    def __init__(self, size=0): pass",
        "import gin, library\ngin.configurable(library.Box)\n"
        "def f(x): return int(hasattr(library.Box.__init__.__wrapped__, '__wrapped__'))",
        [0, 0, 0],
        "123",
        "changes library.Box.__init__",
    ),
    "patch": (
        "def get(): return 1",
        "import library\nlibrary.get = (lambda old: lambda: 2 * old())(library.get)\ndef f(x): return library.get()",
        [2, 2, 2],
        "123",
        "changes library.get",
    ),
    "one function of a library in place of another": (
        "def relu(): return 1\ndef gelu(): return 2",
        "import library\ndef f(x):\n    if x == 1: library.relu = library.gelu\n    return library.relu()",
        [2, 1, 1],
        "123",
        "changes library.relu",
    ),
    "method of a library that is imported late": (
        "class Base:\n    def get(self): return 1\nclass Box(Base):\n    def other(self): return 2",
        "def f(x):\n    from library import Box\n    if x == 2: Box.get = Box.other\n    return Box().get()",
        [1, 2, 1],
        "123",
        "changes library.Box.get",
    ),
    "module of the user's that a library imports": (
        "import settings",
        "import library\ndef f(x):\n    library.settings.SEEN.append(x)\n    return len(library.settings.SEEN)",
        [1, 1, 1],
        "123",
        "imports your module settings",
    ),
    "registration at import": (
        REGISTRY,
        "import library\nlibrary.register('a', 1)\ndef f(x): return x",
        [1, 2, 3],
        "123",
        "cannot be imported twice",
    ),
    "function kept by a library": (
        REGISTRY,
        "import library\nSCALE = 2\ndef f(x): return library.NAMES.setdefault('a', lambda x: SCALE * x)(x)",
        [2, 4, 6],
        "12233",
        "a function of an earlier trial",
    ),
    "variable of XLA, though the job catches everything": (
        "",
        "import contextlib, os\ndef f(x):\n    with contextlib.suppress(BaseException):\n"
        "        if x == 2: os.environ['XLA_FLAGS'] = 'a'\n    return len(os.environ.get('XLA_FLAGS', ''))",
        [0, 1, 0],
        "12233",
        "sets XLA_FLAGS",
    ),
    "device count": (
        "",
        "import jax\ndef f(x):\n    if x == 2: jax.config.update('jax_num_cpu_devices', 2)\n"
        "    return jax.device_count()",
        [1, 2, 1],
        "1223",
        "sets jax_num_cpu_devices",
    ),
    "setting made by a late import": (
        "import jax\njax.config.update('jax_enable_x64', True)",
        "def f(x):\n    if x == 1: import library\n    import jax\n    return int(jax.config.jax_enable_x64)",
        [1, 0, 0],
        "123",
        "gives jax_enable_x64 another value",
    ),
    "child process": (
        "from concurrent.futures import ProcessPoolExecutor\nPOOL = ProcessPoolExecutor(1)",
        "import library, launcher\ndef f(x):\n    library.POOL.submit(print, x).result()\n"
        "    return int((launcher.current_run().dir / 'log.txt').read_text())",
        [1, 2, 3],
        "123",
        "left a process running",
    ),
    "daemon thread": (
        "",
        "import threading, time\ndef chatter(started):\n    started.set()\n    time.sleep(600)\n"
        "def f(x):\n"
        "    threading.Thread(target=chatter, args=[e := threading.Event()], name='c', daemon=True).start()\n"
        "    e.wait()\n    return sum(thread.name == 'c' for thread in threading.enumerate())",
        [1, 1, 1],
        "123",
        "did not wait for the thread c",
    ),
    "timer": (
        "",
        "import threading\ndef f(x):\n    timer = threading.Timer(600, print)\n"
        "    timer.name, timer.daemon = 't', True\n    timer.start()\n"
        "    return sum(thread.name == 't' for thread in threading.enumerate())",
        [1, 1, 1],
        "123",
        "did not wait for the thread t",
    ),
    "exit handler": (
        "",
        "import atexit\nMARK = 'e'\natexit.register(lambda: open('calls', 'a').write(MARK))\ndef f(x): return x",
        [1, 2, 3],
        "e1e2e3e",
        "exit handler",
    ),
}


@pytest.mark.parametrize("case", LASTING)
def test_a_lasting_change_does_not_reach_the_next_trial(project, site_packages, capsys, case):
    library, job, expected, calls, message = LASTING[case]
    (site_packages / "library.py").write_text(library)
    project.write("job.py", job + CALLED)
    project.write("settings.py", "SEEN = []")
    runs = launcher.sweep("job.py:f", grid={"x": [1, 2, 3]}, workers=1, fuse=True)
    assert [run.results["value"] for run in runs] == expected
    assert Path("calls").read_text() == calls
    assert message in capsys.readouterr().err


def test_settings_at_the_top_of_the_job_and_the_toolkit_keep_the_process(project, record):
    job = """
        import os
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_enable_fast_math=false"
        import gin, jax, launcher, multiprocessing, optax
        multiprocessing.set_start_method("spawn")
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_enable_x64", True)
        sgd = gin.external_configurable(optax.sgd)
        def f(x):
            os.environ["PYTHONHASHSEED"] = str(x)
            sgd(), launcher.toolkit.set_seed(x)
            return {"devices": jax.device_count(), "bytes": jax.numpy.ones(1).itemsize}
    """
    project.write("job.py", job)
    runs = launcher.sweep("job.py:f", zip={"x": [1, 2, 3], "learning_rate": [1, 2, 3]}, workers=1, fuse=True)
    assert [run.metrics for run in runs] == [{"devices": 2, "bytes": 8}] * 3
    assert len({record(run)["pid"] for run in runs}) == 1


def test_a_trial_that_starts_again_keeps_the_progress_of_earlier_attempts(project):
    job = """
        import os, launcher
        def f(x):
            checkpoints = launcher.current_run().checkpoints
            saved = checkpoints.restore()
            if x == 2:
                os.environ["XLA_FLAGS"] = ""
            if os.path.exists("crash"):
                checkpoints.save(0, x)
                raise RuntimeError
            return saved.state
    """
    project.write("job.py", job)
    Path("crash").touch()
    launcher.sweep("job.py:f", grid={"x": [1, 2]}, workers=1, fuse=True)
    Path("crash").unlink()
    assert [
        run.results["value"] for run in launcher.sweep("job.py:f", grid={"x": [1, 2]}, workers=1, fuse=True)
    ] == [
        1,
        2,
    ]


def test_the_data_of_earlier_imports_is_freed(project, record):
    job = """
        import equinox, gin, jax, numpy as np, psutil
        DATA, ON_DEVICE = np.ones(2**21), jax.numpy.ones(2**22)

        @jax.tree_util.register_pytree_node_class
        class Node:
            def tree_flatten(self): return [], None
            @classmethod
            def tree_unflatten(cls, *_): return cls()

        @gin.configurable
        class Holder:
            data = np.ones(2**21)
            def __init__(self, data=np.ones(2**21)): pass

        @jax.jit
        def step(node): return ON_DEVICE[0] + jax.numpy.asarray(DATA)[0]

        def f(x, default=np.ones(2**21)):
            Holder(), step(Node()), equinox.filter_jit(lambda i: ON_DEVICE[i])(np.array(0))
            return {"mib": psutil.Process().memory_info().rss / 2**20}
    """
    project.write("job.py", job)
    runs = launcher.sweep("job.py:f", grid={"x": range(12)}, workers=1, fuse=True)
    assert len({record(run)["pid"] for run in runs}) == 1
    sizes = [run.metrics["mib"] for run in runs]
    assert min(sizes[-3:]) - max(sizes[1:4]) < 48  # To keep any one of the arrays would add 96 MiB or more.

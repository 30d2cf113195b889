"""What a worker cannot undo gets the next trial a new one, and work in the background ends with its trial."""

import random
import textwrap
from pathlib import Path

import numpy as np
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
    "query by a library": (
        "import functools, gin\nget = functools.cache(lambda: gin.query_parameter('%X'))",
        "import gin, library\ndef f(x):\n    gin.parse_config(f'X = {x}')\n    return library.get()",
        [1, 2, 3],
        "123",
        "asks Gin for a binding",
    ),
    "class of a library made configurable": (
        "class Box:\n    def __init__(self, size=0): pass",
        "import gin, library\ngin.configurable(library.Box)\n"
        "def f(x): return int(hasattr(library.Box.__init__.__wrapped__, '__wrapped__'))",
        [0, 0, 0],
        "123",
        "changes the installed class",
    ),
    "patch": (
        "def get(): return 1",
        "import library\nlibrary.get = (lambda old: lambda: 2 * old())(library.get)\ndef f(x): return library.get()",
        [2, 2, 2],
        "123",
        "replaces library.get",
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
        "1223",
        "a function of an earlier trial",
    ),
    "variable that a late import reads": (
        "import os\nMODE = int(os.environ.get('MODE', 0))",
        "import os\ndef f(x):\n    if x == 2: os.environ['MODE'] = '5'\n    import library\n    return library.MODE",
        [0, 5, 0],
        "1223",
        "sets MODE",
    ),
    "variable of XLA, though the job catches everything": (
        "",
        "import contextlib, os\ndef f(x):\n    with contextlib.suppress(BaseException):\n"
        "        if x == 2: os.environ['XLA_FLAGS'] = 'a'\n    return len(os.environ.get('XLA_FLAGS', ''))",
        [0, 1, 0],
        "1223",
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
        "changes jax_enable_x64 when it is imported",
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
        "1e2e3e",
        "exit handler",
    ),
}


@pytest.mark.parametrize("case", LASTING)
def test_a_lasting_change_does_not_reach_the_next_trial(project, site_packages, capsys, case):
    library, job, expected, calls, message = LASTING[case]
    (site_packages / "library.py").write_text(library)
    project.write("job.py", job + CALLED)
    runs = launcher.sweep("job.py:f", grid={"x": [1, 2, 3]}, workers=1)
    assert [run.results["value"] for run in runs] == expected
    assert Path("calls").read_text() == calls
    assert capsys.readouterr().err.count(message) == 1


def test_settings_at_the_top_of_the_job_and_the_toolkit_keep_the_worker_warm(project):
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
    runs = launcher.sweep("job.py:f", zip={"x": [1, 2, 3], "learning_rate": [1, 2, 3]}, workers=1)
    assert [run.metrics for run in runs] == [{"devices": 2, "bytes": 8}] * 3
    assert len({run._record["pid"] for run in runs}) == 1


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
    launcher.sweep("job.py:f", grid={"x": [1, 2]}, workers=1)
    Path("crash").unlink()
    assert [run.results["value"] for run in launcher.sweep("job.py:f", grid={"x": [1, 2]}, workers=1)] == [
        1,
        2,
    ]


SAVING = """
    import concurrent.futures as futures, json, multiprocessing, threading, time, launcher

    def save(folder, fails):
        time.sleep(0.3)
        if fails:
            raise OSError("the disk is full")
        (folder / "saved").write_text(json.loads((folder / "run.json").read_text())["status"])

    def f(how, fails):
        arguments = launcher.current_run().dir, fails
        if how == "pool":
            futures.ThreadPoolExecutor().submit(save, *arguments)
        else:
            {"thread": threading.Thread, "process": multiprocessing.Process}[how](target=save, args=arguments).start()
        return 1
"""


def test_a_save_in_the_background_lands_before_the_run_is_done_or_its_failure_is_shown(project, capsys):
    project.write("job.py", SAVING)
    runs = launcher.sweep(
        "job.py:f", grid={"how": ["thread", "pool", "process"], "fails": [False, True]}, workers=1
    )
    assert [run.status for run in runs] == ["done"] * 6
    assert capsys.readouterr().err.count("left in the background failed with") == 3
    assert [(run.dir / "saved").read_text() for run in runs[::2]] == ["running"] * 3
    for run in runs[1::2]:
        assert "the disk is full" in (run.dir / "log.txt").read_text() and run.results["value"] == 1
    assert len({run._record["pid"] for run in runs}) == 1


def test_an_orbax_save_lands_in_a_single_run(project):
    job = """
        import numpy, launcher, orbax.checkpoint as ocp
        def f():
            manager = ocp.CheckpointManager(launcher.current_run().dir / "orbax")
            manager.save(0, args=ocp.args.StandardSave({"w": numpy.ones(3)}))
    """
    project.write("job.py", job)
    assert (Path(project.launcher("job.py:f").stdout.splitlines()[-1]) / "orbax/0").is_dir()


def test_a_thread_that_never_ends_is_given_up_and_named(project, capsys):
    job = """
        import os, threading
        from launcher.job.process import pending_work
        pending_work.MOST_IDLE_SECONDS = 1
        def f():
            stop = threading.main_thread().join
            threading.Thread(target=stop, name="idler").start()
            threading.Thread(target=monitor, name="monitor").start()
        def monitor():
            while threading.main_thread().is_alive(): pass
    """
    project.write("job.py", job)
    [run] = launcher.sweep("job.py:f")
    errors = capsys.readouterr().err
    assert run.status == "done" and "did not wait for the thread idler" in errors
    assert "Waiting for the thread idler" in errors and "monitor" not in errors


def test_run_keeps_a_jobs_logger_working_from_call_to_call(project):
    job = """
        import logging.config
        logging.config.dictConfig({"version": 1, "root": {"level": "INFO"}})
        log, READY = logging.getLogger(__name__), []
        def f(x):
            if not READY:
                READY.append(log.addHandler(logging.FileHandler("own.log")))
            log.info(x)
    """
    project.write("job.py", job)
    program = """
        import launcher
        for x in range(3): launcher.run("job.py:f", {"x": x})
        import job
        job.READY.clear()
        for x in range(3, 6): launcher.run(job.f, {"x": x})
    """
    project.python("-c", textwrap.dedent(program))
    assert Path("own.log").read_text().split() == list("012345")


IN_PROCESS = """
    import functools, gin, jax
    SEEN, LR = [], 0

    @gin.configurable
    def rows(n=0): return n

    load, step = functools.cache(lambda: rows()), jax.jit(lambda: LR * rows())

    def f(lr):
        global LR
        LR = lr
        SEEN.append(lr)
        return {"cache": load(), "jit": step(), "calls": len(SEEN)}
"""


def test_run_imports_a_named_job_anew_and_calls_a_function_as_it_is_with_empty_caches(project):
    project.write("job.py", IN_PROCESS)
    program = """
        import launcher
        def show(job):
            print([tuple(launcher.run(job, {"lr": x, "n": x}, strict=True).metrics.values()) for x in (2, 3)])
        show("job.py:f")
        import job
        show("job.py:f")
        job.SEEN.clear()
        show(job.f)
    """
    lines = project.python("-c", textwrap.dedent(program)).stdout.splitlines()
    assert lines == ["[(2, 4, 1), (3, 9, 1)]"] * 2 + ["[(2, 4, 1), (3, 9, 2)]"]


@pytest.mark.parametrize("case", ["patch", "registration at import"])
def test_run_keeps_a_job_that_cannot_be_imported_again(project, site_packages, case):
    library, job, expected, _, _ = LASTING[case]
    (site_packages / "library.py").write_text(library)
    project.write("job.py", job)
    program = (
        "import launcher\nprint([launcher.run('job.py:f', {'x': x}).metrics['value'] for x in (1, 2, 3)])"
    )
    done = project.python("-c", program)
    assert done.stdout == f"{expected}\n" and "keeps the globals of its last run" in done.stderr


def test_run_leaves_the_callers_generators_as_they_were(project):
    project.write("job.py", "import numpy as np\ndef f(): return np.random.rand()")

    def draws(job):
        random.seed(1)
        np.random.seed(1)
        return [(job and launcher.run(job), random.random(), np.random.rand())[1:] for _ in range(2)]

    assert draws("job.py:f") == draws(lambda: random.random()) == draws(None)

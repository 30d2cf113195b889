"""`launcher.run` runs a job again and again in the process that calls it."""

import random
import textwrap
from pathlib import Path

import numpy as np
import pytest

import launcher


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


@pytest.mark.parametrize(
    ("library", "job", "expected"),
    [
        (
            "def get(): return 1",
            "import library\nlibrary.get = (lambda old: lambda: 2 * old())(library.get)\n"
            "SEEN = []\ndef f(x): return SEEN.append(x) or library.get() * len(SEEN)",
            [2, 2, 2],
        ),
        (
            "NAMES = set()\ndef register(name):\n    assert name not in NAMES\n    NAMES.add(name)",
            "import library\nlibrary.register('a')\ndef f(x): return x",
            [1, 2, 3],
        ),
    ],
    ids=["patch", "registration at import"],
)
def test_a_job_that_cannot_be_imported_again_gets_a_new_process(
    project, site_packages, library, job, expected
):
    (site_packages / "library.py").write_text(library)
    project.write("job.py", job)
    program = (
        "import launcher\nprint([launcher.run('job.py:f', {'x': x}).metrics['value'] for x in (1, 2, 3)])"
    )
    done = project.python("-c", program)
    assert done.stdout == f"{expected}\n" and "runs in a new process" in done.stderr


def test_run_leaves_the_callers_generators_as_they_were(project):
    project.write("job.py", "import numpy as np\ndef f(): return np.random.rand()")

    def draws(job):
        random.seed(1)
        np.random.seed(1)
        return [(job and launcher.run(job), random.random(), np.random.rand())[1:] for _ in range(2)]

    assert draws("job.py:f") == draws(lambda: random.random()) == draws(None)

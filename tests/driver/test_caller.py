"""What a program has set up before it calls `launcher.sweep` reaches the workers, or is refused."""

import os

import jax
import pytest

from launcher.job.caller.named_globals import named_by

RATE = 0.1

SCRIPT = """
    import argparse, dataclasses, os, sys, time, gin, launcher, helpers
    from absl import flags

    flags.DEFINE_integer("steps", 10, "")
    flags.DEFINE_integer("workers", 2, "")
    WIDTH = flags.DEFINE_integer("width", 10, "")
    ARGS = argparse.Namespace(lr=0.1)
    HERE, METHOD, SCALE, UNUSED = os.path.dirname(__file__), "adam", 1, 1
    CALLS, IS_SET_UP = [], False
    START = time.time()
    NAME = f"run {START}"
    SIZE = int("3")
    LOADED = dict(lr=1)

    @dataclasses.dataclass
    class Config:
        sizes: tuple = (1, 2)

        @staticmethod
        def method():
            return METHOD

    CONFIG = Config()

    @gin.configurable
    def scale():
        return SCALE

    def f():
        global IS_SET_UP
        IS_SET_UP = CALLS.append(HERE) is None
        print(time.time() - START, NAME, SIZE, LOADED, file=sys.stderr)
        return [flags.FLAGS.steps, WIDTH.value, ARGS.lr, CONFIG.sizes, Config().method(), helpers.SETTINGS["depth"]]

    if __name__ == "__main__":
        flags.FLAGS(sys.argv)
        %s
        print(launcher.sweep(f, workers=1)[0].status)
"""


def sweep(project, change, *flags, status):
    project.write("helpers.py", "SETTINGS = {'depth': 1}")
    project.write("script.py", SCRIPT % change)
    return project.python("./script.py", *flags, status=status)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("SCALE = 5", "SCALE of script.py"),
        ("SIZE = 5", "SIZE of script.py"),
        ("LOADED.update(lr=2)", "LOADED of script.py"),
        ("METHOD = 'sgd'", "METHOD of script.py"),
        ("ARGS.lr = 1.0", "ARGS of script.py"),
        ("CONFIG.sizes = (1, 3)", "CONFIG of script.py"),
        ("helpers.SETTINGS['depth'] = 2", "SETTINGS of helpers.py"),
    ],
)
def test_a_global_that_the_workers_would_not_get_is_refused(project, change, name):
    assert f"the global {name} has one value" in sweep(project, change, status=1).stderr
    assert not (project.path / "runs").exists()


@pytest.mark.parametrize("name", ["steps", "width"])
def test_a_flag_that_the_job_reads_is_refused_also_if_its_run_is_done(project, name):
    assert sweep(project, "f(); UNUSED = 2", "--workers=1", status=0).stdout == "done\n"
    assert f"the job reads --{name}" in sweep(project, "", f"--{name}=99", status=1).stderr


OWN = """
    import argparse, os, time, launcher
    START = time.time()
    PATHS = {"log": f"{os.getpid()}.txt"}
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", default="1")
    ARGS = parser.parse_args()
    LR = float(ARGS.lr)

    def f(): return [time.time() - START, %s]

    if __name__ == "__main__":
        print(launcher.sweep(f, workers=1)[0]._record.attempt, START < time.time())
"""


def test_each_process_has_its_own_clock_and_the_same_command_redoes_nothing(project):
    script = project.write("script.py", OWN % "PATHS, LR")
    assert project.python(script).stdout == project.python(script).stdout != ""


def test_a_global_from_the_programs_arguments_is_refused(project):
    script = project.write("script.py", OWN % "LR")
    assert "the global LR of script.py" in project.python(script, "--lr=2", status=1).stderr


def test_the_globals_of_a_jitted_function_count():
    step = jax.jit(lambda x: x * RATE)
    assert f"{os.path.realpath(__file__)}:RATE" in named_by(step).digests()


def test_workers_get_the_callers_jax_settings(project):
    script = """
        import jax, launcher
        def f(): return jax.config.jax_enable_x64
        if __name__ == "__main__":
            jax.config.update("jax_enable_x64", True)
            print(launcher.sweep(f)[0].metrics)
    """
    assert project.python(project.write("script.py", script)).stdout == "{'value': True}\n"

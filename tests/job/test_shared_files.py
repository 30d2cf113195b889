"""A trial never reads back, as its own, a file that another trial has replaced."""

import os
import subprocess
import sys

import pytest

import launcher

TRIAL = """
import os, pathlib, pickle, shutil, sys
import numpy as np
from pathlib import Path
from launcher.job.files.read_back import own_files_checked

def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)

def get(path): return Path(path).read_text()

def answer(text): print(text, flush=True)

me, study = sys.argv[1], Path(sys.argv[2]).absolute()
if host := os.environ.get("MACHINE"):
    uname = os.uname()
    os.uname = lambda: os.uname_result((uname[0], host, *uname[2:]))
run = study / me
run.mkdir(parents=True)
try:
    with own_files_checked(study, run, f"attempt of {me}"):
        for line in sys.stdin:
            try:
                result = None
                exec(line)
                answer(result)
            except Exception as error:
                answer(f"{type(error).__name__}: {error}")
    answer("done")
except ValueError as error:
    answer(error)
"""
REMEDY = "launcher.current_run().dir"


class Trial:
    """A process that runs the lines that it is sent, so that a test decides the order of two trials' steps."""

    def __init__(self, name, study, env):
        command = [sys.executable, "-c", TRIAL, name, study]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, env={**os.environ, **env}, **pipes)

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)

    def answer(self):
        return self.process.stdout.readline().strip()

    def do(self, line):
        self.send(line)
        assert self.answer() == "None"

    def read(self, expression):
        self.send(f"result = {expression}")
        return self.answer()

    def end(self):
        return self.process.communicate()[0].strip()


@pytest.fixture
def start(project, tmp_path):
    trials = []

    def start(name, study="runs", **env):
        trials.append(Trial(name, study, {"XDG_CACHE_HOME": str(tmp_path / "cache"), **env}))
        return trials[-1]

    yield start
    for trial in trials:
        with trial.process:
            trial.process.kill()


WAYS = {
    "numpy": ("np.save('best.npy', VALUE)", "np.load('best.npy')"),
    "pickle": ("f = open('best', 'wb'); pickle.dump(VALUE, f); f.close()", "pickle.load(open('best', 'rb'))"),
    "absolute": ("put('best', VALUE)", "get(os.path.abspath('best'))"),
    "dots": ("put('out/best', VALUE)", "get('out/../out/./best')"),
    "bytes": ("put('best', VALUE)", "open(b'best').read()"),
    "replace": ("put(me, VALUE); os.replace(me, 'best')", "get('best')"),
    "from the run": ("put(run / 'x', VALUE); (run / 'x').rename('best')", "get('best')"),
    "copy": ("put(me, VALUE); shutil.copy(me, 'best')", "get('best')"),
    "move": ("put(me, VALUE); shutil.move(me, 'best')", "get('best')"),
    "delete": ("Path('best').unlink(missing_ok=True); put('best', VALUE)", "get('best')"),
    "new folder": ("shutil.rmtree('out', True); put('out/a/best', VALUE)", "get('out/a/best')"),
    "renamed folder": (
        "put(f'{me}/best', VALUE); os.path.exists('out') and os.rename('out', f'old{me}'); os.rename(me, 'out')",
        "get('out/best')",
    ),
    "read by a link": ("put('best', VALUE); os.symlink('best', me)", "get(me)"),
    "written by a link": ("os.symlink('best', me); put(me, VALUE)", "get('best')"),
    "linked folder": ("put('out/best', VALUE); os.symlink('out', me)", "get(f'{me}/best')"),
    "new link": ("put(me, VALUE); Path('best').unlink(True); os.symlink(me, 'best')", "get('best')"),
    "hard link": ("put(me, VALUE); Path('best').unlink(True); os.link(me, 'best')", "get('best')"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_replaced_file_can_be_read_back_only_if_it_has_the_same_bytes(start, way):
    write, read = WAYS[way]
    a, b = start("a"), start("b")
    for trial in a, b:
        trial.do("os.makedirs('same', exist_ok=True); os.chdir('same')")
        trial.do(write.replace("VALUE", "'data'"))
    assert a.read(read) == b.read(read) == "data"
    for trial in a, b:
        trial.do("os.makedirs('../own', exist_ok=True); os.chdir('../own')")
        trial.do(write.replace("VALUE", "me"))
    assert REMEDY in a.read(read)
    assert b.read(read) == "b" and b.end() == "done"
    assert "best" in (failure := a.end()) and REMEDY in failure


def test_a_link_to_a_folder_that_another_trial_has_pointed_elsewhere_fails(start):
    a, b = start("a"), start("b")
    for trial in a, b:
        trial.do("put(run / 'x', me); os.symlink(run, me); os.replace(me, 'latest')")
    assert REMEDY in a.read("get('latest/x')") and b.read("get('latest/x')") == "b"


@pytest.mark.parametrize("other", [{"study": "other"}, {"MACHINE": "far", "XDG_CACHE_HOME": "far"}])
def test_a_trial_of_another_study_or_machine_counts_also_after_it_has_ended(start, other, project):
    other = {key: str(project.path / value) if key != "MACHINE" else value for key, value in other.items()}
    a, b = start("a"), start("b", **other)
    a.do("put('best', me)")
    b.do("put('best', me)")
    assert b.end() == "done"
    assert REMEDY in a.read("get('best')")


def test_trials_may_write_and_append_to_common_files_and_read_what_is_their_own(start):
    a, b = start("a"), start("b")
    for trial in a, b:
        trial.do("put('last', me); put('table', 'name,'); log = open('log', 'w'); put(os.devnull, me)")
        trial.do("put('next.tmp', me); os.replace('next.tmp', 'next')")
    for trial in a, b:
        trial.do("f = open('table', 'a'); f.write(me); f.close(); get(os.devnull)")
    assert a.read("get('table')") == b.read("get('table')") == "name,ab"
    for trial, name in (a, "a"), (b, "b"):
        trial.do("put('last', me)")
        assert trial.read("get('last')") == name
    assert a.end() == b.end() == "done"


def test_a_write_that_fails_replaces_nothing(start):
    a, b = start("a"), start("b")
    a.do("put('a/x', me); os.rename('a', 'data')")
    b.do("put('b/x', me)")
    assert "OSError" in b.read("os.rename('b', 'data')")
    assert "FileExistsError" in b.read("open('data/x', 'x')")
    assert a.read("get('data/x')") == b.read("get('data/x')") == "a"


def test_a_reader_waits_for_a_trial_that_is_writing_the_same_bytes(start):
    a, b = start("a"), start("b")
    a.do("put('data', 'all of it')")
    b.do("f = open('data', 'w'); f.write('all'); f.flush()")
    a.send("answer('reading'); result = get('data')")
    assert a.answer() == "reading"
    b.do("f.write(' of it'); f.close()")
    assert a.answer() == "all of it"


def test_trials_that_have_written_at_the_same_time_both_fail(start):
    a, b = start("a"), start("b")
    for trial in a, b:
        trial.do("f = open('best', 'w'); f.write(me); f.flush()")
    for trial in b, a:
        trial.do("f.write(me); f.close()")
    assert REMEDY in a.read("get('best')") and REMEDY in b.read("get('best')")


def test_a_file_that_is_overwritten_while_it_is_mapped_fails_the_trial_at_its_end(start):
    a, b = start("a"), start("b")
    a.do("np.save('x.npy', [1]); x = np.load('x.npy', mmap_mode='r')")
    b.do("np.save('x.npy', [2])")
    assert REMEDY in a.end()


def test_a_replaced_file_does_not_become_the_trials_own_by_renaming(start):
    a, b = start("a"), start("b")
    for trial in a, b:
        trial.do("put('one', me); put('two', me)")
    a.do("os.rename('one', 'mine')")
    assert REMEDY in a.read("get('mine')")
    assert REMEDY in a.read("shutil.move('two', run)")


def test_caches_bytecode_and_the_runs_own_folder_get_no_notes(start, tmp_path):
    a = start("a")
    a.do("import jax; jax.config.update('jax_compilation_cache_dir', 'compiled'); put('compiled/x', me)")
    a.do(
        "put(run / 'x', me); put('__pycache__/x', me); put(os.environ['XDG_CACHE_HOME'] + '/launcher/x', me)"
    )
    assert not list(tmp_path.rglob("file-claims*"))


def test_no_note_is_left_even_of_a_killed_trial(start, tmp_path):
    a, b = start("a"), start("b")
    a.do("put('one', me)")
    assert len(list(tmp_path.rglob("file-claims*/*"))) == 2
    a.process.kill()
    a.process.wait()
    b.do("put('two', me)")
    assert b.end() == "done"
    assert not list(tmp_path.rglob("file-claims*"))


def test_a_sweep_fails_the_trial_whose_model_was_replaced_although_the_job_catches_the_error(project, record):
    project.write(
        "job.py",
        """
        import os, time, launcher, numpy as np

        def wait_for(name):
            while not os.path.exists(name): time.sleep(0.01)

        def train(k=0):
            own = launcher.current_run().dir / "best.npy"
            if k == 2: wait_for("saved1")
            np.save("best.npy", k)
            np.save(own, k)
            open(f"saved{k}", "w").close()
            wait_for("saved2")
            try:
                return {"own": int(np.load(own)), "model": int(np.load("best.npy"))}
            except Exception:
                return {"model": -1}
        """,
    )
    done = project.launcher("sweep", "job.py:train", "--grid", "k: [1, 2]", "--workers", 2, status=1)
    first, second = sorted(launcher.load_runs("runs"), key=lambda run: run.hparams["k"])
    assert first.status == "failed" and f"{REMEDY} / 'best.npy'" in record(first)["error"]["message"]
    assert second.status == "done" and second.metrics["model"] == second.metrics["own"] == 2
    assert "best.npy" in done.stderr

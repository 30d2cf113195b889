"""A run is stale when a file that it read has other contents, and only then."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import launcher
from launcher.errors import UsageError
from launcher.runs.stale import input_files
from launcher.runs.stale.staleness import ANCESTOR, PARENT, Staleness
from launcher.runs.stale.stored_use import read_inputs


def changes(run):
    return Staleness().changes(run.dir, run._record)


def inputs(run):
    return sorted(name for each in Staleness().inputs_of(run.dir, run._record) for name in each.digests())


@pytest.fixture
def job(project):
    """Writes a job with this body, and gives its name."""

    def job(body, parameters="", top=""):
        lines = [
            "import os, launcher, numpy as np",
            "from pathlib import Path",
            top,
            f"def job({parameters}):",
        ]
        project.write("job.py", "\n".join([*lines, *(f"    {line}" for line in body.split("\n"))]))
        return "job.py:job"

    return job


def test_what_the_job_and_its_import_read_are_inputs(project, job):
    np.save("data.npy", [1.0])
    project.write("side/settings.yaml", "a: 1")
    project.write("unread.txt", "a")
    run = launcher.run(job("return np.load('data.npy')", top="TEXT = open('side/settings.yaml').read()"))
    assert (inputs(run), changes(run)) == (["data.npy", "side/settings.yaml"], [])
    project.write("unread.txt", "b")
    project.write("side/settings.yaml", "a: 2")
    assert changes(run) == ["side/settings.yaml"]
    np.save("data.npy", [2.0])
    assert sorted(changes(run)) == ["data.npy", "side/settings.yaml"]
    project.write("side/settings.yaml", "a: 1")
    os.remove("data.npy")  # Absent, and so unknown.
    assert changes(run) == []


def test_touching_and_copying_change_nothing_and_a_copy_is_judged_by_its_own_data(project, job, tmp_path):
    project.write("data.txt", "1")
    run = launcher.run(job("return open('data.txt').read()"))
    os.utime("data.txt", (1, 1))
    shutil.copytree(project.path, tmp_path / "copy", copy_function=shutil.copy)
    [copy] = launcher.load_runs(tmp_path / "copy/runs")
    assert changes(run) == changes(copy) == []
    (tmp_path / "copy/data.txt").write_text("2")
    assert (changes(run), changes(copy)) == ([], ["data.txt"])


def test_a_swap_is_seen_although_size_and_time_are_the_same(project, job, monkeypatch):
    monkeypatch.setattr(input_files, "_SECONDS_TO_SETTLE", 0)
    for name in "ab":
        os.utime(project.write(f"{name}/data.txt", name), (1, 1))
    os.symlink("a", "data")
    run = launcher.run(job("return open('data/data.txt').read()"))
    os.remove("data")
    os.symlink("b", "data")
    assert changes(run) == ["data/data.txt"]


def test_a_file_that_changes_while_the_run_lasts_makes_it_stale(project, job):
    project.write("data.txt", "1")
    run = launcher.run(job("text = open('data.txt').read()\nos.system('echo 2 > data.txt')\nreturn text"))
    assert changes(run) == ["data.txt"]


def test_files_of_tools_of_configuration_and_of_studies_are_no_inputs(
    project, job, site_packages, monkeypatch
):
    monkeypatch.setenv("HOME", str(project.path / "home"))
    (site_packages / "table.txt").write_text("1")
    others = [".git/HEAD", "home/.netrc", "home/.config/tool", "own.egg-info/PKG-INFO", "helper.py"]
    for name in (*others, "home/data.txt"):
        project.write(name, "")
    earlier = launcher.run(job("return 1"), output_dir="earlier")
    others += [
        str(site_packages / "table.txt"),
        "/etc/passwd",
        os.__file__,
        str(earlier.dir / "run.json"),
        "job.py",
    ]
    body = f"import helper\nreturn [len(open(name).read()) for name in {[*others, 'home/data.txt']}]"
    run = launcher.run(job(body, "x=0"), gin_files=[project.write("base.gin", "job.x = 1")])
    assert inputs(run) == ["home/data.txt"]


def test_python_text_that_is_read_and_not_imported_is_an_input(project, job):
    project.write("settings.py", "x = 1")
    run = launcher.run(job("import runpy\nreturn runpy.run_path('settings.py')['x']"))
    project.write("settings.py", "x = 2")
    assert changes(run) == ["settings.py"]


def test_a_module_that_is_loaded_by_its_path_is_code(project, job):
    project.write("settings.py", "x = 1")
    body = (
        "import importlib.util as u\nspec = u.spec_from_file_location('s', 'settings.py')\n"
        "spec.loader.exec_module(module := u.module_from_spec(spec))\nreturn module.x"
    )
    run = launcher.run(job(body))
    project.write("settings.py", "x = 1  # One.")
    assert changes(run) == []
    project.write("settings.py", "x = 2")
    assert changes(run) == ["settings.py"]


def write_h5(name, value):
    with h5py.File(f"{name}.new", "w") as file:
        file["x"] = value
    os.replace(f"{name}.new", name)


def test_a_file_that_an_hparam_or_a_default_names_is_an_input(project, job):
    for name in ("a.h5", "b.h5"):
        write_h5(name, 1)
    body = "return h5py.File(data['train'][0])['x'][()]"
    run = launcher.run(job(body, "data=None, test='b.h5'", "import h5py"), "data: {train: [a.h5]}")
    assert (inputs(run), changes(run)) == (["a.h5", "b.h5"], [])
    write_h5("a.h5", 2)
    assert changes(run) == ["a.h5"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_named_file_that_native_code_writes_is_no_input(project, job, exists):
    if exists:
        write_h5("out.h5", 0)
    name = job("with h5py.File(out, 'w') as file: file['x'] = x // 2", "x=0, out='out.h5'", "import h5py")
    runs = [launcher.run(name, {"x": x}) for x in range(3)]
    assert [changes(run) for run in runs] == [[]] * 3


def test_a_named_file_that_is_made_anew_during_one_run_makes_it_stale(project, job):
    write_h5("a.h5", 1)
    write_h5("b.h5", 2)
    run = launcher.run(job("os.system('mv b.h5 a.h5')", "data='a.h5'"))
    assert changes(run) == ["a.h5"]


def test_data_behind_a_link_that_the_job_makes_is_an_input(project, job):
    project.write("real/data.txt", "1")
    run = launcher.run(job("os.symlink('real', 'link')\nreturn open('link/data.txt').read()"))
    assert inputs(run) == ["link/data.txt"]


def test_a_file_that_is_touched_before_the_job_reads_it_is_an_input(project, job):
    project.write("data.txt", "1")
    run = launcher.run(
        job("time.sleep(0.02)\nos.utime('data.txt')\nreturn open('data.txt').read()", top="import time")
    )
    assert inputs(run) == ["data.txt"]


def test_the_readers_of_a_file_that_a_stale_trial_made_are_stale_once_it_is_gone(project, job):
    project.write("raw.txt", "1")
    body = """
if not os.path.exists('made.txt'): Path('made.txt').write_text(open('raw.txt').read())
return {'y': x * int(open('made.txt').read())}"""
    name = job(body, "x=0")
    runs = [launcher.run(name, {"x": x}) for x in (1, 2)]
    os.remove("made.txt")
    assert [changes(run) for run in runs] == [[], []]
    project.write("raw.txt", "5")
    assert [changes(run) for run in runs] == [["raw.txt"], ["made.txt"]]
    assert changes(launcher.run(name, "x: 1")) == [] and changes(runs[1]) == ["made.txt"]
    assert changes(again := launcher.run(name, "x: 2")) == [] and again.metrics["y"] == 10


OUTSIDE = """
file = Path(f'state_{x}/w')
w = int(file.read_text()) if file.exists() else 0
for _ in range(2 if w else 1):
    w += STEP
    os.makedirs('new')
    Path('new/w').write_text(str(w))
    shutil.rmtree(file.parent, ignore_errors=True)
    os.rename('new', file.parent)
    os.makedirs('old')
    shutil.rmtree('old')
    if os.path.exists('kill'): os.kill(os.getpid(), 9)
return {'w': w}"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_state_outside_the_runs_folder_is_not_read_after_an_edit(project, job, is_killed):
    if is_killed:
        project.write("kill", "")
    project.launcher("run", job(OUTSIDE, "x=0", "import shutil\nSTEP = 1"), status=None)
    Path("kill").unlink(missing_ok=True)
    name = job(OUTSIDE, "x=0", "import shutil\nSTEP = 100")
    for _ in range(2):
        with pytest.raises(
            UsageError, match=r"saved before job\.py changed\. .* delete /\S+/project/state_0/ "
        ):
            launcher.run(name)
    shutil.rmtree("state_0")
    assert launcher.run(name).metrics["w"] == 100
    again = launcher.run(name)
    assert (again.metrics["w"], len(again._record.resumed), changes(again)) == (300, 1, [])


def test_a_file_that_one_trial_saved_and_another_read_is_no_state(project, job):
    body = """
file = Path('fetched')
return {'y': STEP * (len(file.read_text()) if file.exists() else file.write_text('a'))}"""
    for step in (1, 2):
        runs = [launcher.run(job(body, "x=0", f"STEP = {step}"), {"x": x}) for x in (0, 1)]
        assert [(run.metrics["y"], changes(run)) for run in runs] == [(step, [])] * 2


def test_a_download_a_shared_log_and_a_declared_file_are_read_after_an_edit(project, job):
    body = """
if not os.path.exists('data/a'): os.mkdir('data'); Path('data/a').write_text('a'); Path('data/b').write_text('b')
text = Path('data/a').read_text() + (Path('data/b').read_text() if EDITED else '')
for file in (Path('log'), Path(f'own{x}')): file.write_text((file.read_text() if file.exists() else '') + text)
return {'text': text}"""
    for x in (0, 1):
        launcher.run(job(body, "x=0", "EDITED = False"), {"x": x})
    assert launcher.run(job(body, "x=0", "EDITED = True"), "x: 0", inputs="own0").metrics["text"] == "ab"


def test_a_file_that_the_launchers_own_reader_opens_is_an_input(project, job):
    launcher.save_h5py("data.h5", {"x": 1})
    assert inputs(launcher.run(job("return launcher.h5_to_dict('data.h5')"))) == ["data.h5"]


def test_a_map_that_could_be_written_is_an_input_if_it_is_only_read(project, job):
    for name in ("read", "written"):
        np.zeros(4, np.uint8).tofile(name)
    run = launcher.run(job("np.memmap('written')[0] += 1\nreturn np.memmap('read').sum()"))
    assert (inputs(run), changes(run)) == (["read"], [])


def test_what_the_jobs_trials_write_is_no_input(project, job):
    project.write("best.txt", "0")
    body = """
if not os.path.exists('download.txt'): Path('download.txt').write_text(str(x))
os.system(f'sleep 0.02; echo {x} > scratch.txt')
if x > int(Path('best.txt').read_text()): Path('best.txt').write_text(str(x))
return len(Path('download.txt').read_text() + Path('scratch.txt').read_text())"""
    runs = [launcher.run(job(body, "x=0"), {"x": x}) for x in (0, -1, 5)]
    assert [(inputs(run), changes(run)) for run in runs] == [([], [])] * 3


def test_the_option_adds_files_patterns_and_listings(project, job):
    for name in ("images/cats/1.png", "shards/1.bin", "native.h5"):
        project.write(name, "1")
    body = "Path('shards/notes.txt').write_text('')\nreturn 1"
    run = launcher.run(job(body), inputs=["images", "shards/*.bin", project.path / "native.h5"])
    project.write("images/.DS_Store", "")
    assert changes(run) == []
    for name, changed in [
        ("images/cats/2.png", "images/"),
        ("shards/2.bin", "shards/*.bin"),
        ("images/cats/1.png", "images/cats/1.png"),
        ("native.h5", "native.h5"),
    ]:
        before = set(changes(run))
        project.write(name, "2")
        assert set(changes(run)) - before == {changed}
    with pytest.raises(UsageError, match=r"--inputs 'shard/\*' matches nothing"):
        launcher.run(job(body), inputs="shard/*")


def test_a_data_set_is_sampled_and_does_not_crowd_out_other_files(project, job):
    names = [project.write(f"images/{index}.png", "1") for index in range(1200)]
    project.write("images/labels.png", "1")
    run = launcher.run(
        job(
            "for file in Path('images').glob('[0-9]*'): file.read_text()\nreturn open('images/labels.png').read()"
        )
    )
    stored = read_inputs(run.dir.parent, run._record.inputs)
    assert (len(stored.files), stored.sampled, "images/labels.png" in stored.files) == (101, [".png"], True)
    for name in names:
        name.write_text("2")
    assert len(changes(run)) == 100


def test_a_huge_file_is_sampled(project, job):
    with open("huge.bin", "wb") as file:
        file.truncate(100 * 2**30)
    run = launcher.run(job("return len(open('huge.bin', 'rb').read(1))"))
    os.utime("huge.bin")
    assert changes(run) == []
    with open("huge.bin", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"1")
    assert changes(run) == ["huge.bin"]


def test_one_byte_counts_in_a_file_that_is_read_whole(project, job, monkeypatch):
    monkeypatch.setattr(input_files, "_SECONDS_TO_SETTLE", 0)
    np.save("data.npy", data := np.zeros(2**20))
    run = launcher.run(job("return np.load('data.npy').sum()"))
    data[4321] = 1
    np.save("data.npy", data)
    assert changes(run) == ["data.npy"]


def test_the_digest_of_a_private_file_is_private(project, job):
    project.write("pin.txt", "1234").chmod(0o600)
    run = launcher.run(job("return len(open('pin.txt').read())"))
    assert not (run.dir.parent / f".launcher/used/{run._record.inputs}.json").stat().st_mode & 0o077


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_child_processes_read_and_import_counts(project, job, record, method):
    project.write("data.txt", "1")
    project.write("late.py", "def read(name): return open(name).read()")
    top = "import multiprocessing\ndef work(name):\n    import late\n    return late.read(name)"
    body = (
        f"with multiprocessing.get_context('{method}').Pool(1) as pool: return pool.apply(work, ['data.txt'])"
    )
    project.launcher("run", job(body, top=top))
    [run] = launcher.load_runs("runs")
    assert (inputs(run), sorted(run._record.code.files)) == (["data.txt"], ["job.py", "late.py"])
    assert "lines" not in record(run)


def test_a_cached_value_hands_on_its_files_and_modules(project, job):
    project.write("data.txt", "1")
    project.write("late.py", "SCALE = 2")
    top = """
@launcher.cached
def load():
    import late
    print('loads')
    return late.SCALE * int(open('data.txt').read())"""
    runs = launcher.sweep(job("return load()", "x=0", top), grid="x: [1, 2]", workers=1)
    assert sum("loads" in (run.dir / "log.txt").read_text() for run in runs) == 1
    project.write("data.txt", "2")
    project.write("late.py", "SCALE = 3")
    assert [changes(run) for run in runs] == [["late.py", "data.txt"]] * 2


def test_a_process_does_not_keep_a_cached_value_of_older_data(project, job):
    name = job(
        "return {'x': load()}", top="@launcher.cached\ndef load(): return int(open('data.txt').read())"
    )
    for value in (1, 2):
        project.write("data.txt", str(value))
        assert launcher.run(name).metrics["x"] == value


RESUMING = """
state = launcher.current_run().dir / 'state.txt'
if not state.exists():
    import late
    state.write_text(open('data.txt').read() + late.MARK)
    if os.path.exists('kill'): os.kill(os.getpid(), 9)
    assert not os.path.exists('fail')
return {'text': state.read_text()}"""


@pytest.mark.parametrize("end", ["kill", "fail"])
def test_a_resumed_run_has_the_inputs_and_modules_of_the_earlier_attempt(project, job, end):
    project.write("data.txt", "1")
    project.write("late.py", "MARK = '!'")
    project.write(end, "")
    assert project.launcher("run", job(RESUMING), status=None).returncode
    run = launcher.run(job(RESUMING))
    assert (run.metrics["text"], changes(run)) == ("1!", [])
    project.write("data.txt", "2")
    project.write("late.py", "MARK = '?'")
    assert changes(run) == ["late.py", "data.txt"]


@pytest.mark.parametrize(
    ("name", "text", "result"), [("data.txt", "2", "2!"), ("late.py", "MARK = '?'", "1?")]
)
def test_progress_that_was_made_from_older_files_is_set_aside(project, job, name, text, result):
    project.write("data.txt", "1")
    project.write("late.py", "MARK = '!'")
    fail = project.write("fail", "")
    with pytest.raises(AssertionError):
        launcher.run(job(RESUMING))
    fail.unlink()
    project.write(name, text)
    run = launcher.run(job(RESUMING))
    assert (run.metrics["text"], changes(run)) == (result, [])
    assert (run.dir / "previous/1/state.txt").read_text() == "1!"


def test_staleness_reaches_all_descendants(project):
    project.write("data.txt", "1")
    project.write("first.py", "def job(): return {'x': int(open('data.txt').read())}")
    project.write("later.py", "import launcher\ndef job(): return launcher.current_run().parent.results")
    first = launcher.run("first.py:job", output_dir="first")
    second = launcher.run("later.py:job", output_dir="second", parent=first)
    third = launcher.run("later.py:job", output_dir="third", parent=second)
    project.write("data.txt", "2")
    assert [changes(run) for run in (first, second, third)] == [["data.txt"], [ANCESTOR], [ANCESTOR]]
    first = launcher.run("first.py:job", output_dir="first")
    assert [changes(run) for run in (first, second, third)] == [[], [PARENT], [ANCESTOR]]
    second = launcher.run("later.py:job", output_dir="second", parent=first)
    assert [changes(run) for run in (second, third)] == [[], [PARENT]]


def test_stale_runs_have_one_version_unless_a_file_that_both_read_differs(project, job):
    name, runs = job("return open(f'{x % 2}.txt').read()", "x=0"), []
    for x, text in enumerate("aab"):
        project.write(f"{x % 2}.txt", text)
        runs.append(launcher.run(name, {"x": x}))
    project.write("1.txt", "c")
    staleness = Staleness()
    assert [staleness.version(run.dir, run._record) for run in runs] == ["1", "1", ""]
    project.write("0.txt", "c")
    staleness = Staleness()
    assert [staleness.version(run.dir, run._record) for run in runs] == ["1", "1", "2"]


def test_show_and_diff_list_the_inputs(project, job):
    runs = []
    for x in (1, 2):
        project.write("data.txt", str(x))
        runs.append(launcher.run(job("return open('data.txt').read()", "x=0"), {"x": x}).dir)
    assert "Inputs\n  data.txt  1 bytes" in project.launcher("show", runs[0]).stdout
    assert "Inputs\n  data.txt: changed" in project.launcher("diff", *runs).stdout


def test_a_cached_value_has_what_another_cache_had_read_for_it(project, job):
    project.write("data.txt", "1")
    top = """import functools
@functools.cache
def read(): return open('data.txt').read()
@launcher.cached
def load(): return read()"""
    runs = launcher.sweep(job("x or read()\nreturn load()", "x=0", top), grid="x: [0, 1]", workers=1)
    project.write("data.txt", "2")
    assert [changes(run) for run in runs] == [["data.txt"]] * 2


def test_without_the_project_the_newest_run_stands_for_the_code(project, job):
    runs = [launcher.run(job(f"return {x // 2}", "x=0"), {"x": x}) for x in range(3)]
    os.remove("job.py")
    staleness = Staleness(peers=[(run.dir, run._record) for run in runs])
    assert [staleness.changes(run.dir, run._record) for run in runs] == [["job.py"], ["job.py"], []]

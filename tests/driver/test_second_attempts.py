"""A finished result stays the run's result until a later attempt finishes."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.runs.folder import has_progress, set_aside
from launcher.storage.files import object_store
from launcher.storage.files.paths import as_path, list_names
from launcher.storage.files.trees import copy_tree, file_sizes

JOB = """
    import os, time, launcher
    def f(x=0):
        here, how = launcher.current_run(), os.environ.get("HOW", "first")
        saved = here.checkpoints.restore()
        here.log(step=7, seen=len(how))
        here.checkpoints.save(0, how)
        (here.dir / "own").write_text(how)
        if how == "fail":
            raise OSError("not mounted")
        if how == "stop":
            raise KeyboardInterrupt
        if how == "prune":
            here.prune("diverged")
        while how == "wait":
            time.sleep(0.01)
        return {"how": how, "resumed": saved.state if saved else "nothing", "loss": 1 + x}

    def evaluate():
        return {"model": launcher.current_run().parent.checkpoints.restore().state}
"""


@pytest.fixture
def attempt(project, monkeypatch):
    project.write("job.py", JOB)

    def attempt(how, **options):
        with monkeypatch.context() as patch:
            patch.setenv("HOW", how)
            if how not in ("fail", "stop"):
                return launcher.run("job.py:f", **options)
            with pytest.raises((OSError, KeyboardInterrupt), match="not mounted|^$"):
                launcher.run("job.py:f", **options)

    return attempt


def check_whole(run, how="first"):
    assert (run.status, run.metrics["how"], run.results["how"]) == ("done", how, how)
    assert run.checkpoints.restore().state == how and list(run.history["seen"]["value"]) == [len(how)]


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_result_stands_until_a_later_attempt_finishes(attempt, request, store):
    study = request.getfixturevalue("s3_url") if store == "s3" else "runs"
    held = attempt("first", output_dir=study)
    attempt("fail", output_dir=study)
    attempt("stop", output_dir=study)
    [run] = launcher.load_runs(study).where("status: done, last_attempt: interrupted")
    check_whole(run)
    check_whole(held)
    assert (run.dir / "own").read_text() == "first" and (held.dir / "own").read_text() == "stop"

    assert launcher.remove(run, only="attempts") and list_names(held.dir / "previous") == ["1"]
    check_whole(launcher.load_runs(study)[0])
    assert attempt("last", output_dir=study).metrics["resumed"] == "stop"
    check_whole(launcher.load_runs(study)[0], "last")
    assert attempt("anew", output_dir=study).metrics["resumed"] == "nothing"
    attempt("fail", output_dir=study)
    launcher.remove(launcher.load_runs(study))
    assert not file_sizes(held.dir)


def test_a_pruned_attempt_does_not_replace_a_result_and_is_not_repeated(project, attempt):
    attempt("first")
    assert attempt("prune").status == "pruned"
    assert "has no run" in project.launcher("rm", "runs", "--where=status: pruned", "--yes", status=2).stderr
    launcher.sweep("job.py:f", workers=1)
    check_whole(launcher.load_runs().where("last_attempt: pruned")[0])


def test_a_runs_pickled_objects_follow_it_to_previous(project):
    project.write("job.py", "import re, uuid\ndef f(): return {'model': re.compile(uuid.uuid4().hex)}")
    first = launcher.run("job.py:f")
    objects = first.load_objects()
    assert launcher.run("job.py:f").load_objects() != objects == first.load_objects()


def test_a_secret_of_the_jobs_environment_is_hidden_from_a_reader_who_lacks_it(project):
    job = """
        import os
        def f():
            if "FAIL" in os.environ:
                raise ValueError(f"refused {os.environ['HF_TOKEN']}")
            return {"used": os.environ["HF_TOKEN"]}
    """
    project.write("job.py", job)
    secret = {"HF_TOKEN": "made-up-for-this-test"}
    project.launcher("job.py:f", env=secret)
    project.launcher("job.py:f", env={**secret, "FAIL": "1"}, status=1)
    [run] = launcher.load_runs()
    assert run.metrics["used"] == "<secret>" and run.results["used"] == secret["HF_TOKEN"]
    assert "ValueError: refused <secret>" in project.launcher("show", run.id).stdout
    assert "ValueError: refused <secret>" in Path("runs", run.id, "log.txt").read_text()


def test_the_commands_show_the_failed_attempt_beside_the_result(project, attempt):
    id = attempt("first").id
    attempt("fail")
    assert "done (last attempt failed)" in project.launcher("ls").stdout
    [row] = json.loads(project.launcher("ls", "--format=json").stdout)
    assert (row["status"], row["last_attempt"], row["how"]) == ("done", "failed", "first")
    assert "OSError: not mounted" in project.launcher("show", id).stdout
    for where in ("--where=status: failed", "--where=error: OSError"):
        assert "has no run" in project.launcher("rm", "runs", where, "--yes", status=2).stderr
    assert "no earlier attempts" in project.launcher("rm", "runs", "--only=attempts", "--yes").stdout
    assert "1 already done" in project.launcher("sweep", "job.py:f", "--workers=1").stderr
    project.write("job.py", JOB.replace("1 + x", "x + 1"))
    assert launcher.accept("runs") == launcher.tag("runs", add="paper") == 1
    check_whole(launcher.load_runs().where("stale: false, tags: paper")[0])


def test_a_run_that_is_being_redone_is_not_deleted_and_a_sweep_resumes_it(
    project, attempt, monkeypatch, wait_until
):
    own = attempt("first").dir / "own"
    with monkeypatch.context() as patch:
        patch.setenv("HOW", "wait")
        second = project.start("run", "job.py:f")
    try:
        wait_until(lambda: launcher.load_runs().where("last_attempt: running") and own.exists(), second)
        wait_until(lambda: list(own.parent.glob("checkpoints/*.h5")), second)
        check_whole(launcher.load_runs()[0])
        with pytest.raises(ValueError, match="is running"):
            launcher.remove("runs")
    finally:
        second.kill()
        second.communicate()
    assert launcher.sweep("job.py:f", workers=1)[0].metrics["resumed"] == "wait"


def test_a_stale_result_is_redone_from_the_new_attempts_checkpoints(project, attempt):
    attempt("first")
    project.write("job.py", JOB.replace("1 + x", "2 + x"))
    attempt("fail")
    [run] = launcher.sweep("job.py:f", workers=1)
    assert (run.metrics["loss"], run.metrics["resumed"]) == (2, "fail")


def test_a_search_counts_the_result(project, attempt):
    search = "sweep", "job.py:f", "--search=x: [0, 1]", "--samples=2", "--minimize=loss", "--workers=1"
    project.launcher(*search)
    attempt("fail", hparams="x: 0")
    assert "loss = 1 " in project.launcher(*search, env={"HOW": "fail"}).stdout


def test_children_build_on_the_result_and_go_stale_only_when_it_is_replaced(attempt):
    attempt("first")
    launcher.run("job.py:evaluate", parent="runs", output_dir="before")
    attempt("fail")
    assert launcher.run("job.py:evaluate", parent="runs", output_dir="after").metrics["model"] == "first"
    assert attempt("longer", parent="runs", output_dir="after").metrics["resumed"] == "first"
    children = [launcher.load_runs(study) for study in ("before", "after")]
    assert not any(each.where(stale=True) for each in children)
    check_whole(children[0][0].parent)
    attempt("last")
    assert not any(launcher.load_runs(study).where(stale=False) for study in ("before", "after"))


def test_the_links_of_a_result_still_lead_to_its_own_files(project, attempt):
    first = attempt("first")
    project.write("data", "outside")
    (first.dir / "latest").symlink_to(first.dir / "own")
    (first.dir / "data").symlink_to("../../data")
    attempt("fail")
    [run] = launcher.load_runs()
    assert [(run.dir / name).read_text() for name in ("latest", "data")] == ["first", "outside"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_the_result_is_whole_wherever_setting_it_aside_is_killed(attempt, request, monkeypatch, store):
    first = attempt("first")
    for name in ("config.gin", "operative_config.gin", "log.txt", "own"):  # Each file costs many requests.
        (first.dir / name).unlink()
    root = as_path(request.getfixturevalue("s3_url")) if store == "s3" else Path("copies").absolute()
    owner, names = os, ["link", "replace", "unlink", "rmdir", "mkdir"]
    if store == "s3":
        owner, names = object_store.filesystem(root), ["pipe_file", "cp_file", "rm_file"]

    def until_killed(change):
        def changing(*args, **keywords):
            if next(changes) == last:
                raise Killed
            return change(*args, **keywords)

        return changing

    for last in itertools.count():
        folder, changes = root / str(last) / first.id, itertools.count()
        copy_tree(first.dir, folder)
        try:
            with monkeypatch.context() as patch:
                for name in names:
                    patch.setattr(owner, name, until_killed(getattr(owner, name)))
                set_aside(folder, resume=True)
            break
        except Killed:
            [run] = launcher.load_runs(folder.parent)
        assert run.status == "done" and file_sizes(first.dir).items() <= file_sizes(run.dir).items()
        set_aside(folder, resume=True)
        assert not has_progress(folder) and list_names(folder / "previous") == ["1"]
        assert file_sizes(folder / "previous/1") == file_sizes(first.dir)
    assert last >= 10
    check_whole(launcher.load_runs(folder)[0])


def test_files_without_a_record_are_neither_resumed_nor_added_to_the_result(attempt):
    first = attempt("first")
    attempt("fail")
    (first.dir / "run.json").unlink()
    before = file_sizes(shutil.copytree(first.dir / "previous/1", Path("copy")))
    assert attempt("last").metrics["resumed"] == "nothing"
    assert file_sizes(first.dir / "previous/1") == before

"""A job run from the copy of its sources that a cluster gets."""

import json
import os
from pathlib import Path

import launcher
from launcher.backends.local import LocalBackend
from launcher.backends.source_bundle import pack, unpacked
from launcher.backends.source_files import read_sources
from launcher.backends.worker.handle import wait
from launcher.backends.worker.shutdown import stop
from launcher.driver.request import make_request
from launcher.runs.events import Finished, Task
from launcher.runs.spec import Trial
from launcher.sweeps.options import SweepOptions


def planned(job, **keywords):
    local = LocalBackend.for_sweep(make_request(job, "runs", keywords), SweepOptions(), 1, print)
    try:
        [(id, _)] = local.check([{}])
    finally:
        local.close()
    return local.resolved, Trial(id, {})


def run_from(packed, trial, scratch):
    scratch.mkdir()
    with unpacked(packed, str(scratch)) as worker:
        worker.submit(Task((trial,)))
        events = []
        while worker.busy:
            wait([worker], 1)
            events += worker.events()
        stop([worker], hurry=False)
    [finished] = [event for event in events if isinstance(event, Finished)]
    assert finished.status == "done", finished.cause
    return launcher.load_runs("runs")[0]


def provenance(run):
    record = json.loads((run.dir / "run.json").read_text())
    return run.id, run.metrics, record["job"], record["code"]


def test_packages_links_and_libraries_outside_the_project_are_as_they_were(project, tmp_path, monkeypatch):
    job = """
        import gin, library
        from . import parts
        def train():
            import linked.late, single, other_library
            from lab.deep import late
            return parts.part() + library.A + other_library.A + late.A + linked.late.A + single.A
    """
    files = [
        project.write("src/lab/__init__.py", "from lab.jobs import train"),
        project.write("src/lab/jobs.py", job),
        project.write("src/lab/parts.py", "import gin\n@gin.configurable\ndef part(size=0): return size"),
        project.write("src/lab/deep/late.py", "A = 1"),
        project.write("../libraries/library.py", "A = 10"),
        project.write("../libraries/other_library.py", "A = 100"),
        project.write("../far/linked/__init__.py", ""),
        project.write("../far/linked/late.py", "A = 1000"),
        project.write("../far/single.py", "A = 10000"),
    ]
    os.symlink(tmp_path / "far/linked", "src/linked")
    os.symlink(tmp_path / "far/single.py", "src/single.py")
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    monkeypatch.syspath_prepend(project.path / "src")
    [local] = launcher.sweep("lab:train", hparams="size: 0.5", output_dir="local")
    resolved, trial = planned("lab:train", hparams="size: 0.5")
    packed = pack(resolved, SweepOptions())
    for file in files:
        file.write_text("raise SystemExit")
    remote = run_from(packed, trial, tmp_path / "scratch")
    assert provenance(remote) == provenance(local) and remote.metrics == {"value": 11111.5}
    assert not os.listdir(tmp_path / "scratch") and all(file.exists() for file in files)


def test_a_file_that_the_job_wrote_beside_its_code_is_not_deleted(project, tmp_path):
    project.write(
        "job.py", "import pathlib\ndef f():\n    pathlib.Path(__file__).with_name('out').write_text('x')"
    )
    resolved, trial = planned("job.py:f")
    run_from(pack(resolved, SweepOptions()), trial, tmp_path / "scratch")
    assert [path.name for path in (tmp_path / "scratch").rglob("*") if not path.is_dir()] == ["out"]


def test_only_code_is_taken_and_what_does_not_fit_is_named(project):
    project.write("job.py", "import large\ndef f(): pass")
    project.write("large.py", "#" * 5000)
    project.write("tools/small.py", "")
    project.write("tools/unused.py", "#" * 5000)
    for name in ("data.csv", ".hidden/a.py", "env/pyvenv.cfg", "env/a.py", "old/.launcher/sources/a.py"):
        project.write(name, "")
    warnings = []
    snapshot = read_sources(planned("job.py:f")[0], warnings.append, most_bytes=1000)
    own = {os.path.relpath(file) for file in snapshot.files if Path(file).is_relative_to(project.path)}
    assert own == {"job.py", "large.py", "tools/small.py"}
    assert len(warnings) == 1 and "too large" in warnings[0]


def test_a_private_file_stays_private_on_a_machine_that_lacks_the_original(project, tmp_path):
    files = [project.write("job.py", "import keys\ndef f(): return 1"), project.write("keys.py", "A = 1")]
    for file, mode in zip(files, (0o644, 0o600), strict=True):
        file.chmod(mode)
    resolved, trial = planned("job.py:f")
    packed = pack(resolved, SweepOptions())
    for file in files:
        file.unlink()
    run_from(packed, trial, tmp_path / "scratch")
    [copies] = Path("runs/.launcher/sources").iterdir()
    assert (copies / "keys.py").stat().st_mode & 0o777 == 0o600
    assert (copies / "job.py").stat().st_mode == (copies / ".complete").stat().st_mode

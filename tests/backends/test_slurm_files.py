"""What of the Slurm backend needs no cluster: its options and its files."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.backends.slurm.ledger import Report, as_event, read_manifest, write_manifest
from launcher.backends.slurm.options import parse_options, seconds
from launcher.backends.slurm.task import run_task
from launcher.runs.events import Finished, Notice, Started
from launcher.runs.spec import Trial

GOLDEN = Path(__file__).parents[1] / "golden" / "slurm_v1"
GOLDEN_2 = GOLDEN.with_name("slurm_v2")
TRIALS = {id: Trial(id, {}) for id in ("00000000000000aa", "00000000000000bb", "00000000000000cc")}
A, B, C = TRIALS.values()


def test_options_reach_sbatch_as_they_were_typed():
    text = (
        "time: 1:30:00, mem-per-cpu: 4G, account: 1.10, exclusive: true, spread_job: false, partition: [a, b]"
    )
    assert parse_options([{"time": 5, "gpus": 1}, text]) == {
        "time": "1:30:00",
        "gpus": "1",
        "mem_per_cpu": "4G",
        "account": "1.10",
        "exclusive": True,
        "partition": "a,b",
    }


def test_time_limits_are_read_as_sbatch_reads_them():
    limits = {"90": 5400, "1:30": 90, "1:30:00": 5400, "2-1": 176400, "0-1:30": 5400, "1-0:0:1": 86401}
    assert {text: seconds(text) for text in limits} == limits
    assert seconds("0") is None and seconds("UNLIMITED") is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"backend": "slurn"}, "Did you mean 'slurm'"),
        ({"backend": "dask"}, "Add --scheduler"),
        ({"backend": "dask", "scheduler": 8786}, "an address or a distributed.Client"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "--scheduler is for --backend dask"),
        ({"slurm": "time: 5"}, "--slurm is for --backend slurm"),
        ({"detach": True}, "--detach is for --backend slurm"),
        ({"trials_per_task": 2}, "--trials_per_task is for --backend slurm"),
        ({"backend": "slurm", "trials_per_task": 0}, "give 1 or more"),
        ({"backend": "slurm", "detach": True, "fail_fast": True}, "Leave one out"),
        ({"backend": "slurm", "slurm": "time: 1h"}, "not a time limit"),
        ({"backend": "slurm", "slurm": "array: 0-3"}, "leave array out"),
        ({"backend": "slurm", "slurm": "nodes: 2"}, "a trial is one process"),
        ({"backend": "slurm", "slurm": "job_name: ../x"}, "write job_name with"),
        ({"backend": "slurm", "slurm": "qos: null"}, "needs text"),
        ({"backend": "slurm", "slurm": {"comment": "a\ntouch x"}}, "cannot hold a line break"),
        ({"backend": "slurm", "slurm": {"a\ntouch x": 1}}, "not the long name"),
        ({"vmap_size": 4}, "without --vmap"),
        ({"vmap": True, "vmap_size": 0}, "give 1 or more"),
        ({"vmap": True, "fuse": True}, "Leave it or --fuse out"),
        ({"vmap": True, "prune": True, "minimize": "loss"}, "--prune cannot end one"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_anything_runs(project, keywords, message):
    with pytest.raises(ValueError, match=message):
        launcher.sweep("absent.py:f", **keywords)
    assert not Path("runs").exists()


def test_a_machine_without_slurm_says_so(project):
    done = project.python(
        "-m", "launcher", "sweep", "--backend=slurm", env={"PATH": str(project.path)}, status=2
    )
    assert "there is no sbatch on this machine" in done.stderr


def test_the_files_of_an_array_are_written_in_format_2_and_read_in_both(tmp_path):
    failure = Finished(B, "failed", "attempt", "ValueError: no good", ("A remark.",))
    write_manifest(tmp_path, [[A, B], [C]], "fedcba9876543210")
    report = Report(tmp_path, 0)
    report.write("notice", text="A notice.")
    report.write("started", id=B.id)
    report.write("time_limit", advanced=True)
    report.finished(failure)
    assert (tmp_path / "0.jsonl").read_bytes() == (GOLDEN / "0.jsonl").read_bytes()
    manifests = [json.loads((folder / "manifest.json").read_text()) for folder in (tmp_path, GOLDEN_2)]
    assert {**manifests[0], "launcher": "0123456789abcdef"} == manifests[1]
    assert read_manifest(GOLDEN) == read_manifest(GOLDEN_2) == [[A.id, B.id], [C.id]]
    events = [as_event(line, TRIALS) for line in Report(GOLDEN, 0).read()]
    assert events == [Notice("A notice."), Started(B.id), None, failure]


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 3}', "Upgrade launcher"), ("{", "scancel --name"), ("[]", "scancel")]
)
def test_a_newer_or_damaged_manifest_is_a_clear_error(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_manifest(tmp_path)


def test_a_line_cut_short_by_a_kill_spoils_no_other(tmp_path):
    writer, reader = Report(tmp_path, 0), Report(tmp_path, 0)
    writer.write("started", id="a")
    with open(tmp_path / "0.jsonl", "a") as file:
        file.write('{"kind": "fini')
    assert reader.read() == [{"kind": "started", "id": "a"}]
    writer.write("started", id="b")
    assert reader.read() == [{"kind": "started", "id": "b"}] and reader.read() == []


@pytest.mark.parametrize("golden", [GOLDEN, GOLDEN_2], ids=lambda path: path.name)
def test_a_task_that_another_version_queued_stops_and_asks_for_the_command_again(
    tmp_path, monkeypatch, golden
):
    shutil.copy(golden / "manifest.json", tmp_path)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    with pytest.raises(SystemExit, match="Give the sweep's command again"):
        run_task(tmp_path, "the", "arguments", "of that version")
    [event] = [as_event(line, {C.id: C}) for line in Report(tmp_path, 1).read()]
    assert (event.trial, event.status) == (C, "not run") and "command again" in event.cause

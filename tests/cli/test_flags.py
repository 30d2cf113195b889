"""Flagfiles, absl's own flags, and words that are no command."""

import json
import pstats
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import launcher
from launcher.cli.app import _exit_status
from launcher.cli.flags.flagfiles import expand_flagfiles
from launcher.errors import UsageError


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("flags") / "base.flags"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return list(expand_flagfiles(["--flagfile", str(path)]))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flagfile_may_have_a_byte_order_mark(read, encoding):
    assert read("--hparams=name: é\r\n\r\n--strict\r\n", encoding) == ["--hparams=name: é", "--strict"]


@pytest.mark.parametrize(
    ("text", "args"),
    [
        ("# a\n  // b\n--output_dir=my runs", ["--output_dir=my runs"]),
        ('--output_dir="my runs"', ["--output_dir=my runs"]),
        ("--output_dir = runs/'$a b'  # note", ["--output_dir=runs/$a b"]),
        ("--output_dir\n'my runs'", ["--output_dir", "my runs"]),
        (
            "  --output_dir 'a #1' --strict \\\n  --workers=2",
            ["--output_dir", "a #1", "--strict", "--workers=2"],
        ),
        ("--output_dir=s3://b/a#1\n--verbosity\n-1", ["--output_dir=s3://b/a#1", "--verbosity", "-1"]),
        ("--output_dir=", ["--output_dir="]),
        ("--hparams=name: 'a # b', v: '1.10'", ["--hparams=name: 'a # b', v: '1.10'"]),
        ("--hparams='a': 'b'", ["--hparams='a': 'b'"]),
        ("--gin_bindings=\"f.dir = '$D'\" # note", ["--gin_bindings=f.dir = '$D'"]),
        ("--gin_param f.name = 'a'", ["--gin_param", "f.name = 'a'"]),
        ("--gin.DIR='a'\n--gin.DIR=\"'a'\"", ["--gin.DIR='a'"] * 2),
    ],
)
def test_a_flagfile_takes_lines_in_absls_form_and_in_a_shells(read, text, args):
    assert read(text) == args


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.text("a '\"#=$\\/-", max_size=8).map("x".__add__), min_size=1, max_size=3))
def test_what_a_shell_would_read_reads_back(read, values):
    for flag in ("--output_dir", "--hparams"):
        line = " ".join(f"{flag}={shlex.quote(value + ' ')}" for value in values)
        assert read(line) == [f"{flag}={value} " for value in values]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('--output_dir="my runs', "a quote is never closed"),
        ("--output_dir=\u201cruns\u201d", "\u201c is a curly quote"),
        ('--output_dir="${HOME}/runs"', "${HOME} is not expanded"),
        ("\u2013strict", "\u2013 is a Unicode dash"),
        ("--output_dir=caf\udce9", "this is not UTF-8"),
    ],
    ids=ascii,
)
def test_a_mistake_in_a_flagfile_gives_file_and_line(project, line, message):
    Path("base.flags").write_text(f"--strict\n{line}", "utf-8", "surrogateescape")
    with pytest.raises(UsageError, match=re.escape(f"base.flags, line 2: {message}")):
        list(expand_flagfiles(["--flagfile=base.flags"]))


def test_flagfiles_nest_in_place_and_a_circle_ends(project, capsys):
    project.write("a", "--x\n--flagfile 'b'\n--z")
    project.write("b", "--y\n--flagfile=./a")
    assert list(expand_flagfiles(["run", "-flagfile=a", "--", "--flagfile=b"])) == [
        *["run", "--x", "--y", "--z"],
        *["--", "--flagfile=b"],
    ]
    assert "includes itself" in capsys.readouterr().err


def test_absls_logging_flags_do_the_same_in_a_run_and_in_each_trial(project):
    job = """
        import logging as standard
        from absl import flags, logging
        logging.set_verbosity(logging.ERROR)
        def f(x=0):
            logging.debug("absl debug")
            logging.vlog(2, "too deep")
            standard.getLogger("mine").debug("standard debug")
            standard.getLogger("quiet").warning("silenced")
            logging.set_verbosity(logging.FATAL)
            return {"flag": flags.FLAGS.logtostderr}
    """
    project.write("job.py", job)
    flags = ["job.py:f", "--logtostderr", "--alsologtostderr", "--logger_levels=quiet:ERROR"]
    project.launcher("-v", "1", "run", *flags)
    project.launcher("sweep", *flags, "--verbosity=1", "--grid=x: [1, 2]", "--workers=1")
    logs = [(run.dir / "log.txt").read_text() for run in launcher.load_runs("runs").where(flag=True)]
    lines = [re.findall(r"(?m)^I\d{4} .* job.py:\d+\] (.*)", log) for log in logs]
    assert lines == [["absl debug", "standard debug"]] * 3 and "silenced" not in "".join(logs)


def test_a_job_may_define_a_flag_named_like_a_logging_flag(project):
    job = """
        from absl import flags
        flags.DEFINE_string("log_dir", "own", "")
        def f(x): return {"dir": flags.FLAGS.log_dir}
    """
    project.write("job.py", job)
    project.launcher("sweep", "job.py:f", "--grid=x: [1, 2]", "--workers=1", "--log_dir=absl")
    assert [run.metrics["dir"] for run in launcher.load_runs("runs")] == ["own"] * 2


def test_a_run_takes_files_from_a_flagfile_and_absls_profiler(project):
    project.write("job.py", "def profiled(x=0): return {'x': x}")
    project.write("c.yaml", "x: 7")
    lines = ['--output_dir="my runs"', "--hparams_file c.yaml", "--gin_skip_unknown", "--gin.nowhere.x=1"]
    Path("base.flags").write_text("\n".join(lines), "utf-8-sig")
    done = project.launcher("job.py:profiled", "--flagfile=base.flags", "--profile_file=stats", "--nopdb")
    assert launcher.load_runs("my runs")[0].metrics == {"x": 7} and "nowhere.x" in done.stderr
    assert "profiled" in pstats.Stats("stats").get_stats_profile().func_profiles


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("watch runs --follow", "no command 'watch'.\nThe commands are run, sweep"),
        ("--output_dir x list-runs", "no command 'list-runs'"),
        ("mlp sweep", "the command comes before the job. Write: sweep mlp"),
        ("run mlp c.yaml", "Write --hparams_file c.yaml"),
        ("--outptu_dir x run", "Did you mean '--output_dir'"),
        ("sweep --run_with_pdb", "belongs to `launcher run`"),
        ("--stderrthreshold=loud", "--stderrthreshold must be one of"),
    ],
)
def test_a_mistake_in_the_command_is_named(project, args, message):
    assert message in project.launcher(*args.split(), status=2).stderr


def test_a_metric_with_a_comma_can_be_named_in_every_flag(project, capsys):
    name = "mAP@[.5,.95]"
    project.write(
        "job.py",
        f"""
        def train(lr=0.1): return {{"{name}": lr, "loss": 1 - lr}}
        def probe(): return {{"acc": 1}}
        """,
    )
    ids = [launcher.run("job.py:train", {"lr": lr}).id for lr in (0.25, 0.5)]

    def output(*args):
        capsys.readouterr()
        assert _exit_status(list(args), None) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    listed = json.loads(output("ls", f"--sort=-{name},loss", f"--columns=loss,{name}", "--format=json"))
    assert [row["id"] for row in listed] == ids[::-1]
    assert [row["id"] for row in json.loads(output("ls", f"--where={name} < 0.3", "--format=json"))] == ids[
        :1
    ]
    assert "**0.5" in output("ls", f"--best=-{name}", "--format=markdown")
    output("plot", f"--y={name},loss", "--x=lr", "--out=plot.svg")
    assert name in Path("plot.svg").read_text()
    runs = launcher.load_runs()
    assert runs.best(name, "max").id == ids[1] and len(runs.where(f"{name} > 0.3")) == 1
    output("run", "job.py:probe", "--parent=runs", f"--sort=-{name}", "--top=1", "--output_dir=probes")
    assert launcher.load_runs("probes")[0].parent.id == ids[1]


def test_a_table_is_printed_whatever_the_terminals_encoding(project):
    project.write("job.py", "def train(seed): return {'loss': seed}")
    for seed in range(2):
        launcher.run("job.py:train", {"seed": seed})
    printed = project.launcher("ls", "--over=seed", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert re.search(r"0\.5\S* \S+ 0\.71", printed)

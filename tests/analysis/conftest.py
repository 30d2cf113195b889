import csv
import io
import json
import math
from dataclasses import dataclass

import pytest

from launcher.cli import app
from launcher.runs.code import Code
from launcher.runs.record import FORMAT, to_json
from launcher.runs.spec import run_id
from launcher.storage.files.atomic import write_bytes
from launcher.storage.results.save_load import save_results
from launcher.storage.run_outputs import RunOutputs


@dataclass
class Output:
    out: str
    err: str

    @property
    def rows(self):
        """The cells of a table's rows, for values without spaces."""
        return [line.split() for line in self.out.partition("\n\n")[0].splitlines()]

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def csv(self):
        return list(csv.DictReader(io.StringIO(self.out, newline="")))


class Study:
    """Run folders like those that the product writes, without the cost of running a job for each."""

    def __init__(self, project, capsys):
        self.dir = project.path / "runs"
        self.source = project.write("train.py", "def train():\n    return 1\n")
        self._capsys = capsys

    def add(self, hparams, results=None, *, status="done", log=(), job="train.py:train", used="", **fields):
        """A bare key is the job's own. `log` holds the keywords of each call of `current_run().log`.

        `used` is the text of `operative_config.gin`, and `fields` are those of the record, as JSON has them.
        """
        own = job.rpartition(":")[2]
        hparams = {
            key if key == "seed" or "." in key or "%" in key else f"{own}.{key}": value
            for key, value in {**hparams, "seed": hparams.get("seed", 0)}.items()
        }
        identifier = run_id(job, hparams["seed"], map(repr, hparams.items()))
        folder = self.dir / identifier
        folder.mkdir(parents=True, exist_ok=True)
        code = Code(str(self.source.parent), {"train.py": self.source.read_bytes()})
        code.keep(self.dir)
        metrics, non_finite = {}, []
        if log:
            outputs = RunOutputs(folder)
            for row in log:
                outputs.log(**row)
            metrics |= outputs.close()
        if results is not None:
            saved = save_results(folder / "results.h5", results, attrs={})
            metrics, non_finite = metrics | saved.metrics, saved.non_finite
        if used:
            write_bytes(folder / "operative_config.gin", used.encode())
        record = {"format": FORMAT, "id": identifier, "status": status, "job": {"name": job}, "defaults": {}}
        record["seed"] = hparams["seed"]
        record |= {"metrics": metrics, "non_finite": non_finite, "code": code.summary, **fields}
        record["code"] = vars(record["code"])
        record = to_json(record, tuples=False) | {"hparams": to_json(hparams)}
        write_bytes(folder / "run.json", json.dumps(record).encode())
        return folder

    def edit_code(self):
        self.source.write_text(self.source.read_text() + "EDITED = 1\n")

    def cli(self, *args, status=0):
        self._capsys.readouterr()
        ended = app._exit_status(list(map(str, args)), None)
        output = Output(*self._capsys.readouterr())
        assert ended == status, output
        return output

    def listed(self, name, *args):
        """One column of `launcher ls`."""
        return [row[name] for row in self.cli("ls", "--format=json", *args).json]


@pytest.fixture
def study(project, capsys):
    return Study(project, capsys)


@pytest.fixture
def flawed(study):
    """Every flawed run has a better loss than the sound ones."""
    study.add({"lr": 1}, {"loss": 0.01})
    study.edit_code()
    study.add({"lr": 2}, {"loss": 0.02, "weights": [1.0, math.inf]})
    study.add({"lr": 3}, log=[{"loss": 0.001}], status="failed")
    study.add({"lr": 4}, {"loss": math.nan})
    study.add({"lr": 5}, {"loss": 0.7})
    study.add({"lr": 6}, {"loss": 0.5})
    return study

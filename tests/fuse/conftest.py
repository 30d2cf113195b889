import json
import os
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest


@dataclass
class Sweep:
    """A finished sweep over the cases of a job whose parameter `case` chooses what it does."""

    folder: Path
    stderr: str
    records: dict[str, dict]
    """By id, in the order in which they started."""

    def runs(self, case):
        return {id: record for id, record in self.records.items() if record["hparams"]["job.case"] == case}

    def datasets(self, id):
        found = {}

        def note(name, item):
            if isinstance(item, h5py.Dataset):
                found[name] = np.asarray(item[()]), dict(item.attrs)

        with h5py.File(self.folder / id / "results.h5") as file:
            file.visititems(note)
        return found

    def assert_same_runs(self, ordinary, case, rtol=1e-6, atol=0):
        runs = self.runs(case)
        assert runs and runs.keys() == ordinary.runs(case).keys()
        for id, expected in ordinary.runs(case).items():
            assert runs[id]["fused"] and not expected["fused"]
            for field in (
                "status",
                "error",
                "hparams",
                "seed",
                "non_finite",
                "unused",
                "unsaved",
                "code",
                "jax",
            ):
                assert runs[id][field] == expected[field], (case, field)
            assert list(runs[id]["metrics"]) == list(expected["metrics"])
            assert sorted(os.listdir(self.folder / id)) == sorted(os.listdir(ordinary.folder / id))
            for name in ("config.gin", "operative_config.gin", "log.txt")[: 2 if expected["error"] else 3]:
                assert (self.folder / id / name).read_text() == (ordinary.folder / id / name).read_text(), (
                    case
                )
            if expected["error"]:
                continue
            got, wanted = self.datasets(id), ordinary.datasets(id)
            assert got.keys() == wanted.keys()
            for name, (array, attrs) in wanted.items():
                assert (got[name][0].dtype, got[name][1]) == (array.dtype, attrs), (case, name)
                if name == "time":
                    continue
                if array.dtype.kind in "fc":
                    factor = 1 if array.dtype in (np.float32, np.complex64) else 1e-8
                    np.testing.assert_allclose(
                        got[name][0], array, rtol * factor, atol * factor, err_msg=case
                    )
                else:
                    np.testing.assert_array_equal(got[name][0], array, err_msg=case)


@pytest.fixture(scope="session")
def sweep_cases(record):
    """Runs `job.py:job` of a project at `points`, a list for each case, on one worker."""

    def sweep_cases(project, name, points, *flags, **options):
        rows = [{"case": case, **point} for case in points for point in points[case]]
        project.write("points.jsonl", "\n".join(map(json.dumps, rows)))
        command = "sweep", "job.py:job", "--points=points.jsonl", "--workers=1", f"--output_dir={name}"
        done = project.launcher(*command, *flags, timeout=600, **options)
        records = map(record, (file.parent for file in (project.path / name).glob("*/run.json")))
        ordered = sorted(records, key=lambda each: each["started"])
        return Sweep(project.path / name, done.stderr, {each["id"]: each for each in ordered})

    return sweep_cases

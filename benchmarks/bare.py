"""One trial with no launcher, saved with h5py. Takes a module's name, its hparams as JSON and a folder."""

import importlib
import json
import sys
from pathlib import Path

import h5py


def save(folder: Path, result: dict) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "results.h5", "w") as file:
        file["loss"], file["curve"] = result["loss"], result["curve"]
        for name, value in result.get("params", {}).items():
            file[f"params/{name}"] = value


if __name__ == "__main__":
    module, hparams, folder = sys.argv[1:]
    save(Path(folder), importlib.import_module(module).train(**json.loads(hparams)))

"""The module that `$JOB` names under Hydra, saving the same datasets to HDF5."""

import importlib
import os

import h5py
import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def main(config):
    result = importlib.import_module(os.environ["JOB"]).train(**config)
    with h5py.File(f"{HydraConfig.get().runtime.output_dir}/results.h5", "w") as file:
        file["loss"], file["curve"] = result["loss"], result["curve"]
        for name, value in result.get("params", {}).items():
            file[f"params/{name}"] = value


if __name__ == "__main__":
    main()

"""The module that `$JOB` names under Hydra, saving the same datasets to HDF5."""

import importlib
import os
from pathlib import Path

import hydra
from bare import save
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def main(config):
    result = importlib.import_module(os.environ["JOB"]).train(**config)
    save(Path(HydraConfig.get().runtime.output_dir), result)


if __name__ == "__main__":
    main()

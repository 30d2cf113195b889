"""`rl_job.py` for many seeds without a launcher. Takes the number of seeds and a folder.

One callback for each update appends every seed's row to a file that can be watched. Each seed is saved with h5py.
"""

import json
import sys
from pathlib import Path
from typing import TextIO

import h5py
import jax
import numpy as np
from rl_job import learn


def train_all(seeds: int, live: TextIO) -> tuple[dict, list[dict]]:
    rows = []

    def record(row: dict) -> None:
        rows.append({name: np.array(value) for name, value in row.items()})
        print(json.dumps({name: value.tolist() for name, value in rows[-1].items()}), file=live, flush=True)

    def log(step: jax.Array, **values: jax.Array) -> None:
        # Under vmap, a plain callback would be called once for each seed.
        gathered = jax.lax.all_gather(values, "seeds")
        jax.debug.callback(record, {"step": step, **gathered}, ordered=True)

    train = jax.vmap(lambda seed: learn(log, lr=0.3, gamma=0.99, updates=500, seed=seed), axis_name="seeds")
    results = jax.device_get(jax.jit(train)(np.arange(seeds)))
    jax.effects_barrier()
    return results, rows


def main(seeds: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "live.jsonl", "w") as live:
        results, rows = train_all(seeds, live)
    curves = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    steps = curves.pop("step")
    for seed in range(seeds):
        with h5py.File(folder / f"{seed}.h5", "w") as file:
            file["score"], file["curves/step"] = results["score"][seed], steps
            for name, value in results["params"].items():
                file[f"params/{name}"] = value[seed]
            for name, curve in curves.items():
                file[f"curves/{name}"] = curve[:, seed]


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

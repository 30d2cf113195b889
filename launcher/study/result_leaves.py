"""Reads single datasets of `results.h5`, so that plotting a curve does not load a model's weights."""

import contextlib
from collections.abc import Iterator

import h5py
import numpy as np

from launcher.runs.folder import RESULTS
from launcher.runs.run import Run
from launcher.storage.results.datasets import datasets_in


@contextlib.contextmanager
def result_leaves(run: Run, only: str | None = None) -> Iterator[dict[str, h5py.Dataset]]:
    """The datasets of `results.h5` by path, or `only` that one. A run that did not finish may have none."""
    path = run.dir / RESULTS
    if run.status != "done" and not path.exists():
        yield {}
        return
    with datasets_in(path, only) as found:
        yield found


def read_leaf(dataset: h5py.Dataset) -> np.ndarray:
    if h5py.check_string_dtype(dataset.dtype):
        return np.asarray(dataset.asstr(errors="replace")[()], object)
    return np.asarray(dataset[()])


def type_text(array: np.ndarray | h5py.Dataset) -> str:
    """The dtype and shape, such as `float32[16, 32]`."""
    name = "str" if array.dtype.kind in "OSU" else array.dtype.name
    return f"{name}{list(array.shape) if array.shape else ''}"

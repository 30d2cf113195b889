"""Compares a fused result with the ordinary one, as the two would be stored."""

import copy
from typing import Any

import jax.numpy as jnp
import numpy as np

from launcher.storage.results.leaves import Leaf
from launcher.storage.results.tree import to_tree
from launcher.storage.results.write import leaves

_TOLERANCE = 1e-4
_TOLERANCE_IN_64_BITS = 1e-9
_MATMUL_BITS = {"gpu": 10, "tpu": 7}
"""The bits of mantissa with which an accelerator multiplies 32-bit matrices by default."""

Stored = dict[str, Leaf | None]
"""By path. None for what could not be saved."""


def stored(result: Any) -> Stored:
    """A copy, so that the job's arrays can be freed."""
    tree, skipped = to_tree(result, pack_lists=True)
    return {**copy.deepcopy(dict(leaves(tree))), **dict.fromkeys(skipped)}


def tolerance_on(platform: str, matmul_precision: Any) -> float:
    """The relative difference that rounding alone can make in 32 bits. `vmap` changes how matrices are multiplied."""
    if platform not in _MATMUL_BITS or matmul_precision in ("highest", "float32"):
        return _TOLERANCE
    return 4 * 2.0 ** -_MATMUL_BITS[platform]


def _form(leaf: Leaf | None) -> str:
    if leaf is None:
        return "unsaved"
    return f"{leaf.attrs.get('dtype', leaf.dtype)}{list(leaf.array.shape)}{leaf.attrs.get('key_impl', '')}"


def _wide(leaf: Leaf) -> np.ndarray:
    return leaf.array.astype(np.complex128 if leaf.dtype.kind == "c" else np.float64)


def _is_close(ordinary: Leaf, fused: Leaf, tolerance: float) -> bool:
    if ordinary.dtype.kind not in "fc":
        return ordinary.array.tolist() == fused.array.tolist()
    wanted, got = _wide(ordinary), _wide(fused)
    finite = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return False
    if tolerance:
        kind = jnp.finfo(ordinary.array.dtype)
        tolerance = _TOLERANCE_IN_64_BITS if kind.bits >= 64 else max(tolerance, 4 * float(kind.eps))
    # An element that is near zero by cancellation carries the rounding errors of its neighbours' size.
    size = np.abs(wanted[finite])
    return not size.size or bool((np.abs(wanted - got)[finite] <= tolerance * (size + np.median(size))).all())


def difference(ordinary: Stored, fused: Stored, python_part: Stored, tolerance: float) -> str | None:
    """How the results differ. The `python_part` must be equal, or two readings of the clock would pass."""
    for path in {**ordinary, **fused}:
        if path not in ordinary or path not in fused:
            return f"only one of them has '{path}'"
        wanted, got = ordinary[path], fused[path]
        if _form(wanted) != _form(got):
            return f"'{path}' is {_form(got)} in place of {_form(wanted)}"
        allowed = 0 if _form(python_part.get(path)) == _form(wanted) else tolerance
        with np.errstate(all="ignore"):
            if wanted and got and not _is_close(wanted, got, allowed):
                return f"'{path}' has other values"
    return None

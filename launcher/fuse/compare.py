"""Compares a fused result with the ordinary one, as the two would be stored."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from launcher.storage.results.leaves import Leaf
from launcher.storage.results.tree import to_tree
from launcher.storage.results.write import leaves

TOLERANCE = 1e-4
TOLERANCE_IN_64_BITS = 1e-9
NUDGES = (1, -2, 3, -4)
"""Moves of the swept floats, in units in the last place. They show how far rounding alone can move a result."""
_TIMES_THE_NUDGES = 4

Stored = dict[str, Leaf | None]
"""By path. None for what could not be saved."""


def stored(result: Any) -> Stored:
    """A copy, so that the job's arrays can be freed."""
    tree, skipped = to_tree(result, pack_lists=True)
    return {**copy.deepcopy(dict(leaves(tree))), **dict.fromkeys(skipped)}


def is_finite(result: Stored) -> bool:
    return all(np.isfinite(leaf.array).all() for leaf in result.values() if leaf and leaf.dtype.kind in "fc")


def _form(leaf: Leaf | None) -> str:
    if leaf is None:
        return "unsaved"
    return f"{leaf.attrs.get('dtype', leaf.dtype)}{list(leaf.array.shape)}{leaf.attrs.get('key_impl', '')}"


def _wide(leaf: Leaf) -> np.ndarray:
    return leaf.array.astype(np.complex128 if leaf.dtype.kind == "c" else np.float64)


def _tolerance(dtype: np.dtype) -> float:
    kind = jnp.finfo(dtype)
    return TOLERANCE_IN_64_BITS if kind.bits >= 64 else max(TOLERANCE, 4 * float(kind.eps))


def _is_close(ordinary: Leaf, fused: Leaf, nudged: Iterable[Leaf]) -> bool:
    if ordinary.dtype.kind not in "biufc":
        return ordinary.array.tolist() == fused.array.tolist()
    if np.array_equal(ordinary.array, fused.array):
        return True
    wanted, got = _wide(ordinary), _wide(fused)
    finite = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return False
    gaps = [np.abs(_wide(leaf) - got) for leaf in nudged]
    allowed = _TIMES_THE_NUDGES * max((gap[np.isfinite(gap)].max(initial=0) for gap in gaps), default=0)
    if ordinary.dtype.kind in "fc" and finite.any():
        # An element that is near zero by cancellation carries the rounding errors of its neighbours' size.
        size = np.abs(wanted[finite])
        allowed += _tolerance(ordinary.array.dtype) * (size + np.median(size))
    elif ordinary.dtype.kind in "biu" and not allowed:
        return False
    return bool((np.abs(wanted - got)[finite] <= allowed).all())


def python_difference(ordinary: Stored, python_part: Stored) -> str | None:
    """Values that Python computed must be equal exactly. A tolerance would pass two readings of the clock."""
    for path, got in python_part.items():
        wanted = ordinary.get(path)
        if not (wanted and got and _form(wanted) == _form(got) and wanted.dtype.kind in "fc"):
            continue
        if not np.array_equal(_wide(wanted), _wide(got), equal_nan=True):
            return f"'{path}' has other values"
    return None


def difference(ordinary: Stored, fused: Stored, nudged: Sequence[Stored] = ()) -> str | None:
    """How the results differ beyond the tolerance, which `nudged` results of the same trial may widen."""
    for path in {**ordinary, **fused}:
        if path not in ordinary or path not in fused:
            return f"only one of them has '{path}'"
        wanted, got = ordinary[path], fused[path]
        if _form(wanted) != _form(got):
            return f"'{path}' is {_form(got)} in place of {_form(wanted)}"
        with np.errstate(all="ignore"):
            if wanted and got and not _is_close(wanted, got, filter(None, (other[path] for other in nudged))):
                return f"'{path}' has other values"
    return None

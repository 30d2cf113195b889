"""Checks the compression settings, and rounds floats so that they compress better."""

import numbers

import numpy as np

from launcher.errors import UsageError

_MOST_BITS = 52


def check_compaction(compression: str | None, keep_bits: int | None) -> None:
    """Raises UsageError for settings that a save would refuse."""
    if compression is not None and compression != "gzip":
        raise UsageError(
            f"compression={compression!r} is not supported. Use 'gzip', which needs no plugin to read."
        )
    is_integer = isinstance(keep_bits, numbers.Integral) and not isinstance(keep_bits, bool)
    if keep_bits is not None and not (is_integer and 0 <= keep_bits <= _MOST_BITS):
        raise UsageError(
            f"keep_bits={keep_bits!r} is not a number of mantissa bits. Give a whole number from 0 to "
            f"{_MOST_BITS}; 10 keeps about three decimal digits."
        )


def can_round(dtype: np.dtype) -> bool:
    """Whether this is an IEEE float or complex type. The layout of long doubles varies by machine."""
    return dtype.char in "efdFD"


def round_mantissa(array: np.ndarray, keep_bits: int) -> np.ndarray:
    """`array` rounded to `keep_bits` mantissa bits, ties to even: relative error <= 2**-(keep_bits + 1).

    Subnormals and numbers close to overflow are left unchanged, since rounding would break that bound.
    """
    info = np.finfo(array.dtype.newbyteorder("="))
    dropped = info.nmant - int(keep_bits)
    if dropped <= 0:
        return array
    native = np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("="))
    parts = native.view(info.dtype)  # A complex number is rounded as its two parts.
    bits = parts.view(f"u{parts.itemsize}")
    rounded = (bits >> dropped) & 1
    rounded += (1 << (dropped - 1)) - 1
    rounded += bits
    rounded >>= dropped
    rounded <<= dropped
    result = rounded.view(info.dtype)
    with np.errstate(invalid="ignore"):
        safe = np.isfinite(parts) & np.isfinite(result) & (np.abs(parts) >= info.smallest_normal)
    np.copyto(rounded, bits, where=~safe)
    return result.view(native.dtype)

from fractions import Fraction

import h5py
import numpy as np
import pytest

from launcher import h5_to_dict, save_h5py
from launcher.errors import UsageError
from launcher.storage.results.compression import round_mantissa
from launcher.storage.results.save_load import save_results


@pytest.mark.parametrize("keep_bits", range(12))
def test_the_error_bound_holds_for_every_float16(keep_bits):
    every = np.arange(2**16).astype(np.uint16).view(np.float16)
    rounded, finite = round_mantissa(every, keep_bits), np.isfinite(every)
    assert rounded[~finite].tobytes() == every[~finite].tobytes()
    assert (np.signbit(rounded) == np.signbit(every)).all()
    before, after = every[finite].astype(float), rounded[finite].astype(float)
    assert (abs(after - before) <= abs(before) * 2.0 ** -(keep_bits + 1)).all()
    ordinary = (abs(before) >= 2.0**-14) & (abs(before) < 2.0**15)
    assert (np.frexp(after[ordinary])[0] * 2 ** (keep_bits + 1) % 1 == 0).all()


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<c8", ">c16"])
@pytest.mark.parametrize("keep_bits", [0, 7, 22])
def test_the_error_bound_holds_across_the_range_of_wider_floats(dtype, keep_bits):
    info = np.finfo(np.dtype(dtype).newbyteorder("="))
    parts = np.frombuffer(np.random.default_rng(0).bytes(1600), info.dtype)
    parts = np.array([info.max, info.smallest_subnormal, *parts[np.isfinite(parts)][:150]])
    native = np.dtype(dtype).newbyteorder("=")
    rounded = round_mantissa(parts.view(native).astype(dtype), keep_bits).astype(native).view(info.dtype)
    assert (rounded != parts).any()
    for before, after in zip(map(Fraction, parts.tolist()), map(Fraction, rounded.tolist()), strict=True):
        assert abs(after - before) <= abs(before) / 2 ** (keep_bits + 1)


def test_ties_go_to_even_so_that_means_do_not_drift():
    assert round_mantissa(np.array([1.125, 1.375, -1.125]), 2).tolist() == [1.0, 1.5, -1.0]


def test_only_float_arrays_are_rounded_and_each_says_so(tmp_path):
    trace = np.array([1.3, np.nan, -np.inf])
    kept = {
        "scalar": 1.3,
        "counts": np.arange(1001),
        "mixed": [1001, 1.3],
        "empty": np.zeros((0, 3)),
        "s": ["a"],
    }
    saved = save_results(tmp_path / "f.h5", {"trace": trace, **kept}, attrs={}, keep_bits=2)
    np.testing.assert_equal(h5_to_dict(tmp_path / "f.h5"), {"trace": [1.25, np.nan, -np.inf], **kept})
    assert trace[0] == saved.metrics["scalar"] == 1.3
    with h5py.File(tmp_path / "f.h5") as file:
        assert {name: dict(file[name].attrs) for name in file if file[name].attrs} == {
            "trace": {"keep_bits": 2},
            "empty": {"keep_bits": 2},
        }


def test_rounding_shrinks_a_file_that_stock_h5py_reads(tmp_path):
    trace = np.random.default_rng(0).normal(size=(2000, 10))
    sizes = []
    for options in ({}, {"compression": "gzip"}, {"keep_bits": 10}):
        save_h5py(tmp_path / "f.h5", trace, **options)
        sizes.append((tmp_path / "f.h5").stat().st_size)
        with h5py.File(tmp_path / "f.h5") as file:
            assert file["value"].compression == ("gzip" if options else None)
            np.testing.assert_allclose(file["value"], trace, rtol=2.0**-11 if "keep_bits" in options else 0)
    assert sizes[0] > sizes[1] > 3 * sizes[2]


@pytest.mark.parametrize(
    "options",
    [{"compression": "lzf"}, {"compression": True}, *({"keep_bits": n} for n in (-1, 53, 2.5, True, "8"))],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        save_h5py(tmp_path / "f.h5", 1.0, **options)
    assert not any(tmp_path.iterdir())

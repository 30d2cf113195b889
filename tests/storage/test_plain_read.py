"""Reading files that something else wrote, or that are broken."""

import io
import pickle

import h5py
import numpy as np
import pytest

from launcher import h5_to_dict, load_h5py, save_h5py
from launcher.errors import UsageError
from launcher.storage.files.atomic import write_bytes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "theirs.h5"


def test_a_file_from_plain_h5py_reads(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name in ["steps/10", "steps/2", "steps/1", "layer10", "layer2"]:
            file[name] = 1.5
        file["fixed"] = np.bytes_("é".encode())
        file["words"] = np.array([b"a", b"bc"])
        file["latin"] = b"\xe9"
        file["table"] = np.array([(1, b"x")], [("n", ">i2"), ("s", "S4")])
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2]
        file.create_dataset("vectors", (2,), np.dtype(("f4", (3,))))
        file["nothing"] = h5py.Empty("f4")
        file["type"] = np.dtype("f4")
        file["ref"] = file["layer2"].ref
        file["soft"] = h5py.SoftLink("/steps/./2")
        file["twin"] = file["steps"]
        file[b"\xff"] = 1
    loaded = h5_to_dict(path)
    assert list(loaded["steps"]) == list(loaded["twin"]) == ["1", "2", "10"]
    assert [name for name in loaded if name.startswith("layer")] == ["layer2", "layer10"]
    assert (loaded["fixed"], loaded["words"].tolist(), loaded["table"].tolist()) == (
        "é",
        ["a", "bc"],
        [(1, "x")],
    )
    assert loaded["latin"].encode(errors="surrogateescape") == b"\xe9" and loaded["\udcff"] == 1
    assert [row.tolist() for row in loaded["ragged"]] == [[1, 2], []] and loaded["vectors"].shape == (2, 3)
    assert (loaded["nothing"], loaded["ref"], loaded["soft"]) == (
        None,
        "/layer2",
        1.5,
    ) and "type" not in loaded
    with h5py.File(path) as file:
        assert h5_to_dict(file["steps"]) == loaded["steps"]


def test_nothing_is_read_from_another_file_and_loops_end(path, tmp_path):
    other = str(tmp_path / "other.h5")
    save_h5py(other, {"x": np.ones(1)})
    layout = h5py.VirtualLayout((1,), "f8")
    layout[:] = h5py.VirtualSource(other, "x", (1,))
    with h5py.File(path, "w") as file:
        file["kept/x"] = 1
        file["kept/up"] = file["/"]
        file["external"] = h5py.ExternalLink(other, "/")
        file["through"] = h5py.SoftLink("/external/x")
        file["dangling"] = h5py.SoftLink("/absent/x")
        file["loop"] = h5py.SoftLink("loop")
        file.create_dataset("raw", (8,), "u1", external=[(other, 0, 8)])
        file.create_virtual_dataset("virtual", layout)
    with pytest.warns(
        UserWarning, match="theirs.h5.*/dangling.*/external.*/kept/up.*/loop.*/raw.*/through.*/virtual"
    ):
        assert h5_to_dict(path) == {"kept": {"x": 1}}


def npy():
    np.save(buffer := io.BytesIO(), np.ones(3))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda data: data[:-1], "is truncated: it has [0-9,]+ of its [0-9,]+ bytes"),
        (lambda data: data[:20], "is a truncated or damaged HDF5 file"),
        (lambda data: data[:3], "is a truncated or damaged HDF5 file"),
        (lambda data: b"", "is empty"),
        (lambda data: npy(), "looks like a NumPy .npy file"),
        (lambda data: pickle.dumps(1), "looks like a pickle"),
        (lambda data: b"loss,step\n", "is not an HDF5 file: it begins with b'loss,step"),
        (lambda data: data[:-40] + bytes(40), "cannot read '/x'"),
    ],
)
@pytest.mark.parametrize("place", ["tmp_path", "s3_url"])
def test_a_broken_or_foreign_file_is_named_with_its_fault(path, spoil, problem, place, request):
    save_h5py(path, {"x": np.arange(1000)}, compression="gzip")
    broken = f"{request.getfixturevalue(place)}/broken.h5"
    write_bytes(broken, spoil(path.read_bytes()))
    with pytest.raises(UsageError, match=f"^{broken}.*{problem}"):
        h5_to_dict(broken)


def test_a_missing_file_and_a_folder_are_the_usual_errors(path):
    with pytest.raises(FileNotFoundError, match="theirs.h5"):
        load_h5py(path)
    with pytest.raises(IsADirectoryError):
        load_h5py(path.parent)


def test_a_missing_compression_plugin_is_named_as_the_cause(path):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (4,), "u1", compression=32015, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"zstd")
    with pytest.raises(UsageError, match="'/x'.*hdf5plugin"):
        h5_to_dict(path)


def test_a_newer_format_is_refused(path):
    with h5py.File(path, "w") as file:
        file.attrs["launcher_plain_format"] = 2
        with pytest.raises(UsageError, match="Upgrade"):
            h5_to_dict(file)
    with pytest.raises(UsageError, match="theirs.h5 has format 2"):
        load_h5py(path)


def test_a_closed_file_does_not_read_as_an_empty_one(path):
    save_h5py(path, 1)
    with load_h5py(path) as file, pytest.raises(UsageError, match="not a Dataset"):
        h5_to_dict(file["value"])
    with pytest.raises(UsageError, match="closed"):
        h5_to_dict(file)

import numpy as np
import pytest

from launcher import H5Logger, h5_to_dict, save_h5py
from launcher.errors import UsageError
from launcher.storage.metrics.run_log import read_history
from launcher.storage.run_outputs import RunOutputs

torch = pytest.importorskip("torch")


def tensors():
    """Each with the array that it should read back as."""
    values = [0.5, -2.0]
    weight = torch.tensor(values, requires_grad=True)
    return {
        "leaf": (weight, np.float32(values)),
        "loss": (weight.sum(), np.float32(-1.5)),
        "parameter": (torch.nn.Parameter(weight.detach().bfloat16()), np.float32(values)),
        "bfloat16": (weight.bfloat16(), np.float32(values)),
        "float8": (weight.detach().to(torch.float8_e4m3fn), np.float32(values)),
        "float16": (weight.half(), np.float16(values)),
        "int64": (torch.tensor(2**62 + 1), np.int64(2**62 + 1)),
        "bool": (weight > 0, np.array([True, False])),
        "conjugate": (torch.tensor([1 + 2j]).conj(), np.complex64([1 - 2j])),
        "transposed": (torch.arange(6).reshape(2, 3).T, np.arange(6).reshape(2, 3).T),
        "empty": (torch.zeros(0, 2), np.zeros((0, 2), "f4")),
    }


def test_tensors_are_saved_and_logged_with_their_values(tmp_path):
    row = {name: tensor for name, (tensor, _) in tensors().items()}
    save_h5py(tmp_path / "saved.h5", row)
    with H5Logger(tmp_path / "log.h5") as logger:
        logger.append(**row)
        logger.set(last=row)
    outputs = RunOutputs(tmp_path)
    outputs.log(torch.tensor(3), **row)
    assert outputs.close()["loss"] == -1.5
    saved, log = h5_to_dict(tmp_path / "saved.h5"), h5_to_dict(tmp_path / "log.h5")
    history = read_history(tmp_path / "metrics.h5")
    for name, (_, expected) in tensors().items():
        for found in (saved[name], log[name][0], log["last"][name], history[name]["value"][0]):
            np.testing.assert_array_equal(found, expected, name, strict=True)
    assert history["loss"]["step"] == [3]


def test_a_logged_tensor_is_copied_at_the_call(tmp_path):
    tensor = torch.zeros(2)
    with H5Logger(tmp_path / "log.h5") as logger:
        for _ in range(2):
            logger.append(x=tensor)
            tensor += 1
    assert h5_to_dict(tmp_path / "log.h5")["x"].tolist() == [[0, 0], [1, 1]]


def test_lists_of_tensors_and_state_dicts_are_stored(tmp_path):
    model = torch.nn.Linear(2, 1, dtype=torch.bfloat16)
    losses = [torch.tensor(value, requires_grad=True).bfloat16() for value in (1.0, 0.5)]
    value = {"model": model.state_dict(), "losses": losses}
    save_h5py(tmp_path / "saved.h5", value, pack_lists=True)
    H5Logger(tmp_path / "log.h5").set_and_write(**value)
    for name in ("saved.h5", "log.h5"):
        found = h5_to_dict(tmp_path / name)
        assert found["losses"].tolist() == [1, 0.5]
        assert found["model"]["weight"].tolist() == model.weight.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_with_no_plain_array_is_refused_by_name(tmp_path):
    for tensor in (torch.eye(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(UsageError, match="odd"):
            save_h5py(tmp_path / "saved.h5", {"odd": tensor})
        with pytest.raises(UsageError, match="odd"):
            H5Logger(tmp_path / "log.h5").append(odd=tensor)

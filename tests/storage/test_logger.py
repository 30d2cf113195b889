import concurrent.futures
import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from launcher import H5Logger, h5_to_dict
from launcher.errors import UsageError

WIDE = 8192  # Rows this wide soon make a file that is worth a spare copy.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.h5"


def test_appends_stack_and_sets_replace(listed, path):
    buffer = np.zeros(2)
    with H5Logger(path) as logger:
        logger.set_and_write(config={"name": "first", "size": [1, 2, 3]})
        for step in range(3):
            buffer[:] = step
            logger.append(
                x=buffer, self=step, inner={"loss": jnp.float32(step), "tag": f"é{step}", "no": None}
            )
            logger.append_and_write(**{"inner/grid": [[step, 1], [2, 3]], "empty": np.zeros((0, 2))})
        logger.set(config={"name": "second", "size": 4})
    assert listed(h5_to_dict(path)) == {
        "config": {"name": "second", "size": 4},
        "x": [[0, 0], [1, 1], [2, 2]],
        "self": [0, 1, 2],
        "inner": {"loss": [0, 1, 2], "tag": ["é0", "é1", "é2"], "grid": [[[i, 1], [2, 3]] for i in range(3)]},
        "empty": [[], [], []],
    }
    with h5py.File(path) as file:
        assert (file["inner/loss"].dtype, file["empty"].shape) == (np.float32, (3, 0, 2))


def test_the_blacklist_leaves_out_names_and_groups_and_verbose_prints_the_rest(listed, path, capsys):
    with H5Logger(path, blacklist=["grad", "eval/images"], verbose=True) as logger:
        logger.append(grad={"w": object()}, grad_norm=2.5, eval={"images": object(), "hits": np.ones((2, 3))})
    assert listed(h5_to_dict(path)) == {"grad_norm": [2.5], "eval": {"hits": [[[1] * 3] * 2]}}
    assert capsys.readouterr().out == "grad_norm=2.5  eval/hits=float64[2, 3]\n"


def test_rows_are_written_when_the_block_fails(listed, path):
    with pytest.raises(ZeroDivisionError), H5Logger(path) as logger:
        logger.append(x=1)
        logger.append(x=1 / 0)
    assert listed(h5_to_dict(path)) == {"x": [1]}


def test_no_earlier_file_is_lost(path):
    for run in range(3):
        H5Logger(path).append_and_write(run=run)
    H5Logger(path).append(run="never written")
    runs = {file.name: h5_to_dict(file)["run"].item() for file in path.parent.iterdir()}
    assert runs == {"log.h5": 2, "log.h5.old": 1, "log.h5.old.1": 0}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": np.ones(3)}, r"'x' with shape \(3,\).*\(2,\)"),
        ({"x": ["a", "b"]}, "text and numbers"),
        ({"x": {"inner": 1}}, "both as a value and as a dict"),
        ({"group": 1}, "both as a value and as a dict"),
        ({"fixed": 1}, "which was set"),
        ({"huge": 0.5}, r"2\*\*53"),
        ({"y": object()}, "Cannot log 'y'"),
        ({"y": [1, [2]]}, "do not make one array"),
        ({"y": [2**53 + 1, 0.5]}, "do not make one array"),
        ({"y": [[2**53 + 1], [0.5]]}, "do not make one array"),
        ({"y": 2**64}, "no plain HDF5 type"),
        ({"y": "a\0b"}, "no plain HDF5 type"),
        ({"y": {"z": 1}, "y/z": 2}, "two values named 'y/z'"),
    ],
)
def test_a_refused_row_appends_nothing(listed, path, bad, message):
    with H5Logger(path) as logger:
        logger.set(fixed=0)
        logger.append(n=0, x=[1, 2], group={"a": 1}, huge=2**53 + 1)
        with pytest.raises(UsageError, match=message):
            logger.append(n=0.5, new=1, **bad)
    loaded = h5_to_dict(path)
    assert listed(loaded) == {"fixed": 0, "n": [0], "x": [[1, 2]], "group": {"a": [1]}, "huge": [2**53 + 1]}
    assert loaded["n"].dtype == np.int64


def test_setting_never_erases_rows_and_a_tracer_is_refused(path):
    logger = H5Logger(path)
    logger.append(x=1)
    with pytest.raises(UsageError, match="would erase"):
        logger.set(x=2)
    with pytest.raises(UsageError, match="tracer"):
        jax.jit(lambda x: logger.append(x=x))(1)


@pytest.mark.parametrize("writes", [True, False])
def test_a_changed_dtype_widens(path, writes):
    values = [True, np.int8(-3), np.uint32(2**32 - 1), jnp.bfloat16(2.0**100), 0.1, np.float16(0.5), 1j, 7]
    with H5Logger(path) as logger:
        for value in values:
            logger.append(x=value, ballast=np.zeros(WIDE))
            if writes:
                logger.write()
    assert h5_to_dict(path)["x"].tolist() == [1, -3, 2**32 - 1, 2.0**100, 0.1, 0.5, 1j, 7]


def bytes_written():
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["wchar"])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of written bytes")
def test_writing_after_every_row_writes_each_row_a_fixed_number_of_times(path):
    before = bytes_written()
    with H5Logger(path) as logger:
        for step in range(60):
            logger.append_and_write(x=np.full(WIDE, step))
    assert 1 <= (bytes_written() - before) / path.stat().st_size < 3  # Copying each time would give 30.
    assert (h5_to_dict(path)["x"] == np.arange(60)[:, None]).all()
    assert os.listdir(path.parent) == ["log.h5"]


def test_setting_a_growing_value_does_not_bloat_the_file(path):
    with H5Logger(path) as logger:
        for size in range(1, 40):
            logger.set_and_write(x=np.ones((size, 1000)))
    assert path.stat().st_size < 5 * h5_to_dict(path)["x"].nbytes


@pytest.mark.parametrize("holder", ["h5py", "lockless", "link"])
def test_a_file_that_a_reader_holds_never_changes(path, holder):
    if holder == "lockless" and sys.platform != "linux":
        pytest.skip("only Linux tells who has a file open")
    logger = H5Logger(path)
    for step in range(5):
        logger.append_and_write(x=np.full(WIDE, step))
    before = path.read_bytes()
    if holder == "link":
        os.link(path, path.with_name("link"))
    else:
        reader = h5py.File(path) if holder == "h5py" else path.open("rb")
    for step in range(5, 10):
        logger.append_and_write(x=np.full(WIDE, step))
    if holder == "link":
        assert path.with_name("link").read_bytes() == before
    else:
        with reader:
            assert len(reader["x"]) == 5 if holder == "h5py" else reader.read() == before
    assert h5_to_dict(path)["x"][:, 0].tolist() == list(range(10))


def test_a_reader_that_has_opened_the_file_can_always_lock_it(path):
    def append_twice():
        for _ in range(2):
            logger.append_and_write(x=np.zeros(WIDE))

    logger = H5Logger(path)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for _ in range(6):
            append_twice()
            with path.open("rb") as reader:
                writing = pool.submit(append_twice)
                while not concurrent.futures.wait([writing], 1e-4).done:
                    fcntl.flock(reader, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    fcntl.flock(reader, fcntl.LOCK_UN)
                writing.result()
    assert len(h5_to_dict(path)["x"]) == 24


READER = """
import sys, h5py
rows = 0
while rows < 60:
    with h5py.File(sys.argv[1]) as file:
        steps, wide = file["step"][:], file["wide"][:, -1]
    assert len(steps) >= rows and steps.tolist() == wide.tolist() == list(range(len(steps)))
    if not rows:
        print("reading", flush=True)
    rows = len(steps)
"""


def test_another_process_reads_whole_rows_throughout(path):
    logger = H5Logger(path)
    logger.append_and_write(step=0, wide=np.zeros(WIDE))
    with subprocess.Popen([sys.executable, "-c", READER, path], stdout=subprocess.PIPE) as reader:
        try:
            reader.stdout.readline()
            for step in range(1, 60):
                logger.append_and_write(step=step, wide=np.full(WIDE, step))
            assert reader.wait(120) == 0
        finally:
            reader.kill()


def test_rows_survive_a_write_that_fails(path):
    logger = H5Logger(path.parent / "folder" / "log.h5")
    for step in range(5):
        logger.append_and_write(x=np.full(WIDE, step))
    (path.parent / "folder").rename(path.parent / "away")
    (path.parent / "folder").touch()
    with pytest.raises(OSError):
        logger.append_and_write(x=np.full(WIDE, 5))
    (path.parent / "folder").unlink()
    (path.parent / "away").rename(path.parent / "folder")
    for step in (6, 7):
        logger.append_and_write(x=np.full(WIDE, step))
    assert h5_to_dict(path.parent / "folder" / "log.h5")["x"][:, 0].tolist() == list(range(8))


def test_a_displaced_logger_does_not_mix_its_rows_in(listed, path):
    first = H5Logger(path)
    first.append_and_write(x=1)
    H5Logger(path).append_and_write(x=2)
    with pytest.raises(UsageError, match="Another writer"):
        first.append_and_write(x=3)
    assert listed(h5_to_dict(path)) == {"x": [2]}


PROCESS = """
import sys, jax, launcher
index, address = int(sys.argv[1]), sys.argv[2]
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
launcher.H5Logger(f"log{index}.h5").append_and_write(x=1)
launcher.Checkpoints(f"checkpoints{index}").save(0, 1)
"""


@pytest.fixture
def address():
    """Stays bound, so that the system gives the port to nobody else, and a server that names it can listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            reserved.setsockopt(socket.SOL_SOCKET, option, 1)
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_only_process_0_writes(tmp_path, address):
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-c", PROCESS]
    processes = [subprocess.Popen([*command, index, address], cwd=tmp_path, env=env) for index in "01"]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert sorted(os.listdir(tmp_path)) == ["checkpoints0", "log0.h5"]


def test_logging_to_an_object_store(s3_url):
    H5Logger(f"{s3_url}/log.h5").set_and_write(run="earlier")
    with H5Logger(f"{s3_url}/log.h5") as logger:
        for step in range(5):
            logger.append_and_write(x=np.full(WIDE, step))
            assert h5_to_dict(f"{s3_url}/log.h5")["x"][:, 0].tolist() == list(range(step + 1))
    assert h5_to_dict(f"{s3_url}/log.h5.old") == {"run": "earlier"}

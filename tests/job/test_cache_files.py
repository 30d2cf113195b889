"""The files through which the processes of a sweep share what `@launcher.cached` keeps."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from launcher.job.cache.folder import sweep_folder

WORKER = """
import os, pathlib, sys, time, launcher, numpy as np
from launcher.job.cache.folder import keep_in
keep_in(pathlib.Path(sys.argv[1]))

def note(text="x"):
    with open("loads", "a") as file:
        file.write(text)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (path := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return path


@pytest.fixture
def folder(temporary):
    with sweep_folder("token") as folder:
        yield folder


@pytest.fixture
def start(project):
    processes = []

    def start(program, *arguments, **options):
        command = [sys.executable, "-uc", program, *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, text=True, **pipes, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def worker(start, folder):
    return lambda program, *arguments, **options: start(
        WORKER + textwrap.dedent(program), folder, *arguments, **options
    )


def finish(process):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return out, errors


def loads():
    return Path("loads").read_text() if Path("loads").exists() else ""


OWNER = """
import sys
from launcher.job.cache.folder import sweep_folder
with sweep_folder(sys.argv[1]) as folder:
    (folder / "file").touch()
    assert not {"numpy", "jax", "gin"} & sys.modules.keys()
    print(folder)
    sys.stdin.read()
"""


def test_the_last_owner_to_leave_removes_the_folder(start):
    owners = [start(OWNER, token) for token in ("a", "a", "b")]
    first, second, other = (Path(owner.stdout.readline().strip()) for owner in owners)
    assert first == second != other and first.stat().st_mode & 0o777 == 0o700
    finish(owners[0])
    assert (first / "file").exists()
    finish(owners[1])
    assert not first.exists() and other.exists()


def test_a_later_sweep_removes_the_folder_of_a_killed_one_only(start):
    owners = [start(OWNER, token) for token in "ab"]
    dead, alive = (Path(owner.stdout.readline().strip()) for owner in owners)
    owners[0].kill()
    owners[0].wait()
    with sweep_folder("c"):
        assert not dead.exists() and (alive / "file").exists()


def test_owners_that_come_and_go_always_have_the_folder(start, temporary):
    program = """if True:
        import os
        from launcher.job.cache.folder import sweep_folder
        for _ in range(300):
            with sweep_folder("a") as folder:
                (file := folder / str(os.getpid())).touch()
                file.unlink()
    """
    for owner in [start(program) for _ in range(3)]:
        finish(owner)
    assert not list(temporary.iterdir())


def test_a_forked_child_does_not_keep_the_folder(project, temporary):
    program = """if True:
        import os
        from launcher.job.cache.folder import sweep_folder
        reading, writing = os.pipe()
        with sweep_folder("a") as folder:
            if not os.fork():
                os.close(writing)
                os.read(reading, 1)
                os._exit(0)
        print(folder.exists())
    """
    assert project.python("-c", program).stdout == "False\n"


SLOW = """
    @launcher.cached
    def load():
        note()
        wait_for("go")
        if sys.argv[2:] == ["raise"]:
            raise KeyError
        return np.arange(10**6)
    print("calling")
    print(load()[-1])
"""


@pytest.mark.parametrize("end", ["return", "raise", "kill"])
def test_the_others_wait_for_the_first_however_it_ends(worker, wait_until, end):
    first = worker(SLOW, end)
    wait_until(loads, first)
    others = [worker(SLOW) for _ in range(2)]
    assert [other.stdout.readline() for other in others] == ["calling\n"] * 2
    if end == "kill":
        first.kill()
        first.wait()
    Path("go").touch()
    assert [finish(other) for other in others] == [("999999\n", "")] * 2
    assert loads() == ("x" if end == "return" else "xx")


def test_waiting_can_be_interrupted(worker, wait_until):
    wait_until(loads, worker(SLOW))
    alarm = """
    import signal
    from launcher import cached
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(1)
    """
    waiting = worker(alarm + SLOW)
    assert "in _turn_to_compute" in waiting.communicate(timeout=120)[1]
    assert waiting.returncode == -signal.SIGINT and loads() == "x"


def test_nested_calls_and_threads_compute_each_value_once(worker):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        @launcher.cached
        def inner():
            note("i")
            time.sleep(0.2)
            return 10
        @launcher.cached
        def outer(n):
            note(str(n))
            with ThreadPoolExecutor(2) as pool:
                return n + sum(pool.map(lambda _: inner(), range(2)))
        @launcher.cached
        def endless(): return endless()

        print(list(ThreadPoolExecutor(4).map(outer, [1, 2, 1, 2])))
        try:
            endless()
        except (RecursionError, ValueError):
            print("ended")
    """
    assert [finish(each)[0] for each in [worker(program) for _ in range(2)]] == [
        "[21, 22, 21, 22]\nended\n"
    ] * 2
    assert sorted(loads()) == ["1", "2", "i"]


ARRAYS = """
    import jax, jax.numpy as jnp, pytest
    from jax.sharding import NamedSharding, PartitionSpec as P, Mesh
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, second = Mesh(jax.devices(), "a"), jax.devices()[1]

    def make():
        block = np.arange(24.0).reshape(2, 3, 4)
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
            wide = jnp.full(2, 0.1, "float64")
        with jax.default_device(second):
            elsewhere = jnp.ones(2)
        split = NamedSharding(mesh, P("a"))
        return [
            block, block.T, block.transpose(1, 2, 0), block[::-1, :, ::2], np.array(1), np.ones((0, 2)),
            np.ones(3, jnp.bfloat16), np.array(["a", "bc"]), np.ones(2, "M8[s]"), np.ones(2, "i1,>f8"),
            np.ones(int(sys.argv[2])), jnp.ones(2, "bfloat16"), jnp.ones(2, "int4"), jnp.asarray(1.0),
            jnp.full(2, 3), wide, elsewhere, jax.device_put(jnp.ones(2), second),
            jax.device_put(jnp.arange(4), split), jax.device_put(jnp.full(2, 1.0), split),
            jax.random.key(1), jax.random.key(2, impl="rbg"), jax.device_put(jax.random.key(3), second),
            jax.device_put(jax.random.split(jax.random.key(4)), split),
        ]

    @launcher.cached
    def load():
        note()
        return make()

    def facts(array):
        if isinstance(array, np.ndarray):
            return type(array), array.dtype, array.shape, array.tobytes(), np.array(array).strides
        bits = jax.random.key_data(array) if "key" in str(array.dtype) else array
        return jax.typeof(array), array.sharding, array.committed, np.asarray(bits).tobytes()

    if sys.argv[3] == "mesh":
        (getattr(jax, "set_mesh", None) or jax.sharding.set_mesh)(mesh)
        make = lambda: [jnp.ones(2), jnp.asarray(1.0), jax.random.key(0), jax.device_put(np.ones(2), P("a"))]
    jax.jit(lambda: load()[-1])()
    for kept, made in zip(load(), make(), strict=True):
        assert facts(kept) == facts(made), (facts(kept), facts(made))
        if isinstance(kept, np.ndarray):
            with pytest.raises(ValueError, match="WRITEABLE"):
                kept.flags.writeable = True
"""


@pytest.mark.parametrize(("size", "context"), [(1, ""), (10**6, ""), (1, "mesh")])
def test_arrays_come_back_as_they_were_made(worker, size, context):
    assert [finish(worker(ARRAYS, size, context)) for _ in range(2)] == [("", "")] * 2
    assert loads() == "x"


def test_a_device_array_outlasts_an_import_and_a_donation(worker):
    program = """
        import jax, jax.numpy as jnp
        def define():
            @launcher.cached
            def load():
                note()
                return jnp.ones(10**6)
            return load
        assert define()() is define()()
        assert jax.jit(lambda w: w + 1, donate_argnums=0)(define()())[0] == 2
        assert define()()[0] == 1
        define()().delete()
        assert define()()[0] == 1
    """
    finish(worker(program))
    assert loads() == "x"


def test_a_trial_with_other_devices_or_precision_has_its_own_value(worker):
    program = """
        import jax
        @launcher.cached
        def load():
            return jax.numpy.ones(jax.device_count())
        print(load().nbytes)
    """
    settings = [{}, {"JAX_ENABLE_X64": "1"}, {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}]
    assert [finish(worker(program, env={**os.environ, **each}))[0] for each in settings] == [
        "4\n",
        "8\n",
        "12\n",
    ]


def test_each_process_of_a_group_keeps_its_own_value(worker):
    program = """
        import jax
        address = sys.argv[2]
        jax.distributed.initialize(
            address, 2, int(sys.argv[3]), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        note(str(launcher.cached(lambda: jax.process_index())()))
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for process in [worker(program, address, index) for index in range(2)]:
        finish(process)
    assert sorted(loads()) == ["0", "1"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_arrays_are_maps_of_the_file_and_hold_no_descriptor(worker, folder):
    program = """
        import jax.numpy as jnp, psutil
        host, device = launcher.cached(lambda: (np.ones(10**6), jnp.ones(10**6)))()
        for address in (host.ctypes.data, device.unsafe_buffer_pointer()):
            for line in open("/proc/self/maps"):
                low, high = (int(end, 16) for end in line.split()[0].split("-"))
                if low <= address < high:
                    print(line.split()[-1])
        assert not [file for file in psutil.Process().open_files() if file.path.startswith(sys.argv[1])]
    """
    outputs = [finish(worker(program))[0] for _ in range(2)]
    [file] = folder.iterdir()
    assert outputs == [f"{file}\n" * 2] * 2


def test_the_users_own_map_is_not_copied(worker, folder):
    program = """
        if not os.path.exists("data.npy"):
            np.save("data.npy", np.arange(10**6).reshape(-1, 10))
        @launcher.cached
        def load():
            note()
            return np.load("data.npy", mmap_mode="r")[5:][::-2, 3:]
        part = load()
        assert type(part) is np.memmap and os.path.samefile(part.filename, "data.npy") and not part.flags.writeable
        assert np.array_equal(part, np.load("data.npy")[5:][::-2, 3:])
    """
    assert [finish(worker(program)) for _ in range(2)] == [("", "")] * 2
    assert loads() == "x" and sum(file.stat().st_size for file in folder.iterdir()) < 10_000
    os.rename("data.npy", "moved.npy")
    finish(worker(program))
    assert loads() == "xx"


TWICE = """
    @launcher.cached
    def load():
        note()
        return np.ones(10**6)
    print(load().sum(), load().flags.writeable)
"""


def test_a_value_that_cannot_be_written_stays_in_the_process(worker, folder):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    out, errors = finish(worker(TWICE, preexec_fn=limit_files))
    assert out == "1000000.0 False\n" and loads() == "x"
    assert "cannot share what load returned" in errors and "File too large" in errors and "TMPDIR" in errors
    assert sum(file.stat().st_size for file in folder.iterdir()) == 0


def test_nobody_waits_for_a_value_that_cannot_be_shared(worker, wait_until):
    program = "\n    from launcher.job import cached\n    cached.MOST_BYTES = 1000" + SLOW
    Path("go").touch()
    finish(worker(program))
    Path("go").unlink()
    workers = [worker(program) for _ in range(2)]
    wait_until(lambda: loads() == "xxx", workers[0])
    Path("go").touch()
    assert [finish(each)[0] for each in workers] == ["calling\n999999\n"] * 2


@pytest.mark.parametrize("fault", ["open", "link", "owner", "gone"])
def test_a_folder_that_is_not_private_is_neither_read_nor_written(worker, folder, fault):
    finish(worker(TWICE))
    if fault == "open":
        folder.chmod(0o770)
    elif fault == "owner":
        if os.getuid():
            pytest.skip("needs root")
        os.chown(folder, 1, 1)
    else:
        moved = folder.rename(folder.with_name("moved"))
        if fault == "link":
            folder.symlink_to(moved)
    before = {file: file.stat().st_mtime_ns for file in folder.parent.rglob("*")}
    with sweep_folder("token") if fault != "gone" else contextlib.nullcontext():
        out, errors = finish(worker(TWICE))
    assert out == "1000000.0 False\n" and loads() == "xx"
    assert ("No such file" if fault == "gone" else "not private to this user") in errors
    assert {file: file.stat().st_mtime_ns for file in folder.parent.rglob("*")} == before


def test_a_damaged_file_is_made_again(worker, folder):
    finish(worker(TWICE))
    [file] = folder.iterdir()
    os.truncate(file, 2**21)
    assert [finish(worker(TWICE)) for _ in range(2)] == [("1000000.0 False\n", "")] * 2
    assert loads() == "xx"


def test_the_least_recently_used_file_makes_room(worker, folder):
    program = """
        from launcher.job import cached
        cached.MOST_BYTES = 250_000
        @launcher.cached
        def load(name):
            note(name)
            return np.zeros(100_000, "int8")
        for name in "abacab":
            load(name)
            cached.forget()
            time.sleep(0.02)
    """
    finish(worker(program))
    assert loads() == "abcb" and len(list(folder.iterdir())) == 2

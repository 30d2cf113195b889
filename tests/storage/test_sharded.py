"""Arrays that are sharded across two real CPU processes. The claims are in `sharded_programs.py`."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("sharded_programs.py")
RESUME = "a_run_resumes_on_another_number_of_processes"
HELPERS = {"is_first", "full_disk", "train", RESUME}
CASES = [name for name in re.findall(r"^def (\w+)\(\):", PROGRAMS.read_text(), re.M) if name not in HELPERS]

pytestmark = pytest.mark.xdist_group("sharded")


def run(folder, count, *names):
    """Returns the exit statuses, and what the processes printed. All are ended as soon as one fails."""
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with contextlib.ExitStack() as stack:
        # It stays bound, so that the system gives the port to nobody else, and the coordinator can listen on it.
        reserved = stack.enter_context(socket.socket())
        reserved.bind(("127.0.0.1", 0))
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            reserved.setsockopt(socket.SOL_SOCKET, option, 1)
        command = [sys.executable, PROGRAMS, *names, f"127.0.0.1:{reserved.getsockname()[1]}", str(count)]
        output = stack.enter_context(open(folder / "output.txt", "w"))
        processes = []
        for index in range(count):
            process = subprocess.Popen(
                [*command, str(index)], cwd=folder, env=env, stdout=output, stderr=output
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.05)
    return statuses, (folder / "output.txt").read_text()


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    return folder, *run(folder, 2, *CASES)


@pytest.mark.parametrize("case", CASES)
def test_in_two_processes(group, case):
    folder, _, output = group
    assert len(list(folder.glob(f"passed/{case}.*"))) == 2, output


def test_both_processes_end_cleanly(group):
    _, statuses, output = group
    assert statuses == [0, 0], output


def test_a_run_of_two_processes_resumes_on_one_and_then_on_two(group):
    for count in (1, 2):
        statuses, output = run(group[0], count, RESUME)
        assert statuses == [0] * count, output

"""Runs a trial's processes as the tasks of one Slurm job step. Task 0 runs the sweep, and leaves orders in a file."""

import contextlib
import os
import pickle
import socket
from collections.abc import Callable
from pathlib import Path

from launcher.backends.worker.group import LOOPBACK, WorkerGroup, hear
from launcher.backends.worker.handle import Worker, wait
from launcher.backends.worker.shutdown import stop
from launcher.runs.events import Task
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import list_names

_SECONDS_BETWEEN_LOOKS = 0.2
_ORDER = "order.pickle"
_LAST = -1


def orders_folder(array: Path, index: int) -> Path:
    """A new one for each time that the job is started."""
    return array / f"{index}.orders.{os.environ.get('SLURM_RESTART_COUNT', 0)}"


class OtherTasks:
    """Task 0's side."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._number = folder, 0
        self.host = LOOPBACK if os.environ.get("SLURM_STEP_NUM_NODES") == "1" else socket.gethostname()

    def submit(self, task: Task | None, address: str) -> None:
        self._number += 1
        write_bytes(self._folder / _ORDER, pickle.dumps((self._number, task, address)))

    def deaths(self) -> dict[int, str]:
        prefix = f"death.{self._number}."
        names = (name for name in list_names(self._folder) if name.startswith(prefix))
        return {int(name.removeprefix(prefix)): (self._folder / name).read_text("utf-8") for name in names}

    def close(self) -> None:
        write_bytes(self._folder / _ORDER, pickle.dumps((_LAST, None, "")))


def follow(folder: Path, index: int, group: WorkerGroup, leave: Callable[[], object]) -> None:
    """Runs process `index` of each trial that task 0 orders, until it has no more or `leave` is true."""
    number, members = 0, list[Worker]()
    try:
        while number != _LAST and not leave():
            order = number, None, ""
            with contextlib.suppress(OSError):  # Not there yet, or just replaced.
                order = pickle.loads((folder / _ORDER).read_bytes())
            if order[0] != number:
                number, task, address = order
                for member in members:
                    if member.working:
                        member.kill("the group has ended")
                stop(members, hurry=False)
                members = [group.member(None, address, index)] if task else []
                for member in members if task else ():
                    member.submit(task)
            wait(members, _SECONDS_BETWEEN_LOOKS)
            for member in members:
                hear(member)
                if member.death:
                    write_bytes(folder / f"death.{number}.{index}", member.death.encode(errors="replace"))
                    members = []
    finally:
        stop(members, hurry=True)

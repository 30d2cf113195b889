"""The file in which a run's child processes note what they take from Gin.

It has no name, so nothing is left behind however the processes end. It begins with a token while the run lasts.
"""

import contextlib
import fcntl
import os
import pickle
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any


@dataclass(frozen=True)
class ReportFile:
    """It can be pickled only for a process that is being started."""

    descriptor: int
    token: bytes

    @classmethod
    def create(cls) -> "ReportFile":
        import tempfile

        with tempfile.TemporaryFile() as file:
            reports = cls(os.dup(file.fileno()), os.urandom(16))
        fcntl.fcntl(reports.descriptor, fcntl.F_SETFL, os.O_APPEND)
        os.write(reports.descriptor, reports.token)
        return reports

    def __reduce__(self) -> Any:
        return _received, (reduction.DupFd(self.descriptor), self.token)

    def is_open(self) -> bool:
        try:
            return os.pread(self.descriptor, len(self.token), 0) == self.token
        except OSError:
            return False

    def write(self, report: object) -> None:
        """At once and in one piece, since a pool kills its workers without warning."""
        if self.is_open():
            os.write(self.descriptor, b"\n" + pickle.dumps(report).hex().encode())

    def read(self) -> list[Any]:
        text = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, len(self.token))
        reports = []
        for line in text.split():
            with contextlib.suppress(ValueError, EOFError, pickle.UnpicklingError):  # Its writer was killed.
                reports.append(pickle.loads(bytes.fromhex(line.decode())))
        return reports

    def close(self) -> None:
        """Closes it for every process that has it."""
        os.ftruncate(self.descriptor, 0)
        os.close(self.descriptor)


def _received(duplicate: Any, token: bytes) -> ReportFile:
    os.set_inheritable(descriptor := duplicate.detach(), False)
    return ReportFile(descriptor, token)

"""The modes that keep a copy from being more readable than its original."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path


def allowed_mode(originals: Iterable[str | Path], group: int | None = None) -> int:
    """The widest mode for a copy of the group `group`. It admits only those who may read or enter all `originals`."""
    mode = 0o777
    for path in originals:
        try:
            status = os.stat(path)
        except OSError:
            return 0o700
        right = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        for_group, for_others = status.st_mode >> 3 & right, status.st_mode & right
        if not (for_group and for_others):
            mode &= 0o770 if for_group and status.st_gid == group else 0o700
    return mode


def is_private(path: str | Path) -> bool:
    """Whether only its owner may read the file. A file that is gone counts as private."""
    try:
        return not os.stat(path).st_mode & (stat.S_IRGRP | stat.S_IROTH)
    except OSError:
        return True


def folders_above(files: Iterable[str], copy: Path) -> set[Path]:
    """The folders that a reader must enter to reach `files`, and need not enter to reach `copy`."""
    above = {folder for direct in set(map(os.path.dirname, files)) for folder in Path(direct, "_").parents}
    return above.difference(Path(os.path.realpath(copy)).parents)


def restrict(path: Path, mode: int) -> None:
    """Takes away the rights that `mode` lacks, where the file system has modes and the file is this user's."""
    if mode != 0o777:
        with contextlib.suppress(OSError):
            if (present := stat.S_IMODE(path.stat().st_mode)) & 0o777 & ~mode:
                path.chmod(present & (mode | ~0o777))

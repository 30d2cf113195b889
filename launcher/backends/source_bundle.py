"""Packs a sweep's job and source files for a cluster, and lays them out on its machines."""

import contextlib
import enum
import functools
import hashlib
import itertools
import os
import pickle
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.backends import compilation_cache, machine
from launcher.backends.machine import MachineShare
from launcher.backends.source_files import SourceFiles, read_sources
from launcher.backends.worker.group import make_worker
from launcher.backends.worker.handle import Worker
from launcher.config.values import map_leaves
from launcher.errors import UsageError, warn
from launcher.jax_compat.settings import NUMERIC_SETTINGS
from launcher.job.code.user_files import PACKAGE, is_user_file
from launcher.runs.spec import Job, ResolvedJob, Trial
from launcher.storage.files.permissions import allowed_mode
from launcher.sweeps.options import SweepOptions

_MOST_LINKS_IN_A_FOLDER = 10_000


@dataclass(frozen=True)
class Bundle:
    resolved: ResolvedJob
    sources: SourceFiles
    cwd: str
    environment: dict[str, str]
    timeout: float | None
    isolate: bool
    private: frozenset[str] = frozenset()
    """The source files that not everyone may read."""


@functools.cache
def this_launcher() -> str:
    """A bundle is only for the launcher that packed it. By its source, since a checkout keeps its version number."""
    texts = (file.read_bytes() for file in sorted(Path(PACKAGE).rglob("*.py")))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


def _plain(hparams: Mapping[str, Any]) -> Mapping[str, Any]:
    """Enum members go by name, as in config.gin. The process that owns a worker cannot import the user's classes."""
    return map_leaves(lambda leaf: leaf.name if isinstance(leaf, enum.Enum) else leaf, dict(hparams))


def sendable(trials: Iterable[Trial]) -> tuple[Trial, ...]:
    return tuple(replace(trial, point=_plain(trial.point)) for trial in trials)


def _numeric_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in map(str.upper, NUMERIC_SETTINGS) if name in os.environ}


def pack(resolved: ResolvedJob, options: SweepOptions) -> bytes:
    """The job, with the sources and the JAX settings that change numbers, as they were at launch."""
    sources, environment = read_sources(resolved, warn), _numeric_variables()
    sources.files.update(
        {file: text for file, text in (resolved.sources or {}).items() if is_user_file(file)}
    )
    hparams = tuple((origin, _plain(layer)) for origin, layer in resolved.request.hparams)
    resolved = replace(resolved, request=replace(resolved.request, hparams=hparams), sources=None)
    private = frozenset(file for file in sources.files if not allowed_mode([file]) & stat.S_IROTH)
    bundle = Bundle(resolved, sources, os.getcwd(), environment, options.timeout, options.isolate, private)
    return zlib.compress(pickle.dumps(bundle), 1)


def _lay_out(sources: SourceFiles, source_root: str) -> None:
    for file, content in sources.files.items():
        os.makedirs(source_root + os.path.dirname(file), exist_ok=True)
        Path(source_root + file).write_bytes(content)
    for link, target in sources.links.items():
        if os.path.exists(source_root + target):
            os.makedirs(source_root + os.path.dirname(link), exist_ok=True)
            os.symlink(source_root + target, source_root + link)
    # Where this machine sees the project, a job finds the data beside its `__file__` as it would at home.
    for copy in [folder for folder, _, _ in os.walk(source_root)]:
        original = copy.removeprefix(source_root)
        if not any(Path(original).is_relative_to(top) for top in sources.tops):
            continue
        with contextlib.suppress(OSError), os.scandir(original) as entries:
            for entry in itertools.islice(entries, _MOST_LINKS_IN_A_FOLDER):
                link = os.path.join(copy, entry.name)
                if entry.name != "__pycache__" and not os.path.lexists(link):
                    os.symlink(entry.path, link)


def _clear(sources: SourceFiles, source_root: str) -> None:
    """Removes the copy, but not a file that a job wrote beside its code, which may be its only one."""
    for folder, folders, files in os.walk(source_root, topdown=False):
        if os.path.basename(folder) == "__pycache__":
            shutil.rmtree(folder, ignore_errors=True)
        for path in (os.path.join(folder, name) for name in folders + files):
            if os.path.islink(path) or path.removeprefix(source_root) in sources.files:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _relocated(job: Job, source_root: str) -> Job:
    if job.file is None or is_user_file(job.file):
        return job.under(source_root)
    # An installed job is not sent, and this machine may have it in another place.
    place = os.path.relpath(job.file, job.root)
    for root in (os.path.realpath(entry) for entry in [job.root, PACKAGE + os.pardir, *sys.path]):
        if os.path.isfile(file := os.path.join(root, place)):
            return replace(
                job, root=root, file=file, import_root=job.import_root and root, source_root=source_root
            )
    raise UsageError(
        f"{job.module} is installed where the sweep was launched, but not here. Install it here too."
    )


@contextlib.contextmanager
def unpacked(packed: bytes, scratch: str | None = None, *, whole_group: bool = True) -> Iterator[Worker]:
    """A worker for what `pack` made, with all the devices and cores of this process. The caller stops it.

    `whole_group` says that all the processes of a trial run here.
    """
    bundle: Bundle = pickle.loads(zlib.decompress(packed))
    resolved, sources, processes = bundle.resolved, bundle.sources, bundle.resolved.request.options.processes
    if own_settings := sorted(_numeric_variables().keys() - bundle.environment.keys()):
        raise UsageError(
            f"{', '.join(own_settings)} is set on this machine and not where the sweep was launched, so trials would "
            "give other numbers here. Set it in both places, or in neither."
        )
    source_root = os.path.realpath(tempfile.mkdtemp(prefix="launcher-sources-", dir=scratch))
    try:
        _lay_out(sources, source_root)
        for file in (
            bundle.private
        ):  # Only the owner can enter `source_root`, but the study's copies take these modes.
            os.chmod(source_root + file, 0o600)
        cwd = bundle.cwd
        if not os.access(cwd, os.X_OK):
            os.makedirs(cwd := source_root + cwd, exist_ok=True)
        copied = {*sources.before, *sources.after, resolved.job.import_root}
        own = [entry for entry in sys.path if os.path.realpath(entry) not in copied or _is_ours(entry)]
        before, after = ([source_root + entry for entry in part] for part in (sources.before, sources.after))
        is_split = whole_group and processes > 1
        shares = machine.shares(1, 1, None, processes) if is_split else [MachineShare()]
        environment = {**compilation_cache.environment(), **bundle.environment}
        yield make_worker(
            replace(resolved, job=_relocated(resolved.job, source_root)),
            [replace(share, environment={**share.environment, **environment}) for share in shares],
            timeout=bundle.timeout,
            isolate=bundle.isolate,
            path=[*before, *own, *after],
            cwd=cwd,
        )
    finally:
        _clear(sources, source_root)


def _is_ours(entry: str) -> bool:
    """Whether the worker's process needs this entry of `sys.path` for launcher or a library."""
    folder = os.path.realpath(entry)
    return Path(folder) == Path(PACKAGE).parent or not is_user_file(os.path.join(folder, "module.py"))

"""The arguments that `run` and `sweep` share, checked and made into a `Setup`."""

import numbers
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from launcher.config.text.hparams_file import read_hparams
from launcher.config.text.parse import as_typed
from launcher.errors import UsageError
from launcher.job.process.absl_logging import given_logging
from launcher.runs.spec import Job, Setup
from launcher.storage.files.paths import Location, absolute

Hparams = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None
Locations = Location | Iterable[Location]


def _texts(keyword: str, items: Locations | None) -> tuple[str, ...]:
    listed = [items] if isinstance(items, str | os.PathLike) else items or ()
    try:
        return tuple(map(os.fsdecode, listed))
    except TypeError:
        raise UsageError(f"{keyword}={items!r:.80}: give text or a path, or a list of them.") from None


def make_setup(
    job: Job | str,
    *,
    hparams: Hparams = None,
    hparams_files: Locations = (),
    gin_files: Locations = (),
    gin_bindings: str | Iterable[str] = (),
    gin_search_paths: Locations = (),
    gin_skip_unknown: bool = False,
    output_dir: Location = "runs",
    strict: bool = False,
    compression: str | None = None,
    keep_bits: int | None = None,
    fuse: bool = False,
    grace: float = 30,
    processes: int = 1,
    distributed: bool = False,
) -> Setup:
    if compression is not None or keep_bits is not None:
        from launcher.storage.results.compression import check_compaction

        check_compaction(compression, keep_bits)
    if not isinstance(output_dir, str | os.PathLike):
        raise UsageError(f"output_dir={output_dir!r:.80}: give a folder's path, such as 'runs'.")
    switches = {
        "strict": strict,
        "fuse": fuse,
        "distributed": distributed,
        "gin_skip_unknown": gin_skip_unknown,
    }
    for name, switch in switches.items():
        if switch not in (True, False):
            raise UsageError(f"{name}={switch!r:.80}: give True or False.")
    if isinstance(grace, bool) or not isinstance(grace, numbers.Real) or not grace >= 0:
        raise UsageError(f"--grace {grace!r:.80}: give a number of seconds, 0 or more.")
    if isinstance(processes, bool) or not isinstance(processes, numbers.Integral) or processes < 1:
        raise UsageError(f"--processes {processes!r:.80}: give a whole number, 1 or more.")
    if processes > 1 and distributed:
        raise UsageError(
            "--processes starts a group, and --distributed joins one that is started. Leave one out."
        )
    if fuse and (processes > 1 or distributed):
        raise UsageError("--fuse cannot share the programs of several processes. Leave it out.")
    layers: Sequence[Any] = hparams if isinstance(hparams, list | tuple) else [hparams]
    return Setup(
        job=job,
        output_dir=str(absolute(output_dir)),
        gin_files=_texts("gin_files", gin_files),
        gin_search_paths=_texts("gin_search_paths", gin_search_paths),
        gin_bindings=_texts("gin_bindings", gin_bindings),
        hparams=tuple(as_typed(layer) for layer in layers),
        hparams_files=tuple(map(read_hparams, _texts("hparams_files", hparams_files))),
        gin_skip_unknown=gin_skip_unknown,
        absl_logging=tuple(given_logging().items()),
        strict=strict,
        compression=compression,
        keep_bits=keep_bits,
        fuse=fuse,
        grace=float(grace),
        processes=int(processes),
        distributed=distributed,
        launch={"command": list(sys.argv), "cwd": os.getcwd()},
    )


def setup_from(job: Job | str, arguments: Mapping[str, Any]) -> Setup:
    """Calls `make_setup` with its keywords, picked from all the `arguments` of `run` or `sweep`."""
    names = make_setup.__kwdefaults__ or ()
    return make_setup(job, **{name: arguments[name] for name in names if name in arguments})

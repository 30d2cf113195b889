"""The arguments that `run` and `sweep` share, checked and made into a `Setup`."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from launcher.config.text.parse import as_typed
from launcher.errors import UsageError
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
    gin_files: Locations = (),
    gin_bindings: str | Iterable[str] = (),
    gin_search_paths: Locations = (),
    output_dir: Location = "runs",
    strict: bool = False,
    compression: str | None = None,
    keep_bits: int | None = None,
    fuse: bool = False,
) -> Setup:
    if compression is not None or keep_bits is not None:
        from launcher.storage.results.compression import check_compaction

        check_compaction(compression, keep_bits)
    if not isinstance(output_dir, str | os.PathLike):
        raise UsageError(f"output_dir={output_dir!r:.80}: give a folder's path, such as 'runs'.")
    for name, switch in {"strict": strict, "fuse": fuse}.items():
        if switch not in (True, False):
            raise UsageError(f"{name}={switch!r:.80}: give True or False.")
    layers: Sequence[Any] = hparams if isinstance(hparams, list | tuple) else [hparams]
    return Setup(
        job=job,
        output_dir=str(absolute(output_dir)),
        gin_files=_texts("gin_files", gin_files),
        gin_search_paths=_texts("gin_search_paths", gin_search_paths),
        gin_bindings=_texts("gin_bindings", gin_bindings),
        hparams=tuple(as_typed(layer) for layer in layers),
        strict=strict,
        compression=compression,
        keep_bits=keep_bits,
        fuse=fuse,
        launch={"command": list(sys.argv), "cwd": os.getcwd()},
    )


def setup_from(job: Job | str, arguments: Mapping[str, Any]) -> Setup:
    """Calls `make_setup` with its keywords, picked from all the `arguments` of `run` or `sweep`."""
    return make_setup(job, **{name: arguments[name] for name in make_setup.__kwdefaults__ or ()})

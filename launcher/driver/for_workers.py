"""Makes what a Python caller gives a sweep fit to be sent to other processes."""

import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from launcher.config.active import ambient_statements
from launcher.config.configuration import Configuration
from launcher.config.hparams import Resolver, as_constant
from launcher.config.literals import stored
from launcher.config.names import Names
from launcher.config.render import gin_file
from launcher.config.values import map_leaves
from launcher.job.caller.caller_settings import with_settings
from launcher.job.code.pickling import portable
from launcher.job.naming import in_study
from launcher.runs.spec import Parent, Request

Points = Sequence[Mapping[str, Any]]


def _leaf(value: Any) -> Any:
    """Objects of the caller's `__main__` and arrays on its devices mean nothing in a worker."""
    if isinstance(value, enum.Enum):
        value = as_constant(value)
    if type(value) in (set, frozenset):
        return type(value)(map_leaves(_leaf, item) for item in value)
    if hasattr(value, "dtype") and getattr(value, "shape", None) and not isinstance(value, type):
        return sys.modules["numpy"].asarray(value)
    importable_enum = isinstance(value, enum.Enum) and type(value).__module__ != "__main__"
    keep = (
        importable_enum or isinstance(value, PurePath | Parent | complex) or type(value).__module__ == "numpy"
    )
    return value if keep else stored(value)


def for_workers(request: Request, job: Callable[..., Any] | str, points: Points) -> tuple[Request, Points]:
    values = {statement.key: statement.value for statement in ambient_statements()}
    stored(list(values.values()))  # Refuses a value that the text would leave out.
    ambient = gin_file(Configuration(Resolver(Names(), print), {}), values) if values else ""
    request = replace(
        request,
        job=job if isinstance(job, str) else in_study(portable(job), request.output_dir),
        hparams=tuple((name, map_leaves(_leaf, dict(layer))) for name, layer in request.hparams),
        caller=with_settings(replace(request.caller, ambient=ambient), job),
    )
    return request, [map_leaves(_leaf, dict(point)) for point in points]

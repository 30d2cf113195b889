"""Makes what a Python caller gives a sweep fit to be sent to other processes."""

import enum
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
from launcher.job.code.caller_settings import describe_caller
from launcher.job.code.pickling import portable
from launcher.runs.spec import Parent, Setup

Points = Sequence[Mapping[str, Any]]


def _leaf(value: Any) -> Any:
    """Objects of the caller's `__main__` and arrays on its devices mean nothing in a worker."""
    if isinstance(value, enum.Enum):
        value = as_constant(value)
    importable_enum = isinstance(value, enum.Enum) and type(value).__module__ != "__main__"
    keep = importable_enum or isinstance(value, PurePath | Parent) or type(value).__module__ == "numpy"
    return value if keep else stored(value)


def for_workers(setup: Setup, job: Callable[..., Any] | str, points: Points) -> tuple[Setup, Points]:
    values = {statement.key: statement.value for statement in ambient_statements()}
    stored(list(values.values()))  # Refuses a value that the text would leave out.
    ambient = gin_file(Configuration(Resolver(Names(), print), {}), values) if values else ""
    setup = replace(
        setup,
        job=job if isinstance(job, str) else portable(job),
        hparams=tuple(map_leaves(_leaf, dict(layer)) for layer in setup.hparams),
        ambient=ambient,
        caller=describe_caller(job),
    )
    return setup, [map_leaves(_leaf, dict(point)) for point in points]

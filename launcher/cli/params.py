"""Lists what can be bound: each parameter's name, type, default and current binding.

Usage: launcher params [JOB] [FLAGS]
"""

import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from absl import flags

from launcher.cli import job_flags
from launcher.errors import warn

if TYPE_CHECKING:
    from launcher.config.configuration import Configuration


def define(values: flags.FlagValues) -> None:
    job_flags.define_bindings(values)


def _rows(configuration: "Configuration") -> Iterator[tuple[str, str, str, str]]:
    from launcher.config import registry
    from launcher.config.convert.annotations import describe
    from launcher.config.literals import gin_text

    names, bindings = configuration.names, configuration.bindings
    selectors = sorted(registry.selectors(), key=lambda selector: selector != names.job)
    keys = [
        registry.Key("", selector, name) for selector in selectors for name in registry.parameters(selector)
    ]
    keys += [*bindings, *map(registry.Key.macro, sorted(configuration.macros))]
    for key in dict.fromkeys(keys):
        if key == registry.Key.macro("seed"):
            continue
        parameter = None if key.is_macro else registry.parameters(key.selector).get(key.parameter)
        kind = default = bound = ""
        if parameter is not None:
            if parameter.annotation is not parameter.empty:
                kind = textwrap.shorten(describe(parameter.annotation), 30, placeholder=" ...")
            shown = " ".join(getattr(parameter.default, "__name__", repr(parameter.default)).split())
            default = "required" if registry.is_required(parameter) else shown[:40]
        if key in bindings and not configuration.is_seed(key):
            bound = gin_text(bindings[key].value, names.short)
        yield names.spell(key), kind, default, bound
    yield "seed", "int", "", str(configuration.seed)


def main(args: list[str], values: flags.FlagValues, function: Callable[..., Any] | None) -> int:
    from launcher.driver.arguments import make_setup
    from launcher.job.code.locate import job_of
    from launcher.job.in_process import open_session

    job = job_flags.job_argument(args, function)
    setup = make_setup(job if isinstance(job, str) else job_of(job)[0], **job_flags.keywords(values))
    with open_session(setup, warn, function) as session:
        rows = [("name", "type", "default", "bound"), *_rows(session.base.settled())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return 0

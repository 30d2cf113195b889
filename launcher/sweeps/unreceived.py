"""Finds the finished runs that did without a value which this sweep types. A new attempt would fail for that.

The first releases let such a run finish, and so does this one if the value comes from a Gin file.
"""

import re
from collections.abc import Iterable

from launcher.config.values import untyped
from launcher.errors import UsageError, say
from launcher.runs.record import Record
from launcher.runs.run import fields_in, readings
from launcher.study.values import counted, listing
from launcher.sweeps.consent import rerun_text
from launcher.sweeps.planner import Planner

_OVERRIDDEN = re.compile("the caller passed .* itself|another binding took its place in every call")


def unreceived_keys(record: Record, planner: Planner) -> set[str]:
    overridden = {each["key"] for each in record.unused if _OVERRIDDEN.fullmatch(each["reason"])}
    if not overridden:
        return overridden
    given = [item for layer in (planner.points[record.id], *planner.hparams) for item in layer.items()]
    names = {name for key, value in given for name in (key, *dict(fields_in(key, untyped(value))))}
    typed = (key for name in names for key in readings(name, record.hparams, [record.job.function]))
    return overridden.intersection([*record.point, *typed])


def check_received(done: Iterable[Record | None], planner: Planner) -> None:
    """Refuses, since with the same code a new attempt would take as long and then fail."""
    found = [keys for record in done if record and (keys := unreceived_keys(record, planner))]
    if not found:
        return
    names = listing(sorted(set().union(*found)), 5)
    problem = f"{counted(len(found), 'finished trial')} never received {names}: every call had another value."
    if planner.options.rerun != "none":
        raise UsageError(
            f"{problem} Mend the job and give this command again, or leave the value out. "
            f"{rerun_text('none')} keeps the results, although they are not those of the values typed."
        )
    say(f"{problem} The results are not those of the values typed.")

"""Deletes runs, or parts of them. It lists what would go, and asks first.

Usage: launcher rm DIR_OR_RUN [--where CONDITIONS] [--only attempts|checkpoints] [--yes]
"""

import sys

from absl import flags

from launcher.cli.flags.run_flags import define_where, named_runs
from launcher.driver.upkeep.remove import PARTS, delete, plan_deletions
from launcher.study.values import counted, printable, size_text


def define(values: flags.FlagValues) -> None:
    define_where(values)
    flags.DEFINE_enum(
        "only", None, PARTS, "Deletes only the earlier attempts, or the checkpoints.", flag_values=values
    )
    flags.DEFINE_bool("yes", False, "Does not ask.", flag_values=values)


def main(args: list[str], values: flags.FlagValues) -> int:
    deletions = plan_deletions(named_runs(args, values, "rm"), values.only)
    if not deletions:
        print(f"These runs have no {'earlier ' * (values.only == 'attempts')}{values.only}.")
        return 0
    for each in deletions:
        tags = f"  [{', '.join(each.run.tags)}]" if each.run.tags else ""
        print(
            printable(
                f"{size_text(each.size):>10}  {each.run.status:11}  {' '.join(map(str, each.paths))}{tags}"
            )
        )
    part = {None: "", "attempts": "the earlier attempts of ", "checkpoints": "the checkpoints of "}[
        values.only
    ]
    what = f"{part}{counted(len(deletions), 'run')}, {size_text(sum(each.size for each in deletions))}"
    if not values.yes:
        print(f"Delete {what}? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("Nothing was deleted. --yes deletes without asking.")
            return 1
    for each in deletions:
        delete(each)
    print(f"Deleted {what}.")
    return 0

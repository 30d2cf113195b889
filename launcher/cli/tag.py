"""Gives runs tags and a note, which ls shows and --where selects by.

Usage: launcher tag DIR_OR_RUN [--where CONDITIONS] [--add NAMES] [--remove NAMES] [--note TEXT]
"""

from absl import flags

from launcher.cli.flags.run_flags import define_where, named_runs
from launcher.driver.upkeep.tag import tag
from launcher.study.values import counted


def define(values: flags.FlagValues) -> None:
    define_where(values)
    flags.DEFINE_multi_string("add", [], "Tags to add, separated by commas.", flag_values=values)
    flags.DEFINE_multi_string("remove", [], "Tags to remove.", flag_values=values)
    flags.DEFINE_string("note", None, "Replaces the note. '' deletes it.", flag_values=values)


def main(args: list[str], values: flags.FlagValues) -> int:
    added, removed = (
        [name.strip() for text in texts for name in text.split(",")] for texts in (values.add, values.remove)
    )
    runs = named_runs(args, values, "tag")
    print(f"Changed {tag(runs, added, removed, values.note)} of {counted(len(runs), 'run')}.")
    return 0

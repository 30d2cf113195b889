"""Lists runs: what varies, the status and the scalar results.

Usage: launcher ls [DIR] [--where CONDITIONS] [--over KEYS] [--sort NAMES] [--top N] [--columns NAMES]
                   [--format table|csv|json|markdown|latex] [--best NAMES] [--across KEY]

DIR is --output_dir unless given. When sorting by a result, non-finite, unfinished and superseded runs come last.

    launcher ls --where 'lr < 0.01, opt: adam' --sort=-accuracy --top 5
    launcher ls --over seed --sort loss
    launcher ls --over seed --format latex --best loss,-accuracy
"""

import sys
from dataclasses import replace

from absl.flags import DEFINE_enum, DEFINE_integer, DEFINE_multi_string, DEFINE_string, FlagValues

from launcher.analysis.tables.export import csv_text, json_text
from launcher.analysis.tables.listing import Listing, Query, list_runs, list_settings
from launcher.analysis.tables.render import print_table
from launcher.cli.flags.name_lists import define_names
from launcher.cli.flags.run_flags import define_where
from launcher.errors import UsageError
from launcher.study.children import with_children
from launcher.study.columns import Frame, NoSuchColumn
from launcher.study.ranking.order import sort_keys
from launcher.study.scan import scan, without_collections
from launcher.study.values import counted, is_finite
from launcher.study.where import parse_conditions, select

_DOCUMENTS = ("markdown", "latex")


def define(flags: FlagValues) -> None:
    define_study(flags)
    define_names("sort", [], "Names to sort by, lowest first; --sort=-NAME for highest.", flag_values=flags)
    DEFINE_integer("top", None, "Lists only the first N rows.", lower_bound=1, flag_values=flags)
    define_names("columns", [], "The hparams and results to show, separated by commas.", flag_values=flags)
    define_names(
        "over", [], "Hparams to take the mean and sample deviation over, such as seed.", flag_values=flags
    )
    formats = ["table", "csv", "json", *_DOCUMENTS]
    DEFINE_enum("format", "table", formats, "csv and json keep every digit.", flag_values=flags)
    best = (
        "For markdown and latex: metrics whose lowest value is bold; -NAME for the highest. Else as --sort."
    )
    define_names("best", None, best, flag_values=flags)
    across = "For markdown and latex: an hparam that gets a column for each value; '' for none."
    DEFINE_string("across", None, across, flag_values=flags)


def define_study(flags: FlagValues) -> None:
    define_where(flags)
    DEFINE_multi_string(
        "children", [], "A folder of runs that build on these, whose metrics are added.", flag_values=flags
    )


def main(args: list[str], flags: FlagValues) -> int:
    if flags.format not in _DOCUMENTS and (flags.best or flags.across):
        raise UsageError("--best and --across shape a table for a document. Add --format markdown or latex.")
    with without_collections():
        table = _listing(frame := chosen_runs(args, flags), flags)
        if flags.format == "table":
            print_table(table, sys.stdout)
        elif flags.format in _DOCUMENTS:
            print(_document(table, frame, flags))
        else:
            print(csv_text(table) if flags.format == "csv" else json_text(table))
    sys.stdout.flush()
    for reason in table.no_winners:
        report(reason)
    return 0


def chosen_runs(args: list[str], flags: FlagValues) -> Frame:
    """The runs in DIR that meet --where."""
    if len(args) > 1:
        raise UsageError(
            f"expected one folder, but got {' '.join(args)}. Quote a flag's value if it has spaces."
        )
    conditions = [condition for text in flags.where for condition in parse_conditions(text, "--where")]
    runs = scan(args[0] if args else flags.output_dir, report, brief=True)
    everything = Frame(
        with_children(runs, flags.children, report) if "children" in flags and flags.children else runs
    )
    if not everything.runs:
        return everything
    frame = select(everything, conditions, "--where")
    if not frame.runs:
        report(f"--where matches none of the {counted(len(everything.runs), 'run')}.")
    return frame


def report(problem: str) -> None:
    print(problem, file=sys.stderr)


def _document(table: Listing, frame: Frame, flags: FlagValues) -> str:
    from launcher.analysis.tables.document import document_table
    from launcher.analysis.tables.latex import latex_text
    from launcher.analysis.tables.markdown import markdown_text

    if not table.total:
        raise UsageError(
            f"there are no runs to make a table of{', except superseded ones' * bool(frame.runs)}."
        )
    laid_out = document_table(table, flags.across and frame.setting(flags.across, "--across").label)
    if flags.best is None and not flags.sort:
        report("To make the best values bold, say which way is better, as in --best loss,-accuracy.")
    return latex_text(laid_out) if flags.format == "latex" else markdown_text(laid_out)


def _sorted_metrics(frame: Frame, flags: FlagValues) -> list[str]:
    """The names in --sort that are numeric metrics of the table."""
    shown = [frame.column(name, "--columns") for name in flags.columns] or frame.metrics
    return [
        name
        for name, key in zip(flags.sort, sort_keys(frame, flags.sort), strict=True)
        if key.column in shown and key.column.is_result and any(map(is_finite, key.column.values))
    ]


def _listing(frame: Frame, flags: FlagValues) -> Listing:
    complete = flags.format in ("csv", "json")
    query = Query(flags.sort, flags.top, flags.columns, complete=complete)
    try:
        if flags.format in _DOCUMENTS:
            query = replace(query, best=_sorted_metrics(frame, flags) if flags.best is None else flags.best)
        return list_settings(frame, flags.over, query) if flags.over else list_runs(frame, query)
    except NoSuchColumn:
        # A sweep that has just started has no result columns yet, but should still be listed.
        if any(run.status == "done" for run in frame.runs):
            raise
        if frame.runs:
            report("No run has finished, so --sort, --over and --columns are ignored.")
        return list_runs(frame, Query(top=flags.top, complete=complete))

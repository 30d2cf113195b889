"""Lists runs: what varies, the status and the scalar results.

Usage: launcher ls [DIR] [--where CONDITIONS] [--over KEYS] [--sort NAMES] [--top N] [--columns NAMES]
                   [--format table|csv|json|markdown|latex] [--best NAMES] [--across KEY]
                   [--spread std|sem|ci95] [--aggregate mean|median|iqm] [--rename LABELS] [--order VALUES]

DIR is --output_dir unless given. When sorting by a result, non-finite, unfinished and superseded runs come last.
A metric can be a reduction of a curve: max(acc), min(loss), mean(reward), or test@max(val).

    launcher ls --where 'lr < 0.01, opt: adam' --sort=-accuracy --top 5
    launcher ls --over seed --sort 'min(val/loss)'
    launcher ls --over seed --across task --best=-test --spread ci95 --aggregate iqm --format latex
"""

import sys
from dataclasses import fields

from absl.flags import DEFINE_enum, DEFINE_integer, DEFINE_multi_string, DEFINE_string, FlagValues

from launcher.analysis.tables.fields import Listing
from launcher.analysis.tables.render import print_table
from launcher.analysis.tables.table import DOCUMENTS, FORMATS, TableOptions, make_table, text_in
from launcher.cli.flags.name_lists import define_names
from launcher.cli.flags.run_flags import define_where
from launcher.errors import UsageError
from launcher.study.children import with_children
from launcher.study.columns import Frame, NoSuchColumn
from launcher.study.ranking.aggregates import AGGREGATES
from launcher.study.ranking.spreads import SPREADS
from launcher.study.scan import scan, without_collections
from launcher.study.values import counted
from launcher.study.where import parse_conditions, select


def define(flags: FlagValues) -> None:
    define_study(flags)
    define_names("sort", [], "Names to sort by, lowest first; --sort=-NAME for highest.", flag_values=flags)
    DEFINE_integer("top", None, "Lists only the first N rows.", lower_bound=1, flag_values=flags)
    columns = "The hparams and results to show, separated by commas. 'tuned' is all that --winners has set."
    define_names("columns", [], columns, flag_values=flags)
    define_names("over", [], "Hparams to take the mean and the spread over, such as seed.", flag_values=flags)
    DEFINE_enum("format", "table", FORMATS, "csv and json keep every digit.", flag_values=flags)
    best = "Metrics whose lowest value is marked in each column; -NAME for the highest. In a document, else as --sort."
    define_names("best", None, best, flag_values=flags)
    DEFINE_string(
        "across", None, "An hparam that gets a column for each value; '' for none.", flag_values=flags
    )
    aggregate = "Adds a column over the values of --across, with a 95% stratified bootstrap interval."
    DEFINE_enum("aggregate", None, list(AGGREGATES), aggregate, flag_values=flags)
    define_presentation(flags)


def define_presentation(flags: FlagValues) -> None:
    spread = (
        "The spread around a mean: the standard deviation, the standard error, or a 95% confidence interval."
    )
    DEFINE_enum("spread", "std", list(SPREADS), spread, flag_values=flags)
    DEFINE_string(
        "rename", "", "Labels for names and values, as in 'test: Accuracy, sgd: SGD'.", flag_values=flags
    )
    DEFINE_string("order", "", "The values of hparams that come first, as in 'sgd, adam'.", flag_values=flags)


def define_study(flags: FlagValues) -> None:
    define_where(flags)
    DEFINE_multi_string(
        "children", [], "A folder of runs that build on these, whose metrics are added.", flag_values=flags
    )


def main(args: list[str], flags: FlagValues) -> int:
    options = TableOptions(**{each.name: getattr(flags, each.name) for each in fields(TableOptions)})
    with without_collections():
        table = _table(chosen_runs(args, flags), options)
        if options.format == "table":
            print_table(table, sys.stdout)
        else:
            print(text_in(options.format, table))
    if (
        options.format in DOCUMENTS
        and options.best is None
        and not options.sort
        and any(each.is_result for each in table.fields)
    ):
        report("To make the best values bold, say which way is better, as in --best loss,-accuracy.")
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


def _table(frame: Frame, options: TableOptions) -> Listing:
    try:
        return make_table(frame, options)
    except NoSuchColumn:
        # A sweep that has just started has no result columns yet, but should still be listed.
        if any(run.status == "done" for run in frame.runs):
            raise
        if frame.runs:
            report("No run has finished, so --sort, --over and --columns are ignored.")
        return make_table(frame, TableOptions(format=options.format, top=options.top))

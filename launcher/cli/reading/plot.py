"""Draws curves, a scalar against an hparam, or a heat map over two.

Usage: launcher plot [DIR] [--y NAMES] [--x NAMES] [--by KEYS] [--panels KEYS] [--over KEYS] [--where CONDITIONS]
                     [--spread std|sem|ci95] [--rename LABELS] [--order VALUES] [--out FILE]
                     [--title TEXT] [--xlabel TEXT] [--ylabel TEXT] [--xlim LOW,HIGH] [--ylim LOW,HIGH]
                     [--logx] [--logy]

Runs are averaged over --over only. Any other hparam that varies gets a line per value, or a panel if --by is given.

    launcher plot --y curve --by lr          a returned or logged curve, with a band over seeds
    launcher plot --y loss --x lr            a scalar against an hparam
    launcher plot --y loss --x lr,width      a heat map
    launcher plot --y val/acc --x time --by method --panels task --spread ci95
"""

from absl.flags import DEFINE_boolean, DEFINE_list, DEFINE_string, FlagValues

from launcher.analysis.plots.chart import PlotQuery, chart
from launcher.analysis.plots.options import PlotOptions, axis_options
from launcher.cli.flags.name_lists import define_names
from launcher.cli.reading.ls import chosen_runs, define_presentation, define_study, report
from launcher.errors import UsageError
from launcher.extras import require
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import as_path


def define(flags: FlagValues) -> None:
    define_names("y", [], "The results or logged metrics to draw, a panel each.", flag_values=flags)
    define_names("x", [], "An hparam, two for a heat map, another metric, or time.", flag_values=flags)
    define_names("by", [], "The hparams that get a colour for each value.", flag_values=flags)
    define_names("panels", [], "The hparams that get a panel for each value.", flag_values=flags)
    define_names("over", ["seed"], "The hparams to average over; '' for none.", flag_values=flags)
    define_presentation(flags)
    DEFINE_string("out", "plot.png", "The picture's file: .png, .svg or .pdf.", flag_values=flags)
    DEFINE_string("title", None, "The text above the plot.", flag_values=flags)
    for name, axis in (("x", "the x axis"), ("y", "the y axis, or a map's colours")):
        DEFINE_string(f"{name}label", None, f"The label of {axis}.", flag_values=flags)
        DEFINE_list(f"{name}lim", [], f"LOW,HIGH for {axis}. One may be empty.", flag_values=flags)
        DEFINE_boolean(
            f"log{name}", None, f"A log scale for {axis}; --nolog{name} for a linear one.", flag_values=flags
        )
    define_study(flags)


def main(args: list[str], flags: FlagValues) -> int:
    out = as_path(flags.out)
    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in ("png", "svg", "pdf"):
        raise UsageError(f"--out: {flags.out} must end in .png, .svg or .pdf.")
    x = axis_options("x", flags.xlabel, flags.xlim, flags.logx)
    options = PlotOptions(flags.title, x, axis_options("y", flags.ylabel, flags.ylim, flags.logy))
    require("matplotlib", "analysis")
    from launcher.analysis.plots.draw import figure, picture

    query = PlotQuery(
        flags.y,
        flags.x,
        flags.by,
        flags.over,
        flags.panels,
        flags.spread,
        flags.rename,
        flags.order,
    )
    data = chart(chosen_runs(args, flags), query, report)
    drawn = picture(figure(data, options), file_format)
    try:
        write_bytes(out, drawn)
    except OSError as error:
        raise UsageError(f"--out: cannot write {out} ({error.strerror or error}).") from None
    print(out)
    return 0

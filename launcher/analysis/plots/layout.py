"""Decides which of the keys that vary choose a plot's panels, and which its lines."""

from dataclasses import dataclass

from launcher.analysis.plots.names import name_rows
from launcher.study.columns import Column, Frame
from launcher.study.ranking.pools import groups
from launcher.study.values import ABSENT, is_number

MAX_PANELS = 16
_MAX_LINES_OF_POINTS = 12
_MAX_MARKERS = 4


@dataclass(frozen=True)
class Layout:
    panels: list[Column]
    by: list[Column]
    """The keys that choose the colours."""
    others: list[Column]
    """The keys that the lines differ in besides."""
    unnamed: list[Column]
    """The keys that a scatter's points differ in, and that have no room in its legend or its panels."""
    joined: bool
    """Whether the points form lines or a grid. Those of a random search are scattered instead."""


def layout(
    frame: Frame,
    rows: list[int],
    against: list[Column],
    by: list[Column],
    panels: list[Column],
    free: list[Column],
    room: int,
) -> Layout:
    """`by` and `panels` were asked for, and `free` are the other keys. There is `room` for so many panels."""
    if against and not _form_lines(frame, rows, against, panels + by + free):
        few = [] if by else _few_valued(frame, rows, free)
        if not panels:
            for column in sorted(free, key=lambda column: any(map(is_number, column.distinct))):
                fits = len(groups(frame, [*panels, column], rows)) <= room
                if column not in few and fits and _is_a_kind(frame, rows, column, panels + by + few):
                    panels = [*panels, column]
        unnamed = _splitting(frame, rows, panels + by + few, free)
        return Layout(panels, by, few, unnamed, joined=False)
    if len(against) == 2:
        return Layout(panels + by + _splitting(frame, rows, panels + by, free), [], [], [], joined=True)
    if by and not panels:
        panels = _crossed(frame, rows, by, free)
    others = _splitting(frame, rows, panels + by, free) if by or panels else free
    return Layout(panels, by, others, [], joined=True)


def _splitting(frame: Frame, rows: list[int], known: list[Column], free: list[Column]) -> list[Column]:
    """Those of `free` that do not follow from `known`, as a rate does that was chosen for each task and method."""
    count = len(groups(frame, known, rows))
    return [column for column in free if len(groups(frame, [*known, column], rows)) > count]


def _is_a_kind(frame: Frame, rows: list[int], column: Column, known: list[Column]) -> bool:
    """Whether `column` sorts the runs into kinds, as a task does: by a name, or by a number with equal shares."""
    sizes = [len(group.rows) for group in groups(frame, [column], rows)]
    is_named = not any(map(is_number, column.distinct))
    is_even = len(set(sizes)) == 1 and len(sizes) <= sizes[0]
    return (is_named or is_even) and max(sizes) > 1 and bool(_splitting(frame, rows, known, [column]))


def _crossed(frame: Frame, rows: list[int], split: list[Column], free: list[Column]) -> list[Column]:
    """Those of `free` that can have panels, most of which would still compare several values of `split`."""
    lines = frame.settings(split)
    least = min(2, len({lines[row] for row in rows}))
    crossed: list[Column] = []
    for column in sorted(free, key=lambda column: ABSENT in column.distinct):
        sizes = [len({lines[row] for row in each.rows}) for each in groups(frame, [*crossed, column], rows)]
        if 2 * sum(size >= least for size in sizes) > len(sizes):
            crossed.append(column)
    return [column for column in free if column in crossed]


def _few_valued(frame: Frame, rows: list[int], free: list[Column]) -> list[Column]:
    """The keys that a scatter plot's legend has room for, such as the steps of one longer run."""
    if len(groups(frame, free, rows)) <= _MAX_LINES_OF_POINTS and name_rows(rows, [], free).is_ablation:
        return free
    few: list[Column] = []
    for column in sorted(free, key=lambda column: len(column.distinct)):
        if len(groups(frame, [*few, column], rows)) <= min(_MAX_MARKERS, len(rows) - 1):
            few.append(column)
    return few


def _form_lines(frame: Frame, rows: list[int], against: list[Column], others: list[Column]) -> bool:
    if not against[0].is_setting:
        return False
    cells = frame.settings(against)
    sizes = [len({cells[row] for row in group.rows}) for group in groups(frame, others, rows)]
    if len(against) == 2 and 4 * len(set(cells)) < len(against[0].distinct) * len(against[1].distinct):
        return False
    return (
        len(sizes) == 1
        or max(sizes) > 1
        and (len(sizes) <= _MAX_LINES_OF_POINTS or 2 * sizes.count(1) < len(sizes))
    )

"""Whether the best of some results may be named, when the code or the data has changed since some of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from launcher.study.values import listing, printable


class Contender(NamedTuple):
    """A finished run that is not superseded, or a setting. The best sorts first, and the current one in a tie."""

    loss: float
    """The value or its rank, negated if more is better. Infinite for a run that diverged."""
    version: str
    """As `Staleness.version` gives it: empty if the result is current."""


def why_no_winner(
    metric: str, runs: Sequence[Contender], settings: Sequence[Contender] = (), changes: Iterable[str] = ()
) -> str:
    """The reason, and the remedies on a second line. Empty if the best may be named. `changes` made the runs stale.

    A stale result that leads may owe that to a bug, or may lead again when it is redone. Results that are all of one
    older version can be compared with each other.
    """
    if len({run.version for run in runs}) < 2 or not any(
        min(each).version for each in (runs, settings) if each
    ):
        return ""
    has_current = not all(run.version for run in runs)
    reason = (
        "a stale result beats every current one" if has_current else "the runs are of several older versions"
    )
    changed = listing(dict.fromkeys(changes), 5)
    return (
        f"No winner by {printable(metric)}: {reason}.\n{changed and f'Changed since: {changed}. '}"
        "Redo the stale runs by giving their command again, or keep them with launcher accept if the change was "
        f"harmless.{' To leave them out, choose the runs with stale: false.' * has_current}"
    )

"""Finds the trials of a sweep that differ only in bindings which they did not use."""

from collections import defaultdict
from collections.abc import Iterable

from launcher.runs.record import Record


def remark_on_repeats(records: Iterable[Record]) -> str | None:
    by_used: dict[str, list[dict[str, str]]] = defaultdict(list)
    for record in records:
        unused = {item["key"] for item in record.unused}
        texts = {key: repr(value) for key, value in record.hparams.items()}
        by_used[repr({key: texts[key] for key in texts if key not in unused})].append(texts)
    keys = {
        key
        for trials in by_used.values()
        for key in set().union(*trials)
        if len({texts.get(key) for texts in trials}) > 1
    }
    if not keys:
        return None
    repeats = sum(len(trials) - 1 for trials in by_used.values())
    return (
        f"{repeats} trial{'s' * (repeats > 1)} only repeated another: they differ in {', '.join(sorted(keys))}, "
        "which they did not use. To vary a parameter for one choice alone, give each choice its own --case, "
        "as in --case 'opt: @sgd, momentum: [0, 0.9]' --case 'opt: @adam'."
    )

"""The labels and the order that `--rename` and `--order` give to the names and values of a table or a plot."""

import contextlib
import math
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.config.text.lists import outline, split_list, unquoted
from launcher.errors import UsageError, did_you_mean
from launcher.study.columns import Frame
from launcher.study.values import printable, setting_text

Rename = str | Mapping[Any, str]
"""`test: Accuracy, sgd: SGD, lr=0.1: fast`, or a dict of the same."""
Order = str | Sequence[Any] | Mapping[str, Sequence[Any]]
"""`sgd, adam` or `method: [sgd, adam], task: [b, a]`, or a list or a dict of the same."""

_Value = tuple[str | None, Hashable]
"""A value, after the label of its column if it is meant only there."""


@dataclass(frozen=True)
class Presentation:
    """Its methods take a column's `label` and one of its `texts`."""

    _names: Mapping[str, str] = field(default_factory=dict)
    _labels: Mapping[_Value, str] = field(default_factory=dict)
    _places: Mapping[_Value, int] = field(default_factory=dict)

    def name(self, label: str) -> str:
        """What to call an hparam, a metric or a curve."""
        return self._names.get(label, label)

    def value(self, label: str, text: str) -> str:
        """What to call a value of the hparam `label`."""
        return _look_up(self._labels, label, text, text)

    def place(self, label: str, text: str) -> float:
        """A key for a stable sort. The values that `--order` leaves out come last."""
        return _look_up(self._places, label, text, math.inf)


def presentation(
    frame: Frame, rename: Rename = "", order: Order = "", also: Collection[str] = ()
) -> Presentation:
    """Refuses a word that the study does not have, unless it is in `also`, which has the names that are no columns."""
    names, labels, places = dict[str, str](), dict[_Value, str](), dict[_Value, int]()
    for old, new in _renamings(rename):
        key, _, text = old.partition("=")
        if name := old if old in also else _label(frame, old):
            names[name] = printable(new)
        if _has_value(frame, None, old):
            labels[None, _likeness(old)] = printable(new)
        elif not name:
            owner, text = (key.strip(), text.strip()) if text else (None, old)
            labels[_known_value(frame, owner, text, "--rename")] = printable(new)
    for place, (owner, text) in enumerate(_ordered(order)):
        places.setdefault(_known_value(frame, owner, text, "--order"), place)
    return Presentation(names, labels, places)


def _look_up(known: Mapping[_Value, Any], label: str, text: str, default: Any) -> Any:
    likeness = _likeness(text)
    return known.get((label, likeness), known.get((None, likeness), default))


def _likeness(text: str) -> Hashable:
    """Equal for `1e-3` and `0.001`."""
    with contextlib.suppress(ValueError):
        return repr(float(text))
    return text


def _label(frame: Frame, name: str) -> str:
    with contextlib.suppress(UsageError):
        return frame.listed_column(frame.column(name, "", "metrics")).label
    return ""


def _texts(frame: Frame, key: str | None, flag: str) -> set[str]:
    """Of the whole study, so that one `--rename` serves every table. A subset may show fewer digits."""
    return {
        text
        for each in (frame, frame.whole)
        for column in ([each.setting(key, flag)] if key else [*each.varied, *each.hparams])
        for text in column.texts
    }


def _has_value(frame: Frame, key: str | None, text: str, flag: str = "") -> bool:
    return _likeness(text) in set(map(_likeness, _texts(frame, key, flag)))


def _known_value(frame: Frame, key: str | None, text: str, flag: str) -> _Value:
    if not _has_value(frame, key, text, flag):
        names = [each.label for each in (*frame.hparams, *frame.metrics) if flag == "--rename" and not key]
        hint = did_you_mean(text, [*_texts(frame, key, flag), *names]) or " Write it as launcher ls shows it."
        raise UsageError(f"{flag}: no run has {f'{key} = ' if key else ''}'{printable(text)}'.{hint}")
    return key and frame.setting(key, flag).label, _likeness(text)


def _split(part: str) -> tuple[str, str] | None:
    """At a colon outside quotes and brackets. One before a space comes first, since `train.py:fit` is a name."""
    colon = re.search(r":\s", outline(part)) or re.search(":", outline(part))
    return colon and (unquoted(part[: colon.start()].strip()), part[colon.end() :].strip())


def _renamings(rename: Rename) -> Iterator[tuple[str, str]]:
    if not isinstance(rename, str):
        yield from ((setting_text(old), str(new)) for old, new in rename.items())
        return
    for part in split_list(rename):
        if not (pair := _split(part)) or not all(pair):
            raise UsageError(
                f"--rename: '{part}' is not a name and its label. Write them like 'test: Accuracy, sgd: SGD', "
                "and quote a label that has a comma."
            )
        yield pair[0], unquoted(pair[1])


def _ordered(order: Order) -> Iterator[tuple[str | None, str]]:
    if isinstance(order, Mapping):
        yield from ((key, setting_text(value)) for key, values in order.items() for value in values)
    elif not isinstance(order, str):
        yield from ((None, setting_text(value)) for value in order)
    else:
        for part in split_list(order):
            if (pair := _split(part)) and pair[1].startswith("[") and pair[1].endswith("]"):
                yield from ((pair[0], unquoted(each)) for each in split_list(pair[1][1:-1]))
            else:
                yield None, unquoted(part)

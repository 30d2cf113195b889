"""The numbers in which some trials' configurations differ."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.configuration import Configuration
from launcher.config.literals import gin_text
from launcher.config.registry import Key
from launcher.runs.code import digest


@dataclass(frozen=True, eq=False)
class Slot:
    """A place that holds another number in some of the trials."""

    name: str
    key: Key | None
    """None for the seed that `current_run()` gives out."""
    position: int
    """Among the numbers of the binding, which may be a list or a dict."""
    values: Sequence[int | float]
    """By trial."""


def partition(indices: Iterable[int], label: Callable[[int], Hashable]) -> list[list[int]]:
    """`indices` in sets of equal label, beginning with the set of the first."""
    sets: dict[Hashable, list[int]] = {}
    for index in indices:
        sets.setdefault(label(index), []).append(index)
    return list(sets.values())


def _map_numbers(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_numbers(function, item) for item in value)
    if type(value) is dict:
        return {key: _map_numbers(function, item) for key, item in value.items()}
    return function(value) if type(value) in (int, float) else value


def _numbers(value: Any) -> list[int | float]:
    found: list[int | float] = []
    _map_numbers(found.append, value)
    return found


def group_of(configuration: Configuration) -> str:
    """Equal for configurations that differ only in the values of their ints and floats."""
    outline = sorted(
        (key, gin_text(_map_numbers(lambda number: type(number)(), binding.value), str))
        for key, binding in configuration.bindings.items()
    )
    return digest(repr(outline).encode())


def _all_slots(configurations: Sequence[Configuration]) -> list[Slot]:
    first = configurations[0]
    slots = [Slot("seed", None, 0, [configuration.seed for configuration in configurations])]
    for key in sorted(first.bindings):
        name = "seed" if first.is_seed(key) else first.names.spell(key)
        rows = [_numbers(configuration.bindings[key].value) for configuration in configurations]
        slots += [Slot(name, key, *column) for column in enumerate(zip(*rows, strict=True))]
    return sorted(slots, key=lambda slot: (slot.name, slot.position))


def find_slots(configurations: Sequence[Configuration]) -> list[Slot]:
    """The slots of configurations of one group."""
    return [slot for slot in _all_slots(configurations) if len(set(map(repr, slot.values))) > 1]


def named_slots(configuration: Configuration, places: Sequence[Sequence[Any]]) -> list[Slot]:
    """The slots of one configuration that have these names and positions."""
    return [slot for slot in _all_slots([configuration]) if [slot.name, slot.position] in places]


def filled(configuration: Configuration, values: Mapping[Slot, Any]) -> Configuration:
    """`configuration` with `values` in their slots."""

    def fill(key: Key) -> Any:
        given = {slot.position: value for slot, value in values.items() if slot.key == key}
        positions = itertools.count()
        return _map_numbers(lambda old: given.get(next(positions), old), configuration.bindings[key].value)

    return configuration.with_values({slot.key: fill(slot.key) for slot in values if slot.key})


def ends_of(slots: Sequence[Slot]) -> list[int]:
    """A few trials that among them have the least and the greatest value of every slot."""
    ends = [(slot, end(slot.values)) for slot in slots for end in (min, max)]
    wanted = [
        {index for index, own in enumerate(slot.values) if own is value or own == value}
        for slot, value in ends
    ]
    chosen = []
    while wanted:
        chosen.append(max(sorted(wanted[0]), key=lambda index: sum(index in each for each in wanted)))
        wanted = [each for each in wanted if chosen[-1] not in each]
    return chosen

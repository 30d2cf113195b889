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


def find_slots(configurations: Sequence[Configuration]) -> list[Slot]:
    """The slots of configurations of one group."""
    first = configurations[0]
    slots = [Slot("seed", None, 0, [configuration.seed for configuration in configurations])]
    for key in first.bindings:
        name = "seed" if first.is_seed(key) else first.names.spell(key)
        rows = [_numbers(configuration.bindings[key].value) for configuration in configurations]
        slots += [Slot(name, key, *column) for column in enumerate(zip(*rows, strict=True))]
    return [slot for slot in slots if len(set(map(repr, slot.values))) > 1]


def filled(configuration: Configuration, values: Mapping[Slot, Any]) -> Configuration:
    """`configuration` with `values` in their slots."""

    def fill(key: Key) -> Any:
        given = {slot.position: value for slot, value in values.items() if slot.key == key}
        positions = itertools.count()
        return _map_numbers(lambda old: given.get(next(positions), old), configuration.bindings[key].value)

    return configuration.with_values({slot.key: fill(slot.key) for slot in values if slot.key})


def least_alike(slots: Sequence[Slot], indices: Sequence[int], to: int) -> list[int]:
    """`indices` without `to`: first those that differ from it in the most slots, and then by the most."""
    ranks = [{value: rank for rank, value in enumerate(sorted(set(slot.values)))} for slot in slots]

    def distance(index: int) -> tuple[int, float]:
        gaps = [
            abs(rank[slot.values[index]] - rank[slot.values[to]]) / len(rank)
            for slot, rank in zip(slots, ranks, strict=True)
        ]
        return sum(map(bool, gaps)), sum(gaps)

    return sorted((index for index in indices if index != to), key=distance, reverse=True)

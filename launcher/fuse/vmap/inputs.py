"""Which trials can share a batch, and the numbers in which they differ. This does not import JAX."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.configuration import Configuration
from launcher.config.hparams import SEED
from launcher.config.literals import gin_text
from launcher.config.registry import Key
from launcher.config.values import Macro
from launcher.errors import UsageError
from launcher.runs.code import digest

Place = tuple[str, int]
"""A binding's name, and a position among its ints and floats, since it may be a list or a dict."""


@dataclass(frozen=True, eq=False)
class Input:
    """A number that the program takes as an argument."""

    place: Place
    key: Key | None
    """None for the seed that `current_run()` gives out."""
    is_seed: bool
    values: Sequence[int | float]
    """By trial."""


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


def _seed_keys(configuration: Configuration) -> set[Key]:
    """The bindings that hold the run's seed for `%seed` and for the job's `seed`, through any chain of macros."""
    bindings, found = configuration.bindings, set()
    for key in (SEED, Key("", configuration.job, "seed")):
        for _ in bindings:
            value = bindings[key].value if key in bindings else None
            if not isinstance(value, Macro):
                if type(value) is int and value == configuration.seed:
                    found.add(key)
                break
            key = Key.macro(value.name)
    return found


def batch_label(configuration: Configuration) -> str:
    """Equal for configurations that differ only in the seed and in floats.

    An int may set a shape or a length, so `1` and `2` get different labels, and so do `1` and `1.0`.
    """
    seeds = _seed_keys(configuration)

    def outline(key: Key, value: Any) -> str:
        blank = _map_numbers(lambda number: 0.0 if type(number) is float else number, value)
        return "the seed" if key in seeds else gin_text(blank, str)

    lines = sorted((key, outline(key, binding.value)) for key, binding in configuration.bindings.items())
    return digest(repr(lines).encode())


def _all_inputs(configurations: Sequence[Configuration]) -> list[Input]:
    first = configurations[0]
    seeds = _seed_keys(first)
    inputs = [Input(("seed", 0), None, True, [each.seed for each in configurations])]
    for key in sorted(first.bindings):
        name = "seed" if first.is_seed(key) else first.names.spell(key)
        rows = [_numbers(each.bindings[key].value) for each in configurations]
        columns = enumerate(zip(*rows, strict=True))
        inputs += [Input((name, position), key, key in seeds, values) for position, values in columns]
    return sorted(inputs, key=lambda each: each.place)


def find_inputs(configurations: Sequence[Configuration], places: Iterable[Sequence[Any]] = ()) -> list[Input]:
    """The numbers that differ between configurations of one label, and those at `places`."""
    if len(set(map(batch_label, configurations))) != 1:
        raise ValueError("The trials of a batch may differ only in the seed and in floats.")
    inputs, wanted = _all_inputs(configurations), set(map(tuple, places))
    if unknown := wanted - {each.place for each in inputs}:
        raise UsageError(
            f"--vmap: no number is bound to {min(unknown)[0]}, which the program took as an input. "
            "Bind it, or run the job without --vmap."
        )
    # By their text, since 0.0 equals -0.0 and NaN does not equal itself.
    return [each for each in inputs if each.place in wanted or len(set(map(repr, each.values))) > 1]


def places_of(inputs: Iterable[Input]) -> list[Place]:
    return list(dict.fromkeys(each.place for each in inputs))


def filled(configuration: Configuration, values: Mapping[Input, Any]) -> Configuration:
    """`configuration` with `values` in the places of their inputs."""

    def fill(key: Key) -> Any:
        given = {each.place[1]: value for each, value in values.items() if each.key == key}
        positions = itertools.count()
        return _map_numbers(lambda old: given.get(next(positions), old), configuration.bindings[key].value)

    return configuration.with_values({each.key: fill(each.key) for each in values if each.key})

"""Spaces: the points of a sweep, counted without being expanded."""

import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from launcher.config.convert.converters import plain_data
from launcher.config.text.parse import as_typed
from launcher.errors import UsageError
from launcher.runs.choice import GIN_FILE, merged
from launcher.sweeps.spaces.axes import MAX_POINTS, Axis, as_axis, too_many
from launcher.sweeps.spaces.distributions import draw, parse_distributions
from launcher.sweeps.spaces.parse import read_entries
from launcher.sweeps.spaces.points_file import read_points

Point = dict[str, Any]
Entries = str | Mapping[str, Any]

_MAX_CACHED_POINTS = 100_000


class Space:
    """A lazy sequence of points, each a dict of hparams.

    `a * b` has every point of `a` merged with every point of `b`, and `a + b` has the points of both.
    Either side may be a list of dicts.
    """

    def __init__(self, size: int, names: Iterable[str], *parts: Callable[[], Iterator[Point]]) -> None:
        self._size = size
        self._names = tuple(dict.fromkeys(names))
        # A sum has the parts of both sides, so that adding spaces in a long loop does not nest them.
        self._parts = parts

    def _points(self) -> Iterator[Point]:
        """The points, with values that came from text still `Typed`."""
        return itertools.chain.from_iterable(part() for part in self._parts)

    def __iter__(self) -> Iterator[Point]:
        return map(plain_data, self._points())

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<space of {self._size:,} points over {', '.join(self._names) or 'nothing'}>"

    def __mul__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _product(self, _as_space(other))

    def __rmul__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _product(_as_space(other), self)

    def __add__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _sum(self, _as_space(other))

    def __radd__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _sum(_as_space(other), self)


def _sum(first: Space, second: Space) -> Space:
    return Space(first._size + second._size, first._names + second._names, *first._parts, *second._parts)


def _product(outer: Space, inner: Space) -> Space:
    if shared := [name for name in outer._names if name in inner._names and name != GIN_FILE]:
        raise UsageError(
            f"{', '.join(shared)} is varied on both sides of a product of spaces. "
            "Keep it on one side. To add spaces up, give each as a --case, or in Python join them with +."
        )
    return Space(outer._size * inner._size, outer._names + inner._names, partial(_pairs, outer, inner))


def _pairs(outer: Space, inner: Space) -> Iterator[Point]:
    cached = list(inner._points()) if inner._size <= _MAX_CACHED_POINTS else None
    for first in outer._points():
        for second in inner._points() if cached is None else cached:
            yield merged(first, second)


def _from_axes(axes: Mapping[str, Axis]) -> Space:
    return Space(min(axis.size for axis in axes.values()), axes, partial(_rows, axes))


def _rows(axes: Mapping[str, Axis]) -> Iterator[Point]:
    return (dict(zip(axes, row, strict=True)) for row in zip(*axes.values(), strict=True))


def grid(mapping: Entries | None = None, /, **axes: Any) -> Space:
    """Every combination of the axes' values, with the last axis varying fastest.

    An axis is an iterable, a single value, or text such as `'geomspace(1e-4, 1e-1, 4)'`. Keys that are not
    Python names, such as `train.lr`, go in `mapping`.

    >>> list(grid(lr=[0.1, 0.2], seed=range(2)))[:3]
    [{'lr': 0.1, 'seed': 0}, {'lr': 0.1, 'seed': 1}, {'lr': 0.2, 'seed': 0}]
    """
    return _grid(_merged(mapping, axes, "grid"), "grid")


def zipped(mapping: Entries | None = None, /, **axes: Any) -> Space:
    """Axes of one length that vary together. They are given as for `grid`.

    >>> list(zipped(width=[32, 64], depth=[2, 4]))
    [{'width': 32, 'depth': 2}, {'width': 64, 'depth': 4}]
    """
    return _zipped(_merged(mapping, axes, "zipped"), "zipped")


def sampled(mapping: Entries | None = None, /, *, samples: int, **distributions: Any) -> Space:
    """`samples` random points, the same every time. More samples or more keys keep the earlier draws.

    A distribution is text such as `'loguniform(1e-4, 1e-1)'`, or a list to choose from. `seed` is an hparam
    like any other; one named `samples` goes in `mapping`.

    >>> len(sampled(lr='loguniform(1e-4, 1e-1)', act=['relu', 'tanh'], samples=20))
    20
    """
    return _sampled(_merged(mapping, distributions, "sampled"), samples, "sampled")


def collect_points(
    space: Iterable[Mapping[str, Any]] | None,
    *,
    grid: Entries | Sequence[Entries] | None = (),
    zip: Entries | Sequence[Entries] | None = (),
    case: Entries | Sequence[Entries] | None = (),
    random: Entries | Sequence[Entries] | None = (),
    samples: int | None = None,
    points: Any = (),
    seed: int = 0,
) -> list[Point]:
    """The product of `space` and of every space flag. Values that were typed stay `Typed`.

    Each keyword is one item or a sequence of them. An item of `points` is a path, `-`, or a point itself.
    """
    if as_items(random) and samples is None:
        raise UsageError("--random needs the number of points to draw. Add --samples N.")
    if samples is not None and not as_items(random):
        raise UsageError(
            "--samples counts the draws of --random, which is not given. Add it, or drop --samples."
        )
    cases = [_grid(item, "--case") for item in as_items(case)]
    factors = [
        *([reduce(_sum, cases)] if cases else []),
        *(_grid(item, "--grid") for item in as_items(grid)),
        *(_zipped(item, "--zip") for item in as_items(zip)),
        *(_sampled(item, samples, "--random", seed) for item in as_items(random)),
    ]
    # An iterator may be endless, so read it only as far as the factors of known size leave room for.
    if listed := [item for item in as_items(points) if not isinstance(item, str | os.PathLike)]:
        factors.append(_as_space(listed, _size_limit(factors)))
    for path in (item for item in as_items(points) if isinstance(item, str | os.PathLike)):
        factors.append(_as_space(read_points(path, _size_limit(factors)), _size_limit(factors)))
        if not factors[-1]._size:
            raise UsageError(f"--points {os.fsdecode(path)} holds no points, so there is nothing to run.")
    if space is not None:
        factors.insert(0, _as_space(space, _size_limit(factors)))
        if not factors[0]._size:
            raise UsageError(
                "The space is empty, so there is nothing to run. A generator can be used only once."
            )
    _size_limit(factors)
    return list(reduce(_product, factors)._points()) if factors else [{}]


def _size_limit(factors: list[Space]) -> int:
    """The most points that one more factor may have. Raises if `factors` already make too many."""
    size = math.prod(factor._size for factor in factors)
    if size > MAX_POINTS:
        raise too_many("The space", size)
    return MAX_POINTS // size


def as_items(given: Any) -> Sequence[Any]:
    """A flag's values as a sequence, whether it was given none, one or several."""
    return () if given is None else given if isinstance(given, list | tuple) else [given]


def _merged(mapping: Entries | None, keywords: dict[str, Any], name: str) -> Entries:
    if isinstance(mapping, str):
        if keywords:
            raise UsageError(f"{name}: give either text or keywords, not both.")
        return mapping
    entries = as_typed(mapping, name)
    if twice := entries.keys() & keywords.keys():
        raise UsageError(f"{name}: {', '.join(sorted(twice))} is given twice. Keep one.")
    return entries | keywords


def _grid(given: Entries, flag: str) -> Space:
    axes = read_entries(given, flag, as_axis)
    return reduce(_product, (_from_axes({key: axis}) for key, axis in axes.items()))


def _zipped(given: Entries, flag: str) -> Space:
    axes = read_entries(given, flag, as_axis)
    if len({axis.size for axis in axes.values()}) > 1:
        sizes = ", ".join(f"{key} has {axis.size:,}" for key, axis in axes.items())
        raise UsageError(f"{flag}: lists that vary together need the same length, but {sizes}.")
    return _from_axes(axes)


def _sampled(given: Entries, samples: Any, flag: str, seed: int = 0) -> Space:
    if isinstance(samples, bool) or not hasattr(samples, "__index__") or samples < 1:
        raise UsageError(f"{flag}: the number of samples must be a whole number above 0, not {samples!r}.")
    count = operator.index(samples)
    distributions = parse_distributions(given, flag)
    return _from_axes(
        {key: Axis(partial(draw, each, key, seed=seed), count) for key, each in distributions.items()}
    )


def _as_space(given: Any, limit: int = MAX_POINTS) -> Space:
    if isinstance(given, Space):
        return given
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise UsageError(
            f"A space is an iterable of dicts, but this is {given!r:.80}. "
            "Use launcher.grid(...) for combinations, or [{...}] for one point."
        )
    points: list[Point] = []
    for point in itertools.islice(given, limit + 1):
        if not isinstance(point, Mapping):
            raise UsageError(f"A point is a dict of hparams, but point {len(points) + 1} is {point!r:.80}.")
        points.append(as_typed(point))
    if len(points) > limit:
        raise too_many("The space")
    space = Space(len(points), itertools.chain.from_iterable(points), partial(map, dict, points))
    if others := [name for name in space._names if not isinstance(name, str)]:
        raise UsageError(f"A point has the key {others[0]!r}, which is not the name of a parameter.")
    return space

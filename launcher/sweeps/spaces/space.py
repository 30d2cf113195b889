"""Spaces: the points of a sweep, counted without being expanded."""

import abc
import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from launcher.config.convert.converters import plain_data
from launcher.config.text.parse import as_typed
from launcher.errors import UsageError
from launcher.sweeps.spaces.axes import MAX_POINTS, Axis, as_axis, too_many
from launcher.sweeps.spaces.calls import read_entries
from launcher.sweeps.spaces.distributions import Distribution, draw, parse_distributions
from launcher.sweeps.spaces.points_file import read_points

Point = dict[str, Any]
Entries = str | Mapping[str, Any]

_MAX_REMEMBERED = 100_000


class Space(abc.ABC):
    """Points that are made as they are iterated, each a dict of hparams.

    `a * b` has every point of `a` merged with every point of `b`, and `a + b` has the points of both.
    Either side may be a list of dicts.
    """

    def __init__(self, size: int, names: Iterable[str]) -> None:
        self._size = size
        self._names = tuple(dict.fromkeys(names))

    @abc.abstractmethod
    def _points(self) -> Iterator[Point]:
        """The points, in which typed values keep their spellings."""

    def __iter__(self) -> Iterator[Point]:
        return map(plain_data, self._points())

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<space of {self._size:,} points over {', '.join(self._names) or 'nothing'}>"

    def __mul__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _Product(self, _as_space(other))

    def __rmul__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _Product(_as_space(other), self)

    def __add__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _Chain(self, _as_space(other))

    def __radd__(self, other: Iterable[Mapping[str, Any]]) -> "Space":
        return _Chain(_as_space(other), self)


class _Zipped(Space):
    def __init__(self, axes: Mapping[str, Axis]) -> None:
        super().__init__(min(axis.size for axis in axes.values()), axes)
        self._axes = axes

    def _points(self) -> Iterator[Point]:
        rows = zip(*(axis.values for axis in self._axes.values()), strict=True)
        return (dict(zip(self._names, row, strict=True)) for row in rows)


class _Listed(Space):
    def __init__(self, points: list[Point]) -> None:
        super().__init__(len(points), itertools.chain.from_iterable(points))
        self._listed = points

    def _points(self) -> Iterator[Point]:
        return map(dict, self._listed)


class _Product(Space):
    def __init__(self, outer: Space, inner: Space) -> None:
        if shared := [name for name in outer._names if name in inner._names]:
            raise UsageError(
                f"{', '.join(shared)} is varied on both sides of a product of spaces. "
                "Keep it on one side; in Python, + joins two spaces instead."
            )
        super().__init__(outer._size * inner._size, outer._names + inner._names)
        self._outer, self._inner = outer, inner

    def _points(self) -> Iterator[Point]:
        remembered = list(self._inner._points()) if self._inner._size <= _MAX_REMEMBERED else None
        for outer in self._outer._points():
            for inner in self._inner._points() if remembered is None else remembered:
                yield outer | inner


class _Chain(Space):
    def __init__(self, first: Space, second: Space) -> None:
        super().__init__(first._size + second._size, first._names + second._names)
        # Flat, so that a space added to in a long loop does not nest.
        self._parts: list[Space] = []
        for space in (first, second):
            self._parts += space._parts if isinstance(space, _Chain) else [space]

    def _points(self) -> Iterator[Point]:
        return itertools.chain.from_iterable(part._points() for part in self._parts)


@dataclass(frozen=True)
class _Draws:
    distribution: Distribution
    key: str
    count: int

    def __iter__(self) -> Iterator[Any]:
        return (draw(self.distribution, self.key, index) for index in range(self.count))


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
    random: Entries | Sequence[Entries] | None = (),
    samples: int | None = None,
    points: Any = (),
) -> list[Point]:
    """The product of `space` and of every space flag. Values that were typed stay `Typed`.

    Each keyword is one item or a sequence of them. An item of `points` is a path, `-`, or a point itself.
    """
    if _items(random) and samples is None:
        raise UsageError("--random needs the number of points to draw. Add --samples N.")
    if samples is not None and not _items(random):
        raise UsageError(
            "--samples counts the draws of --random, which is not given. Add it, or drop --samples."
        )
    factors = [
        *(_grid(item, "--grid") for item in _items(grid)),
        *(_zipped(item, "--zip") for item in _items(zip)),
        *(_sampled(item, samples, "--random") for item in _items(random)),
    ]
    # What the counted factors leave is how far an iterator is read before it is refused.
    if listed := [item for item in _items(points) if not isinstance(item, str | os.PathLike)]:
        factors.append(_as_space(listed, _room(factors)))
    for path in (item for item in _items(points) if isinstance(item, str | os.PathLike)):
        factors.append(_as_space(read_points(path), _room(factors)))
        if not factors[-1]._size:
            raise UsageError(f"--points {os.fsdecode(path)} holds no points, so there is nothing to run.")
    if space is not None:
        factors.insert(0, _as_space(space, _room(factors)))
        if not factors[0]._size:
            raise UsageError(
                "The space is empty, so there is nothing to run. A generator can be used only once."
            )
    _room(factors)
    return list(reduce(_Product, factors)._points()) if factors else [{}]


def _room(factors: list[Space]) -> int:
    """The most points that a further factor may have."""
    size = math.prod(factor._size for factor in factors)
    if size > MAX_POINTS:
        raise too_many("The space", size)
    return MAX_POINTS // size


def _items(given: Any) -> Sequence[Any]:
    return () if given is None else given if isinstance(given, list | tuple) else [given]


def _merged(mapping: Entries | None, keywords: dict[str, Any], name: str) -> Entries:
    if isinstance(mapping, str) and not keywords:
        return mapping
    if isinstance(mapping, str):
        raise UsageError(f"{name}: give either text or keywords, not both.")
    entries = as_typed(mapping, name)
    if twice := entries.keys() & keywords.keys():
        raise UsageError(f"{name}: {', '.join(sorted(twice))} is given twice. Keep one.")
    return entries | keywords


def _grid(given: Entries, flag: str) -> Space:
    axes: list[Space] = [_Zipped({key: axis}) for key, axis in read_entries(given, flag, as_axis).items()]
    return reduce(_Product, axes)


def _zipped(given: Entries, flag: str) -> Space:
    axes = read_entries(given, flag, as_axis)
    if len({axis.size for axis in axes.values()}) > 1:
        sizes = ", ".join(f"{key} has {axis.size:,}" for key, axis in axes.items())
        raise UsageError(f"{flag}: lists that vary together need the same length, but {sizes}.")
    return _Zipped(axes)


def _sampled(given: Entries, samples: Any, flag: str) -> Space:
    if isinstance(samples, bool) or not hasattr(samples, "__index__") or samples < 1:
        raise UsageError(f"{flag}: the number of samples must be a whole number above 0, not {samples!r}.")
    count = operator.index(samples)
    distributions = parse_distributions(given, flag)
    return _Zipped({key: Axis(_Draws(each, key, count), count) for key, each in distributions.items()})


def _as_space(given: Any, room: int = MAX_POINTS) -> Space:
    if isinstance(given, Space):
        return given
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise UsageError(
            f"A space is an iterable of dicts, but this is {given!r:.80}. "
            "Use launcher.grid(...) for combinations, or [{...}] for one point."
        )
    points: list[Point] = []
    for point in itertools.islice(given, room + 1):
        if not isinstance(point, Mapping):
            raise UsageError(f"A point is a dict of hparams, but point {len(points) + 1} is {point!r:.80}.")
        points.append(as_typed(point))
    if len(points) > room:
        raise too_many("The space")
    space = _Listed(points)
    if others := [name for name in space._names if not isinstance(name, str)]:
        raise UsageError(f"A point has the key {others[0]!r}, which is not the name of a parameter.")
    return space

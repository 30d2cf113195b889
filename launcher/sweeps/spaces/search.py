"""What `--search` looks for, and Optuna's proposals of where to look next."""

import itertools
import math
import operator
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from launcher.config.values import Typed, blurred, untyped
from launcher.errors import UsageError
from launcher.extras import require
from launcher.sweeps.spaces.distributions import (
    Choice,
    Distribution,
    LogUniform,
    RandInt,
    draw,
    parse_distributions,
)

Setting = tuple[Any, ...]
"""A number for each searched key: its value, or for a choice the option's index."""

_MOST_READINGS = 256
_MOST_REPEATS = 3
_MOST_DRAWS = 100_000


@dataclass(frozen=True)
class Search:
    distributions: Mapping[str, Distribution]
    metric: str
    maximize: bool
    samples: int

    def point(self, setting: Setting) -> dict[str, Any]:
        pairs = zip(self.distributions.items(), setting, strict=True)
        return {
            key: each.options[number] if isinstance(each, Choice) else number for (key, each), number in pairs
        }

    @property
    def options(self) -> Mapping[str, Any]:
        """The options of each choice."""
        return {key: each.options for key, each in self.distributions.items() if isinstance(each, Choice)}

    def with_options(self, options: Mapping[str, Any]) -> "Search":
        choices = {key: Choice(tuple(values)) for key, values in options.items()}
        return replace(self, distributions={**self.distributions, **choices})

    @property
    def size(self) -> float:
        """How many settings there are."""
        ranges = map(_whole_numbers, self.distributions.values())
        return math.prod(each.high - each.low if each else math.inf for each in ranges)

    def examples(self) -> list[Setting]:
        """A few settings that between them have every option, and values from all over each interval."""
        columns: list[list[Any]] = [
            list(range(len(each.options)))
            if isinstance(each, Choice)
            else [each.at(Fraction(part, 1009)) for part in (0, 337, 1008)]
            for each in self.distributions.values()
        ]
        return [
            tuple(column[row % len(column)] for column in columns) for row in range(max(map(len, columns)))
        ]

    def readings(self, hparams: Mapping[str, Any]) -> Iterator[Setting]:
        """The settings that a record's `hparams` may have come from. Only the id can confirm one."""
        columns = []
        for key, each in self.distributions.items():
            names = [name for name in hparams if _last_part(name) == _last_part(key)]
            names = [name for name in names if _is_spelling_of(key, name)] or names
            columns.append(
                dict.fromkeys(number for name in names for number in _numbers(each, hparams[name]))
            )
        return itertools.islice(itertools.product(*columns), _MOST_READINGS)


def _last_part(key: str) -> str:
    return re.split(r"[./%]", key)[-1]


def _is_spelling_of(key: str, name: str) -> bool:
    """Whether the scopes are equal, and one selector is a shorter form of the other."""
    (scope, _, selector), (other_scope, _, other) = (text.lstrip("%").rpartition("/") for text in (key, name))
    return scope == other_scope and (f".{selector}".endswith(f".{other}") or other.endswith(f".{selector}"))


def _whole_numbers(distribution: Distribution) -> RandInt | None:
    if isinstance(distribution, Choice):
        return RandInt(0, len(distribution.options))
    return distribution if isinstance(distribution, RandInt) else None


def _is_recorded_as(option: Any, value: Any) -> bool:
    # With Gin, which other sweeps do without.
    from launcher.config.literals import Unstorable, recorded_value

    if isinstance(option, Typed) and option.text == value:
        return True
    try:
        return bool(blurred(recorded_value(untyped(option), str)) == value)
    except Unstorable:
        return False


def _numbers(distribution: Distribution, value: Any) -> list[Any]:
    if isinstance(distribution, Choice):
        # An annotation may have changed the option beyond recognition, and then any of them is possible.
        indices = range(len(distribution.options))
        return [index for index in indices if _is_recorded_as(distribution.options[index], value)] or list(
            indices
        )
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,30}", value):
        value = int(value)  # A parameter that is annotated with `str` takes an int as text.
    if type(value) not in (int, float) or not distribution.low <= value <= distribution.high:
        return []
    if isinstance(distribution, RandInt):
        return [int(value)] if value == int(value) and value < distribution.high else []
    return [float(value)]


def parse_search(
    search: Any, *, minimize: str | None, maximize: str | None, samples: Any, random: Any
) -> Search | None:
    """The search that these flags ask for, if they ask for one."""
    items = list(search) if isinstance(search, list | tuple) else [] if search is None else [search]
    if not items:
        if minimize is not None or maximize is not None:
            flag = "--maximize" if minimize is None else "--minimize"
            raise UsageError(
                f"{flag} is the aim of a search. Add --search 'lr: loguniform(1e-5, 1e-1)', or drop it."
            )
        return None
    metric = minimize if maximize is None else maximize
    if (minimize is None) == (maximize is None) or not isinstance(metric, str) or not metric:
        raise UsageError("--search needs one aim. Give either --minimize METRIC or --maximize METRIC.")
    if random:
        raise UsageError(
            "--search and --random would both count by --samples. Move the keys of --random to --search."
        )
    if isinstance(samples, bool) or not hasattr(samples, "__index__") or samples < 1:
        raise UsageError("--search needs the number of settings to try. Add --samples N, with N above 0.")
    distributions: dict[str, Distribution] = {}
    for item in items:
        parsed = parse_distributions(item, "--search")
        if twice := distributions.keys() & parsed.keys():
            raise UsageError(f"--search: {', '.join(sorted(twice))} is given twice. Keep one.")
        distributions.update(parsed)
    require("optuna", "optuna")
    return Search(distributions, metric, maximize is not None, operator.index(samples))


class Study:
    """Optuna's ask and tell, for settings that are each tried once.

    A proposal depends only on the settings so far and their values, so a study that is rebuilt goes on as the
    first would have.
    """

    def __init__(self, search: Search) -> None:
        self._optuna = optuna = require("optuna", "optuna")
        self._search = search
        self._space = {key: self._distribution(each) for key, each in search.distributions.items()}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
        try:
            self._study = optuna.create_study(direction="minimize")
        finally:
            optuna.logging.set_verbosity(verbosity)
        self._numbers: dict[Setting, int] = {}

    def _distribution(self, each: Distribution) -> Any:
        kinds = self._optuna.distributions
        if isinstance(each, Choice):
            return kinds.CategoricalDistribution(range(len(each.options)))
        if isinstance(each, RandInt):
            return kinds.IntDistribution(each.low, each.high - 1)
        return kinds.FloatDistribution(each.low, each.high, log=isinstance(each, LogUniform))

    def add(self, setting: Setting) -> None:
        """Notes a setting that was not asked for, as being under way."""
        self._study.enqueue_trial(dict(zip(self._space, setting, strict=True)))
        self._numbers[setting] = self._study.ask(self._space).number

    def ask(self) -> Setting | None:
        """A setting that is new, or None if none is left."""
        count = len(self._numbers)
        if count >= self._search.size:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", self._optuna.exceptions.ExperimentalWarning)
            self._study.sampler = self._optuna.samplers.TPESampler(
                seed=count, multivariate=True, constant_liar=True
            )
        for _ in range(_MOST_REPEATS):
            trial = self._study.ask(self._space)
            setting = tuple(trial.params[key] for key in self._space)
            if setting not in self._numbers:
                self._numbers[setting] = trial.number
                return setting
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        # Among few settings the sampler keeps returning to the best, whose result is known.
        for index in range(_MOST_DRAWS):
            pairs = self._search.distributions.items()
            setting = tuple(draw(_whole_numbers(each) or each, key, index) for key, each in pairs)
            if setting not in self._numbers:
                self.add(setting)
                return setting
        return None

    def tell(self, setting: Setting, value: float | None) -> None:
        """A setting without a value counts as the worst. Optuna would ignore a failure, and propose its like again."""
        loss = math.inf if value is None else -value if self._search.maximize else value
        self._study.tell(self._numbers[setting], loss)

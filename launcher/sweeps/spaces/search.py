"""The space and the objective of `--search`, and the Optuna study that proposes the settings to try."""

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
from launcher.sweeps.spaces.space import as_items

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
        ranges = map(_as_int_range, self.distributions.values())
        return math.prod(each.high - each.low if each else math.inf for each in ranges)

    def examples(self) -> list[Setting]:
        """A few settings that together cover every option, and the ends and inside of each interval."""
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
        """The settings that may have produced a record's `hparams`. The caller confirms one by its run id."""
        columns = []
        for key, each in self.distributions.items():
            names = [name for name in hparams if _last_part(name) == _last_part(key)]
            names = [name for name in names if _is_spelling_of(key, name)] or names
            columns.append(dict.fromkeys(n for name in names for n in _possible_numbers(each, hparams[name])))
        return itertools.islice(itertools.product(*columns), _MOST_READINGS)


def _last_part(key: str) -> str:
    return re.split(r"[./%]", key)[-1]


def _is_spelling_of(key: str, name: str) -> bool:
    """Whether the scopes are equal, and one selector is a shorter form of the other."""
    (scope, _, selector), (other_scope, _, other) = (text.lstrip("%").rpartition("/") for text in (key, name))
    return scope == other_scope and (f".{selector}".endswith(f".{other}") or other.endswith(f".{selector}"))


def _as_int_range(distribution: Distribution) -> RandInt | None:
    if isinstance(distribution, Choice):
        return RandInt(0, len(distribution.options))
    return distribution if isinstance(distribution, RandInt) else None


def _is_recorded_as(option: Any, value: Any) -> bool:
    # Imported here because it imports Gin, which a sweep's own process does not otherwise need.
    from launcher.config.literals import Unstorable, recorded_value

    if isinstance(option, Typed) and option.text == value:
        return True
    try:
        return bool(blurred(recorded_value(untyped(option), str)) == value)
    except Unstorable:
        return False


def _possible_numbers(distribution: Distribution, value: Any) -> list[Any]:
    if isinstance(distribution, Choice):
        matches = [i for i, option in enumerate(distribution.options) if _is_recorded_as(option, value)]
        # Conversion to the parameter's type may have changed the option, and then any of them is possible.
        return matches or list(range(len(distribution.options)))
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
    items = as_items(search)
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
    """Proposes settings through Optuna's ask and tell, and never the same one twice.

    A proposal depends only on the earlier settings and their results, so a resumed search goes on as an
    uninterrupted one would.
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
        self._trial_numbers: dict[Setting, int] = {}

    def _distribution(self, each: Distribution) -> Any:
        kinds = self._optuna.distributions
        if isinstance(each, Choice):
            return kinds.CategoricalDistribution(range(len(each.options)))
        if isinstance(each, RandInt):
            return kinds.IntDistribution(each.low, each.high - 1)
        return kinds.FloatDistribution(each.low, each.high, log=isinstance(each, LogUniform))

    def add(self, setting: Setting) -> None:
        """Registers a setting that `ask` did not propose, as a running trial."""
        self._study.enqueue_trial(dict(zip(self._space, setting, strict=True)))
        self._trial_numbers[setting] = self._study.ask(self._space).number

    def ask(self) -> Setting | None:
        """A setting that has not been tried, or None if none is left."""
        count = len(self._trial_numbers)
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
            if setting not in self._trial_numbers:
                self._trial_numbers[setting] = trial.number
                return setting
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        # In a small space Optuna keeps proposing the best setting again, so draw a new one at random.
        for index in range(_MOST_DRAWS):
            pairs = self._search.distributions.items()
            setting = tuple(draw(_as_int_range(each) or each, key, index) for key, each in pairs)
            if setting not in self._trial_numbers:
                self.add(setting)
                return setting
        return None

    def tell(self, setting: Setting, value: float | None) -> None:
        """Reports a result. None counts as the worst, since Optuna ignores failures and would propose similar ones."""
        loss = math.inf if value is None else -value if self._search.maximize else value
        self._study.tell(self._trial_numbers[setting], loss)

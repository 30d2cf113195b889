"""Has Optuna propose the settings of a search."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

from launcher.extras import require
from launcher.sweeps.spaces.distributions import Choice, Distribution, LogRandInt, LogUniform, RandInt, draw
from launcher.sweeps.tuning.scores import Score
from launcher.sweeps.tuning.search import Search, Setting, as_numbers

_MOST_REPEATS = 3
_MOST_DRAWS = 100_000
_CASE = "--case"


class OptunaProposer:
    """Proposes settings through Optuna's ask and tell, and never the same one twice.

    A proposal depends only on the earlier settings and their results, so a resumed search goes on as an
    uninterrupted one would.
    """

    def __init__(self, search: Search) -> None:
        self._optuna, self._search = require("optuna", "optuna"), search
        with self._quiet():
            self._study = self._optuna.create_study(direction="minimize")
        self._trials: dict[Setting, Any] = {}
        self._worst = -math.inf

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        log = self._optuna.logging
        verbosity = log.get_verbosity()
        log.set_verbosity(max(verbosity, log.ERROR))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                warnings.simplefilter("ignore", self._optuna.exceptions.ExperimentalWarning)
                yield
        finally:
            log.set_verbosity(verbosity)

    def _seed(self, own: int) -> int:
        """For the next proposal."""
        return int(draw(RandInt(0, 2**32), _CASE, len(self._trials), own)) if own else len(self._trials)

    def _sampler(self) -> Any:
        samplers, name, own = self._optuna.samplers, self._search.sampler, self._search.seed
        if (
            name == "qmc" and own
        ):  # Only scrambling changes the sequence, and it must stay the same throughout.
            return samplers.QMCSampler(
                scramble=True, seed=own, independent_sampler=samplers.RandomSampler(self._seed(own))
            )
        seed = self._seed(own)
        if name == "tpe":
            group = {"group": True} if len(self._search.cases) > 1 else {}
            return samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True, **group)
        kind = {"gp": samplers.GPSampler, "cmaes": samplers.CmaEsSampler, "qmc": samplers.QMCSampler}[name]
        return kind(seed=seed)

    def _names(self, case: int) -> dict[str, Distribution]:
        """Optuna wants one distribution for a name, and two cases may give a key different ones."""
        shared = self._search.distributions
        return {
            key if key in shared else f"{key} {case}": each for key, each in self._search.space(case).items()
        }

    def _suggest(self, trial: Any) -> Setting:
        count = len(self._search.cases)
        case = trial.suggest_categorical(_CASE, range(count)) if count > 1 else 0
        return case, *(_suggested(trial, name, each) for name, each in self._names(case).items())

    def add(self, setting: Setting) -> None:
        """Registers a setting that `ask` did not propose, as a running trial."""
        case, *numbers = setting
        with self._quiet():
            self._study.sampler = self._sampler()
            self._study.enqueue_trial({_CASE: case, **dict(zip(self._names(case), numbers, strict=True))})
            trial = self._study.ask()
            if self._search.sampler in ("cmaes", "qmc"):
                trial.relative_params  # noqa: B018 (these advance their state only when they are asked)
            self._suggest(trial)
        self._trials[setting] = trial

    def ask(self) -> Setting | None:
        """A setting that has not been tried, or None if none is left."""
        if len(self._trials) >= self._search.size:
            return None
        with self._quiet():
            self._study.sampler = self._sampler()
            for _ in range(_MOST_REPEATS):
                setting = self._suggest(trial := self._study.ask())
                if setting not in self._trials:
                    self._trials[setting] = trial
                    return setting
                self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        # In a small space Optuna keeps proposing the best setting again, so draw a new one at random.
        for index in range(_MOST_DRAWS):
            case = draw(RandInt(0, len(self._search.cases)), _CASE, index, self._search.seed)
            pairs = self._search.space(case).items()
            setting = case, *(draw(as_numbers(each), key, index, self._search.seed) for key, each in pairs)
            if setting not in self._trials:
                self.add(setting)
                return setting
        return None

    def tell(self, setting: Setting, score: Score | None) -> None:
        """A failure counts as the worst result, since Optuna ignores failures and would propose similar ones.

        Without a `score`, the setting has been tried and tells nothing.
        """
        trial, loss = self._trials[setting], score.loss if score else None
        with self._quiet():
            if score is None:
                self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
            elif loss is not None and score.pruned_at is None:
                self._worst = max(self._worst, loss)
                self._study.tell(trial, loss)
            elif (
                self._search.sampler == "tpe"
            ):  # It ranks these after the finished ones, by step and by value.
                if loss is not None and score.pruned_at is not None:
                    trial.report(loss, max(round(score.pruned_at), 0))
                self._study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)
            else:
                self._study.tell(trial, math.inf if loss is None else max(loss, self._worst))


def _suggested(trial: Any, name: str, distribution: Distribution) -> Any:
    if isinstance(distribution, Choice):
        return trial.suggest_categorical(name, range(len(distribution.options)))
    each = as_numbers(distribution)
    if isinstance(each, RandInt | LogRandInt):
        return trial.suggest_int(name, each.low, each.high - 1, log=isinstance(each, LogRandInt))
    return trial.suggest_float(name, each.low, each.high, log=isinstance(each, LogUniform))

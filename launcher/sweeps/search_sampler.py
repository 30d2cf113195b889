"""The sampler of `--search`, whose next setting depends on the results so far. The run folders are its only state."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.analysis.load.scan import scan
from launcher.config.values import Typed, blurred, entries_of
from launcher.errors import UsageError, did_you_mean, say, warn
from launcher.runs.events import Task
from launcher.runs.folder import earlier_record
from launcher.runs.gin_choice import GIN_FILE, merged
from launcher.runs.spec import Trial
from launcher.storage.files.paths import list_names
from launcher.sweeps.announce import announce
from launcher.sweeps.options import SweepOptions
from launcher.sweeps.planner import Planner, Points
from launcher.sweeps.sampler import Sampler
from launcher.sweeps.spaces.search import Search, Setting, Study

_MOST_SETTINGS_WITHOUT_THE_METRIC = 3


def check_search(search: Search, points: Points, options: SweepOptions) -> Points:
    """Refuses what cannot go with a search, and returns points that stand for all that it may try."""
    if options.detach:
        raise UsageError(
            "--search chooses each trial after the last, and --detach queues them all at once. Leave --detach out, "
            "or use --random."
        )
    if options.trials_per_task is not None:
        raise UsageError("--search queues each trial when it is chosen, so leave --trials_per_task out.")
    if options.shard is not None:
        raise UsageError(
            "--search cannot be split with --shard, since its trials are not known ahead. Use --workers."
        )
    if shared := sorted({key for point in points for key in point} & set(search.distributions) - {GIN_FILE}):
        raise UsageError(f"{', '.join(shared)} is in --search and in another space. Keep it in one.")
    first, *others = map(search.point, search.examples())
    return [*(merged(first, point) for point in points), *(merged(other, points[0]) for other in others)]


def _searchable(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """A record's hparams under all the keys that a search may have. Any option of `gin_file` is possible."""
    entries = {name: leaf for key, value in hparams.items() for name, leaf in entries_of(key, value).items()}
    return blurred({GIN_FILE: {}, **entries, **hparams})


class _Scores:
    """Each setting's trials, and the mean of their metric."""

    def __init__(self, search: Search, output_dir: Path) -> None:
        self._search, self._output_dir = search, output_dir
        self.ids: dict[Setting, list[str]] = {}
        self.means: dict[Setting, float] = {}
        self._metrics: set[str] = set()
        self._lacking: set[Setting] = set()

    def score(self, setting: Setting) -> float | None:
        """None unless every trial has a finite value: a mean of the seeds that survived would flatter a setting."""
        values = []
        for id in self.ids[setting]:
            record = earlier_record(self._output_dir / id)
            if record is None or record["status"] != "done":
                continue
            metrics = record["metrics"]
            numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            self._metrics.update(numbers)
            if self._search.metric not in numbers:
                self._lacking.add(setting)
            elif math.isfinite(value := numbers[self._search.metric]):
                values.append(value)
        if len(values) < len(self.ids[setting]):
            return None
        self.means[setting] = math.fsum(value / len(values) for value in values)
        return self.means[setting]

    def check_metric(self, patience: int) -> None:
        """A job may leave its metric out when it diverges, but not every time."""
        metric = self._search.metric
        if metric not in self._metrics and len(self._lacking) >= patience:
            raise UsageError(
                f"--{'maximize' if self._search.maximize else 'minimize'} {metric}: no finished trial has a number "
                f"of that name.{did_you_mean(metric, self._metrics)} They have: "
                f"{', '.join(sorted(self._metrics)) or 'none'}. The trials so far are kept, and will count."
            )

    def conclusion(self) -> str:
        metric = self._search.metric
        if not self.means:
            return f"No setting has given a finite {metric}."
        best = (max if self._search.maximize else min)(self.means, key=self.means.__getitem__)
        ids = self.ids[best]
        source = f"run {ids[0]}" if len(ids) == 1 else f"the mean of {len(ids)} runs"
        point = self._search.point(best).items()
        text = ", ".join(
            f"{key}: {value.text if isinstance(value, Typed) else repr(value)}" for key, value in point
        )
        count, mean = len(self.ids), self.means[best]
        return f"Best of {count} settings: {metric} = {mean:.6g} ({source}) at\n    {text}"


class SearchSampler(Sampler):
    """Tries each of the search's settings at all of `points`."""

    def __init__(self, planner: Planner, search: Search, points: Points) -> None:
        self._planner, self._search, self._points = planner, search, points
        self._output_dir = planner.output_dir
        self._study, self._scores = Study(search), _Scores(search, self._output_dir)
        self._owners: dict[str, Setting] = {}
        self._open: dict[Setting, set[str]] = {}
        self._exhausted = False
        self._resumed = self._rebuild()

    @property
    def ids(self) -> list[str]:
        return list(self._owners)

    def _points_of(self, setting: Setting) -> Points:
        return [merged(self._search.point(setting), point) for point in self._points]

    def _add_setting(self, setting: Setting, ids: list[str]) -> bool:
        """False if another setting has the same trials, as options such as 1 and 1.0 may."""
        if any(id in self._owners for id in ids):
            return False
        self._scores.ids[setting] = list(dict.fromkeys(ids))
        self._owners.update(dict.fromkeys(ids, setting))
        return True

    def _rebuild(self) -> list[Trial]:
        """Takes up the settings that have runs in the folder, and returns their unfinished trials."""
        runs = scan(self._output_dir, warn) if list_names(self._output_dir) else []
        runs = [run for run in runs if run._record["job"].get("name") == self._planner.job.name]
        runs.sort(key=lambda run: run._record.get("started") or "")
        present = {run.id for run in runs}
        points: list[Mapping[str, Any]] = []
        ids: list[str] = []
        settings = (
            each for run in runs for each in self._search.readings(_searchable(run._record["hparams"]))
        )
        for setting in dict.fromkeys(settings):
            own = self._points_of(setting)
            own_ids = self._planner.identify(own)
            if present.intersection(own_ids) and self._add_setting(setting, own_ids):
                self._study.add(setting)
                points += own
                ids += own_ids
        plan = self._planner.plan(points, ids)
        for trial in plan.trials:
            self._open.setdefault(self._owners[trial.id], set()).add(trial.id)
        for setting in self._scores.ids:
            if setting not in self._open:
                self._study.tell(setting, self._scores.score(setting))
        if plan.points:  # First, as runs that lack the metric may be stale ones.
            announce(plan, self._planner)
        self._scores.check_metric(_MOST_SETTINGS_WITHOUT_THE_METRIC)
        each = f", with {len(self._points)} trials each" if len(self._points) > 1 else ""
        say(
            f"Searching in {self._output_dir}: {len(self._scores.ids)} settings so far, "
            f"{self._wanted} more to try{each}. {self._planner.backend.description}".rstrip()
        )
        return plan.trials

    @property
    def _wanted(self) -> int:
        count = min(self._search.samples, self._search.size)
        return 0 if self._exhausted else max(int(count) - len(self._scores.ids), 0)

    @property
    def trials_to_come(self) -> int:
        return len(self._resumed) + self._wanted * len(self._points)

    def _propose(self) -> list[Trial]:
        """The trials to run for one more setting."""
        if (setting := self._study.ask()) is None:
            self._exhausted = True
            return []
        points = self._points_of(setting)
        ids = self._planner.identify(points)
        if not self._add_setting(setting, ids):
            self._study.tell(setting, None)
            return []
        trials = self._planner.plan(points, ids).trials
        if trials:
            self._open[setting] = {trial.id for trial in trials}
        else:
            self._study.tell(setting, self._scores.score(setting))
        return trials

    def ask(self, workers: int) -> list[Task]:
        trials = self._resumed or self._propose()
        self._resumed = []
        return self._planner.tasks(trials, 1)

    def tell(self, id: str) -> None:
        setting = self._owners[id]
        self._open[setting].remove(id)
        if not self._open[setting]:
            del self._open[setting]
            self._study.tell(setting, self._scores.score(setting))
            self._scores.check_metric(_MOST_SETTINGS_WITHOUT_THE_METRIC)

    def conclusion(self) -> str:
        if not self._wanted and len(self._scores.ids) < self._search.samples:
            say(f"--search has only {len(self._scores.ids)} different settings, and all have been tried.")
        self._scores.check_metric(1)
        return self._scores.conclusion()

"""The sampler of `--search`, whose next setting depends on the results so far. The run folders are its only state."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.config.values import blurred, entries_of
from launcher.errors import UsageError, say, warn
from launcher.runs.choice import GIN_FILE, merged
from launcher.runs.events import Task
from launcher.runs.spec import Trial
from launcher.storage.files.paths import list_names
from launcher.study.scan import scan
from launcher.sweeps.announce import announce, confirm
from launcher.sweeps.earlier_work import EarlierWork
from launcher.sweeps.options import SweepOptions
from launcher.sweeps.planner import Planner, Points
from launcher.sweeps.sampler import Sampler
from launcher.sweeps.tuning.optuna_proposer import OptunaProposer
from launcher.sweeps.tuning.scores import Score, Scores
from launcher.sweeps.tuning.search import Search, Setting
from launcher.sweeps.tuning.superseding import mark_superseded

_MOST_SETTINGS_WITHOUT_THE_METRIC = 3
_SETTINGS_IN_A_BATCH = 16
"""With `--vmap`. The settings of one batch cannot learn from each other."""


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
    if shared := sorted({key for point in points for key in point} & search.keys - {GIN_FILE}):
        raise UsageError(f"{', '.join(shared)} is in --search and in another space. Keep it in one.")
    first, *others = map(search.point, search.examples())
    return [*(merged(first, point) for point in points), *(merged(other, points[0]) for other in others)]


def _searchable(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """A record's hparams under all the keys that a search may have. Any option of `gin_file` is possible."""
    entries = {name: leaf for key, value in hparams.items() for name, leaf in entries_of(key, value).items()}
    return blurred({GIN_FILE: {}, **entries, **hparams})


def _is_newly_stale(work: EarlierWork) -> bool:
    """Whether the work is outdated, and no search has replaced it yet."""
    return bool(work.record and work.changes and not work.record.superseded)


class SearchSampler(Sampler):
    """Tries each of the search's settings at all of `points`."""

    def __init__(self, planner: Planner, search: Search, points: Points) -> None:
        self._planner, self._search, self._points = planner, search, points
        self._output_dir = planner.output_dir
        self._proposer, self._scores = OptunaProposer(search), Scores(search.aim, planner)
        self._deadline = planner.deadline or math.inf
        self._owners: dict[str, Setting] = {}
        self._open: dict[Setting, set[str]] = {}
        self._exhausted = False
        self._resumed = self._rebuild()

    @property
    def ids(self) -> list[str]:
        return list(self._owners)

    def _points_of(self, setting: Setting) -> Points:
        return [merged(self._search.point(setting), point) for point in self._points]

    def _identified(self, settings: list[Setting]) -> Iterator[tuple[Setting, list[str]]]:
        """Each setting with the ids of its trials. All are checked at once, since a check imports the job."""
        points = [self._points_of(setting) for setting in settings]
        ids = iter(self._planner.identify([point for own in points for point in own]))
        for setting, own in zip(settings, points, strict=True):
            self._planner.add(own, own_ids := [next(ids) for _ in own], self._search.point(setting))
            yield setting, own_ids

    def _add_setting(self, setting: Setting, ids: list[str]) -> bool:
        """False if another setting has the same trials, as options such as 1 and 1.0 may."""
        if any(id in self._owners for id in ids):
            return False
        self._scores.add(setting, self._search.point(setting), list(dict.fromkeys(ids)))
        self._owners.update(dict.fromkeys(ids, setting))
        return True

    def _settings_in_folder(self) -> dict[Setting, list[str]]:
        """Those that have a run, with the ids of their trials, in the order in which they were tried."""
        runs = scan(self._output_dir, warn) if list_names(self._output_dir) else []
        records = [
            run._later or run._record for run in runs if run._record.job.name == self._planner.job.name
        ]
        records.sort(key=lambda record: (bool(record.superseded), record.started or ""))
        present = {record.id for record in records}
        settings = (each for record in records for each in self._search.readings(_searchable(record.hparams)))
        identified = self._identified(list(dict.fromkeys(settings)))
        return {setting: ids for setting, ids in identified if present.intersection(ids)}

    def _rebuild(self) -> list[Trial]:
        """Takes up the settings that have current runs in the folder, and returns their other trials."""
        planner, found = self._planner, self._settings_in_folder()
        earlier = planner.look([id for ids in found.values() for id in ids])
        for setting, ids in found.items():
            works = [earlier[id] for id in ids]
            is_left = planner.options.rerun == "none" and any(map(_is_newly_stale, works))
            if (is_left or any(work.is_current for work in works)) and self._add_setting(setting, ids):
                self._proposer.add(setting)
        plan = planner.plan(self.ids)
        for trial in plan.trials:
            self._open.setdefault(self._owners[trial.id], set()).add(trial.id)
        for setting in dict.fromkeys(self._owners.values()):
            if setting not in self._open:
                self._proposer.tell(setting, self._scores.score(setting, plan.earlier))
        if plan.points:
            announce(plan, planner)
        self._scores.check_metric(_MOST_SETTINGS_WITHOUT_THE_METRIC)
        replaced = [work for id, work in earlier.items() if id not in self._owners and _is_newly_stale(work)]
        # What an earlier command has superseded, it has asked for too.
        redone = [work for work in plan.redone if _is_newly_stale(work)]
        confirm(planner, redone, [work for work in replaced if work.state == "stale"])
        if not planner.options.dry_run:
            mark_superseded(replaced, [work for work in earlier.values() if work.is_current])
        more = "more until --budget ends" if self._wanted == math.inf else f"{self._wanted} more to try"
        each = f", with {len(self._points)} trials each" if len(self._points) > 1 else ""
        say(
            f"Searching in {self._output_dir}: {len(self._scores.ids)} settings so far, "
            f"{more}{each}. {self._planner.backend.description}".rstrip()
        )
        return plan.trials

    @property
    def _wanted(self) -> float:
        count = min(self._search.samples, self._search.size)
        return 0 if self._exhausted else max(count - len(self._scores.ids), 0)

    @property
    def trials_to_come(self) -> int:
        wanted = 0 if time.time() > self._deadline else 1 if self._wanted == math.inf else int(self._wanted)
        return len(self._resumed) + wanted * len(self._points)

    def _propose(self, count: int) -> list[Trial]:
        """The trials to run for `count` more settings."""
        settings: list[Setting] = []
        while len(settings) < count and not self._exhausted:
            if (setting := self._proposer.ask()) is None:
                self._exhausted = True
            else:
                settings.append(setting)
        proposed = []
        for setting, ids in self._identified(settings):
            if not self._add_setting(setting, ids):
                self._proposer.tell(setting, Score())
            # A stale run here is one that this search has replaced.
            elif trials := self._planner.plan(ids, may_leave_stale=False).trials:
                self._open[setting] = {trial.id for trial in trials}
                proposed += trials
            else:
                self._proposer.tell(setting, self._scores.score(setting))
        return proposed

    def ask(self, workers: int) -> list[Task]:
        options, count = self._planner.options, 1
        if options.vmap:
            count = (
                max(options.vmap_size // len(self._points), 1) if options.vmap_size else _SETTINGS_IN_A_BATCH
            )
        trials = self._resumed or self._propose(int(min(count, self._wanted)))
        self._resumed = []
        return self._planner.tasks(trials, 1) if trials else []

    def tell(self, id: str) -> None:
        self._scores.check_logged(id)
        setting = self._owners[id]
        self._open[setting].remove(id)
        if not self._open[setting]:
            del self._open[setting]
            self._proposer.tell(setting, self._scores.score(setting))
            self._scores.check_metric(_MOST_SETTINGS_WITHOUT_THE_METRIC)

    def conclusion(self) -> str:
        if not self._wanted and len(self._scores.ids) < self._search.samples:
            say(f"--search has only {len(self._scores.ids)} different settings, and all have been tried.")
        elif 0 < self._wanted < math.inf and time.time() > self._deadline:
            say(
                f"--budget: {self._wanted} of the --samples were not tried. The same command goes on from here."
            )
        self._scores.check_metric(1)
        return self._scores.conclusion()

"""Keeps a search with another `--search_seed` from going on from an earlier one."""

from launcher.errors import UsageError
from launcher.runs.spec import ResolvedJob
from launcher.storage.files.paths import list_names
from launcher.sweeps.groups import group_name, name_of
from launcher.sweeps.planner import Planner, Points
from launcher.sweeps.tuning.stored_tuning import Tuning, earlier_groups, text_digest


def check_search_seed(resolved: ResolvedJob, planner: Planner, seed: int, points: Points) -> None:
    """A search learns from the runs that it finds, unless an edit of a Gin file has made them other configurations."""
    files = {path: text_digest(text) for path, text in resolved.gin_texts.values()}
    earlier = earlier_groups(Tuning.of(resolved, planner.per), planner.output_dir)
    present = set(list_names(planner.output_dir))
    for name in {group_name(point, planner.per) or name_of({}) for point in points} & earlier.keys():
        group = earlier[name]
        is_same = all(files.get(path, digest) == digest for _, path, digest in group.gin_files)
        if is_same and group.search_seed not in (None, seed) and present.intersection(group.ids):
            raise UsageError(
                f"{planner.output_dir} has a search with --search_seed {group.search_seed}, from which this "
                "one would learn. Give an independent search an --output_dir of its own."
            )

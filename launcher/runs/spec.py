"""What to run, as plain data that can travel to another process, and the id that it gets."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

ID_SCHEME = 1


@dataclass(frozen=True)
class Job:
    """Where a job's function is found."""

    name: str
    """Its place in its project, such as `src/train.py:train`. This is what the id hashes."""
    module: str
    attribute: str
    root: str
    """The project's folder."""
    file: str | None = None
    import_root: str | None = None
    """The entry of `sys.path` from which `module` imports."""
    session: str | None = None
    """The text of a job that has no file."""
    shipped: bytes | None = field(default=None, repr=False)
    """The pickled function, for one that another process cannot import."""
    mirror: str = ""
    """On a cluster, the folder that holds a copy of the sources by their absolute paths. The paths above are in it."""
    sent: str | None = field(default=None, repr=False)
    """For a function that cannot be imported, JSON with a digest of each object that it uses."""

    def under(self, mirror: str) -> "Job":
        """The same job in another copy of its sources, or with `""` in the project itself."""

        def moved(path: str) -> str:
            return mirror + path.removeprefix(self.mirror).rstrip("/") or "/"

        return replace(
            self,
            root=moved(self.root),
            file=self.file and moved(self.file),
            import_root=self.import_root and moved(self.import_root),
            mirror=mirror,
        )


@dataclass(frozen=True)
class Caller:
    """What a program that calls `launcher.sweep` has changed in its own process."""

    jax: Mapping[str, Any] = field(default_factory=dict)
    flags: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, str] = field(default_factory=dict)
    """The numeric globals that the job names."""
    mesh: bytes | None = field(default=None, repr=False)
    """What `jax.set_mesh` has set, pickled."""


@dataclass(frozen=True, repr=False)
class Parent:
    """A run that another builds on, as it was at launch."""

    id: str
    attempt: str
    dir: str
    job: str
    code: str
    """Its fingerprint."""
    config: str
    hparams: Mapping[str, Any] = field(compare=False)
    by_field: tuple[str, ...]
    older_configs: tuple[str, ...] = ()
    """Those of its own ancestors, oldest first. They may bind what it did not know."""

    def __repr__(self) -> str:
        return self.id


@dataclass(frozen=True)
class Pruning:
    metric: str
    maximize: bool = False
    rule: str = "halving"
    after: float | None = None
    contest: str = ""
    """Names the files that the trials share. Without it, no trial is compared with another."""


@dataclass(frozen=True)
class Setup:
    """What all trials of a sweep share, and all there is to a single run."""

    job: Job | str
    """Text is a JOB as typed; loading it gives the `Job`."""
    output_dir: str
    gin_files: tuple[str, ...] = ()
    gin_choice: tuple[str, ...] = ()
    """The Gin files that a point's `gin_file` adds. The job is imported once for each choice."""
    gin_search_paths: tuple[str, ...] = ()
    gin_bindings: tuple[str, ...] = ()
    hparams: tuple[Mapping[str, Any], ...] = ()
    gin_texts: Mapping[tuple[str, str], tuple[str, str]] = field(default_factory=dict, repr=False)
    """Gin files as they were at launch: (including file, name) -> (path, text)."""
    modules: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The user's modules that loading the job imported: name -> file."""
    sources: Mapping[str, bytes] | None = field(default=None, repr=False)
    """The user's Python files as they were at launch, by their real paths."""
    sources_taken: float = 0
    """The time at which they were read."""
    ambient: str = ""
    """What the launching program had bound in Gin itself, for the processes that it starts."""
    caller: Caller = field(default_factory=Caller)
    strict: bool = False
    compression: str | None = None
    keep_bits: int | None = None
    fuse: bool = False
    """Whether the programs that the job compiles take their constants as arguments, and so can be shared."""
    grace: float = 30
    """The seconds that a job which listens for a request to stop is given."""
    processes: int = 1
    """How many the launcher is to start for each run."""
    distributed: bool = False
    """Whether this process is one of a group that makes the run together."""
    launch: Mapping[str, Any] = field(default_factory=dict)
    """The record's fields that describe the launching process: `command`, `cwd` and `git`."""
    hparams_files: tuple[tuple[str, Mapping[str, Any]], ...] = ()
    """The name of each, and its entries as they were at launch."""
    gin_skip_unknown: bool = False
    absl_logging: tuple[tuple[str, Any], ...] = ()
    """The logging flags of absl that were given, with their values."""
    parent: Parent | None = None
    """In a sweep, a point's, as `gin_choice` is."""
    pruning: Pruning | None = None
    deadline: float | None = None
    """The time after which no new trial starts."""


@dataclass(frozen=True)
class Trial:
    id: str
    point: Mapping[str, Any]
    replaces: str | None = None
    """The ended attempt that this one is to replace. If the folder has a later one, another sweep ran the trial."""
    resume: bool = True
    """Whether an unfinished attempt's checkpoints are taken over."""
    setting: str = ""
    """Equal for the trials that are pruned or kept together."""
    ends_at: float | None = None
    """If an earlier run has settled that for its setting: the step at which it is pruned, or infinity."""
    must_finish: bool = False
    """Whether it is being taken to its end after it was pruned."""
    has_begun: bool = False
    """Whether this sweep has started it before, so that the deadline does not apply."""

    def __setstate__(self, state: Any) -> None:
        """The first release pickled a list of its four fields."""
        vars(self).update(state if isinstance(state, dict) else zip(self.__match_args__, state, strict=False))


def run_id(job: str, seed: int, bindings: Iterable[str]) -> str:
    """Stored runs are found again by this hash, so neither it nor the form of its inputs may ever change."""
    return hashlib.sha256(json.dumps([ID_SCHEME, job, seed, sorted(bindings)]).encode()).hexdigest()[:16]

"""What a sweep with an aim leaves for `--winners`, in `.launcher/tunings/<name>.json`.

A tuning is a job with its fixed bindings. Each of its groups is what the latest command with that group made of it.
Results are never read from here.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from launcher.config.values import Macro, Reference, Typed, untyped
from launcher.errors import UsageError, say, warn
from launcher.runs.choice import PARENT_KEY
from launcher.runs.code import digest
from launcher.runs.folder import HIDDEN, LOCK
from launcher.runs.spec import ResolvedJob
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.locks import wait_for_lock
from launcher.storage.files.paths import as_path, is_remote, list_names
from launcher.storage.files.permissions import allowed_mode
from launcher.study.values import counted
from launcher.sweeps.groups import Point, name_of
from launcher.sweeps.tuning.candidates import Candidate, TunedGroup
from launcher.sweeps.tuning.scores import Aim

FORMAT = 1


@dataclass(frozen=True)
class Tuning:
    """The fields from `hparams` to `inputs` are those of its `Request`, and `ambient` is its `Caller`'s."""

    job: str
    per: Sequence[str]
    groups: Sequence[TunedGroup]
    hparams: Sequence[tuple[str, Point]]
    gin_files: Sequence[str]
    gin_bindings: Sequence[str]
    gin_search_paths: Sequence[str]
    gin_skip_unknown: bool
    inputs: Sequence[str]
    ambient: str

    @classmethod
    def of(cls, resolved: ResolvedJob, per: Sequence[str], groups: Iterable[TunedGroup] = ()) -> "Tuning":
        given = resolved.request
        files = [(name, path, text_digest(text)) for (_, name), (path, text) in resolved.gin_texts.items()]
        return cls(
            resolved.job.name,
            per,
            [replace(group, gin_files=files) for group in groups],
            [(origin, layer) for origin, layer in given.hparams if layer],
            given.gin_files,
            given.gin_bindings,
            given.gin_search_paths,
            given.gin_skip_unknown,
            given.inputs,
            given.caller.ambient,
        )

    def path(self, study: Path) -> Path:
        """Files go by their names, so that a tuning which is redone after an edit of one keeps its place."""
        layers = [name_of(layer) if origin == "--hparams" else origin for origin, layer in self.hparams]
        fixed = [self.job, layers, list(self.gin_files), list(self.gin_bindings), self.ambient]
        return study / HIDDEN / "tunings" / f"{digest(json.dumps(fixed).encode())[:16]}.json"


def text_digest(text: str) -> str:
    return digest(text.encode(errors="backslashreplace"))


def tunings_in(study: Path) -> list[Path]:
    folder = study / HIDDEN / "tunings"
    return [folder / name for name in sorted(list_names(folder)) if name.endswith(".json")]


def read_tuning(path: Path) -> Tuning:
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("format")) <= FORMAT:
            hparams = [(origin, _point(layer)) for origin, layer in stored["hparams"]]
            return Tuning(**{**stored, "hparams": hparams, "groups": list(map(_group, stored["groups"]))})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is damaged. Delete it, and give the tuning's command again.") from None
    raise UsageError(f"{path} has format {version}, from a newer launcher. Upgrade launcher.")


def earlier_groups(tuning: Tuning, study: Path) -> dict[str, TunedGroup]:
    """By name, the groups that earlier commands have left for this tuning. Another `--per` begins anew."""
    earlier = read_tuning(path) if (path := tuning.path(study)).exists() else None
    groups = earlier.groups if earlier and set(earlier.per) == set(tuning.per) else ()
    return {name_of(group.values): group for group in groups}


def store(resolved: ResolvedJob, per: Sequence[str], groups: Sequence[TunedGroup]) -> None:
    tuning, study = Tuning.of(resolved, per, groups), as_path(resolved.request.output_dir)
    path = tuning.path(study)
    # The file repeats what these files say.
    sources = [origin for origin, _ in tuning.hparams if os.path.isfile(origin)]
    try:
        with wait_for_lock(path.with_name(LOCK)):
            own = {name_of(_point(_stored_point(group.values))): group for group in tuning.groups}
            # By their runs too, since a value may be spelled in another way now.
            ids, earlier = _ids(tuning), earlier_groups(tuning, study)
            kept = {name: each for name, each in earlier.items() if name in own or ids.isdisjoint(each.ids)}
            merged = replace(tuning, groups=list({**kept, **own}.values()))
            left_out = _ids(read_tuning(path)) - _ids(merged) if path.exists() else set()
            mode = allowed_mode(sources, None if is_remote(path) else path.parent.stat().st_gid)
            write_bytes(path, _text(merged), mode & 0o666)
    except OSError as error:
        warn(f"{path} cannot be written ({error.strerror or error}), so --winners will not know this tuning.")
        return
    if left_out and (count := len(left_out.intersection(list_names(study)))):
        say(
            f"This command leaves out {counted(count, 'run')} of an earlier one, which can no longer win, here or "
            "in --winners. The runs are kept, and count again in a command that has them."
        )


def _ids(tuning: Tuning) -> set[str]:
    return {id for group in tuning.groups for id in group.ids}


def _text(tuning: Tuning) -> bytes:
    groups = [
        {
            **vars(group),
            "values": _stored_point(group.values),
            "aim": asdict(group.aim),
            "candidates": list(map(_stored_candidate, group.candidates)),
        }
        for group in tuning.groups
    ]
    hparams = [(origin, _stored_point(layer)) for origin, layer in tuning.hparams]
    return (
        f"{json.dumps({'format': FORMAT, **vars(tuning), 'groups': groups, 'hparams': hparams})}\n".encode()
    )


def _stored_candidate(candidate: Candidate) -> dict[str, Any]:
    """A trial's parent is in its record."""
    trials = {
        id: _stored_point({key: value for key, value in point.items() if key != PARENT_KEY})
        for id, point in candidate.trials.items()
    }
    return {"values": _stored_point(candidate.values), "trials": trials}


def _group(stored: Mapping[str, Any]) -> TunedGroup:
    candidates = [
        Candidate(_point(each["values"]), {id: _point(point) for id, point in each["trials"].items()})
        for each in stored["candidates"]
    ]
    parts = {"values": _point(stored["values"]), "aim": Aim(**stored["aim"]), "candidates": candidates}
    return TunedGroup(**{**stored, **parts})


def _stored_point(point: Point) -> dict[str, Any]:
    return {key: stored_value(value) for key, value in point.items()}


def _point(stored: Mapping[str, Any]) -> Point:
    return {key: read_value(value) for key, value in stored.items()}


def stored_value(value: Any) -> Any:
    """JSON data, in which every object is a tag. A value keeps its spelling, so that it binds as it did."""
    kind = type(value)
    if kind in (str, int, bool, type(None)) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return list(map(stored_value, value))
    if kind is Typed:
        return {"typed": [stored_value(value.value), value.text, "", value.in_table]}
    if kind is Reference or kind is Macro:
        return {kind.__name__.lower(): list(vars(value).values())}
    if kind is tuple or kind is dict:
        return {kind.__name__: stored_value(list(map(list, value.items()) if kind is dict else value))}
    if kind in (float, complex, bytes):
        return {kind.__name__: [value.hex() if kind is bytes else repr(value)]}
    # Imported here because it imports Gin, which a sweep's own process does not otherwise need.
    from launcher.config.literals import stored

    return stored_value(stored(untyped(value)))


_READERS: dict[str, Any] = {
    "typed": Typed,
    "reference": Reference,
    "macro": Macro,
    "tuple": lambda *items: items,
    "dict": lambda *pairs: dict(pairs),
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
}


def read_value(stored: Any) -> Any:
    if type(stored) is not dict:
        return list(map(read_value, stored)) if type(stored) is list else stored
    [(tag, parts)] = stored.items()
    return _READERS[tag](*read_value(parts))

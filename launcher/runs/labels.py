"""A run's tags and note. They are kept beside the runs, so they outlast an attempt and can change while it runs."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import UsageError
from launcher.runs.folder import HIDDEN, LOCK
from launcher.storage.files.atomic import remove, write_bytes
from launcher.storage.files.locks import wait_for_lock

FORMAT = 1


@dataclass(frozen=True)
class Labels:
    tags: tuple[str, ...] = ()
    note: str = ""


def labels_folder(study: Path) -> Path:
    return study / HIDDEN / "labels"


def read_labels(study: Path, id: str) -> Labels:
    path = labels_folder(study) / f"{id}.json"
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            return Labels(tuple(map(str, content["tags"])), str(content["note"]))
    except (FileNotFoundError, NotADirectoryError):
        return Labels()
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} is damaged. Mend it, or delete it to drop that run's tags and note."
        ) from None
    raise UsageError(f"{path} has format {content['format']}, from a newer launcher. Upgrade launcher.")


def change_labels(study: Path, id: str, change: Callable[[Labels], Labels]) -> bool:
    """Returns whether the labels differ now. Two commands at once take turns, so that both changes last."""
    with wait_for_lock(labels_folder(study) / f"{LOCK}-{id}"):
        old = read_labels(study, id)
        if (new := change(old)) != old:
            write_labels(study, id, new)
        return new != old


def write_labels(study: Path, id: str, labels: Labels) -> None:
    path = labels_folder(study) / f"{id}.json"
    if labels == Labels():
        remove(path)
    else:
        write_bytes(path, json.dumps({"format": FORMAT, "tags": labels.tags, "note": labels.note}).encode())

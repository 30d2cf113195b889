"""Parses `--hparams` text, and other YAML by the same rules. Each value keeps the text that was typed for it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import yaml

from launcher.config.text.scalars import SPACES, mistake_in, read_key, read_scalar
from launcher.config.text.tags import COLLECTION_TAGS, PREFIX, SCALAR_TAGS
from launcher.config.text.yaml_loader import MAX_DEPTH, TOO_DEEP, Loader, TextSource
from launcher.config.values import Typed, untyped
from launcher.errors import UsageError

_MAX_BYTES = 1_000_000
_MAX_ALIASED_BYTES = 100 * _MAX_BYTES
_LEAST_BYTES = 10
"""What a value counts as in the limits on aliases, however short it is."""
_QUOTED_KEY = re.compile(r"""('[^']*'|"[^"]*")\s*[:=]""")
_DRIVE = re.compile(r'"[A-Za-z]:\\(?!\\)')
_PROPERTIES = re.compile(r"^(?:[&!]\S*+\s++|#.*+\s++)+")
"""The anchor and the tag before a value."""
_THOUSANDS = re.compile(r"[0-9],000(?![0-9])")


@dataclass(frozen=True)
class Call:
    """A call such as `range(4)` in the text of `--grid` or `--random`."""

    name: str
    arguments: tuple[Typed, ...]


class ParsedHparams(dict[str, Any]):
    """A dict of plain values that also keeps their text, so that `1.10` can reach a `str` parameter intact."""

    spellings: Mapping[str, Typed] = {}

    @classmethod
    def from_typed(cls, entries: Mapping[str, Any]) -> "ParsedHparams":
        hparams = cls({key: untyped(value) for key, value in entries.items()})
        hparams.spellings = {key: value for key, value in entries.items() if isinstance(value, Typed)}
        return hparams

    def copy(self) -> "ParsedHparams":
        return self.from_typed(as_typed(self))

    def __or__(self, other: Any) -> Any:
        if not isinstance(other, dict):
            return NotImplemented
        return self.from_typed(as_typed(self) | as_typed(other))

    def __ror__(self, other: Any) -> Any:
        return self.from_typed(as_typed(other)) | self if isinstance(other, dict) else NotImplemented


# PyYAML looks representers up by exact class, so these affect no other type.
yaml.SafeDumper.add_representer(ParsedHparams, yaml.SafeDumper.represent_dict)
yaml.Dumper.add_representer(ParsedHparams, yaml.Dumper.represent_dict)


def parse_typed(text: str, flag: str = "--hparams") -> dict[str, Typed]:
    """The entries of `text`, as `Typed` values. Errors call the text `flag`."""
    return parse_entries(text, TextSource(flag))


def as_typed(hparams: str | Mapping[str, Any] | None, flag: str = "--hparams") -> dict[str, Any]:
    """`hparams` as a new dict, in which the values that were parsed from text are `Typed`."""
    if hparams is None:
        return {}
    if isinstance(hparams, str):
        return parse_typed(hparams, flag)
    if not isinstance(hparams, Mapping):
        raise UsageError(
            f"{flag}: expected a dict or text such as 'lr: 0.1', but got a {type(hparams).__name__}."
        )
    entries = dict(hparams)
    if isinstance(hparams, ParsedHparams):
        for key, typed in hparams.spellings.items():
            # Skip entries changed since parsing. Unlike ==, repr separates 1, 1.0 and True, and matches nan.
            if key in entries and repr(entries[key]) == repr(untyped(typed)):
                entries[key] = typed
    return entries


def parse_entries(text: str, source: TextSource) -> dict[str, Typed]:
    """The entries of a text that holds one mapping, with or without braces."""
    if len(text) > _MAX_BYTES or len(text.encode(errors="replace")) > _MAX_BYTES:
        raise UsageError(f"{source.name}: the text is over 1 MB. Put the data in a file and pass its path.")
    bare = text.strip(SPACES + "\r\n")
    if len(bare) > 1 and bare[0] == bare[-1] and bare[0] in "'\"" and not _QUOTED_KEY.match(bare):
        text = bare[1:-1]  # Flagfiles and some shells do not strip the outer quotes.
    with _reading(text, source) as reader:
        documents = [reader.point() for _ in reader.documents()]
    if len(documents) > 1:
        raise UsageError(f"{source.name}: expected one mapping, but --- starts a second document.")
    return documents[0] if documents else {}


def parse_list(text: str, source: TextSource) -> Iterator[dict[str, Typed]]:
    """The mappings of a YAML list, one at a time."""
    with _reading(text, source) as reader:
        loader = reader.loader
        for _ in reader.documents():
            start = loader.peek_event().start_mark
            if not isinstance(loader.get_event(), yaml.SequenceStartEvent):
                loader.fail("expected a list of points. Start each with a dash: '- lr: 0.1'.", start)
            while not loader.check_event(yaml.SequenceEndEvent):
                yield reader.point()
            loader.get_event()


@contextmanager
def _reading(text: str, source: TextSource) -> Iterator["_ValueBuilder"]:
    """A builder for the values in `text`. PyYAML's errors inside the block become `UsageError`s."""
    try:
        loader = Loader(text, source)
    except yaml.reader.ReaderError as error:
        loader = Loader(Loader.NON_PRINTABLE.sub("?", text), source)
        loader.forward(error.position)
        loader.fail(f"the character U+{error.character:04X} cannot be part of the text. Remove it.")
    try:
        yield _ValueBuilder(loader)
    except yaml.MarkedYAMLError as error:
        problem = str(error.problem)
        if "quoted scalar" in str(error.context):
            if "escape" in problem:
                loader.fail(f"{problem}. Single quotes keep backslashes as they are.", error.problem_mark)
            loader.fail("this quote is never closed.", error.context_mark)
        if "simple key" in str(error.context):
            loader.fail("this has no value. Write 'key: value'.", error.context_mark)
        loader.fail(
            f"expected 'key: value' entries, separated by commas or evenly indented lines ({problem}).",
            error.problem_mark,
        )


class _ValueBuilder:
    """Builds values from a loader's events."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        # Each anchor's value, bytes and depth. Aliases count against limits, or a few lines could fill memory.
        self.anchors: dict[str, tuple[Typed, int, int]] = {}
        self.size = self.aliased = self.aliased_in_point = self.deepest = 0

    def documents(self) -> Iterator[None]:
        """Yields at the start of each YAML document that is not empty."""
        while not isinstance(event := self.loader.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent) and not _is_empty(self.loader.peek_event()):
                yield

    def point(self) -> dict[str, Typed]:
        self.aliased_in_point = 0
        start = self.loader.peek_event().start_mark
        point = self.value(depth=0).value
        if not isinstance(point, dict):
            self.loader.fail("expected 'key: value' entries, such as 'lr: 0.1, steps: 100'.", start)
        return point

    def value(self, depth: int) -> Typed:
        loader, event = self.loader, self.loader.get_event()
        start, size, deepest = event.start_mark, self.size, self.deepest
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        self.size, self.deepest = size + _bytes_of(event), depth
        is_scalar = isinstance(event, yaml.ScalarEvent)
        value = self._scalar(event) if is_scalar else self._collection(event, depth)
        end: Any = event.end_mark if is_scalar else loader.get_event().end_mark
        text = loader.buffer[start.pointer : end.pointer].strip()
        where = f"\n  in {loader.place(start)}"
        if not loader.source.is_file:  # A file can hold a million values, so those get only a line number.
            where += f":{loader.excerpt(start, len(text))}"
        if is_scalar and (event.tag or event.anchor or not text):
            # A `str` parameter receives a number's text, which must not hold the anchor or the tag.
            text = repr(value) if isinstance(value, str | bytes) else event.value or "null"
        typed = Typed(value, text, where)
        if event.anchor:
            self.anchors[event.anchor] = (typed, self.size - size, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return typed

    def _alias(self, event: Any, depth: int) -> Typed:
        start = event.start_mark
        if event.anchor not in self.anchors:
            self.loader.fail(f"no anchor &{event.anchor} is defined. If this is text, quote it.", start)
        typed, size, height = self.anchors[event.anchor]
        self.size += size
        self.aliased += size
        self.aliased_in_point += size
        self.deepest = max(self.deepest, depth + height)
        if depth + height > MAX_DEPTH + 1:
            self.loader.fail(TOO_DEEP, start)
        if self.aliased_in_point > _MAX_BYTES:
            self.loader.fail(
                "aliases expand to over 1 MB of hparams here. Put the data in a file and pass its path.",
                start,
            )
        if self.aliased > _MAX_ALIASED_BYTES:
            self.loader.fail(
                "aliases expand to over 100 MB by this line. Put what the points share in an --hparams_file.",
                start,
            )
        return typed

    def _scalar(self, event: Any) -> Any:
        loader, start = self.loader, event.start_mark
        if _is_empty(event):
            if not loader.source.is_file:
                loader.fail("a value is missing here. Write None or '' for nothing.", start)
            return None
        word = event.value
        if event.style == '"':
            if _DRIVE.match(loader.buffer, start.pointer):
                loader.fail(
                    "a backslash in double quotes is an escape. Use single quotes for this path.", start
                )
            # JSON writes a character beyond U+FFFF as two escapes.
            word = word.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if event.tag:
            try:
                return SCALAR_TAGS[event.tag.removeprefix(PREFIX)](word)
            except (KeyError, ValueError, OverflowError):
                self._fail_tag(event)
        if event.style:
            return word
        if (value := read_scalar(word)) is word and (mistake := mistake_in(word)):
            loader.fail(mistake, start, len(word))
        return value

    def _fail_tag(self, event: Any) -> NoReturn:
        tag = event.tag.replace(PREFIX, "!!")
        self.loader.fail(
            f"this value is no {tag}. Correct it, or remove the tag.", event.start_mark, len(tag)
        )

    def _collection(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            self.loader.fail(TOO_DEEP, event.start_mark)
        is_mapping = isinstance(event, yaml.MappingStartEvent)
        value = self._mapping(event, depth) if is_mapping else self._sequence(event, depth)
        if not event.tag:
            return value
        kind = COLLECTION_TAGS.get(event.tag.removeprefix(PREFIX))
        if kind is None or is_mapping != (kind is dict) or isinstance(value, Call):
            self._fail_tag(event)
        return kind(value)

    def _sequence(self, event: Any, depth: int) -> Any:
        loader, items = self.loader, list[Typed]()
        while not loader.check_event(yaml.SequenceEndEvent):
            start = loader.peek_event().start_mark
            if items and items[-1].text[0] != "0" and _THOUSANDS.match(loader.buffer, start.pointer - 2):
                loader.fail("stray 000 after a comma. Write a large number like 100_000.", start, 3)
            items.append(self.value(depth + 1))
        opening = _PROPERTIES.sub("", loader.buffer[event.start_mark.pointer : event.end_mark.pointer])
        if opening == "(":
            return tuple(items)
        return Call(opening[:-1].strip(), tuple(items)) if opening.endswith("(") else items

    def _mapping(self, opening: Any, depth: int) -> dict[Any, Typed]:
        loader = self.loader
        entries: dict[Any, Typed] = {}
        inherited: dict[Any, Typed] = {}
        while not loader.check_event(yaml.MappingEndEvent):
            event = loader.peek_event()
            key = self._key(depth)
            # In a file, `key:` is YAML for None. But `key=` and JSON's `{"key": }` have lost their value.
            if _is_empty(following := loader.peek_event()) and (
                not loader.source.is_file
                or loader.buffer[following.start_mark.pointer - 1] == "="
                or (opening.flow_style and event.style)
            ):
                loader.fail_without_value(str(key), event.start_mark)
            if key in entries:
                loader.fail(f"{key} is given twice. Keep one.", event.start_mark, len(str(key)))
            self.size += len(str(key))
            is_below = following.start_mark.line > event.start_mark.line
            value = self.value(depth + 1)
            if is_below and loader.source.is_file:  # The mistake may be in the key, so name the key's line.
                value = replace(value, where=f"\n  in {loader.place(event.start_mark)}")
            if key == "<<" and not event.style:
                for base in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(base.value, dict):
                        loader.fail("<< takes a mapping or a list of them.", event.start_mark, 2)
                    inherited = base.value | inherited
            else:
                entries[key] = value
        return inherited | entries

    def _key(self, depth: int) -> Any:
        event = self.loader.peek_event()
        if not isinstance(event, yaml.ScalarEvent) or _is_empty(event):
            self.loader.fail("a key must be a name or a number.", event.start_mark)
        if event.style or event.tag:
            key = self._scalar(self.loader.get_event())
            return key if depth else str(key)
        self.loader.get_event()
        if not event.value[0].isascii() and (mistake := mistake_in(event.value)):
            self.loader.fail(mistake, event.start_mark)
        return read_key(event.value) if depth else event.value


def _bytes_of(event: Any) -> int:
    return max(_LEAST_BYTES, len(event.value)) if isinstance(event, yaml.ScalarEvent) else _LEAST_BYTES


def _is_empty(event: Any) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not (event.value or event.style or event.tag)

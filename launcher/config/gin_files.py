"""Reads Gin files and binding strings into statements, without binding anything.

`gin.parse_config` is not used, because it binds while it parses, looks for an `include` only in the working
directory, and reports many mistakes with no file or line.
"""

import importlib.util
import os
import sys
import tokenize
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gin import config as internals
from gin import config_parser

from launcher.config import registry
from launcher.config.names import Names, links
from launcher.config.registry import Key
from launcher.config.text.files import decode, read_file
from launcher.config.text.gin_syntax import MAX_NESTING, first_mistake
from launcher.config.values import Macro, Reference, map_leaves
from launcher.errors import UsageError, did_you_mean
from launcher.storage.files.paths import absolute, as_path, list_names

DYNAMIC = "__gin__.dynamic_registration"
INHERITED = "the parent's config.gin"
"""How the origin of an inherited binding begins."""
_MOST_SHOWN = 160
_PYTHON_WORDS = {"true": "True", "false": "False", "none": "None", "null": "None"}


@dataclass(frozen=True)
class Statement:
    key: Key
    value: Any
    origin: str
    path: tuple[str, ...] = ()
    """The field of the parameter that it sets, if it does not set all of it."""
    is_recorded: bool = False
    """Whether it is from the `config.gin` of a run, which must go on meaning what it meant for that run."""


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class _Parser(config_parser.ConfigParser):
    def _maybe_parse_basic_type(self) -> tuple[bool, Any]:
        negated = self.current_token.string == "-"
        found, value = super()._maybe_parse_basic_type()
        if negated and not found:
            self._raise_syntax_error("Gin would drop this minus sign: it can negate only a literal number.")
        return found, value


def _shipped_folder() -> str:
    return importlib.import_module("launcher.gin_configs").__path__[0]


def _in_package(name: str) -> list[str]:
    """The paths that `package/folder/file.gin` can mean inside an importable package, as Gin allows."""
    package, _, rest = name.partition("/")
    try:
        spec = importlib.util.find_spec(package) if rest and package.isidentifier() else None
    except ValueError:
        return []
    return [os.path.join(folder, rest) for folder in (spec and spec.submodule_search_locations) or ()]


def _syntax_message(error: Exception) -> tuple[int | None, str]:
    if isinstance(error, tokenize.TokenError):
        if "EOF in multi-line" in error.args[0]:
            return None, "a bracket or quote is never closed."
        return error.args[1][0], error.args[0]
    if not isinstance(error, SyntaxError):
        return None, f"{error}."
    if error.msg == "Expected newline.":
        return error.lineno, "the line goes on after its value. Gin takes one value, and does no arithmetic."
    if error.msg.startswith(("Expected newline.", "Couldn't parse statement")):
        return error.lineno, "expected a binding such as train.lr = 0.1, or a block, an import or an include."
    _, found, token = error.msg.rpartition("Failed to parse token ")
    word = _PYTHON_WORDS.get(token.strip("'").lower())
    advice = f"Write {word}." if word else "Quote text, and write @name for a function or %NAME for a macro."
    return error.lineno, f"{token:.80} is not a Gin value. {advice}" if found else error.msg


def _excerpt(line: str, column: int) -> str:
    """`line`, or the part around `column` if it is long."""
    start = max(0, column - _MOST_SHOWN // 2) if len(line) > _MOST_SHOWN else 0
    end = start + _MOST_SHOWN
    return f"{'...' if start else ''}{line[start:end].strip()}{'...' if line[end:] else ''}"


class GinReader:
    """Reads the Gin sources of one configuration."""

    def __init__(
        self,
        names: Names,
        search_paths: Sequence[str],
        texts: Mapping[tuple[str, str], tuple[str, str]],
        skip_unknown: bool = False,
    ) -> None:
        self.names = names
        self.search_paths = search_paths
        self.texts = dict(texts)
        """A cache of the files read: (including file, name) -> (path, text)."""
        self.imports: list[str] = []
        self.skip_unknown = skip_unknown
        self.skipped: list[str] = []
        """A line for each statement that `skip_unknown` has left out."""
        self.macros_of_skipped: set[str] = set()
        self._include_stack: list[str] = []
        self._is_inherited = False

    def report_skipped(self, warn: Callable[[str], None]) -> None:
        if self.skipped:
            warn("\n  ".join(["--gin_skip_unknown skipped these:", *dict.fromkeys(self.skipped)]))

    def file(self, name: str, origin: str = "--gin_file") -> Iterator[Statement]:
        parent = self._include_stack[-1] if self._include_stack else ""
        if (parent, name) not in self.texts:
            self.texts[parent, name] = self._find(name, parent, origin)
        path, text = self.texts[parent, name]
        if path in self._include_stack:
            raise UsageError(
                f"{origin}: the includes form a cycle: {' -> '.join([*self._include_stack, path])}."
            )
        if len(self._include_stack) > MAX_NESTING:
            raise UsageError(f"{origin}: the includes are nested more than {MAX_NESTING} levels deep.")
        self._include_stack.append(path)
        is_recorded = os.path.basename(path) == "config.gin" and (as_path(path).parent / "run.json").exists()
        yield from (
            replace(each, is_recorded=True) if is_recorded else each for each in self.text(text, path)
        )
        self._include_stack.pop()

    def inherited(self, text: str) -> list[Statement]:
        """Reads a parent's `config.gin`, without what this job does not know."""
        lenient = GinReader(self.names, (), {}, skip_unknown=True)
        lenient._is_inherited = True
        statements = [each for each in lenient.text(text, INHERITED) if each.value != Macro("gin.REQUIRED")]
        self.imports += lenient.imports
        return [replace(each, is_recorded=True) for each in statements]

    def shipped(self, name: str) -> Iterator[Statement]:
        """Reads a built-in job's Gin file, which a user's file of the same name must not shadow."""
        return self.file(os.path.join(_shipped_folder(), name))

    def _find(self, name: str, parent: str, origin: str) -> tuple[str, str]:
        own = os.path.dirname(parent) if parent else ""
        folders = [own, *self.search_paths, *internals._LOCATION_PREFIXES, _shipped_folder()]
        folders = [""] if "://" in name or name.startswith(("/", "~")) else list(dict.fromkeys(folders))
        candidates = [os.path.join(folder, name) for folder in folders] + _in_package(name)
        for candidate in candidates:
            path = absolute(as_path(candidate))
            # A file may extend another of the same name, such as a shipped one.
            if str(path) == parent and candidate != candidates[-1]:
                continue
            try:
                if path.exists() and not path.is_dir():
                    return str(path), read_file(path, origin)
            except OSError as error:
                raise UsageError(f"{origin}: cannot read {path} ({error.strerror or error}).") from None
        for reader, exists in internals._FILE_READERS[2:]:  # The user's, after Gin's own two.
            if exists(name):
                with reader(name) as file:
                    content = file.read()
                return name, content if isinstance(content, str) else decode(content, name)
        if parent and any(str(absolute(as_path(candidate))) == parent for candidate in candidates):
            raise UsageError(f"{origin}: the file includes itself. Remove this line.")
        nearby = [entry for path in candidates for entry in list_names(as_path(path).parent)]
        hint = did_you_mean(os.path.basename(name), (entry for entry in nearby if entry.endswith(".gin")))
        raise UsageError(
            f"{origin}: no Gin file '{name}'.{hint}\n"
            f"Looked in: {', '.join(folder or '.' for folder in folders)}. Add folders with --gin_search_paths."
        )

    def text(self, text: str, source: str) -> Iterator[Statement]:
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        lines = text.split("\n")
        context = internals.ParseContext()

        def place(line: int) -> str:
            return f"{source}, line {line}" if self._include_stack or len(lines) > 1 else source

        def failure(line: int, message: object, column: int = 0) -> UsageError:
            line = min(line, len(lines))
            return UsageError(f"{place(line)}: {message}\n    {_excerpt(lines[line - 1], column)}")

        if mistake := first_mistake(text):
            before = text[: mistake[0]].split("\n")
            raise failure(len(before), mistake[1], len(before[-1]))

        statements = []
        start = 1
        try:
            parser = _Parser(text + "\n", _Delegate())
            while True:
                parser._skip_whitespace_and_comments()
                start = parser.current_token.start[0]
                if (parsed := parser.parse_statement()) is None:
                    break
                statements.append(parsed)
        except (SyntaxError, tokenize.TokenError, TypeError, ValueError) as error:
            line, message = _syntax_message(error)
            raise failure(line or start, message) from None

        for statement in statements:
            line = statement.location.line_num
            if isinstance(statement, config_parser.IncludeStatement):
                yield from self.file(statement.filename, place(line))
                continue
            try:
                if isinstance(statement, config_parser.ImportStatement):
                    self._import(statement, context, place(line))
                elif isinstance(statement, config_parser.BindingStatement):
                    yield from self._binding(statement, context, place(line))
            except UsageError as error:
                raise failure(line, error) from error.__cause__

    def _import(
        self, statement: config_parser.ImportStatement, context: internals.ParseContext, origin: str
    ) -> None:
        if statement.module == "__main__" and self.names.job_module in sys.modules:
            statement = statement._replace(module=self.names.job_module, alias=statement.bound_name())
        try:
            context.process_import(statement)
        except SyntaxError as error:
            raise UsageError(str(error)) from None
        except Exception as error:
            if self.skip_unknown and isinstance(error, ImportError):
                self.skipped.append(f"{origin}: {statement.format()} ({error})")
                return
            message = f"importing {statement.module} failed: {type(error).__name__}: {error}"
            not_found = isinstance(error, ModuleNotFoundError)
            raise UsageError(message) from (None if not_found else error)
        if statement.module == DYNAMIC:
            self.names.dynamic.append(context)
        else:
            self.imports.append(statement.module)

    def _binding(
        self, statement: config_parser.BindingStatement, context: internals.ParseContext, origin: str
    ) -> Iterator[Statement]:
        scope, name, parameter, value, _ = statement
        own = context if context in self.names.dynamic else None
        field = self.names.field(scope, f"{name}.{parameter}", own) if parameter else None
        if parameter and not field and self._is_skipped(name, own):
            hint = did_you_mean(name, map(self.names.short, registry.selectors()))
            self._skip(
                f"{origin}: {scope}{'/' if scope else ''}{name}.{parameter}{hint and f' ({hint[1:]})'}", value
            )
            return
        path: tuple[str, ...] = ()
        if field:
            key, path = field
        elif parameter:
            selector = self.names.selector(name, own)
            is_known = parameter in registry.parameters(selector) or registry.takes_any_keyword(selector)
            if self._is_inherited and not is_known:
                return
            key = self.names.parameter(scope, selector, parameter)
        else:
            key = Key.macro(f"{scope}/{name}" if scope else name)
        for link in links(value):
            if isinstance(link, Reference) and self._is_skipped(link.name.rpartition("/")[2], own):
                # As in Gin, this is an error unless a later binding replaces it.
                self._skip(
                    f"{origin}: the unknown {link}, so {self.names.spell(key)} needs another value", value
                )
                value = Macro("gin.REQUIRED")
                break
        yield Statement(key, map_leaves(partial(self.names.link, context=own), value), origin, path)

    def _is_skipped(self, name: str, context: internals.ParseContext | None) -> bool:
        return self.skip_unknown and self.names.find(name, context) is None

    def _skip(self, description: str, value: Any) -> None:
        self.skipped.append(description)
        self.macros_of_skipped.update(link.name for link in links(value) if isinstance(link, Macro))

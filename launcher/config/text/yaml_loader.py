"""PyYAML's scanner, adapted to YAML as people type it on a command line.

It adds commas between entries without braces, `key:value` and `key=value`, tuples, and unquoted text with
brackets or a leading `@`, `%` or `*`. The tokens are ordinary ones, so PyYAML's parser needs no change.
"""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml
from yaml import tokens

from launcher.config.text.scalars import SEMICOLON, SPACES
from launcher.config.text.tags import COLLECTION_TAGS, PREFIX, SCALAR_TAGS
from launcher.errors import UsageError

MAX_DEPTH = 32
TOO_DEEP = f"this is nested more than {MAX_DEPTH} levels deep."

_BREAKS = "\0\r\n\x85\u2028\u2029"
_BLANKS = SPACES + _BREAKS
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_VALUE_ENDS = (tokens.ScalarToken, tokens.AliasToken, tokens.FlowSequenceEndToken, tokens.FlowMappingEndToken)
_VALUE_STARTS = (tokens.ValueToken, tokens.BlockEntryToken, tokens.AnchorToken, tokens.TagToken)
_OR_QUOTE = "If it is all one text, quote it."

_NAME = r"%?[^\W\d][\w./-]*+"
_KEY = re.compile(rf"[^,:=()\[\]{{}}{_BREAKS}]*+")
_NAMED = re.compile(rf"{_NAME}[{SPACES}]*+(?:=|:(?![/\\]))")
_SPACED_KEY = re.compile(rf"{_NAME}[{SPACES}]*+:[{_BLANKS}]")
_NEXT_ENTRY = re.compile(rf";[{SPACES}]*(?:$|{_NAMED.pattern})|[{SPACES}]{_NAMED.pattern}")
_SEVERAL_ENTRIES = re.compile(rf"[^#{_BREAKS}]*?, *{_NAME}:[ \t]|[-+.0-9][-+.\w]*+[,; ]++{_NAMED.pattern}")
_CALL = re.compile(r"[A-Za-z_][\w.]*+ *\(")
_PARENTHESIZED_WORD = re.compile(rf"\( *[^ ,()\[\]{{}}'\"{_BREAKS}][^,()\[\]{{}}'\"{_BREAKS}]*\)")
_BLOCK_TEXT = re.compile(r"[|>][-+0-9]* *(?:#.*)?[\r\n]")
_ALIAS = re.compile(rf"\*[\w-]+(?=[,\]}}{_BLANKS}])")
_TAG_NAMES = (*SCALAR_TAGS, *COLLECTION_TAGS)
_TAG = re.compile("|".join(f"(?:!!{name}|!<{PREFIX}{name}>)[ {_BREAKS}]" for name in _TAG_NAMES))
_PUNCTUATION = re.compile(rf"[,()\[\]{{}}{_BREAKS}]|:[{_BLANKS}]|[{SPACES}]#")
_BRACKETED = re.compile(r"[(\[{].*[)\]}]")
_REST_OF_LINE = re.compile(rf"[^{_BREAKS}]{{0,60}}")


@dataclass(frozen=True)
class TextSource:
    """Where a text came from, which decides the syntax that it may use."""

    name: str
    is_file: bool = False
    """A file may use more of YAML: anchors, empty values, and unquoted commas or line breaks."""
    first_line: int = 1
    calls: bool = False
    """Whether an outermost value may be a call, such as `range(4)`."""


class Loader(yaml.SafeLoader):
    """Turns text into PyYAML's events."""

    def __init__(self, text: str, source: TextSource) -> None:
        self.source = source
        self.previous: type = tokens.StreamStartToken
        self.opened: list[tuple[str, yaml.Mark]] = []
        self.after_comma = False
        super().__init__(text)

    def place(self, mark: Any) -> str:
        """The flag's or file's name for an error, with a line number unless it is a flag's first line."""
        if self.source.is_file or mark.line > 0:
            return f"{self.source.name}, line {mark.line + self.source.first_line}"
        return self.source.name

    def excerpt(self, mark: Any, width: int = 1) -> str:
        """The text around `mark`, underlined, on lines of its own."""
        before = self.buffer[mark.pointer - min(mark.column, 50) : mark.pointer]
        before = ("..." if mark.column > 50 else "") + before
        after = _REST_OF_LINE.match(self.buffer, mark.pointer)[0]  # type: ignore[index]
        line = before + after + ("" if self.buffer[mark.pointer + len(after)] in _BREAKS else "...")
        return f"\n    {line.expandtabs(1)}\n    {' ' * len(before)}{'^' * max(1, min(width, len(after)))}"

    def fail(self, problem: str, mark: Any = None, width: int = 1) -> NoReturn:
        mark = mark or self.get_mark()
        raise UsageError(f"{self.place(mark)}: {problem}{self.excerpt(mark, width)}") from None

    def fail_without_value(self, word: str, mark: Any) -> NoReturn:
        if word.startswith(("//", "/*")):
            self.fail("a comment starts with #.", mark, len(word))
        name, _, rest = word.partition(" ")
        advice = f"'{name}: {rest}'" if rest else f"'{name}: VALUE', where None or '' means nothing"
        self.fail(f"{name} has no value. Write {advice}.", mark, len(word))

    def scan_to_next_token(self) -> None:
        while True:
            while self.peek() in SPACES:
                self.forward()
            if self.peek() == "#":
                if not self.source.is_file and self.peek(1) not in _BLANKS + "#" and not self._starts_line():
                    self.fail("# would start a comment. Quote the value, or put a space after the #.")
                while self.peek() not in _BREAKS:
                    self.forward()
            if not self.scan_line_break():
                return
            if not self.flow_level:
                self.allow_simple_key = True

    def scan_flow_scalar(self, style: str) -> tokens.ScalarToken:
        try:
            return super().scan_flow_scalar(style)
        except (ValueError, OverflowError):
            self.fail("this escape is not a character. Single quotes keep backslashes as they are.")

    def add_indent(self, column: int) -> bool:
        # An entry after a comma belongs to the open mapping, whatever its column.
        joined, self.after_comma = self.after_comma, False
        return not joined and super().add_indent(column)

    def unwind_indent(self, column: int) -> None:
        # The space in --hparams ' a: 1\nb: 2' is not an indentation.
        if self.indents and not self.source.is_file and not self.flow_level and column >= 0:
            outermost = self.indents[1] if len(self.indents) > 1 else self.indent
            if column < outermost:
                super().unwind_indent(outermost)
                self.indent = column
        super().unwind_indent(column)

    def fetch_more_tokens(self) -> None:
        self.scan_to_next_token()
        self.stale_possible_simple_keys()
        if self.source.is_file and not self.flow_level and self.peek() != "\0" and self._indented_by_tab():
            self.fail("YAML cannot be indented with tabs. Use spaces.")
        self.unwind_indent(self.column)
        if self.after_comma and len(self.indents) == 1 and not self.source.is_file and self._starts_line():
            self.indent = self.column  # The line after a trailing comma sets the indentation.
        if self.peek() == "," and not self.flow_level:
            self.remove_possible_simple_key()
            self.forward()
            self.allow_simple_key, self.after_comma = True, bool(self.indents)
            self.previous = tokens.FlowEntryToken
        else:
            self._fetch(self.peek())
            self.previous = type(self.tokens[-1])

    def _fetch(self, char: str) -> None:
        follows_value = self.previous in _VALUE_ENDS
        if char == "\0" and self.opened:
            self.fail(f"the bracket {self.opened[-1][0]} is never closed.", self.opened[-1][1])
        elif char in ")]}":
            self._close(char)
        elif char in "\0,":
            super().fetch_more_tokens()
        elif char in ":=" and follows_value and self.flow_level in self.possible_simple_keys:
            self.fetch_value()
        elif follows_value and not self.allow_simple_key:
            self.fail(SEMICOLON if char == ";" else f"missing comma before this. {_OR_QUOTE}")
        elif char in "[{" or (char == "(" and not self._match_ahead(_PARENTHESIZED_WORD)):
            self._open(char)
        elif self.source.calls and self._at_outermost_value() and (call := self._match_ahead(_CALL)):
            self._open("(", name_length=len(call[0]) - 1)
        elif char == "!" and not self._match_ahead(_TAG):
            self.fail(
                f"tags are not supported, apart from !!{', !!'.join(_TAG_NAMES)}. Write a plain value or an "
                "@reference. If this is text, quote it."
            )
        elif char == "&" and not self.source.is_file:
            self.fail("YAML anchors are not supported. Repeat the value; if this is text, quote it.")
        elif char == "-" and self.allow_simple_key and not self.flow_level and self.peek(1) in _BLANKS:
            self.fetch_block_entry()
        elif char in "'\"&!" or self._at_yaml_indicator(char):
            super().fetch_more_tokens()
        else:
            self._fetch_word()

    def _match_ahead(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.buffer, self.pointer)

    def _starts_line(self) -> bool:
        return not self._line_so_far().strip(SPACES)

    def _indented_by_tab(self) -> bool:
        return "\t" in self._line_so_far() and self._starts_line()

    def _line_so_far(self) -> str:
        # Bounded, or a very long line would take quadratic time.
        return self.buffer[self.pointer - min(self.column, 256) : self.pointer]

    def _at_outermost_value(self) -> bool:
        return self.previous is tokens.ValueToken and len(self.indents) + self.flow_level == 1

    def _at_yaml_indicator(self, char: str) -> bool:
        """Whether `char` has its meaning in YAML here, rather than starting a word like `*.h5` or `>0`."""
        if char == "*":
            return self.source.is_file and bool(self._match_ahead(_ALIAS))
        if self.flow_level:
            return False
        if char in "|>":
            return bool(self._match_ahead(_BLOCK_TEXT))
        return self.column == 0 and bool(
            self.check_document_start() or self.check_document_end() or self.prefix(6) == "%YAML "
        )

    def _open(self, bracket: str, name_length: int = 0) -> None:
        if self.flow_level > MAX_DEPTH:
            self.fail(TOO_DEEP)
        start = self.get_mark()
        self.forward(name_length)
        self.opened.append((bracket, self.get_mark()))
        self.fetch_flow_collection_start(
            tokens.FlowMappingStartToken if bracket == "{" else tokens.FlowSequenceStartToken
        )
        self.tokens[-1].start_mark = start

    def _close(self, bracket: str) -> None:
        if not self.opened:
            self.fail(f"stray {bracket}: no bracket or brace is open. If this is text, quote it.")
        opener, mark = self.opened.pop()
        if _CLOSERS[opener] != bracket:
            self.fail(f"the bracket {opener} is closed by {bracket} instead of {_CLOSERS[opener]}.", mark)
        self.fetch_flow_collection_end(
            tokens.FlowMappingEndToken if bracket == "}" else tokens.FlowSequenceEndToken
        )

    def _at_key(self) -> bool:
        if self.opened:
            return self.opened[-1][0] == "{" and self.previous not in _VALUE_STARTS
        if not self.allow_simple_key or self.previous not in _VALUE_STARTS:
            return self.allow_simple_key
        # An item of an inner list may be text like x=1, but the outermost list holds only mappings.
        in_outermost_list = self.source.is_file and len(self.indents) == 1
        is_item = self.previous is tokens.BlockEntryToken and not in_outermost_list
        return bool(self._match_ahead(_SPACED_KEY if is_item else _NAMED))

    def _at_yaml_text(self) -> bool:
        """Whether to scan the next value as standard YAML text, which may span commas and indented lines."""
        if not self.source.is_file or self.opened or self._match_ahead(_SEVERAL_ENTRIES):
            return False
        return not self._line_so_far().rstrip(SPACES).endswith("=") and not self._line_so_far().endswith(":")

    def _fetch_word(self) -> None:
        start = self.get_mark()
        is_key = self._at_key()
        if not is_key and self._at_yaml_text():
            self.fetch_plain()
            token: Any = self.tokens[-1]
            word = token.value = token.value.rstrip(SPACES)
        else:
            word = self._key() if is_key else self._value()
            self.save_possible_simple_key()
            self.allow_simple_key = False
            self.forward(len(word))
            self.tokens.append(tokens.ScalarToken(word, True, start, self.get_mark()))
        if not word:
            self.fail(f"a name is missing before {self.peek()}.", start)

    def _key(self) -> str:
        written = self._match_ahead(_KEY)[0]  # type: ignore[index]
        word = written.rstrip(SPACES)
        if self.peek(len(written)) in ":=":
            return word
        if self.previous is not tokens.FlowEntryToken:
            self.fail_without_value(word, self.get_mark())
        self.fail(
            f"stray {word} after a comma: it has no value. A list needs brackets, as in [64, 64]; a number "
            "is written like 100_000 or 0.5; text with a comma needs quotes.",
            width=len(word),
        )

    def _value(self) -> str:
        """The unquoted value ahead. Commas inside its own brackets, as in `x[1,2]`, do not end it."""
        inner: list[int] = []
        for match in _PUNCTUATION.finditer(self.buffer, self.pointer):
            char = match[0]
            if char in _CLOSERS:
                inner.append(match.start())
            elif not inner or char in _BREAKS:
                break
            elif char == _CLOSERS[self.buffer[inner[-1]]]:
                inner.pop()
        word = self.buffer[self.pointer : match.start()].rstrip(SPACES)
        if inner:
            self.forward(inner[-1] - self.pointer)
            self.fail(f"the bracket {self.peek()} is never closed. If this is text, quote it.")
        # Detect a missing comma, as in `a: 1 b: 2`, where the colon that ended the word is the next entry's.
        outside = _BRACKETED.sub(lambda part: "?" * len(part[0]), word) + (":" if char[0] == ":" else "")
        if entry := _NEXT_ENTRY.search(outside):
            if entry[0][0] == ";":
                self.forward(entry.start())
                self.fail(SEMICOLON)
            self.forward(entry.start() + 1)
            self.fail(f"missing comma before '{entry[0][1:]}'. {_OR_QUOTE}")
        return word

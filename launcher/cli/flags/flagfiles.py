"""Replaces each `--flagfile` with the arguments in its file.

absl's own reader takes each line as one argument, with the quotes and comments that a shell would remove.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from launcher.config.text.files import file_name, read_file
from launcher.config.text.scalars import CURLY_QUOTES, DASHES, SPACES, wrong_character
from launcher.errors import UsageError, warn

_OWN_SYNTAX = re.compile(r"hparams|gin_param|gin_bindings|gin\..*|grid|zip|case|random|search|slurm|where")
"""The flags inside whose values quotes and `#` have a meaning."""

_QUOTED = r"""(?:'[^']*+'|"(?:\\.|[^"\\])*+")"""
_END = r"(?=$|\s+#|\s+--[A-Za-z])"
_FLAG = re.compile(r"(--?[A-Za-z][^\s=]*+)\s*+(=?)\s*+(.*)")
_QUOTED_VALUE = re.compile(rf"{_QUOTED}(?:{_QUOTED}|\\')*+{_END}")
_PLAIN_VALUE = re.compile(rf"""(?:{_QUOTED}|[^'"])*?{_END}""")
_PART = re.compile(rf"""{_QUOTED}|[^'"]+""")
_VARIABLE = re.compile(r"\$[{(]?[A-Za-z_]\w*[})]?")
_CURLY_QUOTE = re.compile(rf"(?<!\w)[{CURLY_QUOTES}]")


def expand_flagfiles(args: Iterable[str], including: tuple[str, ...] = ()) -> Iterator[str]:
    """`including` holds the flagfiles that `args` came through."""
    rest = iter(args)
    for arg in rest:
        flag, equals, value = arg.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield arg
            if arg == "--":
                yield from rest
            continue
        if (path := value.strip() if equals else next(rest, None)) is None:
            raise UsageError("--flagfile needs the path of a file.")
        if (real := os.path.realpath(path)) in including:
            warn(f"the flagfile {path} includes itself, and is read only once.")
        elif path:
            yield from expand_flagfiles(_arguments_in(path), (*including, real))


def _arguments_in(path: str) -> list[str]:
    args: list[str] = []
    for number, line in enumerate(read_file(path, "--flagfile").split("\n"), 1):
        rest = re.sub(r"(?:^|\s)\\$", "", line.strip().strip(SPACES)).strip()
        try:
            while rest and not rest.startswith(("#", "//")):
                arg, rest = _next_argument(rest, args[-1] if args else "")
                args.append(arg)
                rest = rest.strip()
        except UsageError as error:
            raise UsageError(f"{file_name(path)}, line {number}: {error}\n    {line.strip():.120}") from None
    return args


def _next_argument(text: str, previous: str) -> tuple[str, str]:
    """The argument at the start of `text`, and the rest."""
    if text[0] in DASHES:
        raise UsageError(f"{text[0]} is a Unicode dash. A flag starts with --.")
    if not (flag := _FLAG.fullmatch(text)):
        return _value(text, previous if previous.startswith("-") and "=" not in previous else "")
    name, equals, rest = flag.groups()
    if not equals:
        return name, rest
    value, rest = _value(rest, name)
    return f"{name}={value}", rest


def _value(text: str, flag: str) -> tuple[str, str]:
    """The value of `flag` at the start of `text`, without a shell's quotes, and the rest."""
    if _OWN_SYNTAX.fullmatch(flag.lstrip("-")):
        if not (quoted := _QUOTED_VALUE.match(text)):
            return text, ""
        [value] = shlex.split(quoted[0])
        # In --gin.NAME='text' the quotes are Gin's, unless there is a second pair inside them.
        is_gin_text = flag.startswith("--gin.") and not re.fullmatch(_QUOTED, value)
        return quoted[0] if is_gin_text else value, text[quoted.end() :]
    if not (plain := _PLAIN_VALUE.match(text)):
        raise UsageError("a quote is never closed. If it is part of the value, put the other kind around it.")
    return "".join(map(_unquoted, _PART.findall(plain[0]))), text[plain.end() :]


def _unquoted(part: str) -> str:
    """One quoted or unquoted part of a value, as a shell would pass it on."""
    if part[0] != "'" and (variable := _VARIABLE.search(part)):
        raise UsageError(
            f"{variable[0]} is not expanded in a flagfile. Write it out, or put it in single quotes."
        )
    if part[0] in "'\"":
        return shlex.split(part)[0]
    if curly := _CURLY_QUOTE.search(part):
        raise UsageError(wrong_character(curly[0]))
    return part

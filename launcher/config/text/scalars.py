"""Reads one unquoted word as a number, a boolean, None, a reference, a macro or text.

These rules replace YAML 1.1's, under which `1e-3` is text, `010` is 8 and `16:9` is 969.
"""

import math
import re
import unicodedata
from typing import Any

from launcher.config.values import Macro, Reference

_WORDS: dict[str, Any] = {"None": None, "~": None, "np.True_": True, "np.False_": False}
for _meaning, _words in [
    (None, "null"),
    (True, "true yes on"),
    (False, "false no off"),
    (math.inf, "inf +inf .inf +.inf infinity +infinity"),
    (-math.inf, "-inf -.inf -infinity"),
    (math.nan, "nan .nan"),
]:
    _WORDS |= {form: _meaning for word in _words.split() for form in (word, word.title(), word.upper())}
_WORDS |= {"NaN": math.nan, ".NaN": math.nan}

# Underscores count only as thousands separators, so that a name like 2024_01_02 stays a name.
_DIGITS = r"(?:[0-9]{1,3}(?:_[0-9]{3})+|[0-9]+)"
_FRACTION = r"[0-9]+(?:_[0-9]+)*"
_INT = re.compile(rf"[-+]?{_DIGITS}")
_BASED = re.compile(r"[-+]?0(?:x[0-9a-fA-F]+|o[0-7]+|b[01]+)")
_FLOAT = re.compile(rf"([-+]?(?:{_DIGITS}(?:\.(?:{_FRACTION})?)?|\.{_FRACTION}))(?:[eE][-+]?[0-9]+)?")
_WRAPPED = re.compile(r"(?:(?:np|numpy)\.(float|u?int)[0-9]+)?\(([^()]+)\)")
_NUMPY_TEXT = re.compile(r"np\.str_\((['\"])([^\\]*)\1\)")
_GIN_NAME = r"[^\W\d]\w*(?:[./][^\W\d]\w*)*"
_REFERENCE = re.compile(rf"@({_GIN_NAME})(\(\s*\))?")
_MACRO = re.compile(rf"%({_GIN_NAME})")

SEMICOLON = "a semicolon is not a separator. Use a comma, or quote the text."
SPACES = " \t\u00a0\u2002\u2003\u2007\u2009\u200a\u200b\u202f\u2060\u3000\ufeff"
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212\uff0d"
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab"
_TO_MINUS = str.maketrans(dict.fromkeys(DASHES, "-"))


def read_number(word: str) -> int | float | None:
    """The number that `word` spells, if it spells one that Python can hold."""
    if _INT.fullmatch(word):
        try:
            return int(word)
        except ValueError:  # More digits than Python converts.
            return None
    if match := _FLOAT.fullmatch(word):
        number = float(word)
        # A commit hash such as 695e0514 would overflow.
        return None if math.isinf(number) or (number == 0 and float(match[1]) != 0) else number
    if _BASED.fullmatch(word):
        return int(word, 0)
    return meaning if type(meaning := _WORDS.get(word)) is float else None


def read_scalar(word: str) -> Any:
    """The value of an unquoted word: the word itself unless it spells something else."""
    if word in _WORDS:
        return _WORDS[word]
    if (number := read_number(word)) is not None:
        return number
    if match := _REFERENCE.fullmatch(word):
        return Reference(match[1], evaluate=bool(match[2]))
    if match := _MACRO.fullmatch(word):
        return Macro(match[1])
    if (match := _WRAPPED.fullmatch(word)) and (number := read_number(match[2].strip())) is not None:
        return float(str(number)) if match[1] == "float" else number
    if match := _NUMPY_TEXT.fullmatch(word):
        return match[2]
    return word


def read_key(word: str) -> Any:
    """An unquoted key in a nested mapping. Keys are never `Typed`, so `on` and `007` must stay text here."""
    value = read_scalar(word)
    if isinstance(value, bool):
        return value if word.lower() in ("true", "false") else word
    if isinstance(value, Reference | Macro) or (isinstance(value, int) and str(value) != word):
        return word
    return value


def wrong_character(char: str) -> str:
    """An error message for a character that a word processor or a web page has put in place of an ASCII one."""
    if char in CURLY_QUOTES:
        return f"{char} is a curly quote. Type ' or \" instead."
    if char in DASHES:
        return f"{char} is a Unicode minus or dash. Type - instead."
    plain = unicodedata.normalize("NFKC", char)
    fix = f"Type {'an ordinary space' if plain == ' ' else plain} instead." if plain != char else "Remove it."
    name = unicodedata.name(char, "control character").lower()
    return f"the character U+{ord(char):04X} ({name}) is allowed only inside quotes. {fix}"


def mistake_in(word: str) -> str | None:
    """An error message if an unquoted word that parsed as text was probably meant as something else."""
    if word[0] in CURLY_QUOTES or (word[-1] == "\u201d" and "\u201c" not in word):
        return wrong_character(word[0] if word[0] in CURLY_QUOTES else word[-1])
    if word[0] == "-" and _MACRO.fullmatch(word, 1):
        return "a macro cannot be negated. Define another macro, or quote this if it is text."
    if word[0] == "@":
        return f"{word} is not a reference. Write @name or @scope/name(), or quote it if it is text."
    if not word.isascii() and read_number(fixed := word.translate(_TO_MINUS)) is not None:
        return f"{word} has a Unicode minus or dash. Type {fixed} instead."
    parts = [part for part in re.split(r"[\s,;\uff0c]+", word) if part]
    if parts and parts != [word] and all(read_number(part) is not None for part in parts):
        if ";" in word:
            return SEMICOLON
        return (
            f"{word} is not one number. A list needs brackets and commas, as in [64, 64]; a number is "
            "written like 100_000 or 0.5; text needs quotes."
        )
    return None

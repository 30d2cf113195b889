"""Splits the lists that flags take, of names or of conditions."""

import re

_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_PIECE = re.compile(rf"(?<![^-\s:=<>,(\[{{])(?:{_QUOTED})|.", re.DOTALL)
_QUOTED_NAME = re.compile(r"""(-?)(["'])(.*)\2""", re.DOTALL)


def outline(text: str) -> str:
    """`text` with `_` for each character in quotes or brackets, so that a search finds only what is outside.

    Any bracket closes any other, as in the interval `[0,1)`. A bracket that is never closed is ordinary text.
    """
    chars, opened = list[str](), list[int]()
    for piece in _PIECE.findall(text):
        if piece in ("(", "[", "{"):
            opened.append(len(chars))
        chars += piece if len(piece) == 1 else "_" * len(piece)
        if piece in (")", "]", "}") and opened:
            start = opened.pop()
            chars[start:] = "_" * (len(chars) - start)
    return "".join(chars)


def split_list(text: str) -> list[str]:
    """The parts between the commas and line breaks that are outside quotes and brackets. None is empty."""
    parts = (text[part.start() : part.end()].strip() for part in re.finditer(r"[^,\n]+", outline(text)))
    return list(filter(None, parts))


def unquoted(name: str) -> str:
    """A name without the quotes around it. A minus before them is kept."""
    return quoted[1] + quoted[3] if (quoted := _QUOTED_NAME.fullmatch(name)) else name


def split_names(text: str) -> list[str]:
    """The names in a list such as `loss,-mAP@[.5,.95],"a,b"`."""
    return list(map(unquoted, split_list(text)))

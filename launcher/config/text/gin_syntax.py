"""Finds the mistakes in Gin text that Gin's parser misreads, or refuses without naming the cause."""

import re

from launcher.config.text.scalars import wrong_character

MAX_NESTING = 100

_TOKEN = re.compile(
    r"""
    (?P<skipped> \#.*+ | '{3}(?:\\[\s\S]|[^\\])*?'{3} | "{3}(?:\\[\s\S]|[^\\])*?"{3}
        | '(?:\\[\s\S]|[^\\'\n])*+' | "(?:\\[\s\S]|[^\\"\n])*+" )
    | (?P<quote> ['"] )
    | (?P<thousands> (?<![\w.]) [1-9][0-9]{0,2} (?:,[0-9]{3}){0,5} ,0[0-9]{2} (?:,[0-9]{3}){0,5} (?![0-9]) )
    | (?P<opening> [(\[{] ) | (?P<closing> [)\]}] ) | (?P<comma> , ) | (?P<semicolon> ; )
    | (?P<character> [^\w\t\n\f -~] )
    """,
    re.VERBOSE,
)


def first_mistake(text: str) -> tuple[int, str] | None:
    """The offset and the description of the first such mistake outside strings and comments."""
    depth = 0
    for token in _TOKEN.finditer(text):
        kind, start = token.lastgroup, token.start()
        depth += (kind == "opening") - (kind == "closing")
        if depth > MAX_NESTING:
            return start, f"this is nested more than {MAX_NESTING} levels deep."
        if kind == "character":
            return start, wrong_character(token[0])
        if kind == "quote":
            rest = text[start:].partition("\n")[0]
            curly = next((char for char in rest if char in "\u2019\u201d"), None)
            return start, wrong_character(curly) if curly else "this quote is never closed."
        if kind == "thousands":  # In a list, Gin would read 10,000 as 10 and 0.
            return start, f"a comma cannot separate thousands. Write {token[0].replace(',', '_'):.80}."
        if kind == "comma" and not depth:
            return start, (
                "a comma must be inside brackets. A list is written like [64, 64], a number like 100_000 or "
                "0.5, and each statement on its own line."
            )
        if kind == "semicolon":
            return (
                start,
                "Gin has no semicolons. Give each statement its own line, and start a comment with #.",
            )
    return None

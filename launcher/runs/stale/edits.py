"""Whether an edit of a Python file can change a run, given the lines that the run executed.

The old and the new file are compared statement by statement, as far as the run got in each block. If they agree, a
rerun takes the same path. Whatever cannot be shown to be harmless counts as a change. We take three things on trust: a
program does not read its own source, a type annotation such as `jax.Array` can be evaluated, and comparing a field
with a string has no side effect.
"""

import ast
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, dropwhile
from pathlib import PurePath

from launcher.runs.code import meaning
from launcher.runs.stale.mentions import GENERATOR, Mentions, mentions, plain_definitions, scope_of
from launcher.runs.stale.statements import (
    FUNCTIONS,
    SCOPES,
    UNREACHED,
    Block,
    PythonStatement,
    is_idle,
    parse,
    reached,
    walk,
)

Executed = Collection[int] | None
_meaning = lru_cache(maxsize=256)(meaning)


def touches(
    old: bytes,
    new: bytes,
    executed: Executed,
    *,
    name: str = "",
    others: Iterable[tuple[bytes, Executed]] = (),
) -> bool:
    """Whether the edit could change a run that executed these lines of `old`, its import included.

    If `executed` is None, any change of meaning counts. `name` is the file's path, and `others` has the run's other
    Python files as they were, each with its lines. `others` is read only if a definition was added, removed or changed.
    """
    if old == new:
        return False
    try:
        if _meaning(old) == _meaning(new):
            return False
        if executed is None or (before := parse(old)) is None or (after := parse(new)) is None:
            return True
        comparison = _Comparison(before, after, name, chain([(old, executed)], others))
        return not comparison.same_blocks(reached(before, frozenset(executed)), after)
    except (RecursionError, MemoryError):
        return True


class _Comparison:
    """In its methods, `old` is a part of what the run reached, and `new` is a part of the new file."""

    def __init__(
        self, before: Block, after: Block, name: str, files: Iterable[tuple[bytes, Executed]]
    ) -> None:
        self._name, self._files = name, files
        self._whole = {statement.node: statement for statement in walk(before)}
        self._classes = {node.name for node in self._whole if isinstance(node, ast.ClassDef)}
        self._plain = plain_definitions(before) | plain_definitions(after)

    def same_blocks(self, old: Block, new: Block) -> bool:
        while True:
            old, new = _without_idle(old), _without_idle(new)
            if choice := _choice(old):
                old, new = _without_false_tests(old, *choice), _without_false_tests(new, *choice)
            if old[:1] == (UNREACHED,):
                return True
            if old and new and self._same(old[0], new[0]):
                old, new = old[1:], new[1:]
            elif old and self._may_remove(old[0]):
                old = old[1:]
            elif new and self._may_add(new[0]):
                new = new[1:]
            else:
                return not old and not new

    def _same(self, old: PythonStatement, new: PythonStatement) -> bool:
        if old.text == new.text and self._same_scopes(old, new):
            return all(map(self.same_blocks, old.blocks, new.blocks))
        # The signature of a function is free to change if the run has at most imported it.
        if not isinstance(old.node, FUNCTIONS) or not _is_spare(old, self._plain):
            return False
        name = old.node.name
        return self._plain.get(new.node) == name and bool(self._mentions and name not in self._mentions.used)

    def _same_scopes(self, old: PythonStatement, new: PythonStatement) -> bool:
        """Code that never runs still decides which variable a name means, and what is a generator."""
        if not isinstance(old.node, SCOPES):
            return True
        whole, inside = self._whole[old.node], mentions(old.blocks[0])
        if inside.reads_locals:
            return _outline(whole) == _outline(new)
        changed = {name for name, _ in scope_of(whole) ^ scope_of(new)}
        defined = (
            each
            for each in walk(old.blocks[0])
            if isinstance(each.node, SCOPES) and each.node.name in changed
        )
        return changed.isdisjoint({"", *inside.used, *inside.named}) and all(map(self._may_remove, defined))

    def _may_remove(self, old: PythonStatement) -> bool:
        return _is_spare(old, self._plain) and self._is_unmentioned(self._plain[old.node])

    def _may_add(self, new: PythonStatement) -> bool:
        """A class may not be replaced, since a pickle can bring in its instances without a mention."""
        name = self._plain.get(new.node)
        return name is not None and name not in self._classes and self._is_unmentioned(name)

    def _is_unmentioned(self, name: str) -> bool:
        found = self._mentions
        return found is not None and name not in found.used and name not in found.named

    @cached_property
    def _mentions(self) -> Mentions | None:
        """What the executed code of all files mentions. None if it may look up any name in this file."""
        found = Mentions()
        for source, executed in self._files:
            if (each := _file_mentions(source, None if executed is None else frozenset(executed))) is None:
                return None
            found.add(each)
        return None if found.may_search(PurePath(self._name.removesuffix(".py")).parts) else found


@lru_cache(maxsize=1024)
def _file_mentions(source: bytes, executed: frozenset[int] | None) -> Mentions | None:
    """A definition that has run counts as mentioned: the launcher finds the job by its name, for one."""
    if (module := parse(source)) is None:
        return None
    live, plain = reached(module, executed), plain_definitions(module)
    found = mentions(live)
    for each in walk(live):
        if isinstance(each.node, SCOPES) and not _is_spare(each, plain):
            found.named.add(each.node.name)
    for each in module:  # A call of a generator or a coroutine need not run a line of it.
        if isinstance(each.node, FUNCTIONS) and (
            isinstance(each.node, ast.AsyncFunctionDef) or GENERATOR in scope_of(each)
        ):
            found.used.add(each.node.name)
    return found


def _is_spare(old: PythonStatement, plain: Collection[ast.AST]) -> bool:
    """Whether this is a plain definition of which no function has run."""
    functions = (each for each in walk((old,)) if isinstance(each.node, FUNCTIONS))
    return old.node in plain and all(each.blocks[0] == (UNREACHED,) for each in functions)


def _without_idle(block: Block) -> Block:
    return tuple(dropwhile(is_idle, block))


def _outline(statement: PythonStatement) -> tuple:
    blocks = [[_outline(each) for each in block if not is_idle(each)] for block in statement.blocks]
    return statement.text, blocks


def _choice(old: Block) -> tuple[str, set[str]] | None:
    """If the block begins by choosing among strings and always found one: the subject, and the values it had."""
    subjects, values = set(), set()
    while old and (test := _string_test(old[0].node)):
        body, otherwise = old[0].blocks
        subjects.add(test[0])
        values |= set() if body == (UNREACHED,) else test[1]
        old = _without_idle(otherwise + old[1:])
    return (subjects.pop(), values) if old[:1] == (UNREACHED,) and len(subjects) == 1 and values else None


def _without_false_tests(block: Block, subject: str, values: set[str]) -> Block:
    while (
        block and (test := _string_test(block[0].node)) and test[0] == subject and test[1].isdisjoint(values)
    ):
        block = _without_idle(block[0].blocks[1] + block[1:])
    return block


def _string_test(node: ast.AST) -> tuple[str, set[str]] | None:
    """The subject and the strings of `if a.b == "x"`, `if a["b"] in ("x", "y")` or `case "x" | "y"`."""
    options: Sequence[ast.AST]
    match node:
        case ast.If(ast.Compare(left, [ast.Eq()], [*options])) if _is_field(left):
            subject = ast.dump(left)
        case ast.If(ast.Compare(left, [ast.In()], [ast.Tuple(options) | ast.List(options)])) if _is_field(
            left
        ):
            subject = ast.dump(left)
        case ast.match_case(pattern, None):
            patterns = pattern.patterns if isinstance(pattern, ast.MatchOr) else [pattern]
            subject, options = (
                "match",
                [each.value if isinstance(each, ast.MatchValue) else each for each in patterns],
            )
        case _:
            return None
    strings = [
        each.value for each in options if isinstance(each, ast.Constant) and isinstance(each.value, str)
    ]
    return (subject, set(strings)) if len(strings) == len(options) else None


def _is_field(node: ast.expr) -> bool:
    match node:
        case ast.Attribute(value) | ast.Subscript(value, ast.Constant()):
            return _is_field(value)
    return isinstance(node, ast.Name)

"""A Python file as a tree of statements, and the part of that tree which a run can have reached."""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SCOPES = (*FUNCTIONS, ast.ClassDef)
_MOST_LINES = 10**7

Block = tuple["PythonStatement", ...]


@dataclass(frozen=True, eq=False)
class PythonStatement:
    """An `except` clause is a statement too, and a `match` is its subject followed by a chain of `if`."""

    node: ast.AST
    """The statement without its blocks."""
    text: str
    """Equal for nodes that differ only in formatting."""
    lines: range
    blocks: tuple[Block, ...] = ()


UNREACHED = PythonStatement(ast.Pass(), "unreached", range(0))
"""Stands for the rest of a block, from a place at which the run never arrived."""


def jump(line: int, target: int) -> int:
    """The number that says, among a run's lines, that a test on `line` led to `target` (0: to any line).

    Lines alone cannot tell whether an `if` without an `else` was ever false.
    """
    return -(line * _MOST_LINES + target)


@lru_cache(maxsize=256)
def parse(source: bytes) -> Block | None:
    """None if this Python cannot compile `source`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "<source>", "exec", dont_inherit=True)  # The parser alone takes a stray `break`.
            return _block(ast.parse(source).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _block(nodes: list) -> Block:
    return tuple(statement for node in nodes for statement in _statements(node))


def _statements(node: ast.stmt) -> Block:
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
    end = (node.end_lineno or first) + 1
    if isinstance(node, ast.Match):
        chain: Block = ()
        for case in reversed(node.cases):
            body, case.body = _block(case.body), []
            match case:
                case ast.match_case(ast.MatchAs(None, None), None):
                    chain = body
                case _:
                    chain = (_statement(case, range(case.pattern.lineno, end), body, chain),)
        node.cases = []
        return _statement(node, range(first, (node.subject.end_lineno or first) + 1)), *chain
    blocks = []
    for name in ("body", "handlers", "orelse", "finalbody"):
        if hasattr(node, name):
            blocks.append(_block(getattr(node, name)))
            setattr(node, name, [])
    return (_statement(node, range(first, end), *blocks),)


def _statement(node: ast.AST, lines: range, *blocks: Block) -> PythonStatement:
    for each in ast.walk(node):
        if isinstance(each, ast.Constant):
            each.kind = None
    return PythonStatement(node, ast.dump(node), lines, blocks)


def is_idle(statement: PythonStatement) -> bool:
    """Whether this is a docstring, `pass` or `...`."""
    match statement.node:
        case ast.Pass() | ast.Expr(ast.Constant()):
            return statement is not UNREACHED
    return False


def walk(block: Block, *, into_scopes: bool = True) -> Iterator[PythonStatement]:
    for statement in block:
        yield statement
        if into_scopes or not isinstance(statement.node, SCOPES):
            for inner in statement.blocks:
                yield from walk(inner, into_scopes=into_scopes)


def reached(module: Block, executed: frozenset[int] | None) -> Block:
    """`module` with `UNREACHED` for all that cannot have run. Lines that lack the import prove nothing."""
    if executed is None:
        return module
    jumps = [divmod(-number, _MOST_LINES) for number in executed if number < 0]

    def ran(statement: PythonStatement) -> bool:
        return not executed.isdisjoint(statement.lines)

    def was_always_true(test: PythonStatement) -> bool:
        body = test.blocks[0][0].lines
        targets = [target for line, target in jumps if test.lines.start <= line < body.start]
        return bool(targets) and _last_line(test.node) < body.start and all(each in body for each in targets)

    def cut(block: Block, never_ends: bool = False) -> Block:
        count = max((index + 1 for index, each in enumerate(block) if ran(each)), default=0)
        never_ends = never_ends or any(map(_has_line_event, block[count:]))
        kept = []
        for index, each in enumerate(block[:count] if never_ends else block):
            if isinstance(each.node, ast.If | ast.match_case):
                is_last = never_ends and index == count - 1
                blocks = [cut(each.blocks[0], is_last), cut(each.blocks[1], is_last or was_always_true(each))]
            else:
                blocks = [cut(inner) for inner in each.blocks]
            kept.append(replace(each, blocks=tuple(blocks)) if blocks else each)
        return (*kept, UNREACHED) if never_ends else tuple(kept)

    first = next(filter(_has_line_event, module), None)
    return cut(module) if first and ran(first) else module


def _last_line(node: ast.AST) -> int:
    """The line on which the test of an `if` or a `case` ends."""
    return max(getattr(each, "end_lineno", 0) for each in ast.iter_child_nodes(node))


def _has_line_event(statement: PythonStatement) -> bool:
    """Whether Python reports a line whenever it arrives at the statement. `python -O` drops an `assert`."""
    match statement.node:
        case ast.Global() | ast.Nonlocal() | ast.Assert() | ast.AnnAssign(value=None):
            return False
        case ast.Expr(ast.Constant(str())):
            return False
    return True

"""The names that statements use and bind, and the definitions that do nothing but bind a name."""

import ast
import builtins
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from launcher.runs.stale.statements import FUNCTIONS, SCOPES, Block, PythonStatement, is_idle, walk

GENERATOR = ("", "generator")
_FINDS_MODULES = {
    "globals",
    "modules",
    "import_module",
    "__import__",
    "getmodule",
    "__globals__",
    "f_globals",
}


@dataclass
class Mentions:
    used: set[str] = field(default_factory=set)
    """Variables and attributes. The code may call or inspect an object of such a name."""
    named: set[str] = field(default_factory=set)
    """Names that are only imported, defined or quoted. The code may depend on whether they exist."""
    imports: set[tuple[str, str]] = field(default_factory=set)
    """Each name that an import binds, with the original name."""
    values: set[tuple[str, str]] = field(default_factory=set)
    """The first and last part of each dotted name whose object is handed on, as `a.b` in `getattr(a.b, c)`."""
    reads_locals: bool = False
    """Whether the code gets at local variables without naming them, as `locals()` does."""

    def add(self, other: "Mentions") -> None:
        self.used |= other.used
        self.named |= other.named
        self.imports |= other.imports
        self.values |= other.values
        self.reads_locals |= other.reads_locals

    def may_search(self, module: Collection[str]) -> bool:
        """Whether the code may look up any name in the module whose dotted name has these parts."""
        if self.reads_locals or self.used & _FINDS_MODULES:
            return True
        imported = {name for name, _ in self.imports}
        aliases = {*module, "__main__"}
        aliases |= {name for name, original in self.imports if original in aliases}
        return any(first in imported and last in aliases for first, last in self.values)


def mentions(block: Block) -> Mentions:
    found = Mentions()
    for statement in walk(block):
        if not is_idle(statement):
            found.add(_mentions(statement.node))
    return found


@lru_cache(maxsize=2**15)
def _mentions(statement: ast.AST) -> Mentions:
    found, not_values = Mentions(), set()
    for node in ast.walk(statement):  # A node comes before its children.
        match node:
            case ast.Name(name):
                found.used.add(name)
                found.reads_locals |= name in ("locals", "eval", "exec")
            case ast.Attribute(value, name):
                found.used.add(name)
                found.reads_locals |= name == "f_locals"
                if not name.startswith("__"):
                    not_values.add(value)
            case ast.Call(function, arguments):
                not_values.add(function)
                found.reads_locals |= not arguments and _dotted(function) in (["vars"], ["dir"])
            case ast.ImportFrom(module, [ast.alias("*")]):  # The importer hands on all that the module has.
                found.values.add(("*", (module or "__init__").rpartition(".")[2]))
            case ast.alias(name, alias):
                parts = name.split(".")
                (found.used if alias else found.named).update(parts)
                found.imports.add((alias, parts[-1]) if alias else (parts[0], parts[0]))
            case ast.Constant(str(text)) if re.fullmatch(r"[\w.:]+", text):
                found.named.update(re.split("[.:]", text))
        if node not in not_values and (parts := _dotted(node)):
            found.values.add((parts[0], parts[-1]))
        # Otherwise a definition would count as a mention of itself.
        if not isinstance(node, SCOPES):
            found.named.update(_bound_by(node))
    return found


def _dotted(node: ast.AST) -> list[str]:
    """The parts of a name such as `a.b.c`, or nothing for any other expression."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(value, name) if parts := _dotted(value):
            return [*parts, name]
    return []


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.MatchMapping(rest=str(name)):
            return [name]
        case ast.alias(name, alias):
            return [alias or name.partition(".")[0]]
    if isinstance(node, (*SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
        return [node.name]
    return []


def _in_same_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        match node:
            case ast.Lambda(body=inner) | ast.comprehension(target=inner) if child is inner:
                continue
        yield from _in_same_scope(child)


@lru_cache(maxsize=2**12)
def scope_of(definition: PythonStatement) -> frozenset[tuple[str, str]]:
    """What the compiler concludes from the whole body of a function or class, whether or not that runs.

    These are pairs of a name and its kind. A fact about the function itself has an empty name.
    """
    body = definition.blocks[0]
    facts = {(each.arg, "local") for each in _parameters(definition.node)}
    looped: set[str] = set()
    for statement in walk(body, into_scopes=False):
        for node in _in_same_scope(statement.node):
            facts.update((name, "local") for name in _bound_by(node))
            if isinstance(node, ast.Global | ast.Nonlocal):
                facts.update((name, type(node).__name__) for name in node.names)
            elif isinstance(node, ast.Yield | ast.YieldFrom):
                facts.add(GENERATOR)
            elif isinstance(node, ast.comprehension):
                looped |= _binds(node.target)
    # In Python 3.12 and 3.13, a comprehension's variable can hide an outer one from the scopes beside it.
    facts |= {(name, "comprehension") for name in looped if (name, "local") not in facts}
    if isinstance(definition.node, ast.ClassDef) and mentions(body).used & {"super", "__class__"}:
        facts.add(("", "class cell"))
    return frozenset(facts)


@lru_cache(maxsize=256)
def plain_definitions(module: Block) -> dict[ast.AST, str]:
    """The names of the functions and classes whose definition runs no other code. A method is never plain."""
    nodes = [statement.node for statement in walk(module)]
    is_lazy = any(
        isinstance(node, ast.ImportFrom) and node.module == "__future__" and "annotations" in _binds(node)
        for node in nodes
    )
    deleted = {
        name for node in nodes if isinstance(node, ast.Delete | ast.ExceptHandler) for name in _binds(node)
    }
    variables = {
        name for node in nodes if not isinstance(node, ast.Import | ast.ImportFrom) for name in _binds(node)
    }

    def is_inert(node: ast.AST | None, known: set[str], is_type: bool = False) -> bool:
        match node:
            case (
                None | ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())) | ast.Dict([])
            ):
                return True
            case ast.Name(name):
                return name in known and name not in deleted
            case ast.Tuple(items) | ast.List(items):
                return all(is_inert(item, known, is_type) for item in items)
            case ast.Attribute(value) if is_type:  # Of a module. A variable's attribute may be a property.
                return bool(_dotted(value)) and is_inert(value, known - variables, True)
            case ast.Subscript(value, index) if is_type:
                return is_inert(value, known - variables, True) and is_inert(index, known, True)
            case ast.BinOp(left, ast.BitOr(), right) if is_type:
                return is_inert(left, known, True) and is_inert(right, known, True)
        return False

    def is_plain(statement: PythonStatement, known: set[str]) -> bool:
        values: list[ast.expr | None]
        match node := statement.node:
            case ast.FunctionDef(decorator_list=[]) | ast.AsyncFunctionDef(decorator_list=[]):
                values = [*node.args.defaults, *node.args.kw_defaults]
                types = [node.returns, *(each.annotation for each in _parameters(node))]
            # A base may register its subclasses.
            case ast.ClassDef(decorator_list=[], bases=[], keywords=[]):
                inside = known - {name for name, _ in scope_of(statement)}
                return all(is_idle(each) or is_member(each, inside) for each in statement.blocks[0])
            case _:
                return False
        return all(is_inert(each, known) for each in values) and (
            is_lazy or all(is_inert(each, known, True) for each in types)
        )

    def is_member(statement: PythonStatement, known: set[str]) -> bool:
        match statement.node:  # Any value but a constant may have `__set_name__`.
            case ast.Assign([ast.Name(name)], ast.Constant()):
                return not name.startswith("__")
            case ast.AnnAssign(ast.Name(name), annotation, None | ast.Constant()):
                return not name.startswith("__") and (is_lazy or is_inert(annotation, known, True))
        return is_plain(statement, known)

    def find(block: Block, known: set[str], is_class: bool) -> Iterator[tuple[ast.AST, str]]:
        """`known` has the names that are sure to have a value."""
        for statement in block:
            node = statement.node
            if isinstance(node, SCOPES):
                if not is_class and not node.name.startswith("__") and is_plain(statement, known):
                    yield node, node.name
                inside = known - {name for name, _ in scope_of(statement)}
                yield from find(statement.blocks[0], inside, isinstance(node, ast.ClassDef))
            else:
                for inner in statement.blocks:
                    yield from find(inner, known, is_class)
            match node:
                case ast.Import() | ast.ImportFrom() if not is_class:
                    known = known | _binds(node)
                case (
                    ast.Assign([ast.Name(name)])
                    | ast.AnnAssign(ast.Name(name), _, ast.expr())
                    | ast.FunctionDef(name)
                    | ast.ClassDef(name)
                ) if not is_class:
                    known = known | {name}

    return dict(find(module, {name for name in vars(builtins) if name[0] != "_"}, False))


def _parameters(definition: ast.AST) -> list[ast.arg]:
    children = ast.iter_child_nodes(definition.args) if isinstance(definition, FUNCTIONS) else ()
    return [each for each in children if isinstance(each, ast.arg)]


def _binds(statement: ast.AST) -> set[str]:
    return {name for node in _in_same_scope(statement) for name in _bound_by(node)}

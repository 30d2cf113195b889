"""Tells the globals that a program may have changed from those that each import computes for itself.

A worker has another `START = time.time()` than its caller, and that is no reason to refuse a sweep.
"""

import ast
import contextlib
import dis
import linecache
import os
import sys
from collections.abc import Collection, Iterator
from types import CodeType

from launcher.config.objects.default_source import tree_of
from launcher.job.caller.named_globals import NamedGlobals, setting
from launcher.job.code.user_files import is_user_file, module_file


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _is_mutable(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return type(value) not in (bool, int, float, str, type(None))


def _computed(file: str, from_arguments: Collection[str]) -> set[str]:
    """The globals that the import gets from a call, and not from the command line, which workers do not have."""
    computed, typed = set[str](), {"argv", *from_arguments}
    for statement in tree_of(file).body:
        if _is_guard(statement) or isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        nodes = list(ast.walk(statement))
        stored = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        named = {getattr(each, "id", None) or getattr(each, "attr", None) for each in nodes}
        if named & typed:
            typed |= stored
        elif named & computed or any(isinstance(each, ast.Call) for each in nodes):
            computed |= stored
    return computed - typed


def _inner(code: CodeType, file: str, skipped: Collection[tuple[str, str]]) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType) and (file, each.co_qualname) not in skipped:
            yield each
            yield from _inner(each, file, skipped)


def _program(named: NamedGlobals) -> Iterator[CodeType]:
    """The user's code that is neither the job nor its import: other functions, the main block, a notebook's cells."""
    main = module_file(sys.modules.get("__main__"))
    files = {
        file for module in list(sys.modules.values()) if (file := module_file(module)) and is_user_file(file)
    }
    cells = {name for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)}
    imported = {file for file, _ in named.functions}
    for file in files | cells:
        tree, real = tree_of(file), os.path.realpath(file)
        is_all = file not in files or (file == main and real not in imported)
        own = ast.Module([each for each in tree.body if is_all or _is_guard(each)], [])
        with contextlib.suppress(SyntaxError):
            yield compile(own, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            yield from _inner(
                compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), real, named.functions
            )


def comparable(named: NamedGlobals) -> dict[str, str]:
    """The digests of the globals for which another value in a worker is the program's doing.

    That leaves out a computed global which the program never assigns or, if it is a container, never names.
    """
    digests, computed = named.digests(), set[str]()
    for file in {key.rpartition(":")[0] for key in digests}:
        # A parser at the top of the file may have made any container from the program's arguments.
        modules = (
            each for each in list(sys.modules.values()) if os.path.realpath(module_file(each) or "") == file
        )
        items = (item for module in modules for item in vars(module).items()) if sys.argv[1:] else ()
        parsed = [name for name, value in items if _is_mutable(value) and setting(value) is not ...]
        computed |= {f"{file}:{name}" for name in _computed(file, parsed)} & digests.keys()
    assigned, mentioned = set[str](), set[str]()
    for code in _program(named) if computed else ():
        stores = ("STORE_GLOBAL", "STORE_ATTR", *["STORE_NAME"] * (code.co_name == "<module>"))
        assigned.update(each.argval for each in dis.get_instructions(code) if each.opname in stores)
        mentioned.update(code.co_names)
    return {
        key: digest
        for key, digest in digests.items()
        if key not in computed
        or key.rpartition(":")[2] in (mentioned if _is_mutable(named.globals[key]) else assigned)
    }

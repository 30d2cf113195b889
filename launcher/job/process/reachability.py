"""Who holds an object, worked out from the references that the garbage collector sees."""

import gc
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import FrameType, ModuleType, TracebackType
from typing import Any

# A search that reaches its limit finds fewer objects, and never a wrong one.
_MODULE_SEARCH_LIMIT = 10_000
_TRACEBACK_SEARCH_LIMIT = 200_000


def _is_shared(value: Any) -> bool:
    """Whether `value` is a class, a module or a module's globals, any of which leads to the whole heap."""
    # isinstance would ask a proxy for its __class__, and so run foreign code.
    kind = type(value)
    return issubclass(kind, type | ModuleType) or (kind is dict and "__builtins__" in value)


def reachable(roots: Iterable[Any], stop_at: Callable[[Any], bool] = _is_shared) -> Iterator[Any]:
    """The roots and the containers and arrays that they refer to, nearest first."""
    seen = {id(root): root for root in roots}
    queue = deque(seen.values())
    while queue:
        yield (value := queue.popleft())
        for child in filter(gc.is_tracked, gc.get_referents(value)):
            if id(child) not in seen and not stop_at(child):
                seen[id(child)] = child
                queue.append(child)


def held_by_modules(ids: set[int], modules: Iterable[ModuleType]) -> set[int]:
    """Those of `ids` that a short search finds in the modules' globals, classes, closures and caches."""
    namespaces = [vars(module) for module in modules]
    names = {namespace.get("__name__") for namespace in namespaces}

    def is_foreign(value: Any) -> bool:
        if issubclass(type(value), type):
            return getattr(value, "__module__", None) not in names
        return type(value) in (TracebackType, FrameType) or _is_shared(value)

    found = set()
    for value in islice(reachable(namespaces, is_foreign), _MODULE_SEARCH_LIMIT):
        if id(value) in ids:
            found.add(id(value))
            if len(found) == len(ids):
                break
    return found


def held_only_by_tracebacks(ids: set[int]) -> set[int]:
    """Those of `ids` that would be freed if every exception lost its traceback.

    It reasons as the garbage collector does. Among the objects that tracebacks lead to, one with more references
    than the others account for has a holder elsewhere, even if that holder is C++ and cannot be inspected.
    The caller's own references count too, which is why it passes ids.
    """
    tracebacks = [value for value in gc.get_objects() if type(value) is TracebackType]
    nodes = {id(node): node for node in islice(reachable(tracebacks), _TRACEBACK_SEARCH_LIMIT)}
    if ids.isdisjoint(nodes):
        return set()
    edges = {
        key: [id(child) for child in gc.get_referents(nodes[key]) if id(child) in nodes] for key in nodes
    }
    inside = Counter(child for children in edges.values() for child in children)

    # How many references the counting itself adds depends on the interpreter, so measure it.
    nodes[0] = object()
    counts = {key: sys.getrefcount(nodes[key]) for key in nodes}
    pending = [key for key in edges if counts[key] - counts[0] > inside[key] or _is_weakly_cached(nodes[key])]

    held = set()
    while pending:
        key = pending.pop()
        if key not in held and type(nodes[key]) is not TracebackType:
            held.add(key)
            pending += edges[key]
    return ids.intersection(edges) - held


def _is_weakly_cached(value: Any) -> bool:
    """Whether a WeakValueDictionary can hand `value` out for as long as something else keeps it alive."""
    return any(type(reference) is weakref.KeyedRef for reference in weakref.getweakrefs(value))

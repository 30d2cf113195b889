"""The node types of a stored pytree, and conversion between them and Python containers."""

import collections
import copy
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from launcher.errors import UsageError

_EXACT_KINDS: dict[type, str] = {
    dict: "dict",
    collections.OrderedDict: "ordered",
    list: "list",
    tuple: "tuple",
}


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container. `kind` is dict, ordered, list, tuple, named (a namedtuple) or custom (any other class).

    In another program's file it can also be unordered: a namedtuple whose order of fields is lost.
    """

    kind: str
    name: str
    keys: Sequence[Any]
    children: Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Array:
    """An unread array. `kind` is jax, key, numpy, scalar, or foreign if another program wrote the file."""

    kind: str
    shape: tuple[int, ...]
    dtype: Any  # For a typed key, the name of its implementation.
    read: Callable[[], np.ndarray]
    weak: bool = False


@dataclasses.dataclass(frozen=True)
class Constant:
    """None, a Python number, a string or bytes."""

    value: Any


@dataclasses.dataclass(frozen=True)
class CodePlaceholder:
    """Stands for a function or class in a model. Code is not stored: the `like=` template supplies it."""

    name: str


Node = Branch | Array | Constant | CodePlaceholder


def split(value: Any) -> tuple[Branch, Callable[[list[Any]], Any]] | None:
    """Splits a container into its children and a function that rebuilds it from new ones. None for a leaf."""
    cls = type(value)
    name = f"{cls.__module__}:{cls.__qualname__}"
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        children = list(tuple.__iter__(value))
        return Branch("named", name, cls._fields, children), functools.partial(tuple.__new__, cls)
    if cls not in _EXACT_KINDS and (parts := _split_registered(value, name)):
        return parts
    kind = _EXACT_KINDS.get(cls, "custom")
    if isinstance(value, dict):
        return Branch(kind, name, list(value), list(value.values())), functools.partial(_refill, value)
    if isinstance(value, list | tuple):
        return Branch(kind, name, range(len(value)), value), cls
    return None


def _split_registered(value: Any, name: str) -> tuple[Branch, Callable[[list[Any]], Any]] | None:
    jax = sys.modules.get("jax")  # Nothing can be registered with a JAX that is not imported.
    if jax is None or value is None:
        return None
    pairs, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda child: child is not value)
    if pairs and not pairs[0][0]:  # The empty path: `value` is itself a leaf.
        return None
    names = (key_name(path[0]) for path, _ in pairs)
    keys = [key if type(key) in (str, int) else str(key) for key in names]
    if len(set(keys)) < len(keys):
        keys = list(range(len(keys)))
    return Branch("custom", name, keys, [child for _, child in pairs]), structure.unflatten


def key_name(entry: Any) -> Any:
    """The dict key, attribute name or index in one entry of a JAX key path."""
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry)


def _refill(mapping: dict[Any, Any], children: list[Any]) -> dict[Any, Any]:
    result = copy.copy(mapping)
    for key, child in zip(mapping, children, strict=True):
        result[key] = child
    return result


def is_code(value: Any) -> bool:
    """Whether `value` is a function, class or dtype. A callable object without a name may hold state."""
    return isinstance(value, functools.partial | np.dtype) or (callable(value) and hasattr(value, "__name__"))


def child_path(path: str, branch: Branch, key: Any) -> str:
    """A child's path for error messages, such as `tree['opt'][0].mu`."""
    if branch.kind in ("named", "unordered", "custom") and isinstance(key, str) and key.isidentifier():
        return f"{path}.{key}"
    return f"{path}[{key!r}]"


def build(node: Node, source: object) -> Any:
    """The value of `node` without a template. `source` is its file, for the warning."""
    unbuilt: set[str] = set()
    value = _build(node, unbuilt)
    if unbuilt:
        warnings.warn(
            f"{source} holds {', '.join(sorted(unbuilt))}, returned as dicts, with None for any function. "
            "Pass like= to get the classes back.",
            stacklevel=3,
        )
    return value


def _build(node: Node, unbuilt: set[str]) -> Any:
    if isinstance(node, Constant):
        return node.value
    if isinstance(node, CodePlaceholder):
        return None
    if isinstance(node, Array):
        return build_array(node)
    children = [_build(child, unbuilt) for child in node.children]
    match node.kind:
        case "list":
            return children
        case "tuple":
            return tuple(children)
        case "named":
            return tuple.__new__(_named_tuple(node.name, tuple(node.keys)), children)
        case "unordered":
            return tuple.__new__(_by_name_only(node.name, tuple(node.keys)), children)
        case "ordered":
            return collections.OrderedDict(zip(node.keys, children, strict=True))
        case "custom":
            unbuilt.add(node.name.rpartition(":")[2])
    return dict(zip(node.keys, children, strict=True))


def _named_tuple(name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """The original class if its module is already imported, otherwise a namedtuple with the same fields."""
    module, _, qualified = name.rpartition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        # Not getattr, which would let a lazy module import something.
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields:
        return found
    return _stand_in(qualified.rpartition(".")[2], fields)


@functools.cache  # Two trees have the same structure only if they share the class.
def _stand_in(name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    try:
        return collections.namedtuple(name, fields, rename=True)
    except ValueError:
        return collections.namedtuple("NamedTuple", fields, rename=True)


@functools.cache
def _by_name_only(name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """A namedtuple that cannot be unpacked or indexed, which would take one field for another."""

    def refuse(*args: Any) -> NoReturn:
        raise UsageError(
            f"The file does not keep the field order of {name}. Read the fields by name, or pass like=."
        )

    def as_dict(self: Any) -> dict[str, Any]:
        return dict(zip(fields, tuple.__iter__(self), strict=True))

    members = {"__slots__": (), "__iter__": refuse, "__getitem__": refuse, "_asdict": as_dict}
    return type(name, (_stand_in(name, fields),), members)


def build_array(node: Array, sharding: Any = None) -> Any:
    """Reads an array, as the kind that was saved."""
    data = node.read()
    if node.kind == "scalar":
        return data[()]
    if node.kind in ("numpy", "foreign"):
        return data

    import jax

    # For devices of other processes, device_put would send all the data to each of them, to compare it.
    is_global = sharding is not None and not sharding.is_fully_addressable
    if node.kind == "key":
        if is_global:
            return jax.random.wrap_key_data(_from_own_shards(data, sharding), impl=node.dtype)
        key = jax.random.wrap_key_data(jax.numpy.asarray(data), impl=node.dtype)
        return key if sharding is None else jax.device_put(key, sharding)
    if jax.dtypes.canonicalize_dtype(data.dtype) != data.dtype:
        warnings.warn(
            f"A saved JAX array of {data.dtype} is returned as a NumPy array, because JAX would truncate it. "
            "Set JAX_ENABLE_X64=1.",
            stacklevel=2,
        )
        return data
    array = _from_own_shards(data, sharding) if is_global else jax.device_put(data, sharding)
    if not node.weak:
        return array
    # A weak type promotes differently, so a resumed job would compute other numbers without it.
    from jax.extend.core.primitives import convert_element_type_p

    return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def _from_own_shards(data: np.ndarray, sharding: Any) -> Any:
    import jax

    # Copies, since a CPU device would use a view in place, and keep all of `data` alive.
    return jax.make_array_from_callback(data.shape, sharding, lambda index: np.array(data[index]))

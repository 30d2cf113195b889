"""What a traced job returned, from which each trial's result is made.

JAX's flattening would sort dicts, and would not open a plain dataclass or a static field. A deep copy cannot replace
the leaves of an NNX module. Pickling keeps every container, so the result is pickled without its tracers.
"""

import gc
import io
import pickle
import re
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import jax

from launcher.fuse.vmap.refusals import refusal

_TRACER_TEXT = re.compile(r"Traced<|Tracer[<(]~?\w+(<\w+>)?\[")
_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict)
_JITTED: Any = type(jax.jit(abs))


def _is_tracer(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def _parts(value: Any) -> Iterator[Any]:
    """`value` and the data that it refers to. Code is never saved, so what it refers to is left out."""
    seen, pending = {id(value)}, [value]
    while pending:
        yield (part := pending.pop())
        is_code = issubclass(type(part), type | ModuleType | FunctionType | FrameType | _JITTED)
        if not is_code and not _is_tracer(part):
            # The garbage collector does not list keys that are text.
            for child in (*gc.get_referents(part), *(part if issubclass(type(part), dict) else ())):
                if id(child) not in seen:
                    seen.add(id(child))
                    pending.append(child)


def refuse_tracer_text(value: Any, verb: str) -> None:
    """Refuses text such as `f"{lr}"`, which would be the same description of a tracer in every trial."""
    for part in _parts(value):
        if type(part) is str and _TRACER_TEXT.search(part):
            raise refusal(
                f"the job {verb} the text {part!r:.100}, which was made from a number that has no value yet.",
                "Keep the number as a number",
            )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.left_out: dict[int, tuple[int, Any]] = {}
        """By id: the tracers, and the objects without any, which all trials share. Each with its number."""

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _PLAIN:
            return None
        if id(value) not in self.left_out:
            if not _is_tracer(value) and any(map(_is_tracer, _parts(value))):
                return None
            self.left_out[id(value)] = len(self.left_out), value
        return self.left_out[id(value)][0]


class _Unpickler(pickle.Unpickler):
    objects: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.objects[number]


class ResultTemplate:
    def __init__(self, result: Any) -> None:
        refuse_tracer_text(result, "returns")
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump(result)
            self._pickled = file.getvalue()
            self._objects = [value for _, value in pickler.left_out.values()]
            self._holes = [number for number, value in enumerate(self._objects) if _is_tracer(value)]
            self.tracers = [self._objects[number] for number in self._holes]
            self.filled(self.tracers)
        except Exception as error:
            raise refusal(
                f"what the job returns cannot be copied for each trial. {type(error).__name__}: {error}",
                "Return its arrays in a dict or a dataclass",
            ) from None

    def filled(self, values: Sequence[Any]) -> Any:
        """The result with `values` in the place of `tracers`."""
        unpickler = _Unpickler(io.BytesIO(self._pickled))
        unpickler.objects = self._objects.copy()
        for number, value in zip(self._holes, values, strict=True):
            unpickler.objects[number] = value
        return unpickler.load()

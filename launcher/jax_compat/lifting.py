"""Rewrites a traced program to take its constants as arguments. Importing this imports JAX.

The scalars of one dtype travel in one vector, since each argument slows every call. An array is an argument of its own.
A callback is replaced by `_call_back`, which finds it by a number that is one more scalar.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var, new_jaxpr_eqn, no_effects
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from launcher.jax_compat import subprograms
from launcher.jax_compat.internals import private

_ShapedArray = jax.core.ShapedArray
_InputEffect = private("effects.JaxprInputEffect")
_CALLBACKS = ("debug_callback", "io_callback", "pure_callback")
_NEED_CONSTANTS = ("pad", "reduce", "reduce_window", "select_and_scatter")
"""XLA has fast code for these only when it knows their padding or their first value."""
_CHEAP_POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)
"""XLA turns these into products and roots."""


class CannotLift(Exception):
    """The program holds something that cannot be an argument, or a mutable array, which is tied to its place."""


def _lower_constant(context: Any, argument: Any, *, index: int | None) -> list[Any]:
    if index is None:
        return [argument]
    element = stablehlo.slice(argument, [index], [index + 1], [1])
    return [stablehlo.reshape(ir.RankedTensorType.get([], argument.type.element_type), element)]


_constant = Primitive("launcher_constant")
"""Gives one scalar of a vector, or a whole array, the type that the constant had: weak or not, and on which mesh."""
mlir.register_lowering(_constant, _lower_constant)


class _Callback:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.number = function, next(_numbers) % 2**31
        _callbacks[self.number] = self


_numbers = itertools.count()
_callbacks: weakref.WeakValueDictionary[int, _Callback] = weakref.WeakValueDictionary()


class _CallBack:
    """What every rewritten program calls. Its first operand says which callback is meant."""

    def __call__(self, number: Any, *operands: Any) -> Any:
        return _callbacks[int(np.asarray(number))].function(*operands)


CALL_BACK = _CallBack()


@dataclass(frozen=True)
class Lifted:
    program: Any
    """Takes `constants`, and then the inputs of the original."""
    constants: list[Any]
    callbacks: list[_Callback]
    """Must be kept for as long as the program may run with these constants."""


def _is_closed(program: Any) -> bool:
    return isinstance(program, ClosedJaxpr)  # In newer releases of JAX, every program is.


class _Arguments:
    """The new arguments of a whole program. One is named by its dtype if it is a vector of scalars, else by an id."""

    def __init__(self) -> None:
        self.scalars: dict[np.dtype, list[Any]] = {}
        self.arrays: dict[int, Any] = {}
        self.callbacks: list[_Callback] = []
        self.variables: list[tuple[Hashable, Any]] = []
        """Those that stand for an argument, in all the programs inside. Their shapes are known only at the end."""
        self._places: dict[Hashable, int] = {}
        self._labels: dict[Hashable, int] = {}

    def label(self, origin: Hashable) -> int:
        """Equal for values that are computed in the same way from the same values."""
        return self._labels.setdefault(origin, len(self._labels))

    def place(self, scalar: np.ndarray, use: Hashable) -> int:
        """The scalar's index in its vector.

        Equal scalars share a place only if they have the same `use`. If all shared, a rate that happened to equal
        another constant would make a new program. If none did, XLA could not merge work that the job does twice.
        """
        vector = self.scalars.setdefault(scalar.dtype, [])
        index = self._places.setdefault((scalar.dtype, scalar.tobytes(), use), len(vector))
        if index == len(vector):
            vector.append(scalar)
        return index

    def value(self, name: Any) -> Any:
        return self.arrays[name] if name in self.arrays else np.array(self.scalars[name], name)


@dataclass(frozen=True, slots=True)
class _Value:
    atom: Any
    """A variable of the new program, or a literal that is not yet lifted."""
    label: Hashable


class _Rewrite:
    """Builds one program, which may lie inside another."""

    def __init__(self, arguments: _Arguments, old: Any, labels: Sequence[Hashable]) -> None:
        self._arguments, self._old = arguments, old
        self._equations: list[Any] = []
        self.needs: dict[Hashable, Any] = {}
        self._inputs = [Var(variable.aval) for variable in getattr(old, "jaxpr", old).invars]
        inputs = list(map(_Value, self._inputs, labels))
        results = self._walk(old, inputs)
        self.labels = [result.label for result in results]
        self._outputs = [self._lifted(each, ("result", place, *labels)) for place, each in enumerate(results)]

    def program(self, names: Sequence[Hashable]) -> Any:
        old = getattr(self._old, "jaxpr", self._old)
        inputs = [*map(self._argument, names), *self._inputs]
        info = old.debug_info
        if info.arg_names is not None:
            info = info._replace(arg_names=("",) * len(names) + tuple(info.arg_names))
        new = Jaxpr([], inputs, self._outputs, self._equations, old.effects, info)
        return ClosedJaxpr(new, []) if _is_closed(self._old) else new

    def _argument(self, name: Hashable) -> Any:
        if name not in self.needs:
            self.needs[name] = Var(_ShapedArray((), np.dtype(bool)))
            self._arguments.variables.append((name, self.needs[name]))
        return self.needs[name]

    def _read(self, name: Hashable, index: int | None, aval: Any) -> Any:
        variable = Var(aval)
        inputs = [self._argument(name)]
        self._equations.append(new_jaxpr_eqn(inputs, [variable], _constant, {"index": index}, no_effects))
        return variable

    def _constant(self, value: Any, aval: Any) -> _Value:
        # JAX would narrow a 64-bit argument, unless 64 bits are on for the whole program.
        if type(aval) is not _ShapedArray or canonicalize_dtype(aval.dtype, True) != aval.dtype:
            raise CannotLift
        if aval.shape or not isinstance(aval.dtype, np.dtype):
            self._arguments.arrays[id(value)] = value
            return _Value(self._read(id(value), None, aval), id(value))
        with np.errstate(over="ignore"):
            scalar = np.asarray(value).astype(aval.dtype)
        return _Value(Literal(scalar, aval), scalar.tobytes())

    def _lifted(self, value: _Value, use: Hashable) -> Any:
        atom = value.atom
        # A constant flag lets XLA drop a whole branch, and has only two values.
        if type(atom) is not Literal or atom.val.dtype in (bool, jax.dtypes.float0):
            return atom
        return self._read(atom.val.dtype, self._arguments.place(atom.val, use), atom.aval)

    def _walk(self, program: Any, inputs: Sequence[_Value]) -> list[_Value]:
        if getattr(program, "jaxpr", program).is_high:  # It has operations that JAX expands before compiling.
            program = private("interpreters.partial_eval.lower_jaxpr2")(program)
        body = getattr(program, "jaxpr", program)
        if any(isinstance(effect, _InputEffect) for effect in body.effects):
            raise CannotLift
        values = dict(zip(body.invars, inputs, strict=True))
        for variable, constant in zip(body.constvars, getattr(program, "consts", ()), strict=True):
            values[variable] = self._constant(constant, variable.aval)

        def read(atom: Any) -> _Value:
            return self._constant(atom.val, atom.aval) if type(atom) is Literal else values[atom]

        for equation in body.eqns:
            operands = list(map(read, equation.invars))
            call = subprograms.plain_call(equation.primitive.name, equation.params, operands)
            results = self._walk(*call) if call else self._copy(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, body.outvars))

    def _copy(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        name, params, arguments = equation.primitive.name, equation.params, self._arguments
        if equation.effects and any(isinstance(effect, _InputEffect) for effect in equation.effects):
            raise CannotLift
        if name in _CALLBACKS:
            arguments.callbacks.append(callback := _Callback(params["callback"]))
            number = self._constant(callback.number, _ShapedArray((), np.dtype(np.int32)))
            params, operands = {**params, "callback": CALL_BACK}, [number, *operands]
        outputs = [type(variable)(variable.aval) for variable in equation.outvars]
        shapes = (getattr(output.aval, "shape", None) for output in outputs)
        use = arguments.label((name, *(operand.label for operand in operands), *shapes))
        atoms = [
            operand.atom if _stays(name, place, operand.atom) else self._lifted(operand, (use, place))
            for place, operand in enumerate(operands)
        ]
        labels: Sequence[Hashable] = [(use, place) for place in range(len(outputs))]
        if programs := subprograms.programs_in(name, params):
            is_call = name == "jit"  # XLA merges work across the borders of a call, and not those of a loop.
            inner = (
                [operand.label for operand in operands]
                if is_call
                else zip(itertools.repeat(~use), itertools.count())
            )
            parts = [
                _Rewrite(arguments, each, list(itertools.islice(inner, _arity(each)))) for each in programs
            ]
            names = list(dict.fromkeys(needed for part in parts for needed in part.needs))
            new = [part.program(names) for part in parts]
            params, atoms = subprograms.extended(name, params, atoms, new, list(map(self._argument, names)))
            labels = parts[0].labels if is_call else labels
        self._equations.append(equation.replace(invars=atoms, outvars=outputs, params=params))
        return list(map(_Value, outputs, labels))


def _arity(program: Any) -> int:
    return len(getattr(program, "jaxpr", program).invars)


def _stays(operation: str, place: int, atom: Any) -> bool:
    if type(atom) is not Literal or operation in _NEED_CONSTANTS:
        return True
    return operation == "pow" and place == 1 and atom.val.item() in _CHEAP_POWERS


def lift(program: Any) -> Lifted:
    """Two programs that differ only in their constants give the same `Lifted.program`."""
    arguments = _Arguments()
    rewrite = _Rewrite(arguments, program, [("input", place) for place in range(_arity(program))])
    constants = {name: arguments.value(name) for name in rewrite.needs}
    new = rewrite.program(list(constants))
    avals = {name: _ShapedArray(value.shape, jax.typeof(value).dtype) for name, value in constants.items()}
    for name, variable in arguments.variables:
        variable.aval = avals[name]
    return Lifted(new, list(constants.values()), arguments.callbacks)

"""Rewrites a traced program to take constants as arguments, as `constants.py` decides. Importing this imports JAX.

The scalars of one dtype travel in one vector, since each argument slows every call. An array is an argument of its own.
Work on constants alone goes to a second program, the prelude, which runs once.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var, new_jaxpr_eqn, no_effects
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from launcher.jax_compat import subprograms
from launcher.jax_compat.callbacks import CALL_BACK, CALLBACK_PRIMITIVES, Callback
from launcher.jax_compat.constants import (
    ANYWHERE,
    AS_INDEX,
    AS_SEED,
    MOVABLE,
    CannotLift,
    Constants,
    Known,
    KnownArray,
    KnownInput,
    KnownResult,
    KnownScalar,
    Operation,
    role,
)
from launcher.jax_compat.internals import private

_ShapedArray = jax.core.ShapedArray
_InputEffect = private("effects.JaxprInputEffect")
_physical_aval = private("core.physical_aval")
_NO_SOURCE = private("source_info_util.new_source_info")()
_KEEP, _LIFT, _DECIDE = "keep", "lift", "decide"
"""What is done with the scalars that a known value is made of: all stay, none stays, or each goes by its own role."""


def _lower_constant(context: Any, argument: Any, *, index: int | None, shape: tuple[int, ...]) -> list[Any]:
    """`shape` is a parameter because JAX reuses a lowering for equal inputs and parameters, whatever the result."""
    dtype = argument.type.element_type
    if index is not None:
        element = stablehlo.slice(argument, [index], [index + 1], [1])
        argument = stablehlo.reshape(ir.RankedTensorType.get([], dtype), element)
    if len(shape) > argument.type.rank:
        argument = stablehlo.broadcast_in_dim(ir.RankedTensorType.get(shape, dtype), argument, [])
    return [argument]


_constant = Primitive("launcher_constant")
"""Gives a vector's element, a scalar or an array the type that the constant had: its shape, weakness, mesh and keys."""
mlir.register_lowering(_constant, _lower_constant)


@dataclass(frozen=True)
class Lifted:
    program: Any
    """Takes `constants`, and then the inputs of the original."""
    constants: list[np.ndarray | int]
    """An int is the place of a result of `prelude`."""
    callbacks: list[Callback]
    """Must be kept for as long as the program may run with these constants."""
    prelude: "Lifted | None"
    """Does the hoisted work. It takes only its own constants."""


@functools.cache
def _multiplication() -> dict[str, Any]:
    """Traced, since its parameters differ between releases of JAX."""
    [equation] = jax.make_jaxpr(jax.lax.mul)(np.float32(2), np.float32(2)).eqns
    return {"primitive": equation.primitive, "params": equation.params}


def _is_closed(program: Any) -> bool:
    return isinstance(program, ClosedJaxpr)  # In newer releases of JAX, every program is.


def _body(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


class _Arguments:
    """The new arguments of a whole program. A vector of scalars is named by its dtype, and any other by its `Known`."""

    def __init__(self) -> None:
        self.callbacks: list[Callback] = []
        self._scalars: dict[np.dtype, list[Any]] = {}
        self._variables: list[tuple[Hashable, Any]] = []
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
        vector = self._scalars.setdefault(scalar.dtype, [])
        index = self._places.setdefault((scalar.dtype, scalar.tobytes(), use), len(vector))
        if index == len(vector):
            vector.append(scalar)
        return index

    def variable(self, name: Hashable) -> Any:
        """Stands for the argument in one program. `finish` sets its type, once each vector's length is known."""
        self._variables.append((name, variable := Var(_ShapedArray((), np.dtype(bool)))))
        return variable

    def finish(self, names: Sequence[Any], hoisted: list[KnownResult]) -> list[np.ndarray | int]:
        """The values of `Lifted.constants`. Adds those that the prelude must compute to `hoisted`."""
        values: list[np.ndarray | int] = []
        avals = {}
        for name in names:
            if isinstance(name, KnownResult):
                values.append(len(hoisted))
                hoisted.append(name)
                like = _physical_aval(name.aval)
            else:
                like = name.value if isinstance(name, KnownArray) else np.array(self._scalars[name], name)
                values.append(like)
            avals[name] = _ShapedArray(like.shape, like.dtype)
        for name, variable in self._variables:
            variable.aval = avals[name]
        return values


class _Equations:
    """Those that give one program its known values. Each value gets its equations when it is first used."""

    def __init__(self, arguments: _Arguments, is_prelude: bool = False) -> None:
        self._arguments, self._is_prelude = arguments, is_prelude
        self._computed: dict[tuple[Operation, str], Sequence[Any]] = {}
        self._already_read: dict[Hashable, Any] = {}
        self.all: list[Any] = []
        self.needs: dict[Hashable, Any] = {}

    def argument(self, name: Hashable) -> Any:
        if name not in self.needs:
            self.needs[name] = self._arguments.variable(name)
        return self.needs[name]

    def _read(self, source: Any, index: int | None, aval: Any) -> Any:
        key = id(source), index, aval  # The equation keeps `source` alive.
        if (variable := self._already_read.get(key)) is None:
            variable = self._already_read[key] = Var(aval)
            params = {"index": index, "shape": aval.shape}
            self.all.append(new_jaxpr_eqn([source], [variable], _constant, params, no_effects, _NO_SOURCE))
        return variable

    def lifted(self, scalar: np.ndarray, aval: Any, use: Hashable) -> Any:
        return self._read(self.argument(scalar.dtype), self._arguments.place(scalar, use), aval)

    def _settled(self, known: Known, how: str, its_role: str) -> tuple[Known, str]:
        """The value to use in place of `known`, and what to do with its scalars."""
        if how is _DECIDE and its_role is AS_SEED:
            how = _LIFT
        elif how is _DECIDE and its_role in known.stays and ANYWHERE not in known.stays:
            how = _KEEP
        while type(known) is KnownInput and (self._is_prelude or how is _KEEP):
            known = known.outer
        return known, how

    def _is_computed_here(self, known: KnownResult, how: str) -> bool:
        return self._is_prelude or how is _KEEP or not known.operation.hoisted

    def atom(self, known: Known, use: Hashable, its_role: str = ANYWHERE, how: str = _DECIDE) -> Any:
        known, how = self._settled(known, how, its_role)
        if type(known) is KnownScalar:
            scalar, aval = known.value, known.aval
            stays = how is _KEEP or (how is _DECIDE and ANYWHERE in known.stays)
            if not stays and scalar.dtype not in (bool, jax.dtypes.float0):
                return self.lifted(scalar, aval, use)
            if aval.shape:
                return self._read(Literal(scalar, _ShapedArray((), scalar.dtype)), None, aval)
            return Literal(scalar, aval)
        if type(known) is KnownInput:
            return known.variable
        if type(known) is KnownResult and self._is_computed_here(known, how):
            return self._compute(known.operation, how)[known.place]
        return self._read(self.argument(known), None, known.aval)

    def _compute(self, last: Operation, how: str) -> Sequence[Any]:
        """Without recursion, since an unrolled loop makes a chain of any length."""
        waiting = [(last, how)]
        while waiting:
            operation, now = task = waiting[-1]
            if task in self._computed:
                waiting.pop()
                continue
            equation, operands = operation.equation, operation.operands
            name = equation.primitive.name
            roles = [role(name, place, operand.aval) for place, operand in enumerate(operands)]
            missing = [
                (operand.operation, then)
                for operand, then in map(self._settled, operands, itertools.repeat(now), roles)
                if type(operand) is KnownResult
                and self._is_computed_here(operand, then)
                and (operand.operation, then) not in self._computed
            ]
            if missing:
                waiting += missing
                continue
            atoms = [
                self.atom(each, (operation, place), roles[place], now) for place, each in enumerate(operands)
            ]
            outputs = self._computed[task] = [Var(variable.aval) for variable in equation.outvars]
            self.all.append(equation.replace(invars=atoms, outvars=outputs))
        return self._computed[last, how]


class _Rewrite:
    """Builds one program from an old one. Each old value becomes a `Known`, or a variable with a label."""

    def __init__(self, arguments: _Arguments, constants: Constants, old: Any, ends_a_loop: bool) -> None:
        self._arguments, self._constants, self._old = arguments, constants, old
        self._ends_a_loop = ends_a_loop
        self._inputs: list[Any] = [Var(variable.aval) for variable in _body(old).invars]
        self._labels: dict[Any, Hashable] = {}
        self._outputs: list[Any] = []
        self._steps: list[tuple[Any, list[Any], list[Any], int]] = []
        """The old equations that depend on the inputs, each with its operands, its new outputs and its label."""
        self._indices: set[Any] = set()
        self._copies: list[Any] = []
        self.equations = _Equations(arguments)

    def run(self, origin: Hashable, sources: Sequence[Any]) -> None:
        """`sources` are the values that the first inputs have whenever the program runs."""
        inputs = []
        for place, (variable, source) in enumerate(itertools.zip_longest(self._inputs, sources)):
            self._labels[variable] = origin, place
            # Under `shard_map`, an input of another shape is one device's part of its source.
            is_known = isinstance(source, Known) and source.aval.shape == variable.aval.shape
            inputs.append(self._constants.passed(source, variable) if is_known else variable)
        self._outputs = [
            self.equations.atom(result, ("result", origin, place)) if isinstance(result, Known) else result
            for place, result in enumerate(self._walk(self._old, inputs))
        ]
        # Backwards, since what becomes of an integer depends on whether an index is computed from it.
        self._copies = list(itertools.starmap(self._copy, reversed(self._steps)))[::-1]

    def program(self, names: Sequence[Hashable]) -> Any:
        old = _body(self._old)
        inputs = [*map(self.equations.argument, names), *self._inputs]
        info = old.debug_info
        if info.arg_names is not None:
            info = info._replace(arg_names=("",) * len(names) + tuple(info.arg_names))
        new = Jaxpr([], inputs, self._outputs, self.equations.all + self._copies, old.effects, info)
        return ClosedJaxpr(new, []) if _is_closed(self._old) else new

    def _walk(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        if _body(program).is_high:  # It has operations that JAX expands before compiling.
            program = private("interpreters.partial_eval.lower_jaxpr2")(program)
        body, constant = _body(program), self._constants.constant
        if any(isinstance(effect, _InputEffect) for effect in body.effects):
            raise CannotLift  # A mutable array is tied to its place.
        values = dict(zip(body.invars, inputs, strict=True))
        for variable, value in zip(body.constvars, getattr(program, "consts", ()), strict=True):
            values[variable] = constant(value, variable.aval)

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [
                constant(atom.val, atom.aval) if type(atom) is Literal else values[atom] for atom in atoms
            ]

        for equation in body.eqns:
            name, operands = equation.primitive.name, read(equation.invars)
            results: Sequence[Any]
            if name in MOVABLE and not equation.effects and all(isinstance(x, Known) for x in operands):
                results = self._constants.results(equation, operands)
            elif call := subprograms.plain_call(equation, operands):
                results = self._walk(*call)
            elif name == "div" and (factor := self._constants.reciprocal(equation, operands[1])):
                results = self._note(equation.replace(**_multiplication()), [operands[0], factor])
            else:
                results = self._note(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return read(body.outvars)

    def _note(self, equation: Any, operands: list[Any]) -> list[Any]:
        if equation.effects and any(isinstance(effect, _InputEffect) for effect in equation.effects):
            raise CannotLift
        labels = self._labels
        outputs = [type(variable)(variable.aval) for variable in equation.outvars]
        shapes = [getattr(output.aval, "shape", None) for output in outputs]
        use = self._arguments.label((equation.primitive, *map(labels.get, operands, operands), *shapes))
        for place, output in enumerate(outputs):
            labels[output] = use, place
        self._steps.append((equation, operands, outputs, use))
        return outputs

    def _copy(self, equation: Any, operands: list[Any], outputs: list[Any], use: int) -> Any:
        name, params = equation.primitive.name, equation.params
        arguments, equations = self._arguments, self.equations
        makes_an_index, atoms = not self._indices.isdisjoint(outputs), []
        for place, operand in enumerate(operands):
            its_role = role(name, place, operand.aval, makes_an_index, self._ends_a_loop)
            if isinstance(operand, Known):
                operand = equations.atom(operand, (use, place), its_role)
            elif its_role is AS_INDEX:
                self._indices.add(operand)
            atoms.append(operand)
        if name in CALLBACK_PRIMITIVES:
            arguments.callbacks.append(callback := Callback(params["callback"]))
            number = np.array(callback.number, np.int32)
            atoms.insert(0, equations.lifted(number, _ShapedArray((), number.dtype), "callback"))
            params = {**params, "callback": CALL_BACK}
        if programs := subprograms.programs_in(name, params, operands):
            parts = []
            for place, (program, sources) in enumerate(programs):
                ends_a_loop = name == "while" and place == 0
                parts.append(_Rewrite(arguments, self._constants, program, ends_a_loop))
                parts[-1].run((use, place, "input"), sources)
            names = list(dict.fromkeys(needed for part in parts for needed in part.equations.needs))
            new = [part.program(names) for part in parts]
            params, atoms = subprograms.extended(
                name, params, atoms, new, list(map(equations.argument, names))
            )
        return equation.replace(invars=atoms, outvars=outputs, params=params)


def _prelude(hoisted: Sequence[KnownResult], info: Any) -> Lifted:
    """It runs once, so none of its scalars is worth keeping."""
    arguments = _Arguments()
    equations = _Equations(arguments, is_prelude=True)
    outputs = [equations.atom(result, None, how=_LIFT) for result in hoisted]
    info = info._replace(arg_names=("",) * len(equations.needs), result_paths=("",) * len(outputs))
    program = Jaxpr([], list(equations.needs.values()), outputs, equations.all, no_effects, info)
    return Lifted(ClosedJaxpr(program, []), arguments.finish(list(equations.needs), []), [], None)


def lift(program: Any, mesh: Any = None) -> Lifted:
    """Programs that differ only in constants that do not stay give equal results, but for `Lifted.constants`.

    `mesh` is the abstract mesh under which the prelude will run.
    """
    arguments = _Arguments()
    rewrite = _Rewrite(arguments, Constants(mesh), program, ends_a_loop=False)
    rewrite.run("input", ())
    names = list(rewrite.equations.needs)
    new = rewrite.program(names)
    hoisted: list[KnownResult] = []
    constants = arguments.finish(names, hoisted)
    prelude = _prelude(hoisted, _body(program).debug_info) if hoisted else None
    return Lifted(new, constants, arguments.callbacks, prelude)

"""Evaluates a traced job for one trial, in a form that `vmap` can make a batch of.

Two things differ from JAX's own evaluation. Each log and print is told its trial: under `vmap` every branch of
a `cond` runs, and a `while_loop` goes on until its last trial ends, so a trial that would not be there gets `NO_TRIAL`.
And large constants, also those inside a `jit`, become arguments, or XLA would copy them and try to compute with them.
"""

import collections
import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

from launcher.fuse.vmap.batch_log import NO_TRIAL, LogSite, Rows, send
from launcher.fuse.vmap.refusals import refusal
from launcher.storage.metrics import traced

_LARGE_ELEMENTS = 256
_DEBUG_CALLS = ("debug_print", "debug_callback")
_JITS = ("jit", "pjit")
_CALLS = (
    *_JITS,
    "call",
    "checkpoint",
    "closed_call",
    "core_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vjp_call_jaxpr",
    "eval_jaxpr",
    "remat2",
)
"""These only call their program. What else they say is for differentiation, which is over."""


def _body(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def _programs_of(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Jaxpr | ClosedJaxpr):
                yield item


def programs_in(top: Any) -> list[Any]:
    """`top` and the programs inside it, once each."""
    found, seen = [top], {id(top)}
    for program in found:
        for equation in _body(program).eqns:
            for inner in _programs_of(equation):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return found


def equations_in(top: Any) -> list[Any]:
    return [equation for program in programs_in(top) for equation in _body(program).eqns]


def _constants(program: Any) -> Sequence[Any]:
    return getattr(program, "consts", ())


def _site(log: Any) -> LogSite:
    return LogSite(log.params["layout"], [atom.aval for atom in log.invars])


class _PythonCall(Primitive):
    """Has `eval_jaxpr` call a function for one equation, and evaluate the others in JAX's own way."""

    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        return params["function"](*operands)


_PYTHON_CALL = _PythonCall("python_call")


class Evaluator:
    """With `opens_jits` off, only the constants of the outermost program become arguments."""

    def __init__(self, top: Any, opens_jits: bool = True) -> None:
        self._top = top
        inner = (each for program in programs_in(top) for each in _constants(program) if opens_jits)
        lifted = [*_constants(top), *(each for each in inner if np.size(each) >= _LARGE_ELEMENTS)]
        self.constants = list({id(each): each for each in lifted}.values())
        self._positions = {id(each): position for position, each in enumerate(self.constants)}
        logs = [each for each in equations_in(top) if each.primitive.name == traced.NAME]
        self.sites = list(map(_site, logs))
        self.rows = Rows()
        self.printed: dict[int, io.StringIO] = collections.defaultdict(io.StringIO)
        """By trial: the output of `jax.debug.print` and `jax.debug.callback`."""
        self._is_changed: dict[int, bool] = {}
        self._jitted: dict[int, Any] = {}

    def __call__(self, constants: Sequence[Any], trial: Any, numbers: Sequence[Any]) -> list[Any]:
        return self._evaluate(self._top, constants, trial, *numbers)

    def _changes(self, program: Any) -> bool:
        if id(program) not in self._is_changed:
            has_lifted = any(id(each) in self._positions for each in _constants(program))
            self._is_changed[id(program)] = has_lifted or any(map(self._rule_for, _body(program).eqns))
        return self._is_changed[id(program)]

    def _rule_for(self, equation: Any) -> Callable[..., Any] | None:
        name = equation.primitive.name
        if name == traced.NAME:
            return self._log
        if name in _DEBUG_CALLS:
            return self._debug
        if not any(map(self._changes, _programs_of(equation))):
            return None
        rules: dict[str, Callable[..., Any]] = {"scan": self._scan, "while": self._while, "cond": self._cond}
        # `lax.platform_dependent` is a `cond` whose other branches must not be compiled.
        if not equation.params.get("branches_platforms") and (name in rules or name in _CALLS):
            return rules.get(name, self._call)
        if traced.EFFECT in equation.effects:
            raise refusal(
                f"the job logs inside JAX's {name}, where trials cannot be told apart.", "Log outside it"
            )
        return None

    def _evaluate(self, program: Any, constants: Sequence[Any], trial: Any, *operands: Any) -> list[Any]:
        def changed(equation: Any) -> Any:
            if (rule := self._rule_for(equation)) is None:
                return equation
            function = functools.partial(rule, equation, constants, trial)
            return equation.replace(primitive=_PYTHON_CALL, params={"function": function})

        own = [
            constants[self._positions[id(each)]] if id(each) in self._positions else each
            for each in _constants(program)
        ]
        body = _body(program)
        return jax.core.eval_jaxpr(body.replace(eqns=list(map(changed, body.eqns))), own, *operands)

    def _log(self, equation: Any, constants: Any, trial: Any, *operands: Any) -> list[Any]:
        site = _site(equation)
        send(lambda trials, values: self.rows.append((site, trials, values)), trial, operands)
        return []

    def _debug(self, equation: Any, constants: Any, trial: Any, *operands: Any) -> list[Any]:
        def call_each(trials: np.ndarray, values: list[np.ndarray]) -> None:
            for row in np.flatnonzero(trials != NO_TRIAL):
                printed = self.printed[trials[row]]
                with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                    equation.primitive.impl(*(each[row, ...] for each in values), **equation.params)

        send(call_each, trial, operands)
        return []

    def _call(self, equation: Any, constants: Any, trial: Any, *operands: Any) -> list[Any]:
        [program] = _programs_of(equation)
        function = functools.partial(self._evaluate, program)
        if equation.primitive.name in _JITS:  # A function that is called many times is still traced once.
            function = self._jitted.setdefault(id(program), jax.jit(function))
        return function(constants, trial, *operands)

    def _scan(self, equation: Any, constants: Any, trial: Any, *operands: Any) -> list[Any]:
        params = equation.params
        body = _body(params["jaxpr"])

        def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

        # By the shapes, since the parameters that hold these counts differ between releases of JAX.
        carried = count_unstacked(equation.outvars, body.outvars)
        fixed = count_unstacked(equation.invars, body.invars) - carried

        def step(carry: Any, items: Any) -> Any:
            outputs = self._evaluate(params["jaxpr"], constants, trial, *operands[:fixed], *carry, *items)
            return outputs[:carried], outputs[carried:]

        start, stacked = list(operands[fixed : fixed + carried]), operands[fixed + carried :]
        end, outputs = lax.scan(step, start, stacked, params["length"], params["reverse"], params["unroll"])
        return [*end, *outputs]

    def _while(self, equation: Any, constants: Any, trial: Any, *operands: Any) -> list[Any]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(trial: Any, carry: Any) -> Any:
            [goes_on] = self._evaluate(params["cond_jaxpr"], constants, trial, *operands[:first], *carry)
            return goes_on, carry

        def step(state: Any) -> Any:
            goes_on, carry = state
            own = jnp.where(jnp.any(goes_on), trial, NO_TRIAL)
            new = self._evaluate(params["body_jaxpr"], constants, own, *operands[first:second], *carry)
            # The job's own `vmap` gives a test for each element, and those that have ended keep their values.
            return tested(
                own, list(map(functools.partial(_kept, goes_on), new, carry)) if jnp.ndim(goes_on) else new
            )

        return lax.while_loop(lambda state: jnp.any(state[0]), step, tested(trial, list(operands[second:])))[
            1
        ]

    def _cond(self, equation: Any, constants: Any, trial: Any, index: Any, *operands: Any) -> list[Any]:
        def branch(number: int, program: Any) -> Any:
            own = jnp.where(index == number, trial, NO_TRIAL)
            return lambda: self._evaluate(program, constants, own, *operands)

        return lax.switch(index, [branch(*each) for each in enumerate(equation.params["branches"])])


def _kept(goes_on: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(goes_on, jnp.shape(new), tuple(range(goes_on.ndim))), new, old)

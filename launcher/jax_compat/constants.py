"""Decides what becomes of a program's constants, and of the work on them alone. Importing this imports JAX.

A constant stays in the program where XLA has a rewrite for it, and is otherwise an argument. Work that XLA would have
done while compiling is hoisted: it is done once, and its result is an argument. Nothing here depends on other programs.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.extend.core import Var

ANYWHERE, AS_INDEX, AS_INTEGER = "anywhere", "index", "integer"
AS_POWER, AS_START, AS_SEED = "power", "start", "seed"
"""The roles of an operand. A seed is always an argument, so that the seeds 0 and 1 are like any other."""
_ALL_ROLES = frozenset({ANYWHERE, AS_INDEX, AS_INTEGER, AS_POWER, AS_START})
_SPECIAL = {0, 1, math.inf, 448, 57344}
"""With either sign. XLA drops or fuses an operation on the first three. The others are bounds of 8-bit floats."""
_CHEAP_POWERS = {-2, -0.5, 0.5, 2, 3, 4}
"""XLA turns these into products and roots."""
_SMALL = 256
"""One pass over fewer elements costs about as much as one more argument."""
_MOST_HOISTED = 45_000_000
"""XLA folds no larger array, so a job may have no room for one."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INDICES_FROM = {"dynamic_slice": 1, "dynamic_update_slice": 2}
_INTEGERS_FROM = {
    **dict.fromkeys(_names("and or min max clamp"), 0),
    **dict.fromkeys(_names("div rem shift_left shift_right_logical shift_right_arithmetic"), 1),
}
"""The place of the first operand that is a mask, a bound, a divisor or a shift."""
_SCATTERS = _names("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
_INDEX_AT = {"cond": 0, "gather": 1, **dict.fromkeys(_SCATTERS, 1)}
_COMPARISONS = _names("eq ne lt le gt ge")
_TAKE_A_START = _names("pad reduce reduce_window select_and_scatter")
"""XLA has fast code for these only when it knows their padding or their first value."""
_TAKE_A_SEED = _names("random_seed random_fold_in")
_HAVE_ROLES = _TAKE_A_SEED.union(
    _TAKE_A_START, _INDICES_FROM, _INDEX_AT, _INTEGERS_FROM, _COMPARISONS, ["pow"]
)

# Only the operations named here are ever moved. Any other may depend on when or where it runs.
_FREE = _names(
    "iota broadcast_in_dim reshape squeeze copy stop_gradient random_wrap random_unwrap pvary reshard name stage"
)
_ELEMENTWISE = _COMPARISONS | _names(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor igamma igammac imag integer_pow
    is_finite le_to lgamma log log1p log2 logistic lt_to max min mul neg nextafter not or polygamma population_count
    pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square sub tan tanh xor zeta"""
)
_ONE_PASS = _TAKE_A_SEED | _names(
    "bitcast_convert_type concatenate dynamic_slice dynamic_update_slice gather pad random_split rev slice split stack "
    "tile transpose unstack"
)
_COSTLY = _SCATTERS | _names(
    """argmax argmin conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum dot_general fft reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window_max reduce_window_min reduce_window_sum
    reduce_xor sort top_k"""
)
_KEEP_THE_SIZE = _FREE | _ELEMENTWISE
MOVABLE = _KEEP_THE_SIZE | _ONE_PASS | _COSTLY


class CannotLift(Exception):
    """The program must be compiled the ordinary way."""


@dataclass(eq=False, slots=True)
class Known:
    """A value that does not depend on the program's inputs."""

    aval: Any
    stays: frozenset[str]
    """The roles in which all the constants that it is made of stay in the program."""
    spread: bool = False
    """It repeats or counts out less data than it holds, so XLA never stores it."""
    portable: bool = True
    """It can be computed outside the program."""


@dataclass(eq=False, slots=True, kw_only=True)
class KnownScalar(Known):
    """One number, which may fill an array."""

    value: np.ndarray


@dataclass(eq=False, slots=True, kw_only=True)
class KnownArray(Known):
    value: np.ndarray
    """A copy, since the job may go on to change, donate or delete its array. For keys, their data."""


@dataclass(eq=False, slots=True)
class Operation:
    equation: Any
    operands: Sequence[Known]
    hoisted: bool


@dataclass(eq=False, slots=True, kw_only=True)
class KnownResult(Known):
    operation: Operation
    place: int


@dataclass(eq=False, slots=True, kw_only=True)
class KnownInput(Known):
    """A known value as the input of an inner program."""

    outer: Known
    variable: Any


def role(name: str, place: int, aval: Any, makes_an_index: bool = False, ends_a_loop: bool = False) -> str:
    """What an operation uses an operand as.

    `makes_an_index` says that the result is used `AS_INDEX`. `ends_a_loop` says that the operation is in a loop's
    condition, from which XLA learns the number of rounds.
    """
    if name not in _HAVE_ROLES and not makes_an_index:  # Most operands, so this saves time.
        return ANYWHERE
    if name in _TAKE_A_SEED:
        return AS_SEED
    if name in _TAKE_A_START and not aval.shape:
        return AS_START
    if name == "pow" and place == 1:
        return AS_POWER
    if (
        place >= _INDICES_FROM.get(name, math.inf)
        or place == _INDEX_AT.get(name)
        or (makes_an_index and name in MOVABLE)
        or (ends_a_loop and name in _COMPARISONS)
    ):
        found = AS_INDEX
    elif place >= _INTEGERS_FROM.get(name, math.inf):
        found = AS_INTEGER
    else:
        return ANYWHERE
    kinds = "iub" if found is AS_INDEX else "iu"  # A flag may choose between two indices.
    return found if isinstance(aval.dtype, np.dtype) and aval.dtype.kind in kinds else ANYWHERE


def is_key(aval: Any) -> bool:
    return not isinstance(aval.dtype, np.dtype) and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _can_be_argument(aval: Any) -> bool:
    # JAX would narrow a 64-bit argument, unless 64 bits are on for the whole program.
    return type(aval) is jax.core.ShapedArray and (
        canonicalize_dtype(aval.dtype) == aval.dtype if isinstance(aval.dtype, np.dtype) else is_key(aval)
    )


def _roles_of(scalar: np.ndarray) -> frozenset[str]:
    number = scalar.item()
    if scalar.dtype == jax.dtypes.float0 or number in _SPECIAL or -number in _SPECIAL:
        return _ALL_ROLES
    roles = {AS_START, AS_INDEX, AS_INTEGER} if isinstance(number, int) else {AS_START}
    return frozenset(roles | {AS_POWER} if number in _CHEAP_POWERS else roles)


def _is_large_and_all_zeros_or_ones(array: np.ndarray) -> bool:
    if array.size < _SMALL or array.flat[0] not in (0, 1):  # `PRNGKey(0)` is two zeros.
        return False
    bits = array.reshape(-1).view(f"u{min(array.itemsize, 8)}")  # Unlike numbers, they tell 0.0 from -0.0.
    return bits.min() == bits.max()


class Constants:
    """The known values of one program. Equal ones are one object, so that work which is done twice is hoisted once."""

    def __init__(self, mesh: Any) -> None:
        """`mesh` is the abstract mesh under which hoisted work will run."""
        self._mesh = mesh
        self._found: dict[Hashable, Any] = {}
        self._originals: list[Any] = []  # Kept so that no other array gets one of their ids.

    def _is_portable(self, aval: Any) -> bool:
        mesh = aval.sharding.mesh
        return mesh.empty or (mesh == self._mesh and not mesh.manual_axes)

    def constant(self, value: Any, aval: Any) -> Known:
        if type(aval) is not jax.core.ShapedArray:
            raise CannotLift
        if not aval.shape and isinstance(aval.dtype, np.dtype):
            scalar = np.asarray(value)
            if scalar.dtype != aval.dtype:
                with np.errstate(over="ignore"):
                    scalar = scalar.astype(aval.dtype)
            return self._scalar(scalar, aval)
        if (found := self._found.get((id(value), aval))) is None:
            self._originals.append(value)
            found = self._found[id(value), aval] = self._array(value, aval)
        return found

    def _scalar(self, scalar: np.ndarray, aval: Any) -> Known:
        key = scalar.tobytes(), aval
        if (found := self._found.get(key)) is None:
            if not _can_be_argument(aval):
                raise CannotLift
            facts = aval, _roles_of(scalar), bool(aval.shape), self._is_portable(aval)
            found = self._found[key] = KnownScalar(*facts, value=scalar.copy())
        return found

    def _array(self, value: Any, aval: Any) -> Known:
        if not _can_be_argument(aval) or aval.dtype == jax.dtypes.float0:
            raise CannotLift
        if is_key(aval):
            array = np.array(jax.random.key_data(value))
        elif _is_large_and_all_zeros_or_ones(array := np.array(value, aval.dtype, order="C")):
            return self._scalar(np.asarray(array.flat[0]), aval)
        return KnownArray(aval, frozenset(), False, self._is_portable(aval), value=array)

    def passed(self, outer: Known, variable: Any) -> Known:
        aval = variable.aval
        portable = outer.portable and self._is_portable(aval)
        same_mesh = portable or outer.aval.sharding.mesh == aval.sharding.mesh
        # A scalar that has to stay is computed again inside. An array is not, since a loop would repeat that.
        stays = outer.stays if same_mesh and (ANYWHERE in outer.stays or not aval.shape) else frozenset()
        return KnownInput(aval, stays, outer.spread, portable, outer=outer, variable=variable)

    def reciprocal(self, division: Any, divisor: Any) -> Known | None:
        """What to multiply by instead. XLA does that for a constant divisor, which is faster and rounds differently."""
        if not isinstance(divisor, Known) or ANYWHERE in divisor.stays:
            return None
        if (aval := divisor.aval).shape or aval.dtype not in (np.float32, np.float64):
            return None
        one = np.ones((), aval.dtype)
        if type(divisor) is KnownScalar:
            with np.errstate(all="ignore"):
                return self._scalar(np.asarray(one / divisor.value), aval)
        return self.results(division.replace(outvars=[Var(aval)]), [self._scalar(one, aval), divisor])[0]

    def results(self, equation: Any, operands: Sequence[Known]) -> Sequence[Known]:
        """Those of an operation in `MOVABLE`."""
        first, aval = operands[0] if operands else None, equation.outvars[0].aval
        converts = equation.primitive.name == "convert_element_type"
        if converts and type(first) is KnownScalar and first.aval.dtype == aval.dtype:
            return [self._scalar(first.value, aval)]  # Only its weakness changes.
        key = equation.primitive, equation.ctx, *operands, *equation.params.items()
        if (found := self._found.get(key)) is None:
            found = self._found[key] = self._results(equation, operands)
        return found

    def _results(self, equation: Any, operands: Sequence[Known]) -> Sequence[Known]:
        name, avals = equation.primitive.name, [variable.aval for variable in equation.outvars]
        stays = frozenset() if is_key(avals[0]) else _ALL_ROLES.intersection(*(x.stays for x in operands))
        size = max(aval.size for aval in avals)
        stored = [operand.aval.size for operand in operands if not operand.spread]
        spread = size > _MOST_HOISTED or (size not in stored if name in _KEEP_THE_SIZE else not stored)
        portable = all(operand.portable for operand in operands) and all(
            _can_be_argument(aval) and self._is_portable(aval) for aval in avals
        )
        folded = not (spread or name in _FREE or ANYWHERE in stays)
        large, costly = max([size, *stored]) >= _SMALL, name in _COSTLY
        if folded and large and costly and not portable:
            raise CannotLift
        operation = Operation(equation, operands, folded and portable and (large or costly))
        return [
            KnownResult(aval, stays, spread, portable, operation=operation, place=place)
            for place, aval in enumerate(avals)
        ]

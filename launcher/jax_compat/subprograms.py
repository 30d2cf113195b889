"""JAX's operations that hold programs of their own, and how each is given more inputs. Importing this imports JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from launcher.jax_compat.internals import private

Params = Mapping[str, Any]
_UNSPECIFIED = private("sharding_impls.UNSPECIFIED")


def with_more_inputs(params: Params, count: int) -> dict[str, Any]:
    """The parameters of a `jit` that takes `count` more inputs, in front."""
    more = {"in_shardings": _UNSPECIFIED, "in_layouts": None, "donated_invars": False}
    return {**params, **{name: (value,) * count + tuple(params[name]) for name, value in more.items()}}


def without_inputs(params: Params, results: int) -> dict[str, Any]:
    """The parameters of another `jit` on the same mesh, which takes nothing and has that many results."""
    inputs = dict.fromkeys(("in_shardings", "in_layouts", "donated_invars"), ())
    outputs = {"out_shardings": (_UNSPECIFIED,) * results, "out_layouts": (None,) * results}
    return {**params, **inputs, **outputs}


def _scan(params: Params, count: int) -> Params:
    if "num_consts" in params:
        return {"num_consts": params["num_consts"] + count}
    fixed, *others = params["ft_in"].unpack()
    return {"ft_in": private("flattree.pack")((private("flattree.nones")(len(fixed) + count), *others))}


def _remat(params: Params, count: int) -> Params:
    barriers = params["prevent_cse"]
    # The policy has done its work, and is a function of one import of the job.
    return {
        "policy": None,
        "prevent_cse": barriers if isinstance(barriers, bool) else (False,) * count + barriers,
    }


def _shard_map(params: Params, count: int) -> Params:
    return {"in_specs": (PartitionSpec(),) * count + tuple(params["in_specs"])}


_ONE_PROGRAM: dict[str, Callable[[Params, int], Params]] = {
    "jit": with_more_inputs,
    "scan": _scan,
    "remat2": _remat,
    "shard_map": _shard_map,
}
_PLAIN_CALLS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
}


def _only_calls(equation: Any) -> bool:
    """Whether a `jit` inside another program asks for nothing of its own."""
    params, context = equation.params, equation.ctx
    return (
        all(sharding is _UNSPECIFIED for sharding in (*params["in_shardings"], *params["out_shardings"]))
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not (
            params["compiler_options_kvs"] or context.xla_metadata or getattr(context, "compute_type", None)
        )
        and getattr(params["inline"], "name", None) != "XLA_LATE"
    )


def plain_call(equation: Any, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]] | None:
    """For an operation that only calls a program once the derivatives are taken: that program and its inputs."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return (params["jaxpr"], operands) if _only_calls(equation) else None
    if name in _PLAIN_CALLS:
        return params[_PLAIN_CALLS[name]], operands
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        return params["jaxprs"].solve, [*operands[start : start + lengths.solve], *operands[sum(lengths) :]]
    return None


def programs_in(name: str, params: Params, operands: Sequence[Any]) -> Sequence[tuple[Any, Sequence[Any]]]:
    """The programs of an operation that `extended` can change. Any other keeps its constants.

    With each come the operands that are its first inputs whenever it runs.
    """
    if name == "cond":
        return [(branch, operands[1:]) for branch in params["branches"]]
    if name == "while":
        split = params["cond_nconsts"]
        of_body = operands[split : split + params["body_nconsts"]]
        return (params["cond_jaxpr"], operands[:split]), (params["body_jaxpr"], of_body)
    if name == "scan":
        count = params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])
        return [(params["jaxpr"], operands[:count])]
    return [(params["jaxpr"], operands)] if name in _ONE_PROGRAM else ()


def extended(
    name: str, params: Params, operands: Sequence[Any], programs: Sequence[Any], more: Sequence[Any]
) -> tuple[dict[str, Any], list[Any]]:
    """The parameters and operands with `programs` in place of the old ones, each taking `more` first."""
    if name == "cond":
        return {**params, "branches": tuple(programs)}, [operands[0], *more, *operands[1:]]
    if name == "while":
        split = params["cond_nconsts"]
        counts = {key: params[key] + len(more) for key in ("cond_nconsts", "body_nconsts")}
        changed = {"cond_jaxpr": programs[0], "body_jaxpr": programs[1], **counts}
        return {**params, **changed}, [*more, *operands[:split], *more, *operands[split:]]
    return {**params, **_ONE_PROGRAM[name](params, len(more)), "jaxpr": programs[0]}, [*more, *operands]

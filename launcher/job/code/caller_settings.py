"""Gives a worker what the program that called `launcher.sweep` had set up, as `launcher.run` would find it."""

import inspect
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from absl import flags

from launcher.config.hparams import Warn
from launcher.jax_compat import internals
from launcher.job.code.pickling import dumps
from launcher.job.code.user_files import code_names
from launcher.runs.spec import Caller

_JAX_DEFAULTS = {
    "jax_debug_infs": False,
    "jax_debug_nans": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_disable_jit": False,
    "jax_enable_x64": False,
    "jax_num_cpu_devices": -1,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_random_seed_offset": 0,
    "jax_threefry_partitionable": True,
}


def _numbers(function: Any) -> dict[str, Any]:
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return {}
    named = {name: inner.__globals__.get(name) for name in code_names(inner.__code__)}
    return {name: repr(value) for name, value in named.items() if type(value) in (bool, int, float)}


def with_settings(caller: Caller, job: Callable[..., Any] | str) -> Caller:
    settings = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    own_flags = (
        flag
        for module, defined in flags.FLAGS.flags_by_module_dict().items()
        if not module.startswith(("absl.", "jax."))
        for flag in defined
    )
    return replace(
        caller,
        jax={
            name: settings[name]
            for name, usual in _JAX_DEFAULTS.items()
            if settings.get(name, usual) != usual
        },
        flags={
            flag.name: flag.serialize()
            for flag in own_flags
            if flag.value != flag.default and (flag.boolean or flag.serializer)
        },
        numbers=_numbers(job) if callable(job) else {},
        mesh=None if (mesh := internals.mesh()) is None else dumps(mesh),
    )


def adopt_settings(caller: Caller) -> None:
    """Before the job is imported, since its module may make arrays."""
    if caller.jax:
        import jax

        for name, value in caller.jax.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)


def adopt_mesh(caller: Caller) -> None:
    """After the job is imported, since its module may configure the devices, or set a mesh that suits the worker."""
    if caller.mesh and internals.mesh() is None:
        internals.set_mesh(pickle.loads(caller.mesh))


def adopt_flags(caller: Caller, function: Callable[..., Any], warn: Warn) -> None:
    """After the job is imported, since its module defines them."""
    for name, text in caller.flags.items():
        if name in flags.FLAGS:
            flags.FLAGS[name].unparse()
            flags.FLAGS(["worker", *text.splitlines()])
            warn(f"--{name} reaches the job, but not the runs' ids. Make it a parameter if it is to vary.")
    for name, value in _numbers(function).items():
        if caller.numbers.get(name, value) != value:
            warn(
                f"the global {name} is {caller.numbers[name]} here, but {value} in the workers, which import the "
                "job afresh. Make it a parameter."
            )

"""Gives a worker what the program that called `launcher.sweep` had set up, as `launcher.run` would find it."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from absl import flags

from launcher.config.hparams import Warn
from launcher.errors import UsageError
from launcher.jax_compat import internals
from launcher.jax_compat.settings import NUMERIC_SETTINGS
from launcher.job.caller.changed_globals import comparable
from launcher.job.caller.named_globals import named_by
from launcher.job.code.pickling import dumps
from launcher.runs.spec import Caller

_JAX_DEFAULTS = {
    **NUMERIC_SETTINGS,
    "jax_debug_infs": False,
    "jax_debug_nans": False,
    "jax_num_cpu_devices": -1,
    "jax_numpy_rank_promotion": "allow",
}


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
        globals=comparable(named_by(job)) if callable(job) else {},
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
    """After the job is imported, since its module defines them. Refuses a setting that a run's id would miss."""
    given = [name for name in caller.flags if name in flags.FLAGS]
    if not given and not caller.globals:
        return
    named = named_by(function)
    for key, here in named.digests().items():
        if caller.globals.get(key, here) != here:
            file, _, name = key.rpartition(":")
            raise UsageError(
                f"the global {name} of {os.path.basename(file)} has one value in this program and another in the "
                "workers, which import the job afresh. Make it a parameter. If each process is to have its own, "
                "give the job as text, as in 'train.py:train'."
            )
    held = {each.name for each in named.globals.values() if issubclass(type(each), flags.FlagHolder)}
    has_all = any(each is flags.FLAGS or each is flags for each in named.globals.values())
    for name in given:
        if name in held or (has_all and name in named.names):
            raise UsageError(
                f"the job reads --{name}, which is no part of a run's id, so runs with other values would count as "
                f"done. Make it a parameter, and give it as hparams={{'{name}': FLAGS.{name}}}."
            )
        flags.FLAGS[name].unparse()
        flags.FLAGS(["worker", *caller.flags[name].splitlines()])
        if has_all:
            warn(f"--{name} reaches the job, but not the runs' ids. Make it a parameter if it is to vary.")

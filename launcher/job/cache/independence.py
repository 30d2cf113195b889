"""Refuses a cached function whose result depends on the trial that calls it."""

import contextlib
import inspect
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from launcher.config import registry
from launcher.config.active import watching_reads
from launcher.config.children.parent import watching_new_children
from launcher.errors import UsageError
from launcher.job.current import watching_use
from launcher.seeds import generator_states


def _generator_states(function: Callable[..., Any]) -> dict[str, bytes]:
    """Of the libraries' generators, and of those among the globals of the function's module."""
    states = {f"of {library}": state for library, state in generator_states().items()}
    for name, value in list(getattr(inspect.unwrap(function), "__globals__", {}).items()):
        if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
            states[name] = pickle.dumps(value)
    return states


@contextlib.contextmanager
def independent_of_the_run(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Refuses what the key does not cover, also if the function catches the error."""
    others, errors = set(threading.enumerate()) - {threading.current_thread()}, []

    def refuse(what: str, remedy: str) -> None:
        if threading.current_thread() not in others:
            errors.append(UsageError(f"{name} is @launcher.cached, so it must not {what}. {remedy}"))
            raise errors[0]

    def on_read(scope: str, selector: str) -> None:
        what = f"%{scope}" if selector == registry.MACRO else selector.rpartition(".")[2]
        refuse(
            f"read the bindings of {what}: later trials would get this trial's value",
            f"Make the value an argument of {name}, and put @gin.configurable above @launcher.cached to bind it.",
        )

    def on_use(attribute: str) -> None:
        refuse(
            f"use current_run().{attribute}: later trials would get what this trial made",
            "Pass what it needs as an argument, or use the run outside it.",
        )

    states = _generator_states(function)
    with watching_reads(on_read), watching_new_children(on_read), watching_use(on_use):
        yield
    if errors:
        raise errors[0]
    for generator, state in _generator_states(function).items():
        if states.get(generator, state) != state:
            refuse(
                f"seed or draw from the global generator {generator}: later trials would skip that",
                "Pass a seed as an argument, and draw from np.random.default_rng(seed) or jax.random.key(seed).",
            )

"""Seeding of the process-wide random generators."""

import contextlib
import numbers
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from launcher.errors import UsageError


def check_seed(seed: object) -> int:
    """Returns `seed` as an int, if every generator takes it unchanged."""
    # NumPy refuses what is outside this range, and JAX would silently drop the upper bits.
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
        raise UsageError(f"A seed is a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    return int(seed)


def seed_generators(seed: int) -> None:
    """Seeds `random`, NumPy and, if it is already imported, torch."""
    import numpy as np

    seed = check_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)


def _generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """The functions that get and set the state of each."""
    import numpy as np

    generators: dict[str, Any] = {
        "random": (random.getstate, random.setstate),
        "NumPy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
    }
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state") and torch:
        generators["torch"] = (
            lambda: torch.get_rng_state().numpy(),
            lambda state: torch.set_rng_state(torch.tensor(state)),
        )
    return generators


def generator_states() -> dict[str, bytes]:
    """By library: changes when its global generator is seeded or drawn from."""
    return {name: pickle.dumps(get()) for name, (get, _) in _generators().items()}


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """After the block, the global generators go on as if it had not run."""
    states = [(restore, get()) for get, restore in _generators().values()]
    try:
        yield
    finally:
        for restore, state in states:
            restore(state)

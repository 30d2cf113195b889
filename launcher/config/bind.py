"""`bind_hparams`, for programs that have their own `app.run`."""

import warnings
from collections.abc import Mapping
from typing import Any

from launcher.config.active import ambient_contexts, ambient_statements, bind_all
from launcher.config.configuration import Configuration
from launcher.config.hparams import Binding, Resolver
from launcher.config.macros import convert_macro, uses_of_macros
from launcher.config.names import Names
from launcher.config.objects.parameter_types import forget_parameter_types
from launcher.config.text.parse import as_typed
from launcher.config.values import map_leaves, untyped
from launcher.seeds import seed_generators


def bind_hparams(hparams: Mapping[str, Any] | str) -> None:
    """Binds each hparam in Gin: all of them, or none if one is wrong.

    Keys are `train.lr`, `scope/train.lr`, `%MACRO`, or a bare `lr` for the macro of that name or else the
    one configurable with that parameter. Values are converted by their parameters' annotations. `seed` also
    seeds the global generators. It works after `gin.finalize()` too, and leaves the configuration locked.
    """
    forget_parameter_types()
    names = Names()
    names.dynamic = ambient_contexts()
    resolver = Resolver(names, warnings.warn, recorded=False)
    present = {each.key: Binding(each.value, each.origin) for each in ambient_statements()}
    typed = as_typed(hparams)
    bindings = resolver.resolve(typed, Configuration(resolver, present).macros, "--hparams", present)
    merged = resolver.with_outer_fields({**present, **bindings})
    uses = uses_of_macros(merged)
    values = {key: merged[key].value for key in bindings}
    for key, binding in bindings.items():
        if binding.given is not None and key in uses:
            values[key] = map_leaves(names.link, convert_macro(binding.given, uses[key], names))
    bind_all(values)
    if isinstance(seed := untyped(typed.get("seed")), int | float) or hasattr(seed, "dtype"):
        seed_generators(int(seed))

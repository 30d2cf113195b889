"""The absl flag type for hparams."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from absl import flags

from launcher.config.text.parse import ParsedHparams, as_typed
from launcher.config.values import Macro, Reference, Typed


class YAMLDictParser(flags.ArgumentParser):
    """Parses a flag such as `--hparams 'lr: 1e-3, steps: 100'` into a dict.

    Define the flag with `flags.DEFINE(launcher.YAMLDictParser(), 'hparams', '', 'help')`. Its default may be
    text or a mapping.
    """

    syntactic_help = "entries such as 'lr: 1e-3, steps: 100'"

    def parse(self, argument: str | Mapping[str, Any]) -> dict[str, Any]:
        # flags.DEFINE gives a flag no serializer, which makes flags_into_string() fail for the whole program.
        # absl has no hook to add one, so take the flag from the calling frame.
        flag, name = sys._getframe(1).f_locals.get("self"), "--hparams"
        if isinstance(flag, flags.Flag):
            name = f"--{flag.name}"
            if flag.serializer is None:
                flag.serializer = _Serializer()
        return ParsedHparams.from_typed(as_typed(argument, name))

    def flag_type(self) -> str:
        return "YAML mapping"


class _Serializer(flags.ArgumentSerializer):
    def serialize(self, value: Any) -> str:
        return _spell(as_typed(value))


def _spell(value: Any) -> str:
    """Text that parses to `value`, on one line as a flagfile needs."""
    if isinstance(value, Typed):
        return _spell(value.value) if isinstance(value.value, str | list | tuple | dict) else value.text
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_spell(key)}: {_spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spell, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_spell, value))}{',' if len(value) == 1 else ''})"
    if hasattr(value, "tolist"):
        return _spell(value.tolist())
    if value is None or type(value) in (bool, int, float, Reference, Macro):
        return repr(value)
    return json.dumps(str(value))

"""The type of the flags that take several names of metrics or hparams."""

from typing import Any

from absl import flags

from launcher.config.text.lists import split_names


class _Parser(flags.ArgumentParser):
    """absl's own lists split at every comma, also in `mAP@[.5,.95]`."""

    def parse(self, argument: Any) -> list[str]:
        return split_names(argument) if isinstance(argument, str) else list(argument)


def define_names(name: str, default: list[str] | None, text: str, flag_values: flags.FlagValues) -> None:
    flags.DEFINE(_Parser(), name, default, text, flag_values, flags.CsvListSerializer(","))

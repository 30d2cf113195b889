"""The flags that say which job is meant and how it is configured."""

import os
from collections.abc import Callable
from typing import Any

from absl import flags

from launcher.errors import UsageError

_BINDINGS = {
    "hparams": "Bindings such as 'lr: 1e-3, steps: 100'. A later flag overrides an earlier one key by key.",
    "hparams_file": "A YAML or JSON file of hparams. Repeatable. --hparams overrides it.",
    "gin_file": "A Gin file, or the name of a shipped one. Repeatable. Also --gin_files, --gin_configs.",
    "gin_param": "A binding in Gin's syntax. Repeatable. Also --gin_bindings, --gin.NAME=VALUE.",
    "gin_search_paths": "Comma-separated folders in which Gin files and includes are looked for.",
}
_ALIASES = {"gin_file": ("gin_files", "gin_configs"), "gin_param": ("gin_bindings",)}
_FLAG_FOR_SUFFIX = {
    ".gin": "--gin_file",
    **dict.fromkeys([".yaml", ".yml", ".json"], "--hparams_file"),
    **dict.fromkeys([".csv", ".tsv", ".jsonl"], "--points"),
}


def define_bindings(values: flags.FlagValues) -> None:
    for name, text in _BINDINGS.items():
        flags.DEFINE_multi_string(name, [], text, flag_values=values)
    for name, aliases in _ALIASES.items():
        for alias in aliases:
            values[alias] = values[name]  # Aliases share one flag, so values keep the order typed.
    skip = "Skip and list the Gin bindings of unknown configurables, and the imports of missing modules."
    flags.DEFINE_bool("gin_skip_unknown", False, skip, flag_values=values)


def define_results(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "strict", False, "Fail a run in which a binding never reached its function.", flag_values=values
    )
    flags.DEFINE_string("compression", None, "'gzip' compresses results.h5.", flag_values=values)
    flags.DEFINE_integer(
        "keep_bits", None, "Round float arrays in results.h5 to this many mantissa bits.", flag_values=values
    )
    grace = (
        "Seconds for a job that is asked to stop, if it reads current_run().stopping or has a signal handler."
    )
    flags.DEFINE_float("grace", 30, grace, flag_values=values)
    flags.DEFINE_integer("processes", 1, "Start this many JAX processes for a run.", flag_values=values)


def _advice(stray: str) -> str:
    if flag := "=" not in stray and _FLAG_FOR_SUFFIX.get(os.path.splitext(stray)[1]):
        return f"Write {flag} {stray}."
    return "Parameters go inside one quoted flag: --hparams 'lr: 1e-3, steps: 100'."


def job_argument(args: list[str], function: Callable[..., Any] | None) -> Callable[..., Any] | str:
    extra = args if function else args[1:]
    if extra or (args and "=" in args[0] and ":" not in args[0]):
        raise UsageError(f"unexpected argument '{(extra or args)[0]}'. {_advice((extra or args)[0])}")
    return function or (args[0] if args else "mlp")


def keywords(values: flags.FlagValues) -> dict[str, Any]:
    """These flags as the arguments of `launcher.run` and `launcher.sweep`."""
    folders = [path.strip() for text in values.gin_search_paths for path in text.split(",") if path]
    return {
        "hparams": values.hparams,
        "hparams_files": values.hparams_file,
        "gin_files": values.gin_file,
        "gin_bindings": values.gin_param,
        "gin_search_paths": folders,
        "gin_skip_unknown": values.gin_skip_unknown,
        "output_dir": values.output_dir,
        **{
            name: values[name].value
            for name in ("strict", "compression", "keep_bits", "fuse", "grace", "processes", "distributed")
            if name in values
        },
    }

"""Dataclasses whose fields are both the flags of a command and the keywords of its Python function."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from launcher.errors import UsageError, did_you_mean

F = TypeVar("F", bound=Callable[..., Any])
Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]
Hparams = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None

NO_FUSE_CHECK = (
    "--fuse only shares programs, so it has no check. To run the whole job as one program, use --vmap."
)
_NUMBERS = {int: (numbers.Integral, "an int"), float: (numbers.Real, "a number")}


def option(default: Any, help: str, kind: type | None = None, flags: Sequence[str] = ()) -> Any:
    """A field of `Options`.

    `kind` is the type that the flag gives, by default that of `default`. A `tuple` flag can be repeated. `flags` are
    its names on the command line, if they are not the field's.
    """
    kind = kind or (str if default is None else type(default))
    return field(default=default, metadata={"help": help, "kind": kind, "flags": flags})


@dataclass(frozen=True)
class Options:
    def __post_init__(self) -> None:
        """The command line has converted its flags, but Python's keywords come as they were written."""
        for each in fields(self):
            name, kind, value = each.name, each.metadata["kind"], getattr(self, each.name)
            if getattr(value, "shape", None) == ():  # NumPy's scalars.
                object.__setattr__(self, name, value := value.item())
            if kind is bool and not (isinstance(value, int) and value in (0, 1)):
                raise UsageError(f"{name}={value!r:.80}: give True or False.")
            if kind in _NUMBERS and not (value is None and each.default is None):
                if isinstance(value, bool) or not isinstance(value, _NUMBERS[kind][0]):
                    raise UsageError(f"{name}={value!r:.80}: give {_NUMBERS[kind][1]}.")
                object.__setattr__(self, name, kind(value))

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """The options of this class that `keywords` has."""
        return cls(**{each.name: keywords[each.name] for each in fields(cls) if each.name in keywords})


def takes(*classes: type[Options], without: Sequence[str] = ()) -> Callable[[F], F]:
    """Makes a function's `**keywords` the fields of `classes`, both in its signature and when it is called."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        parameters = dict(list(signature.parameters.items())[:-1])
        for each in (each for kind in classes for each in fields(kind) if each.name not in without):
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameter = inspect.Parameter(each.name, keyword, default=each.default, annotation=each.type)
            parameters.setdefault(each.name, parameter)

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for name in keywords.keys() - parameters.keys():
                hint = f" {NO_FUSE_CHECK}" if name == "fuse_check" else did_you_mean(name, parameters)
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument '{name}'.{hint}")
            return function(*arguments, **keywords)

        checked.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
        return checked  # type: ignore[return-value]

    return decorate


@dataclass(frozen=True)
class BindingOptions(Options):
    """How the job is configured."""

    hparams: Hparams = option(
        None,
        "Bindings such as 'lr: 1e-3, steps: 100'. A later flag overrides an earlier one key by key.",
        tuple,
    )
    hparams_files: Locations = option(
        (), "A YAML or JSON file of hparams. --hparams overrides it.", flags=["hparams_file"]
    )
    gin_files: Locations = option(
        (), "A Gin file, or the name of a shipped one.", flags=["gin_file", "gin_files", "gin_configs"]
    )
    gin_bindings: str | Iterable[str] = option(
        (), "A binding in Gin's syntax. --gin.NAME=VALUE is one too.", flags=["gin_param", "gin_bindings"]
    )
    gin_search_paths: Locations = option(
        (), "Comma-separated folders in which Gin files and includes are looked for."
    )
    gin_skip_unknown: bool = option(
        False, "Skip and list the Gin bindings of unknown configurables, and the imports of missing modules."
    )
    inputs: Locations = option(
        (),
        "A file, folder or pattern such as 'data/*.h5' that the runs depend on. Needed only for what native code or "
        "another program reads, and for a folder's listing.",
    )


@dataclass(frozen=True)
class RunOptions(Options):
    """How each run is executed and stored. None of it changes an id."""

    strict: bool = option(
        False,
        "Fail a run that has any unused binding, even one in Gin's syntax or for a function that was never called.",
    )
    compression: str | None = option(None, "'gzip' compresses results.h5.")
    keep_bits: int | None = option(None, "Round float arrays in results.h5 to this many mantissa bits.", int)
    fuse: bool = option(
        False,
        "Share compiled programs among runs that differ only in numbers or the seed. A sweep's trials also share "
        "processes. The last digits may change.",
    )
    grace: float = option(
        30,
        "Seconds for a job that is asked to stop, if it reads current_run().stopping or has a signal handler.",
        float,
    )
    processes: int = option(1, "Start this many JAX processes for a run.")
    distributed: bool = option(False, "Be one process of a group that srun, mpirun or a TPU pod starts.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compression is not None or self.keep_bits is not None:
            from launcher.storage.results.compression import check_compaction

            check_compaction(self.compression, self.keep_bits)
        if not self.grace >= 0:
            raise UsageError(f"--grace {self.grace:g}: give a number of seconds, 0 or more.")
        if self.processes < 1:
            raise UsageError(f"--processes {self.processes}: give a whole number, 1 or more.")
        if self.processes > 1 and self.distributed:
            raise UsageError(
                "--processes starts a group, and --distributed joins one that is started. Leave one out."
            )
        if self.fuse and (self.processes > 1 or self.distributed):
            raise UsageError("--fuse cannot share the programs of several processes. Leave it out.")

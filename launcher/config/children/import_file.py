"""Imports a job's file by its path, since it may not be named as its module is, such as `my-job.py`."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from launcher.errors import EndOfDefinitions


def import_file(name: str, file: str | Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with contextlib.suppress(EndOfDefinitions):
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module

import re
import shlex
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from launcher.cli import app

DOCS = Path(__file__).parents[2] / "docs" / "guides"
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def quick_compilation(tmp_path_factory):
    """Makes compiling cheap, here and in child processes, since it takes most of these short runs' time.

    Each run imports its job anew, so without a persistent cache it would compile everything again.
    """
    settings = {
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name.upper(), str(value))
        apply(settings)
        yield
        apply(before)


@pytest.fixture
def follow(project):
    """Runs one block of a study's page, in this process, which has already paid for the imports.

    A full sweep takes minutes, so it is a dry run. The commands after it read the few runs that the test made.
    """

    def follow(page, index, *flags):
        [file] = DOCS.rglob(page)
        language, text = BLOCK.findall(file.read_text())[index]
        if language == "python":
            exec(compile(text, page, "exec"), {})
            return
        for line in text.replace("\\\n", "").splitlines():
            program, *args = [*shlex.split(line), *flags]
            assert program == "launcher"
            assert app._exit_status([*args, "--dry_run"] if args[0] == "sweep" else args, None) == 0, line

    return follow

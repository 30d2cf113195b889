import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def failing_disk_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("library") / "failing_disk.so"
    source = Path(__file__).with_name("failing_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def failing_disk(failing_disk_library, project):
    """Gives the environment in which the project's folder `disk` misbehaves. failing_disk.c lists the ways."""

    def environment(faults):
        return {
            "LD_PRELOAD": str(failing_disk_library),
            "FAULTS": faults,
            "FAULTS_ROOT": f"{project.path.resolve()}/disk/",
            "FAULTS_TRACE": str(project.path / "trace"),
        }

    return environment

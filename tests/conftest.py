import importlib.util
import os
import shutil
import tempfile

import pytest
from old_torch import pytest_pycollect_makemodule  # noqa: F401

# Set before any test copies the environment. The folder goes when the run ends.
CACHE = tempfile.TemporaryDirectory(prefix="ascwfbp-cache-")
os.environ["ASCWFBP_CACHE"] = CACHE.name

AVAILABLE = {
    "horovod": importlib.util.find_spec("horovod") is not None,
    "mpi": importlib.util.find_spec("mpi4py") is not None and shutil.which("mpirun") is not None,
    "mpich": bool(importlib.util.find_spec("mpi4py") and shutil.which("mpiexec.mpich")),
}


def pytest_runtest_setup(item):
    for need, available in AVAILABLE.items():
        if item.get_closest_marker(need) and not available:
            if os.environ.get("CI"):
                pytest.fail(f"{need} is not installed, and CI may not skip its tests")
            pytest.skip(f"{need} is not installed")

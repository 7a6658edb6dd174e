"""Starts processes on the simulated GPUs of simulated_gpu/."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent / "simulated_gpu"
BUILT = tempfile.TemporaryDirectory(prefix="ascwfbp-driver-")

needs_simulation = pytest.mark.skipif(
    torch.version.cuda is None
    or torch.cuda.is_available()
    or not hasattr(torch._C, "_ensureCUDADeviceGuardSet"),
    reason="the simulated GPU needs a recent CUDA build of torch, on a machine with no GPU",
)


@functools.cache
def _driver():
    library = Path(BUILT.name, "driver.so")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, "-o", library, FOLDER / "driver.c"], check=True, timeout=60)
    return str(library)


def simulated(gpus=2, nccl="2.30.7"):
    """The variables that give each new Python process these GPUs."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")])),
        "SIMULATED_DRIVER": _driver(),
        "SIMULATED_GPUS": str(gpus),
        "SIMULATED_NCCL": nccl,
    }

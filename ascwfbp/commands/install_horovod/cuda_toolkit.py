"""Finds a CUDA toolkit that can build an extension for the installed torch."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

HOME_VARIABLES = ("HOROVOD_CUDA_HOME", "CUDA_HOME", "CUDA_PATH")
USUAL_PLACE = Path("/usr/local")
DEADLINE_SECONDS = 120

# It needs the headers that Horovod includes, a host compiler that nvcc accepts, and the runtime.
TRIAL = """
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
__global__ void twice(__half* x) { *x = __float2half(2 * __half2float(*x)); }
int main() { return cudaDeviceSynchronize(); }
"""


class NoToolkitError(Exception):
    """Says why no toolkit of this machine will do."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str


def find_toolkit(torch_cuda: str) -> Toolkit:
    """The first that has the major version of `torch.version.cuda`, and builds a small program."""
    reasons = []
    for nvcc in _compilers():
        try:
            toolkit = _identify(nvcc)
            if toolkit.version.split(".")[0] != torch_cuda.split(".")[0]:
                raise NoToolkitError(
                    f"the toolkit in {toolkit.home} is CUDA {toolkit.version}, "
                    f"but torch was built with CUDA {torch_cuda}"
                )
            _try_out(toolkit)
        except NoToolkitError as reason:
            reasons.append(str(reason))
        else:
            return toolkit
    none = f"there is no CUDA toolkit (no nvcc on PATH or in {USUAL_PLACE}/cuda*/bin)"
    raise NoToolkitError("; ".join(dict.fromkeys(reasons)) or none)


def _compilers() -> list[Path]:
    """A toolkit that the user named is the only candidate."""
    for name in HOME_VARIABLES:
        if home := os.environ.get(name):
            nvcc = Path(home, "bin", "nvcc").absolute()
            if not nvcc.is_file():
                raise NoToolkitError(f"{name} is {home}, which has no bin/nvcc")
            return [nvcc]
    on_path = [Path(found)] if (found := shutil.which("nvcc")) else []
    return on_path + sorted(USUAL_PLACE.glob("cuda*/bin/nvcc"))


def _identify(nvcc: Path) -> Toolkit:
    """Ask nvcc where it lives. The one on PATH is often a script, which misleads CMake."""
    nvcc = nvcc.resolve()
    release = re.search(r"release (\d+\.\d+)", _run(nvcc, "--version"))
    here = re.search(r"_HERE_=(.+)", _run(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
    if release is None or here is None:
        raise NoToolkitError(f"{nvcc} does not say its version and folder, as NVIDIA's nvcc does")
    return Toolkit(Path(here[1]).resolve().parent, release[1])


def _try_out(toolkit: Toolkit) -> None:
    host = os.environ.get("CXX", "c++").split()[0]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "trial.cu")
        source.write_text(TRIAL, encoding="utf-8")
        options = ["-ccbin", host, "-cudart", "shared", "-o", f"{scratch}/trial"]
        _run(toolkit.home / "bin" / "nvcc", *options, str(source))


def _run(nvcc: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [nvcc, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=DEADLINE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoToolkitError(f"{nvcc} does not run ({error})") from error
    if done.returncode != 0:
        cause = re.search(r"^.*(error|fatal|cannot find|not found).*$", done.stdout, re.MULTILINE)
        said = cause[0] if cause else done.stdout.strip()[-300:]
        raise NoToolkitError(f"{nvcc} cannot build a small program ({said.strip()})")
    return done.stdout

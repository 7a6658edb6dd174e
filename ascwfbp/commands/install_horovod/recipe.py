"""Decides which Horovod to build for this torch, this machine and the user's variables."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from ascwfbp.commands.install_horovod.cuda_toolkit import NoToolkitError, Toolkit, find_toolkit
from ascwfbp.commands.install_horovod.edits import WITHOUT_CUDA_ADVICE, Edit, edits
from ascwfbp.commands.processes import CommandError
from ascwfbp.compat.versions import torch_is_at_least

VERSION = "0.28.1"
GPU_OPERATIONS = ("OPERATIONS", "ALLREDUCE", "ALLGATHER", "BROADCAST", "ALLTOALL", "REDUCESCATTER")


@dataclass(frozen=True)
class Recipe:
    torch_version: str
    torch_cuda: str | None
    standard: int
    mpi: bool
    toolkit: Toolkit | None = None
    why_no_toolkit: str = ""

    def edits(self) -> list[Edit]:
        return edits(self.standard, cuda=self.toolkit is not None)

    def folder(self) -> Path:
        """One folder of the cache for each combination of things that the binary depends on."""
        options = sorted(item for item in os.environ.items() if item[0].startswith("HOROVOD_"))
        compiler = shutil.which("mpicxx") if self.mpi else None
        mpi = compiler and os.path.realpath(compiler)
        detail = repr((self.edits(), options, mpi, self.torch_cuda, self.toolkit))
        parts = (
            f"horovod-{VERSION}",
            f"torch-{self.torch_version}",
            sys.implementation.cache_tag,
            platform.machine(),
            "mpi" if self.mpi else "gloo",
            f"cuda{self.toolkit.version}" if self.toolkit else "cpu",
            hashlib.sha256(detail.encode()).hexdigest()[:8],
        )
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return root / "ascwfbp" / "-".join(parts)

    def environment(self) -> dict[str, str]:
        # Horovod reads the first of these, and torch the second.
        homes = ("HOROVOD_CUDA_HOME", "CUDA_HOME")
        return {
            "MAKEFLAGS": f"-j{min(psutil.cpu_count() or 1, 8)}",
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # Or CMake 4 refuses the bundled libraries.
            **os.environ,
            **(dict.fromkeys(homes, str(self.toolkit.home)) if self.toolkit else {}),
            "LC_MESSAGES": "C",  # A failure is recognized by the compiler's English words.
            # From gcc 13 on, the standard headers no longer bring <cstdint> with them.
            "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} -include cstdint",
            "HOROVOD_WITH_PYTORCH": "1",
            "HOROVOD_WITH_GLOO": "1",
            "HOROVOD_WITH_MPI" if self.mpi else "HOROVOD_WITHOUT_MPI": "1",
            "HOROVOD_WITHOUT_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
        }


def choose_recipe(mpi: bool, cuda: bool) -> Recipe:
    """With CUDA where that is possible. Otherwise refuse if GPU operations were asked for."""
    try:
        import torch
    except (ImportError, OSError) as error:
        raise CommandError(f"torch does not load: {error}\nRun `ascwfbp doctor torch`.") from error

    standard = 20 if torch_is_at_least("2.14") else 17
    facts = (str(torch.__version__), torch.version.cuda, standard, mpi)
    if torch.version.hip:  # Horovod's own build finds ROCm.
        return Recipe(*facts, why_no_toolkit="this torch is for ROCm")
    if torch.version.cuda is None:
        reason, fix = f"torch {torch.__version__} has no CUDA", "install a CUDA build of torch"
    elif not cuda:
        reason, fix = "--without-cuda was given", "leave that option out"
    else:
        try:
            return Recipe(*facts, toolkit=find_toolkit(torch.version.cuda))
        except NoToolkitError as error:
            reason, fix = str(error), _toolkit_fix(torch.version.cuda)
    if asked := gpu_operations():
        raise CommandError(
            f"{asked[0]}={os.environ[asked[0]]} asks for a Horovod with CUDA, but {reason}.\n"
            f"Unset {' and '.join(asked)} to build for CPU tensors, or {fix}."
        )
    return Recipe(*facts, why_no_toolkit=reason)


def gpu_operations() -> list[str]:
    """The variables with which the user has asked Horovod for collectives on the GPU."""
    return [name for op in GPU_OPERATIONS if os.environ.get(name := f"HOROVOD_GPU_{op}")]


def way_round(torch_cuda: str) -> str:
    """What to do about a Horovod that takes no CUDA tensors."""
    return (
        f"{WITHOUT_CUDA_ADVICE} Or {_toolkit_fix(torch_cuda)}, and run `ascwfbp install-horovod`."
    )


def _toolkit_fix(torch_cuda: str) -> str:
    major = torch_cuda.split(".")[0]
    return f"install the CUDA {major} toolkit, with its nvcc on PATH or its folder in CUDA_HOME"

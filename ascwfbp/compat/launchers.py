"""What the launchers' variables say about this process. Nothing here contacts another one."""

from __future__ import annotations

import os
from typing import NamedTuple

MPICH_FIX = (
    "For MPICH, Intel MPI or Cray's, set MPI4PY_MPIABI=mpich and put libmpi.so.12 on "
    "LD_LIBRARY_PATH (on Debian and Ubuntu, as a link to libmpich.so.12)."
)


class Launcher(NamedTuple):
    """The names of a launcher's variables. Empty where it has none."""

    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""
    # Set when this launcher runs inside a scheduler's job, whose variables it then passes on.
    nested: str = ""


HOROVOD = Launcher("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", nested="HOROVOD_SIZE")
TORCH = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
SLURM = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
LAUNCHERS = (
    HOROVOD,
    TORCH,
    *(
        Launcher(f"{at}_RANK", f"{at}_SIZE", f"{at}_LOCAL_RANK", f"{at}_LOCAL_SIZE", f"{at}_SIZE")
        for at in ("OMPI_COMM_WORLD", "MV2_COMM_WORLD")
    ),
    # MPICH and Intel MPI, without and with -pmi-port. Schedulers set the first two as well.
    Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MPI_LOCALNRANKS"),
    Launcher("PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MPI_LOCALNRANKS"),
    Launcher("PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    Launcher("ALPS_APP_PE"),
    Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    SLURM,
    Launcher("PMIX_RANK"),
)


class Launch(NamedTuple):
    """The values of a launcher's variables. None where one is not set."""

    launcher: Launcher
    rank: int | None
    size: int | None
    local_rank: int | None
    local_size: int | None

    @property
    def several(self) -> bool:
        """Whether there is another rank for certain."""
        if self.size is not None:
            return self.size > 1
        return bool(self.rank) or (self.local_size or 0) > 1

    @property
    def over_mpi(self) -> bool:
        return self.launcher not in (HOROVOD, TORCH)

    def __str__(self) -> str:
        launcher = self.launcher
        names = (launcher.rank, launcher.size if self.size else launcher.local_size)
        return ", ".join(f"{name}={os.environ[name]}" for name in names if os.environ.get(name))


def find_launch() -> Launch | None:
    """The launch that this process is a rank of, or None if no launcher speaks of others.

    Some launchers give no size. Their rank 0 may be alone or not, which only MPI can tell.
    """
    horovod, torch = _read(HOROVOD), _read(TORCH)
    for launch in (horovod, torch):
        if (launch.size or 0) > 1:
            return launch
    found = [launch for launch in _launches() if launch.launcher is not TORCH]
    nested = [launch for launch in found if launch.launcher.nested in os.environ]
    # mpirun passes on a WORLD_SIZE that was meant for the process which started it.
    if torch.size == 1 and (under_torchrun() or not nested):
        if torch.rank:
            raise ValueError(f"{torch} is no rank of a job. Correct WORLD_SIZE, or unset RANK.")
        return torch
    found = nested or found
    if several := [launch for launch in (*found, torch) if launch.several]:
        return several[0]
    return found[0] if found and found[0].size is None else None


def local_rank_of(rank: int, size: int) -> int | None:
    """From a launcher that numbers this process as the job does. Others describe an ancestor."""
    for launch in (_read(TORCH), *_launches()):
        same = launch.rank in (None, rank) and launch.size in (None, size)
        if same and launch.local_rank is not None:
            return launch.local_rank
    return None


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def outside_the_job() -> dict[str, str]:
    """The environment for a child that must not join this process's other ranks."""
    parts = ("RANK", "SIZE", "LOCAL_", "CROSS_", "CONTROLLER", "GLOO_RENDEZVOUS", "ELASTIC")
    hidden = ["TORCHELASTIC_", *(f"HOROVOD_{part}" for part in parts)]
    if any(launch.over_mpi for launch in _launches()):  # Otherwise these are the user's settings.
        hidden += ["OMPI_", "PMIX_", "PMI_"]
    return {name: text for name, text in os.environ.items() if not name.startswith(tuple(hidden))}


def number(name: str) -> int | None:
    """A variable's value. Scripts use -1 for "not distributed", so that counts as unset."""
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text and int(text) >= 0 else None
    except ValueError:
        raise ValueError(
            f"{name} is {text!r}, but launchers put a whole number there. Correct it, or unset it."
        ) from None


def _read(launcher: Launcher) -> Launch:
    rank, size, local_rank, local_size = map(number, launcher[:4])
    return Launch(launcher, rank, size or None, local_rank, local_size)


def _launches() -> list[Launch]:
    """sbatch sets a rank of 0 for its script, which is no launch: only srun sets the size."""
    return [
        launch
        for launch in map(_read, LAUNCHERS)
        if launch.size
        or launch.rank
        or (launch.rank == 0 and launch.over_mpi and launch.launcher is not SLURM)
    ]
